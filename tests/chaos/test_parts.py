import math
import signal
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from chaos.faults import Kind, draw_faults
from chaos.fleet import ROOT, Member
from chaos.journal import is_in_a_run, read_journals
from chaos.messages import Message, draw_messages
from tests.servers.waiting import wait_until

KILLED_IN_ITS_THIRD_RUN = """
import contextlib, os, pathlib, signal, sys
from chaos.journal import Journal

journal = Journal(pathlib.Path(sys.argv[1]), entries=10_000)
with journal.run(0):
    pass
with contextlib.suppress(ValueError), journal.run(1):
    raise ValueError
with journal.run(2):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_journal_outlasts_its_process(tmp_path):
    process = subprocess.Popen([sys.executable, "-c", KILLED_IN_ITS_THIRD_RUN, tmp_path], cwd=ROOT)
    assert process.wait(60) == -signal.SIGKILL
    runs = read_journals(tmp_path)
    assert [(run.number, run.pid, run.returned, run.ended < math.inf) for run in runs] == [
        (0, process.pid, True, True),
        (1, process.pid, False, True),
        (2, process.pid, False, False),
    ]
    assert is_in_a_run(tmp_path, process.pid)


def test_the_seed_fixes_the_messages():
    during, last = draw_messages(1, 2000, 30)
    assert (during, last) == draw_messages(1, 2000, 30) != draw_messages(2, 2000, 30)
    assert [Message.parse(message.body).number for message in during + last] == list(range(2000))
    assert {message.key for message in during if "mixed" not in message.key} <= {it.key for it in last}


def test_the_seed_fixes_the_faults_and_every_kind_comes_up_first():
    kinds = [Kind(f"kind {n}", 10**n, ["one", "two"], print, (1, 2)) for n in range(5)]
    faults = draw_faults(1, 50, kinds, first=["kind 2"])
    assert (
        faults == draw_faults(1, 50, kinds, first=["kind 2"]) != draw_faults(2, 50, kinds, first=["kind 2"])
    )
    names = [fault.kind.name for fault in faults]
    assert names[0] == "kind 2"
    assert sorted(names[:5]) == [kind.name for kind in kinds]
    assert Counter(names).most_common(1)[0][0] == "kind 4"


@pytest.mark.thorough
@pytest.mark.parametrize(("database", "is_a_mishap"), [("unsafe", False), ("missing", True)])
def test_a_process_may_refuse_to_start_only_on_an_unsafe_store(own_mysql, tmp_path, database, is_a_mishap):
    own_mysql.execute("create database unsafe")
    own_mysql.execute("set global innodb_flush_log_at_trx_commit = 0")
    link = SimpleNamespace(url=f"{own_mysql.url}/{database}")
    setting = {"folder": str(tmp_path), "messages": 1, "heartbeat_timeout": 3, "add_to_ledger": ""}
    setting |= {"has_tenants": False, "kafka": {"connector": {"servers": "unused"}, "onward": "unused"}}
    with Member("worker", 1, link, tmp_path, setting) as member:
        wait_until((tmp_path / "worker-1.2.log").exists, what="its second start")
    assert bool(member.mishaps) == is_a_mishap, (tmp_path / "worker-1.1.log").read_text()
