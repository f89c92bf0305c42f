from contextlib import closing

from nexjob_core.store.postgres.connections import Connections
from nexjob_core.store.postgres.server import Server


def test_the_connection_that_was_used_last_is_used_next(postgres_url):
    with closing(Connections(Server(postgres_url, "test", None), 3)) as connections:
        taken = [connections.take() for _ in range(3)]
        for each in taken:
            connections.give_back(each)
        with connections.using(connections.take()) as again:
            assert again is taken[-1]
