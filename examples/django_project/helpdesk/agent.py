from turnmill import Agent, tool

from .models import Ticket


@tool(read_only=True)
def count_tickets(customer: str) -> int:
    """How many tickets a customer has opened."""
    return Ticket.objects.filter(customer=customer).count()


agent = Agent(name="helpdesk", prompt="{customer} asks: {question}", tools=[count_tickets])
