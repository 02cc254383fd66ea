import anthropic
import pytest
from anthropic.types import Message

from turnmill.simulator import Turn, call

ADD = {"name": "add", "description": "Add.", "input_schema": {"type": "object"}}
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 2}
MARK = {"cache_control": {"type": "ephemeral"}}
HELLO = {"role": "user", "content": "Hello"}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def use(name):
    return {"type": "tool_use", "id": name, "name": "add", "input": {}}


def result(name, content="3", **fields):
    return {"type": "tool_result", "tool_use_id": name, "content": content, **fields}


def test_a_script_sees_the_conversation_and_its_tool_results(serve):
    seen = []

    def script(conversation):
        seen.append(conversation)
        return {"sum": 3} if conversation.turn else [call("add", a=1), call("add", name="x")]

    api = serve(script)
    schema = {"type": "object", "additionalProperties": False}
    fields = {
        "tools": [ADD],
        "system": "Be exact.",
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    }
    first = api.ask(**fields)
    assert first.stop_reason == "tool_use"
    assert [block.input for block in first.content] == [{"a": 1}, {"name": "x"}]

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    one, two = (block.id for block in first.content)
    results = user(result(one, [text("3"), image]), result(two, "no", is_error=True), text("Next"))
    second = api.ask([HELLO, assistant(*first.content), results], **fields)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", '{"sum":3}')

    last = seen[1]
    assert (last.prompt, last.last, last.system) == ("Hello", "Next", "Be exact.")
    assert (last.tools, last.output_schema) == (["add"], schema)
    assert [(r.name, r.text, r.is_error, r.media) for r in last.results] == [
        ("add", "3", False, [image]),
        ("add", "no", True, []),
    ]
    assert [(r.prompt, r.turn, r.status) for r in api.sim.requests] == [
        ("Hello", 0, 200),
        ("Hello", 1, 200),
    ]


def test_a_stream_adds_up_to_the_plain_reply(serve):
    turn = Turn("Adding déjà vu " * 9, [call("add", a=[1, 2])], "Hmm.", searches=["sums"])
    api = serve([turn])
    request = api.request(tools=[ADD, SEARCH])
    plain = api.anthropic.messages.create(**request)
    with api.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()

    Message.model_validate(plain.to_dict())
    for message in (plain, streamed):
        thinking, search, found, said, used = message.content
        assert (thinking.thinking, said.text, used.input) == ("Hmm.", turn.text, {"a": [1, 2]})
        assert (search.input, found.tool_use_id) == ({"query": "sums"}, search.id)
        assert thinking.signature == plain.content[0].signature
    assert (streamed.usage, streamed.stop_reason) == (plain.usage, "tool_use")


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"messages": [HELLO, assistant(use("a")), user(text("x"))]}, "without `tool_result`"),
        ({"messages": [HELLO, assistant(use("a"))]}, "without `tool_result`"),
        ({"messages": [HELLO, assistant(use("a"), use("b")), user(result("a"))]}, "after: b"),
        ({"messages": [HELLO, assistant(use("a")), user(text("x"), result("a"))]}, "after: a"),
        ({"messages": [user(result("a"))]}, "unexpected `tool_use_id`"),
        ({"messages": [HELLO, assistant(use("a")), user(result("a"), result("a"))]}, "unexpected"),
        ({"messages": [HELLO, assistant(use("a"), use("a")), user(result("a"))]}, "unique"),
        ({"messages": [HELLO, assistant(use("a")), user(result("a", [text("")]))]}, "whitespace"),
        ({"messages": [user(use("a"))]}, "only be in `assistant`"),
        ({"messages": " \n"}, "non-whitespace"),
        ({"messages": [user()]}, "non-empty"),
        ({"messages": []}, "at least one"),
        ({"messages": [user({"type": "text"})]}, "text: Field required"),
        ({"messages": [7]}, "wrong type"),
        ({"messages": [HELLO, assistant(text("Sure"))]}, "prefill"),
        ({"messages": [user(*[text("x") | MARK] * 5)]}, "Found 5"),
        ({"messages": [user(*[text("x") | MARK] * 4, text("y"))], **MARK}, "Found 5"),
        ({"messages": "x" * 4004}, "prompt is too long: 1001 tokens > 1000"),
        ({"tools": [ADD, ADD]}, "must be unique"),
        ({"tools": [ADD | {"name": "a.b"}]}, "should match pattern"),
        ({"tools": [ADD], "tool_choice": {"type": "any"}}, "not supported"),
        ({"extra_body": {"temperature": 0}}, "temperature"),
    ],
)
def test_what_the_real_api_refuses_is_refused(serve, fields, complaint):
    api = serve(context_window=1000)
    with pytest.raises(anthropic.BadRequestError, match=complaint) as caught:
        api.ask(**fields)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert (api.sim.stats.invalid, api.sim.stats.bill) == (1, 0)


@pytest.mark.parametrize(
    ("content", "status"),
    [(b'"\\ud800"', 400), (b"[" * 100_000, 400), (b'"' + b"x" * 32_000_000 + b'"', 413)],
    ids=["lone surrogate", "deep nesting", "over 32 MB"],
)
def test_a_body_that_cannot_be_read_is_refused(serve, content, status):
    body = b'{"model":"m","max_tokens":9,"messages":[{"role":"user","content":%b}]}' % content
    with pytest.raises(anthropic.APIStatusError) as caught:
        serve().anthropic.post("/v1/messages", content=body, cast_to=object)
    assert caught.value.status_code == status


def test_a_signature_binds_everything_before_it_but_cache_markers(serve):
    api = serve([call("add"), "3"], thinking=True)
    thinking, used = api.ask(system="Add.", tools=[ADD]).content

    def resend(system="Add.", tools=(ADD,), first=HELLO, thought=thinking):
        history = [first, assistant(thought, used), user(result(used.id))]
        return api.ask(history, system=system, tools=tools)

    marked = resend([text("Add.") | MARK], [ADD | MARK], user(text("Hello") | MARK))
    assert marked.content[1].text == "3"
    for edit in (
        {"system": "Subtract."},
        {"tools": []},
        {"first": user(text("Hi"))},
        {"thought": thinking.model_copy(update={"thinking": "Other."})},
    ):
        with pytest.raises(anthropic.BadRequestError, match="Invalid `signature`"):
            resend(**edit)


def test_max_tokens_cuts_text_and_tool_calls(serve):
    api = serve("x" * 400)
    reply = api.ask(max_tokens=10)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("max_tokens", 10)
    assert reply.content[0].text == "x" * 40

    api.sim.script = [call("add", a=1, note="y" * 400)]
    assert api.ask(max_tokens=10).content[0].input == {}
    with api.anthropic.messages.stream(**api.request(max_tokens=10)) as stream:
        cut = stream.get_final_message()
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {"a": 1})


def test_a_reply_stops_at_the_end_of_the_context_window(serve):
    reply = serve("x" * 400, context_window=50).ask("y" * 160)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 10)


def test_tool_choice_none_gets_text_instead_of_calls(serve):
    reply = serve([call("add")]).ask(tools=[ADD], tool_choice={"type": "none"})
    assert (reply.stop_reason, [block.type for block in reply.content]) == ("end_turn", ["text"])


def test_a_paused_turn_can_be_sent_back(serve):
    api = serve([Turn("Looking.", stop_reason="pause_turn"), "Found."], thinking=True)
    paused = api.ask(tools=[SEARCH])
    assert paused.stop_reason == "pause_turn"
    assert api.ask([HELLO, assistant(*paused.content)], tools=[SEARCH]).content[1].text == "Found."


def test_searches_beyond_max_uses_fail_and_are_not_billed(serve):
    api = serve(Turn("Done.", searches=["a", "b", "c"]))
    reply = api.ask(tools=[SEARCH])
    assert reply.usage.server_tool_use.web_search_requests == 2
    assert reply.content[5].content.error_code == "max_uses_exceeded"
    assert 0.02 < api.sim.stats.bill < 0.03


def test_models_are_described_and_unknown_ones_refused(serve):
    api = serve(models=["claude-sonnet-5-6", "gpt-5"], context_window=5000)
    assert api.anthropic.models.retrieve("claude-sonnet-5-6").max_input_tokens == 5000
    assert api.anthropic.models.retrieve("claude-sonnet-4-20250514").lifecycle == "retired"
    assert api.openai.models.retrieve("gpt-5").object == "model"
    with pytest.raises(anthropic.NotFoundError, match="model: other"):
        api.anthropic.models.retrieve("other")
    with pytest.raises(anthropic.NotFoundError, match="model: other"):
        api.ask(model="other")
