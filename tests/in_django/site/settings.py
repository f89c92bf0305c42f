import json
import os
from importlib.util import find_spec

SECRET_KEY = "for tests"
ROOT_URLCONF = "shop.urls"
INSTALLED_APPS = ["shop", "nexjob_core.django"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
if DATABASES["default"]["ENGINE"].endswith("mysql") and not find_spec("MySQLdb"):
    import pymysql

    pymysql.install_as_MySQLdb()
NEXJOB = {"NAME": "shop", "OPTIONS": {"heartbeat_interval": 0.2, "heartbeat_timeout": 2}}
TASKS = {
    "default": {"BACKEND": "nexjob_core.django.tasks.NexJobBackend", "QUEUES": ["default", "letters"]},
}
