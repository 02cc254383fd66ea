"""The three Celery tasks. Each waits for what it needs, claims, does its work and commits."""
