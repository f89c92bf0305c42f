"""The `nexjob` processes, each replaced when it ends, as an orchestrator would."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

HEARTBEAT_TIMEOUT = 3
SHUTDOWN_TIMEOUT = 3
LONGEST_STOP = 60
LONGEST_START = 120

UNSAFE_STORE = b"so a crash could lose acknowledged messages"
"""From the error with which a process rightly refuses to start, while the store does not sync its commits."""

BEFORE_COMMIT, AFTER_COMMIT = "before its commit", "before its ack"

_RUNNING = b"Running chaos"
NEXJOB = Path(sys.executable).with_name("nexjob")
ROOT = Path(__file__).parent.parent
# With many slots a claim is large, and the throttles' round trips before each one count for less.
ARGUMENTS = {"worker": ["chaos.app:app", "--concurrency=250"], "trigger": ["chaos.bindings:app"]}


def death_warrant(folder, broker, point):
    """While this file exists, the next trigger to reach that point with that broker's messages dies there."""
    return folder / f"{broker} {point}.warrant"


class Member:
    """A place in the fleet. Its processes reach the store through `link`, a proxy of their own."""

    def __init__(self, role, number, link, folder, setting):
        self.role = role
        self.name = f"{role}-{number}"
        self.link = link
        self.mishaps = []
        """What its processes did that no fault accounts for."""
        self._folder = folder
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("NEXJOB_")}
        self._environment = inherited | {"NEXJOB_STORE": link.url, "CHAOS_SETTING": json.dumps(setting)}
        self._lives = itertools.count(1)
        self._asked_to_stop = None
        self._retired = False
        self._lock = threading.Lock()

    def __enter__(self):
        self._spawn()
        self._supervisor = threading.Thread(target=self._supervise, name=self.name, daemon=True)
        self._supervisor.start()
        return self

    def __exit__(self, *_):
        self.retire()
        self.kill()
        self._supervisor.join()

    @property
    def pid(self):
        return self._process.pid

    def is_running(self):
        with self._lock:
            return self._process.poll() is None and _RUNNING in self._log.read_bytes()

    def kill(self):
        process = self._process
        process.kill()
        process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def stop(self):
        process = self._asked_to_stop = self._process
        process.terminate()
        try:
            process.wait(LONGEST_STOP)
        except subprocess.TimeoutExpired:
            self.mishaps.append(f"{self._log.name} was still running {LONGEST_STOP} s after SIGTERM")
            self.kill()

    def retire(self):
        """Its present process is the last."""
        with self._lock:
            self._retired = True

    def _spawn(self):
        self._log = self._folder / f"{self.name}.{next(self._lives)}.log"
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [NEXJOB, self.role, *ARGUMENTS[self.role]],
                cwd=ROOT,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # Ctrl-C is for the campaign, which then ends them
            )

    def _supervise(self):
        while True:
            status = self._process.wait()
            # A stop ends in 1 if the store is down, and by the signal if Python was still starting.
            stopped = self._process is self._asked_to_stop and status in (0, 1, -signal.SIGTERM)
            log = self._log.read_bytes()
            refused = status == 1 and UNSAFE_STORE in log and _RUNNING not in log
            if not (stopped or refused) and status != -signal.SIGKILL:
                self.mishaps.append(f"{self._log.name} ended with status {status}")
            with self._lock:
                if self._retired:
                    return
                self._spawn()
