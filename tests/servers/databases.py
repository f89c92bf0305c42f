"""Gives each test a database of its own on a shared server."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit


class BaseDatabases:
    """A subclass has `create_database` and `drop_database`. For `emptied_database`, it also has `empty`."""

    def __init__(self, url):
        self.url = url
        self._spare = []

    def new_name(self):
        """A name for a database, and the URL that it will have."""
        name = f"nexjob_{secrets.token_hex(6)}"
        return name, urlsplit(self.url)._replace(path=f"/{name}").geturl()

    @contextmanager
    def database(self):
        url = self.create_database()
        try:
            yield url
        finally:
            self.drop_database(url)

    @contextmanager
    def emptied_database(self):
        """It may have a store's tables, with no jobs. Creating those would be most of a test's time."""
        url = self._spare.pop() if self._spare else self.create_database()
        try:
            yield url
        finally:
            self.empty(url)
            self._spare.append(url)

    def drop_spare_databases(self):
        while self._spare:
            self.drop_database(self._spare.pop())
