"""The relational store's dialect for MySQL and MariaDB, through PyMySQL."""

from nexjob_core.store.mysql.store import MySqlStore

__all__ = ["MySqlStore"]
