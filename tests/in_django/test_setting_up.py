"""The settings, and `manage.py nexjob`."""

import secrets
from urllib.parse import urlsplit

import pytest

from tests.servers.waiting import wait_until
from tests.support import counts


@pytest.fixture
def on_sqlite(site, tmp_path):
    return site.use(f"sqlite:///{tmp_path}/site.db")


def test_the_store_has_the_databases_options_and_role(postgres, postgres_url, site):
    role = f"owner {secrets.token_hex(4)}"
    options = {"assume_role": role, "application_name": "a&b=c", "sslmode": "disable", "isolation_level": 3}
    site.use(postgres_url, OPTIONS=options | {"server_side_binding": True, "options": "-c search_path=books"})
    site.set("TIME_ZONE = 'Asia/Tokyo'; USE_TZ = False")
    postgres.execute(f'create role "{role}"')
    postgres.execute(f'alter database {postgres_url.rpartition("/")[2]} owner to "{role}"')
    output = site.run(
        """
        from django.core.management import call_command
        connection.cursor().execute("create schema books")
        call_command("migrate", run_syncdb=True, verbosity=0)
        with transaction.atomic():
            act.enqueue("reads")
        call_command("nexjob", "worker", "--drain")
        call_command("nexjob", "worker", "--drain")
        app.store.info()
        with connection.cursor() as cursor:
            cursor.execute("select count(*) from shop_entry")
            print(cursor.fetchall())
        import psycopg
        with psycopg.connect(app.opener.url) as own:
            print(own.execute("select current_user, current_setting('application_name')").fetchall())
        """
    )
    assert f"[(3,)]\n[('{role}', 'a&b=c')]" in output
    owner = "select nspowner::regrole::text from pg_namespace where nspname = 'nexjob_store'"
    assert site.sql(owner) == [(f'"{role}"',)]


def test_a_role_keeps_the_options_of_the_environment(postgres, postgres_url, site):
    postgres.execute(f"create role {(role := f'role_{secrets.token_hex(4)}')}")
    site.use(postgres_url, OPTIONS={"assume_role": role}).project.environment["PGOPTIONS"] = "-c work_mem=5MB"
    source = """
        import psycopg
        with psycopg.connect(app.opener.find_url()) as own:
            print(*own.execute("select current_user, current_setting('work_mem')").fetchone())
    """
    assert site.run(source) == f"{role} 5MB\n"


def test_on_mysql_the_store_reads_an_option_file_and_a_job_runs_the_init_command(mysql_url, site, tmp_path):
    login = urlsplit(mysql_url)
    (tmp_path / "my.cnf").write_text(f'[client]\nuser = {login.username}\npassword = "{login.password}"\n')
    options = {"read_default_file": f"{tmp_path}/my.cnf", "init_command": "set @a = 'x;y'; set @b = 2"}
    source = """
        @app.job
        def show():
            join_job_transaction()
            with connection.cursor() as cursor:
                cursor.execute("select @a, @b")
                print("found", cursor.fetchone())

        with app.running():
            show.enqueue().wait()
    """
    assert "found ('x;y', 2)" in site.use(mysql_url, USER="", PASSWORD="", OPTIONS=options).run(source)


def test_mysqls_addresses_and_tls_options_reach_the_stores_url(site):
    cases = {
        "127.0.0.1:3306/shop": {},
        "[::1]:7/shop": {"host": "::1", "port": 7},
        "localhost:3306/shop?unix_socket=%2Frun%2Fmy": {"host": "", "unix_socket": "/run/my"},
        "127.0.0.1:3306/shop?ssl_ca=a&ssl_mode=verify_identity": {"ssl": {"ca": "a"}},
        "127.0.0.1:3306/shop?ssl_ca=b&ssl_mode=verify_ca": {"ssl": {"ca": "b"}, "ssl_mode": "VERIFY_CA"},
        "127.0.0.1:3306/shop?ssl_ca=c&ssl_mode=verify_ca": {"ssl_ca": "c", "ssl_verify_identity": False},
        "127.0.0.1:3306/shop?ssl_mode=required": {"ssl": {"cipher": "HIGH"}},
    }
    source = f"""
        for connection.settings_dict["OPTIONS"] in {list(cases.values())}:
            print(app.opener.find_url())  # it does not connect
    """
    urls = site.use("mysql://ann:x@127.0.0.1/shop", PASSWORD="p@/?%").run(source).split()
    assert urls == [f"mysql://ann:p%40%2F%3F%25@{rest}" for rest in cases]


def test_another_store_takes_a_call_once_its_transaction_has_committed(on_sqlite, tmp_path, make_app):
    on_sqlite.set(f"NEXJOB['STORE'] = 'sqlite:///{tmp_path}/other.db'")
    output = on_sqlite.run(
        """
        with transaction.atomic():
            plain.enqueue("committed")
            act.enqueue("returns")
            assert app.store.job_counts("shop") == []
        with transaction.atomic():
            plain.enqueue("undone")
            transaction.set_rollback(True)
        call_command("nexjob", "worker", "--drain")
        """,
        migrate=True,
    )
    assert on_sqlite.entries() == ["committed"]
    assert counts(make_app(f"sqlite:///{tmp_path}/other.db")) == {"succeeded": 1, "failed": 1}
    assert "the store is not in Django's database" in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("DATABASES['default']['ENGINE'] = 'django.db.backends.dummy'", "is django.db.backends.dummy. Set"),
        ("DATABASES['default']['NAME'] = ':memory:'", "a file that a worker can open"),
        ("NEXJOB['STOER'] = ''", "Did you mean 'STORE'?"),
        ("NEXJOB['DATABASE'] = 'jobs'", "'jobs', which is not in DATABASES"),
        ("TASKS['default']['OPTIONS'] = {'retries': 3}", "has no option 'retries'"),
    ],
)
def test_a_bad_setting_is_named(on_sqlite, setting, message):
    on_sqlite.set(setting)
    assert message in on_sqlite.manage("nexjob", "status", status=1)


def test_commands_and_child_processes_find_the_project(on_sqlite):
    on_sqlite.set("del DATABASES['default']['OPTIONS']['transaction_mode']")
    on_sqlite.set("NEXJOB['OPTIONS']['lifespan'] = 'shop.life.span'")
    (on_sqlite.folder / "shop/life.py").write_text(
        "import os\nimport shop.models\ndef span():\n    os.environ['WORKER'] = str(os.getpid())\n    yield"
    )
    del on_sqlite.project.environment["DJANGO_SETTINGS_MODULE"]
    assert "nexjob.W001" in on_sqlite.manage("migrate", "--run-syncdb")
    on_sqlite.manage("shell", "-c", "from shop.jobs import *; in_a_child.enqueue()")
    assert "in_a_child" in on_sqlite.manage("nexjob", "jobs", "show", "1", "--settings=settings")

    worker = on_sqlite.start_worker("--processes=2")
    wait_until(lambda: on_sqlite.entries() == ["child True 1"])
    assert worker.stop() == 0
