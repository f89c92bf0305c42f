"""The relational store's dialect for SQL Server and Azure SQL, through pymssql."""

from nexjob_core.support.plugins import needs_extra

with needs_extra("sqlserver"):
    from nexjob_core.store.sqlserver.store import SqlServerStore

__all__ = ["SqlServerStore"]
