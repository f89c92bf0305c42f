"""A Django project, which each test copies and runs in real processes."""

import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent
from urllib.parse import urlsplit

import psycopg
import pytest

from tests.servers import mysql

SITE = Path(__file__).with_name("site")


class Site:
    def __init__(self, project):
        self.project, self.folder = project, project.folder
        shutil.copytree(SITE, self.folder, dirs_exist_ok=True)
        project.environment["DJANGO_SETTINGS_MODULE"] = "settings"

    def use(self, url, **more):
        """Makes the database of a store's URL Django's default one. `more` goes into its settings."""
        self.url, parts = url, urlsplit(url)
        if parts.scheme == "sqlite":
            database = {"ENGINE": "django.db.backends.sqlite3", "NAME": parts.path[1:]}
            database["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": 60}
        else:
            database = {"ENGINE": f"django.db.backends.{parts.scheme}", "NAME": parts.path[1:]}
            database |= {"USER": parts.username, "PASSWORD": parts.password}
            database |= {"HOST": parts.hostname, "PORT": parts.port}
        self.project.environment["DATABASE"] = json.dumps(database | more)
        return self

    def set(self, source):
        with (self.folder / "settings.py").open("a") as settings:
            settings.write(dedent(source) + "\n")

    def python(self, *arguments, status=0):
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=self.project.environment,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def manage(self, *arguments, status=0):
        return self.python("manage.py", *arguments, status=status)

    def run(self, source, migrate=False):
        """Runs a script with the project's names, and the jobs', in its scope."""
        start = "import django; django.setup()\nfrom shop.jobs import *\n"
        if migrate:
            start += "from django.core.management import call_command\n"
            start += "call_command('migrate', run_syncdb=True, verbosity=0)\n"
        return self.python("-c", start + dedent(source))

    def start_worker(self, *options):
        source = "import runpy, sys; sys.argv[0] = 'manage.py'; runpy.run_path('manage.py', None, '__main__')"
        return self.project.python(source, "nexjob", "worker", *options)

    def sql(self, statement):
        if self.url.startswith("sqlite"):
            connection = sqlite3.connect(urlsplit(self.url).path[1:], timeout=60, isolation_level=None)
        elif self.url.startswith("mysql"):
            connection = mysql.connect(self.url, autocommit=True)
        else:
            connection = psycopg.connect(self.url, autocommit=True)
        with closing(connection):
            (cursor := connection.cursor()).execute(statement)
            return [] if cursor.description is None else list(cursor.fetchall())

    def entries(self):
        return sorted(text for (text,) in self.sql("select text from shop_entry"))


@pytest.fixture
def site(project):
    return Site(project)
