"""The project's own Celery app. It shares Redis with turnmill, and nothing else."""

import os

from celery import Celery

app = Celery("helpdesk", broker=os.environ["TURNMILL_BROKER_URL"], include=["helpdesk.tasks"])
