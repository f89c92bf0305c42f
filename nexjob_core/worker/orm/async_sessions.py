"""A job's `AsyncSession`. SQLAlchemy builds one around a `Session`, which is where the rules are."""

import asyncio
import sys
from typing import Self

from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from nexjob_core.errors import NexJobError
from nexjob_core.worker.orm.engines import connecting
from nexjob_core.worker.orm.sessions import InJobSession, JobSession, mix_in


class InJobAsyncSession(AsyncSession):
    sync_session: InJobSession

    async def __aenter__(self) -> Self:
        await self.run_sync(lambda _: self.sync_session.__enter__())
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        await self.run_sync(lambda _: self.sync_session.leave_block(has_failed=kind is not None))

    async def close(self) -> None:
        is_raising = sys.exception() is not None  # a greenlet cannot see it
        await self.run_sync(lambda _: self.sync_session.leave(is_raising=is_raising))

    reset = close


class AsyncJobSession(JobSession):
    asynchronous = True

    async def aopen(self, owner: object) -> None:
        engine = AsyncEngine(self._engine(owner))
        with connecting(self._savepoint):
            connection = await engine.connect()
        try:
            session = self._made(AsyncSession, connection)
            assert connection.sync_connection is not None
            self._adopt(session.sync_session, connection.sync_connection)
        except BaseException:
            await connection.close()
            raise
        self.session = mix_in(InJobAsyncSession, session)

    async def aflush(self) -> None:
        flush = super().flush
        await self.session.run_sync(lambda _: flush())

    def flush(self) -> None:
        """After a coroutine, only middleware can have left anything, and it runs where nothing can wait."""
        if asyncio._get_running_loop() is None:  # a `def` handler has run a loop of its own
            return asyncio.run(self.aflush())
        self.check()
        if not self._sync.is_active or self._sync.has_pending():
            raise NexJobError(
                "A middleware added to the job's AsyncSession, or swallowed an error, after the session's "
                "last flush. Those changes cannot be written. Make them in the handler instead."
            )
        return None
