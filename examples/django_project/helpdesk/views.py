import json

from django.conf import settings
from django.http import HttpResponse, JsonResponse
from django.urls import path
from standardwebhooks import Webhook, WebhookVerificationError

import turnmill

from .agent import agent
from .models import Ticket
from .tasks import save_answer


def tickets(request):
    """List the tickets, or add some and have them answered."""
    if request.method == "GET":
        return JsonResponse({"tickets": list(Ticket.objects.values())})
    new = Ticket.objects.bulk_create(Ticket(**each) for each in json.loads(request.body))
    batch = turnmill.submit(
        agent,
        [{"id": each.id, "customer": each.customer, "question": each.question} for each in new],
        key="id",
        budget=5,
        notify=request.build_absolute_uri("/notices"),
        notify_content=True,
    )
    return JsonResponse({"batch": batch.name}, status=202)


def notices(request):
    try:
        notice = Webhook(settings.WEBHOOK_SECRET).verify(request.body, request.headers)
    except WebhookVerificationError:
        return HttpResponse(status=401)
    result = notice["data"].get("result")
    if result and result["status"] == "succeeded":
        save_answer.delay(result["input"]["id"], result["output"])
    return HttpResponse(status=204)


urlpatterns = [path("tickets", tickets), path("notices", notices)]
