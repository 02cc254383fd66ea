"""A Django project with its own Celery app, which is deployed anew in the middle of a batch."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import httpx2

from tests.servers import free_port, until
from turnmill.simulator import Hold, call

PROJECT = Path(__file__).parents[2] / "examples/django_project/helpdesk"
ANOTHER_TOOL = '''
@tool
def close_ticket(ticket: int) -> None:
    """Close a ticket."""


agent = Agent('''


def test_a_view_submits_and_hears_of_each_row_across_a_deploy(stage):
    thinking = Hold()

    async def script(conversation):
        if conversation.turn == 1:
            return f"You have {conversation.results[0].text}."
        if "later" in conversation.prompt:
            await thinking
        return call("count_tickets", customer=conversation.prompt.split()[0])

    stage.use_fleet()
    provider = stage.simulate(script)
    shutil.copytree(PROJECT, "helpdesk")
    os.environ["DJANGO_SETTINGS_MODULE"] = "helpdesk.settings"
    os.environ["TURNMILL_WEBHOOK_SECRET"] = "whsec_c2VjcmV0IG9mIHRoaXMgdGVzdA=="
    port = free_port()
    migration = stage.spawn("migrate", "--run-syncdb", module="django")
    stage.spawn("runserver", f"127.0.0.1:{port}", "--noreload", module="django")
    alone = "--pool", "solo", "--without-mingle", "--without-gossip"
    stage.spawn("-A", "helpdesk", "worker", *alone, module="celery")
    old = stage.worker("helpdesk.agent")
    assert migration.wait() == 0

    with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web:

        def answers():
            return [ticket["answer"] for ticket in web.get("/tickets").json()["tickets"]]

        def is_up():
            with suppress(httpx2.ConnectError):
                return web.post("/notices", json={}).status_code == 401

        until(is_up)
        asked = [{"customer": "Ana", "question": when} for when in ["now"] * 3 + ["later"] * 3]
        assert web.post("/tickets", json=asked).status_code == 202
        until(lambda: answers() == ["You have 6."] * 3 + [""] * 3, interval=0.1)
        thinking.wait_for(3)

        code = Path("helpdesk/agent.py").read_text().replace("\nagent = Agent(", ANOTHER_TOOL)
        code = code.replace("[count_tickets]", "[count_tickets, close_ticket]")
        Path("helpdesk/agent.py").write_text(code.replace(".count()", ".count() * 10"))
        new = stage.worker("helpdesk.agent", ready=False)
        old.terminate()
        old.wait_for("is finishing")
        thinking.release()
        assert old.wait() == 0
        until(lambda: answers() == ["You have 6."] * 3 + ["You have 60."] * 3, interval=0.1)
    assert "Took over batch" in new.output
    assert provider.stats.calls == 12
