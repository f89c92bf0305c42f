"""The empty database that each heat begins with."""

from contextlib import contextmanager
from typing import NamedTuple

from tests.servers.mongodb import MongoServer
from tests.servers.redis import RedisServer


class Database(NamedTuple):
    name: str
    url: str
    pid: int
    """Its server's."""


@contextmanager
def empty(store, postgres, mysql):
    """`mysql` gives that server. Like PostgreSQL, with which it races, it runs from one heat to the next.

    The other servers are started for the one heat, so that they cost the others nothing.
    """
    if store == "redis":
        with RedisServer(appendonly="yes", appendfsync="always", maxmemory_policy="noeviction") as server:
            yield Database("Redis", server.url, server.process.pid)
    elif store == "mongodb":
        with MongoServer(cache_gb=1) as server:
            yield Database("MongoDB", server.create_database(), server.process.pid)
    elif store == "mysql":
        with mysql().database() as url:
            yield Database("MySQL", url, mysql().process.pid)
    else:
        postmaster = int((postgres.folder / "data/postmaster.pid").read_text().split()[0])
        with postgres.database() as url:
            yield Database("PostgreSQL", url, postmaster)
