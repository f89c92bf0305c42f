"""SQLAlchemy's ORM inside a job's own transaction. Nothing imports this until a handler asks for a session.

`dialects` has SQLAlchemy run on the connection that the job's transaction lends, and `savepoint` stands in
for the transactions that SQLAlchemy would begin on it. `threaded` lets a coroutine use a synchronous driver.
`engines` keeps what all jobs share. `sessions` makes a job's session, flushes it when the handler returns,
and closes it. `async_sessions` stands apart because it needs greenlet.
"""
