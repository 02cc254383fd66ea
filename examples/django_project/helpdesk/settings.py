import os

SECRET_KEY = "for this example only"
ALLOWED_HOSTS = ["127.0.0.1"]
ROOT_URLCONF = "helpdesk.views"
INSTALLED_APPS = ["helpdesk"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "helpdesk.db"}}
WEBHOOK_SECRET = os.environ["TURNMILL_WEBHOOK_SECRET"]
