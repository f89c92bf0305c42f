from importlib.metadata import entry_points

import pytest

from nexjob_core.app import opener

pytest.register_assert_rewrite("tests.docs.stories")
pytest.register_assert_rewrite("tests.docs.stories_brokers")
pytest.register_assert_rewrite("tests.docs.stories_production")
pytest.register_assert_rewrite("tests.docs.stories_jobs")
pytest.register_assert_rewrite("tests.docs.stories_operating")


@pytest.fixture
def offline(tmp_path, monkeypatch):
    """No broker can be opened, nor any store of an app's own but the one in NEXJOB_STORE."""
    own, open_store, tried = f"sqlite:///{tmp_path}/jobs.db", opener.open_store, []

    def refuse(what, *_):
        tried.append(what)  # as well as raising, since a background loop would only log that
        raise AssertionError(f"The manual's code tried to reach {what!r}.")

    for group, methods in {
        "connectors": ["check", "publisher"],
        "triggers": ["check", "open", "locate"],
    }.items():
        for plugin in entry_points(group=f"nexjob.{group}"):
            for method in methods:
                monkeypatch.setattr(plugin.load(), method, refuse)
    monkeypatch.setattr(
        opener, "open_store", lambda url, **options: open_store(url) if url == own else refuse(url)
    )
    monkeypatch.setenv("NEXJOB_STORE", own)
    monkeypatch.chdir(tmp_path)
    yield
    assert tried == []
