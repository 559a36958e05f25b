"""A server without keys, and how it gets its first. These have no model, so they start quickly."""

import re

import pytest

from tests.support.keys import bearer, create_key
from tests.support.server import run, serving


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--allowed-host", "LLM.example.com:8443", "--cors-origin", "https://app.example.com/,http://localhost:3000"
    with serving("--adapters", tmp_path_factory.mktemp("none"), *flags) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(
            ({"host": host}, 200)
            for host in ("localhost:1", "[::1]:8000", "127.0.0.2", "a.localhost", "llm.example.com")
        ),
        *(
            ({"host": host}, 403)
            for host in ("evil.test", "localhost.evil.test", "127.0.0.1.evil.test", "[", "10.0.0.1")
        ),
        ({"host": "localhost:8000", "origin": "http://localhost:8000"}, 200),
        ({"host": "evil.test:8000", "origin": "http://evil.test:8000"}, 403),
        *(({"origin": origin}, 200) for origin in ("https://app.example.com", "https://llm.example.com")),
        *(
            ({"origin": origin}, 403)
            for origin in ("null", "http://localhost:3001", "https://app.example.com.evil.test")
        ),
    ],
)
def test_a_foreign_page_is_refused(server, headers, status):
    assert {server.http.get(path, headers=headers).status_code for path in ("/v1/models", "/", "/health")} == {status}
    refusal = server.http.post("/v1/completions", content='{"prompt": "a"}', headers=headers)
    assert bool(re.search("--allowed-host|--cors-origin", refusal.text)) == (status == 403)


def test_cors_is_for_the_named_origins_and_covers_errors(server):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    for origin, allowed in (("http://localhost:3000", "http://localhost:3000"), ("https://evil.test", None)):
        preflight = server.http.options("/models/any/v1/chat/completions", headers=asks | {"origin": origin})
        error = server.http.post("/v1/chat/completions", json={}, headers={"origin": origin})
        assert [reply.headers.get("access-control-allow-origin") for reply in (preflight, error)] == [allowed] * 2
        assert not allowed or "retry-after" in error.headers["access-control-expose-headers"]


def test_a_path_cannot_forge_a_line_in_the_log(server):
    server.http.get("/x%0Astatus=200%20key=root?prompt=private")
    server.http.get("/health")
    [line] = [line for line in server.log.splitlines() if "key=root" in line]
    assert re.fullmatch(r'\S+Z id=req_\w+ method=GET path="/x\\nstatus=200 key=root" status=404 ms=\d+', line)


def test_the_first_key_closes_it_for_good(tmp_path):
    arguments = "--adapters", tmp_path, "--state", (state := tmp_path / ".state")
    with serving(*arguments) as server:
        assert (
            "access-control-allow-origin"
            not in server.http.options("/v1/models", headers={"origin": "http://a"}).headers
        )
        assert server.http.post("/admin/keys", json={"name": "mine"}).status_code == 403
        key = bearer(create_key(state, "only"))
        assert server.http.get("/v1/models").status_code == 401
        assert server.http.get("/v1/models", headers=key | {"host": "any.example.com"}).status_code == 200
        run("keys", "revoke", "only", "--state", state).check_returncode()
        assert [server.http.get("/v1/models", headers=headers).status_code for headers in (key, {})] == [401, 401]
    with serving(*arguments, "--no-auth") as server:
        assert server.http.get("/v1/models").status_code == 401
        assert "in spite of --no-auth" in server.log


def test_a_database_that_may_hold_keys_and_cannot_be_read_stops_the_start(tmp_path):
    create_key(tmp_path, "one")
    with (tmp_path / "gateway.db").open("r+b") as file:
        file.write(b"not SQLite")
    result = run("serve", "--adapters", tmp_path, "--port", 0, "--state", tmp_path)
    assert (result.returncode, "gateway.db" in result.stderr, "Traceback" in result.stderr) == (1, True, False)
