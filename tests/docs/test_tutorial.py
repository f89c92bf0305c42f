"""Follows the tutorial from top to bottom with real processes, and compares what they print with the page."""

import html
import re
import subprocess

import httpx

from tests.docs.pages import MANUAL
from tests.servers.ports import LOOPBACK, free_port
from tests.support import NEXJOB

TUTORIAL = MANUAL["tutorial"]


def _steps():
    blocks = [(kind, block) for kind in ("python", "sh", "text") for block in TUTORIAL.blocks(kind)]
    return sorted(blocks, key=lambda step: step[1].line)


def _plain(output):
    """Without times, and without the padding of tables."""
    output = re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\S*", "TIME", output)
    return re.sub("─+", "─", " ".join(output.split()))


def _shows(shown, printed):
    pattern = ".*".join(re.escape(_plain(part)) for part in shown.split("…"))
    return re.fullmatch(pattern, _plain(printed)) is not None


def _save(folder, code):
    """A block that begins with a file's name is that file. Any other replaces one assignment of shop.py."""
    if name := re.match(r"# (\w+\.py)\n", code):
        (folder / name[1]).write_text(code.replace("localhost:9092", f"{LOOPBACK}:{free_port()}"))
    else:
        shop = folder / "shop.py"
        edited, count = re.subn(rf"(?m)^{code.split()[0]} = .*\n", code, shop.read_text())
        assert count == 1
        shop.write_text(edited)


def _retry_all_in_the_dashboard(project, arguments):
    port = free_port()
    dashboard = project.start(*arguments, NEXJOB_DASHBOARD_PORT=str(port))
    url = f"http://{LOOPBACK}:{port}"
    dashboard.wait_for_output(url)
    with httpx.Client(headers={"origin": url}, follow_redirects=True, timeout=60, trust_env=False) as browser:
        overview = browser.get(url)
        assert "stopped" in overview.text
        assert "KeyError" in overview.text
        link = re.search(r'href="([^"]*/failures)"', overview.text)[1]
        failures = browser.get(overview.url.join(link))
        assert "KeyError: 'coffee'" in html.unescape(failures.text)
        form = re.search(r'(?s)action="([^"]+)"><button[^>]*>Retry all<.*?value="([^"]+)"', failures.text)
        action, token = map(html.unescape, form.groups())
        browser.post(failures.url.join(action), data={"token": token}).raise_for_status()
    dashboard.stop()


def test_the_tutorial_prints_what_it_shows(project):
    environment = project.environment | {"PATH": f"{NEXJOB.parent}:{project.environment['PATH']}"}
    environment = {name: value for name, value in environment.items() if not name.startswith("PYTEST_")}
    (_, installing), *steps = _steps()
    assert "pip install" in installing.text

    printed = ""
    for kind, block in steps:
        if kind == "python":
            _save(project.folder, block.text)
        elif kind == "text":
            assert _shows(block.text, printed), f"{block.place} does not show this:\n{printed}"
        elif block.text.startswith("nexjob dashboard"):
            _retry_all_in_the_dashboard(project, block.text.split()[1:])
        else:
            done = subprocess.run(
                ["sh", "-ec", block.text],
                cwd=project.folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=120,
            )
            printed = done.stdout
            assert done.returncode == ("CRASH=1" in block.text), f"{block.place}:\n{printed}"
