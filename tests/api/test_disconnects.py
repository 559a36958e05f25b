import asyncio
import json
import socket

import psutil
import pytest

from gateway.api import streaming
from tests.support.server import wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_sequences(server, stream):
    """They take every place in the batch, and would go on for hours."""
    body = json.dumps(
        {"model": "endless", "prompt": "a", "n": 128, "max_tokens": 99_000, "ignore_eos": True, "stream": stream}
    )
    [engine] = server.engines
    idle = engine.cpu_times().user
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        wait_until(lambda: engine.cpu_times().user > idle + 0.2)
    assert server.reply("completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
    wait_until(lambda: engine.status() == psutil.STATUS_SLEEPING and engine.cpu_percent(0.2) == 0)


def test_a_stop_string_frees_its_sequence(server):
    reply = server.reply("completions", model="endless", prompt="a", max_tokens=99_000, ignore_eos=True, stop="e")
    assert reply["choices"][0]["finish_reason"] == "stop"
    wait_until(lambda: server.engines[0].cpu_percent(0.2) == 0, seconds=10)


def test_a_client_that_leaves_in_mid_body(server):
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
    assert server.reply("completions", prompt="a", max_tokens=1)
    assert "Traceback" not in server.log


def test_a_silent_stream_gets_comments(monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)

    async def exchange():
        sent, heard = [], asyncio.Event()

        async def events():
            await heard.wait()
            yield b"data: 1\n\n"

        async def send(message):
            sent.append(message["body"])
            heard.set()

        await streaming.EventStream(events()).send_body(send, asyncio.Event().wait)
        return sent

    sent = asyncio.run(exchange())
    assert (sent[0], sent[-2:]) == (b": keep-alive\n\n", [b"data: 1\n\n", b""])
