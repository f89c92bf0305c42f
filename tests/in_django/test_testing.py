"""Runs the project's own tests, which need pytest-django or Django's runner."""

from pathlib import Path

import pytest


def assert_untouched(site):
    if site.url.startswith("sqlite"):
        assert not Path(site.url.removeprefix("sqlite:///")).exists()
    elif site.url.startswith("mysql"):
        assert site.sql("show tables") == []
    else:
        assert site.sql("select tablename from pg_tables where schemaname ~ '^(public|nexjob)'") == []


@pytest.mark.mysql_too(if_thorough=True)
def test_under_pytest_django(store_url, site):
    assert " passed" in site.use(store_url).python("-m", "pytest", "-q", "-p", "no:cacheprovider")
    assert_untouched(site)


@pytest.mark.mysql_too(if_thorough=True)
def test_under_djangos_own_runner(store_url, site):
    assert "Ran 7 tests" in site.use(store_url).manage("test", "check_cases", "--noinput")
    assert_untouched(site)
