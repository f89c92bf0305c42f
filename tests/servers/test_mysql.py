"""MySQL and MariaDB do what other tests rely on them for."""

import pymysql
import pytest

from tests.servers.mysql import MySqlServer, connect
from tests.servers.server import supplied


@pytest.fixture(params=["mysql", "mariadb"])
def either(request):
    yield from supplied(MySqlServer(mariadb=request.param == "mariadb", max_connections=77))


@pytest.mark.thorough
def test_a_commit_and_the_settings_outlast_a_crash(either):
    assert ("MariaDB" in either.execute("select version()")) == either.mariadb
    url = either.create_database()
    with connect(url, autocommit=True) as connection:
        connection.query("create table kept as select 7 as n")
    either.crash()
    with pytest.raises(pymysql.OperationalError):
        connect(url)
    either.start()
    either.refuse_writes()
    with connect(url) as connection, connection.cursor() as cursor:
        cursor.execute("select n, @@innodb_flush_log_at_trx_commit, @@max_connections from kept")
        assert cursor.fetchall() == ((7, 1, 77),)
        with pytest.raises(pymysql.OperationalError, match="read-only"):
            cursor.execute("delete from kept")


def test_mysql_checks_the_password(mysql_url):
    with pytest.raises(pymysql.OperationalError, match="Access denied"):
        connect(mysql_url, password="wrong")


def test_a_database_is_dropped_under_an_open_transaction(mysql):
    with mysql.database() as url:
        connection = connect(url)
        connection.query("create table held (n int)")
        connection.query("insert into held values (1)")
    with pytest.raises(pymysql.OperationalError):
        connection.commit()
    with pytest.raises(pymysql.OperationalError, match="Unknown database"):
        connect(url)
