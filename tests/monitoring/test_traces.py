"""Traces, as a receiver of OTLP over HTTP decodes them from the official exporter."""

import os
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

import turnmill
from tests.console import desk
from tests.servers import until
from turnmill import Agent, Pipeline, telemetry, tool
from turnmill.simulator import Fault, call

SUBMITTER = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.bodies, self.refused, self.status = [], 0, 200

    def traces(self):
        """Each trace's spans by their ids, in order of their starts."""
        found = defaultdict(dict)
        requests = map(ExportTraceServiceRequest.FromString, self.bodies)
        scopes = [s for r in requests for group in r.resource_spans for s in group.scope_spans]
        spans = [span for scope in scopes for span in scope.spans]
        for span in sorted(spans, key=lambda each: each.start_time_unix_nano):
            found[span.trace_id][span.span_id] = span
        return list(found.values())


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
        body, status = self.rfile.read(int(self.headers["Content-Length"])), self.server.status
        if status == 200:
            self.server.bodies.append(body)
        self.server.refused += status != 200
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        os.environ["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


@pytest.fixture
def application(receiver, monkeypatch):
    """Installs a program's own provider, for this test alone."""

    def install():
        provider = TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(telemetry.new_exporter()))
        monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
        return provider.get_tracer("shop")

    return install


def outline(spans, parent=b""):
    below = [span for span in spans.values() if span.parent_span_id == parent]
    return [part for s in below for part in (s.name, outline(spans, s.span_id)) if part]


def attributes(span):
    values = {each.key: each.value for each in span.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


def named(spans, name):
    return [span for span in spans.values() if span.name.startswith(name)]


AGENT = """
import pathlib, threading
from opentelemetry import trace
from turnmill import Agent, tool

@tool(read_only=True)
def look_up(customer: str) -> str:
    "Look up."
    if not pathlib.Path("began").exists():
        pathlib.Path("began").touch()
        threading.Event().wait()
    with trace.get_tracer("shop").start_as_current_span("query"):
        return "private result"

@tool(approval=True, subprocess=True)
def refund() -> str:
    "Refund."
    with trace.get_tracer("shop").start_as_current_span("payment"):
        return "paid"

agent = Agent("desk", model="anthropic:claude-haiku-4-5", tools=[look_up, refund])
"""


def test_a_row_is_one_whole_trace_across_workers_a_kill_and_an_approval(stage, receiver):
    stage.use_fleet()
    turns = [call("look_up", customer="private name"), call("refund"), "private answer"]
    stage.simulate(lambda conversation: turns[conversation.turn])
    stage.write("agent.py", AGENT)
    stage.shorten_lease()
    first = stage.worker()
    os.environ["TRACEPARENT"] = SUBMITTER
    stage.cli("submit", "agent.py", stage.rows(["private prompt"]))
    del os.environ["TRACEPARENT"]
    until(Path("began").exists)
    first.kill_all()

    second, batch = stage.worker(), turnmill.find("desk-rows")
    until(batch.approvals)
    batch.approve(batch.approvals()[0].id)
    batch.wait()
    second.terminate()
    assert second.wait() == 0

    [spans] = receiver.traces()
    chat = "chat claude-haiku-4-5"
    steps = [
        chat,
        "execute_tool look_up",
        ["query"],
        chat,
        "execute_tool refund",
        ["payment"],
        chat,
    ]
    assert outline(spans) == ["invoke_agent desk", steps]
    assert len(spans) == 8
    [root], result = named(spans, "invoke_agent"), batch.result(1)
    assert [f"00-{k.trace_id.hex()}-{k.span_id.hex()}-01" for k in root.links] == [SUBMITTER]
    assert [[event.name for event in span.events] for span in named(spans, "execute_tool")] == [
        ["turnmill.attempt.lost"],
        ["turnmill.hold.approved"],
    ]
    for name, whole in [
        ("turnmill.cost_usd", result.cost_usd),
        ("gen_ai.usage.input_tokens", result.input_tokens),
    ]:
        parts = sum(attributes(span)[name] for span in named(spans, "chat"))
        assert attributes(root)[name] == whole == pytest.approx(parts) != 0
    assert not any(b"private" in body for body in receiver.bodies)


def test_traces_wait_for_a_receiver_that_is_down_and_for_another_worker(
    stage, receiver, application
):
    application()
    stage.simulate("Done.")
    receiver.status = 401
    assert turnmill.run(Agent("a"), ["first"]).result(1).status == "succeeded"
    assert receiver.refused
    receiver.status = 200
    turnmill.run(Agent("b"), ["second"])
    assert [outline(spans)[0] for spans in receiver.traces()] == [
        "invoke_agent a",
        "invoke_agent b",
    ]


def test_sampling_keeps_or_drops_a_row_whole_with_its_tools_spans(stage, receiver, application):
    os.environ |= {
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.5",
    }
    tracer = application()

    @tool(read_only=True)
    async def fetch() -> str:
        """Fetch."""
        with tracer.start_as_current_span("GET"):
            return "ok"

    stage.simulate(lambda conversation: "Done." if conversation.turn else call("fetch"))
    turnmill.run(Agent("a", tools=[fetch]), map(str, range(40)))
    assert 3 < len(receiver.traces()) < 37
    assert {len(spans) for spans in receiver.traces()} == {5}


def test_a_team_a_failure_and_its_retry_share_a_trace(stage, receiver, application):
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "true"
    tracer, replies = application(), ["A draft.", Fault.invalid("No."), "The end."]
    stage.simulate(lambda conversation: replies.pop(0))
    model = "openai:gpt-5-mini"
    team = Pipeline("press", stages=[Agent("writer", model=model), Agent("editor", model=model)])
    with tracer.start_as_current_span("view") as view:
        batch = turnmill.run(team, ["Write."])
    batch.retry()
    batch.wait()

    _, spans = receiver.traces()
    writer, editor = (
        ["invoke_agent " + name, ["chat gpt-5-mini"]] for name in ("writer", "editor")
    )
    assert outline(spans) == [
        "invoke_agent press",
        [*writer, *editor, "invoke_agent press", editor],
    ]
    failed, retried = named(spans, "invoke_agent press")
    assert (failed.status.code, retried.status.code) == (failed.status.STATUS_CODE_ERROR, 0)
    assert int.from_bytes(failed.links[0].span_id) == view.get_span_context().span_id
    assert "Write." in attributes(retried)["gen_ai.input.messages"]
    assert "The end." in attributes(retried)["gen_ai.output.messages"]


@pytest.mark.parametrize("off", [{"OTEL_SDK_DISABLED": "true"}, {"OTEL_TRACES_EXPORTER": "none"}])
def test_nothing_is_kept_or_sent_while_tracing_is_off(stage, receiver, application, off):
    application()
    stage.simulate("Done.")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(*next(iter(off.items())))
        patch.setattr(trace, "_TRACER_PROVIDER", None)
        turnmill.run(Agent("a"), ["first"])
    turnmill.run(Agent("b"), ["second"])
    assert [outline(spans)[0] for spans in receiver.traces()] == ["invoke_agent b"]


def test_a_row_links_to_the_request_that_submitted_it(stage, receiver, application):
    application()
    stage.simulate("Done.")
    with desk.serving(Agent("a")) as console:
        body, headers = {"agent": "a", "rows": ["Go."]}, {"traceparent": SUBMITTER}
        console.api.post("/api/batches", json=body, headers=headers).raise_for_status()
        until(receiver.traces)
    [spans] = receiver.traces()
    assert named(spans, "invoke_agent")[0].links[0].span_id.hex() in SUBMITTER
