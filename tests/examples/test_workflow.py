import json
import os
from datetime import UTC, datetime

import icalendar
from aiosmtpd.controller import Controller

import turnmill
from tests.servers import free_port
from tests.tools.test_mail import Mailbox
from turnmill.agents.importer import load_agent


def test_each_step_waits_for_approval_and_a_rejection_stops_its_row(stage, example, request):
    mailbox = Mailbox()
    server = Controller(mailbox, hostname="127.0.0.1", port=free_port())
    server.start()
    request.addfinalizer(server.stop)
    os.environ["SMTP_URL"] = f"smtp://127.0.0.1:{server.port}"
    stage.simulate(example.script)
    batch = turnmill.run(load_agent(str(example.agent)), example.rows)

    [second] = [held for held in batch.approvals() if held.row == 2]
    batch.reject(second.id, reason="Not that week.")
    for sent, tool in enumerate(["send_invitation", "send_email", "update_task"]):
        batch.wait()
        [held] = batch.approvals()
        assert (held.row, held.tool, len(mailbox)) == (1, tool, sent)
        assert not (stage.folder / "tasks").exists()
        batch.approve(held.id)
    batch.wait()

    done, refused = (result.output for result in batch.results())
    assert (done.completed, done.summary) == (True, "Plan the warehouse move is scheduled.")
    assert not refused.completed
    assert "Not that week." in refused.summary
    invitation, follow_up = mailbox
    [event] = icalendar.Calendar.from_ical([*invitation.iter_parts()][1].get_content()).events
    assert event.start == datetime(2030, 3, 4, 9, tzinfo=UTC)
    assert invitation["To"] == "ada@example.com, ben@example.com"
    assert follow_up["To"] == "ada@example.com"
    [changed] = (stage.folder / "tasks").iterdir()
    assert (changed.stem, json.loads(changed.read_text())["status"]) == ("OPS-1", "scheduled")
