"""Getting work moving again after a worker has died or a message was lost."""
