import gzip
from ipaddress import ip_address

import pytest
from aiohttp import web

from turnmill.errors import DefinitionError
from turnmill.tools import http, read_page, searxng, web_search
from turnmill.tools.toolbox.addresses import host_patterns, is_public, matches
from turnmill.tools.toolbox.pages import readable

FIRST, BOTH = ["127.0.0.1"], ["127.0.0.1", "127.0.0.2"]


async def echo(request):
    if "to" in request.query:
        return web.Response(status=307, headers={"Location": request.query["to"]})
    return web.Response(text=f"{dict(request.headers)} {await request.text()}")


@pytest.mark.parametrize(
    "address",
    """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.0.1 169.254.169.254 100.100.100.200 192.0.0.192
    168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fec0::1 fd00:ec2::254 ff0e::1 ::10.0.0.1
    ::ffff:127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1""".split(),  # noqa: SIM905
)
def test_special_addresses_are_not_public(address):
    assert not is_public(ip_address(address))


@pytest.mark.parametrize("address", ["93.184.216.34", "2606:2800::1", "64:ff9b::93.184.216.34"])
def test_ordinary_addresses_are_public(address):
    assert is_public(ip_address(address))


def test_hosts_match_whole_names():
    patterns = host_patterns("hosts", ["Example.com", "*.example.org", "bücher.example"])
    for host in ["example.com", "EXAMPLE.com.", "a.b.example.org", "xn--bcher-kva.example"]:
        assert matches(host, patterns)
    for host in ["a.example.com", "example.org", "notexample.org", "example.com.example"]:
        assert not matches(host, patterns)


@pytest.mark.parametrize(
    "options",
    [
        {"hosts": "example.com"},
        {"hosts": ["https://example.com"]},
        {"allow_private": True},
        {"allow_private": ["intranet"]},
        {"credentials": {"example.com": {"A": "b"}}},
        {"credentials": {"https://example.com": {"A": None}}},
    ],
)
def test_mistaken_rules_are_refused_when_defined(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        http(**options)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_loopback_is_refused_by_default(call, serve, host):
    url, seen = await serve(echo)
    url = url.replace("127.0.0.1", host)
    for result in [
        await call(http(), "http_get", url=url),
        await call(http(), "http_send", method="POST", url=url),
        await call(read_page(), url=url),
    ]:
        assert result.outcome == "error"
        assert "private address" in result.text
    assert not seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"allow_private": FIRST}, "private address"),
        ({"allow_private": BOTH, "hosts": FIRST}, "allowed hosts"),
    ],
)
async def test_the_rules_hold_after_a_redirect(call, serve, options, message):
    (first, _), (second, seen) = await serve(echo), await serve(echo, "127.0.0.2")
    result = await call(http(**options), "http_get", url=f"{first}/?to={second}")
    assert message in result.text
    assert not seen


async def test_credentials_go_only_to_their_origin_and_are_never_shown(call, serve):
    (first, seen_first), (second, seen_second) = await serve(echo), await serve(echo)
    tools = http(allow_private=FIRST, credentials={first: {"X-Key": "Bearer made-up-token"}})
    assert "'X-Key': '[hidden]'" in (await call(tools, "http_get", url=first)).text
    await call(tools, "http_get", url=f"{first}/?to={second}")
    assert [each.headers["X-Key"] for each in seen_first] == ["Bearer made-up-token"] * 2
    assert "X-Key" not in seen_second[0].headers


async def test_a_write_needs_approval_and_goes_to_one_url(call, serve):
    url, seen = await serve(echo)
    get, send = tools = http(allow_private=FIRST)
    assert (get.read_only, get.approval, send.read_only, send.approval) == (
        True,
        False,
        False,
        True,
    )
    result = await call(tools, "http_send", method="POST", url=url, body={"a": 1})
    assert result.text.endswith('{"a":1}')
    assert seen[0].headers["Idempotency-Key"] == call.key
    assert seen[0].content_type == "application/json"
    moved = await call(tools, "http_send", method="POST", url=f"{url}/?to=/elsewhere")
    assert moved.text.startswith("HTTP 307")
    assert len(seen) == 2


async def test_a_write_with_no_answer_is_sent_once_and_has_an_unknown_outcome(call, serve):
    async def hang_up(request):
        request.transport.close()
        return web.Response()

    url, seen = await serve(hang_up)
    result = await call(http(allow_private=FIRST), "http_send", method="DELETE", url=url)
    assert (result.outcome, len(seen)) == ("raised", 1)


async def test_other_schemes_and_unsafe_headers_are_refused(call, serve, tmp_path):
    url, seen = await serve(echo)
    for arguments in [
        {"url": tmp_path.as_uri()},
        {"url": "http://["},
        {"url": url, "headers": {"Host": "other"}},
        {"url": url, "headers": {"X-HTTP-Method-Override": "DELETE"}},
        {"url": url, "headers": {"A": "b\r\nC: d"}},
    ]:
        assert (await call(http(allow_private=FIRST), "http_get", **arguments)).outcome == "error"
    assert not seen


async def test_a_large_response_is_cut_after_decompression(call, serve):
    async def large(request):
        return web.Response(body=gzip.compress(b"a" * 2**24), headers={"Content-Encoding": "gzip"})

    url, _ = await serve(large)
    result = await call(http(allow_private=FIRST), "http_get", url=url)
    assert result.text.endswith("was cut.]")
    assert len(result.text) < 1_001_000


async def test_a_page_comes_back_as_text(call, serve):
    html = """<title>Café</title><script>x()</script><nav>Menu</nav><h2>Prices</h2><!-- no -->
    <p>See <a href="/more">the <b>full</b> list</a> now.</p><ul><li>Tea</li><li>Milk</li></ul>
    <table><tr><td>a</td><td>1</td></tr></table><pre>if x:\n  y</pre>"""

    async def page(request):
        return web.Response(text=html, content_type="text/html", charset="cp1252")

    url, _ = await serve(page)
    assert (await call(read_page(allow_private=FIRST), url=url)).text == (
        f"Café\n\n## Prices\n\nSee [the full list]({url}/more) now.\n\n- Tea\n- Milk\n\n"
        "| a | 1\n\n```\nif x:\n  y\n```"
    )


async def test_a_long_page_comes_in_parts(call, serve):
    async def page(request):
        return web.Response(text="a" * 15_000 + "end")

    url, _ = await serve(page)
    tools = read_page(allow_private=FIRST)
    assert (await call(tools, url=url)).text.endswith("use start=15000.]")
    assert (await call(tools, url=url, start=15_000)).text == "end"


@pytest.mark.parametrize("rest", ["<div>" * 50_000, "<a " * 50_000, "<a href='//['>"], ids=range(3))
def test_broken_html_is_read_as_far_as_it_goes(rest):
    assert readable(f"<p>start</p>{rest}", "http://example.com").startswith("start")


async def test_searxng_results_are_listed(call, serve):
    async def search(request):
        hits = [
            {"url": f"https://example.com/{n}", "title": f"T{n}", "content": "C"} for n in "123"
        ]
        return web.json_response({"query": request.query["q"], "results": hits, "answers": []})

    url, seen = await serve(search)
    result = await call(searxng(url, max_results=2), query="a&format=csv #1")
    assert result.text == "T1\nhttps://example.com/1\nC\n\nT2\nhttps://example.com/2\nC"
    assert seen[0].path == "/search"
    assert dict(seen[0].query) == {"q": "a&format=csv #1", "format": "json"}


async def test_searxng_without_json_says_what_to_enable(call, serve):
    async def forbid(request):
        return web.Response(status=403)

    url, _ = await serve(forbid)
    assert "search.formats" in (await call(searxng(url), query="a")).text


def test_the_providers_search_always_has_a_bound():
    (search,) = web_search(allowed_domains=["example.com"])
    assert search.definition["max_uses"] == 5
    assert search.definition["allowed_domains"] == ["example.com"]
    for options in [{"max_uses": None}, {"allowed_domains": ["a"], "blocked_domains": ["b"]}]:
        with pytest.raises(DefinitionError):
            web_search(**options)


@pytest.mark.parametrize(("status", "wait"), [(429, "7"), (503, "7"), (502, None)])
async def test_a_busy_server_makes_a_read_worth_another_try(call, serve, status, wait):
    async def busy(request):
        return web.Response(status=status, headers={"Retry-After": wait} if wait else {})

    url, _ = await serve(busy)
    for result in [
        await call(http(allow_private=FIRST), "http_get", url=url),
        await call(read_page(allow_private=FIRST), url=url),
        await call(searxng(url), query="mills"),
    ]:
        assert (result.outcome, result.retry_after) == ("error", float(wait or 0))
    sent = await call(http(allow_private=FIRST), "http_send", method="POST", url=url)
    assert (sent.outcome == "error") == sent.transient == (status == 429)


async def test_a_dropped_connection_is_transient_and_a_forbidden_address_is_not(call, serve):
    async def drop(request):
        request.transport.close()
        return web.Response()

    url, _ = await serve(drop)
    assert (await call(http(allow_private=FIRST), "http_get", url=url)).transient
    assert not (await call(http(), "http_get", url=url)).transient
