from .celery import app
from .models import Ticket


@app.task
def save_answer(ticket: int, answer: str) -> None:
    """A notice may come twice, and so may this. It does no harm."""
    Ticket.objects.filter(id=ticket).update(answer=answer)
