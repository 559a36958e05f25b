import argparse
import json
import os
import socket
import ssl
import subprocess
import threading
from collections import Counter

import pytest

from gateway.bench.client import Client
from gateway.bench.load import Run, measure
from gateway.bench.report import summarize
from gateway.bench.stream import BenchError, Reply, read_reply
from gateway.bench.workloads import BATCH, PREFILL, SINGLE, WARM_UP
from gateway.cli import bench


@pytest.fixture
def command(capsys, monkeypatch):
    monkeypatch.delenv("GATEWAY_API_KEY", raising=False)

    def run(*arguments):
        bench.add_arguments(parser := argparse.ArgumentParser())
        return bench.run(parser.parse_args(arguments)), *capsys.readouterr()

    return run


def test_the_four_workloads_are_counted_by_usage_and_only_shared_repeats_itself(command, mock):
    server = mock()
    status, out, err = command(server.url, "m", "--json", "--runs", "2")
    assert (status, err) == (0, "")
    keys = "workload", "clients", "requests", "prompt_tokens", "output_tokens"
    assert [tuple(map(result.get, keys)) for result in json.loads(out)["results"]] == [
        ("single", 1, 6, 6 * 32, 6 * 96),
        ("batch", 16, 32, 32 * 72, 32 * 64),
        ("prefill", 1, 6, 6 * 1008, 6),
        ("shared", 4, 24, 24 * 1024, 24 * 16),
    ]
    openings = Counter(body["messages"][0]["content"][:120] for body in server.bodies)
    assert sorted(openings.values()) == [1] * 45 + [12, 12]
    assert {(body["temperature"], body["top_p"], body["ignore_eos"]) for body in server.bodies} == {(0.7, 0.9, True)}


def test_clients_run_together_and_take_the_models_in_turn(command, mock):
    server, together = mock(), threading.Barrier(6, timeout=60)

    def answer(body):
        if body["max_tokens"] == BATCH.new_tokens:
            together.wait()
        return server.stream_of(body)

    server.answer = answer
    status, out, _ = command(server.url, "a", "b", "c", "--workloads", "batch", "--clients", "6")
    assert status == 0 and out.splitlines()[-1].split()[:2] == ["batch", "6"]
    assert Counter(body["model"] for body in server.bodies) == {"a": 3, "b": 3, "c": 3}  # one is the warm-up


@pytest.mark.parametrize("path", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
@pytest.mark.parametrize("prefix", ["", "/models/m"])
def test_a_url_may_have_v1_or_not(prefix, path):
    assert Client(f"http://127.0.0.1:1{prefix}{path}").url == f"http://127.0.0.1:1{prefix}/v1/chat/completions"


@pytest.mark.parametrize(
    "url",
    [
        *("127.0.0.1:80", "ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://[::1", "http://127.0.0.1/a b"),
        *("http://me:secret@127.0.0.1", "http://127.0.0.1/?key=secret"),
    ],
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(BenchError, match="URL") as caught:
        Client(url)
    assert "secret" not in str(caught.value)


def test_the_key_comes_only_from_the_variable_named(command, mock, monkeypatch):
    server = mock(lambda body: (401, '{"error": {"message": "no entry"}}'))
    monkeypatch.setenv("OPENAI_API_KEY", "theirs")
    assert "'no entry'. No API key was sent: set GATEWAY_API_KEY" in command(server.url, "m")[2]
    monkeypatch.setenv("GATEWAY_API_KEY", "ours\n")
    assert "Check the API key" in command(server.url, "m")[2]
    command(server.url, "m", "--key-variable", "OPENAI_API_KEY")
    assert [key for _, key, _ in server.seen] == [None, "Bearer ours", "Bearer theirs"]

    monkeypatch.setenv("GATEWAY_API_KEY", "secret\nx: y")
    for more in ([], ["--key-variable", "secret"]):
        status, _, err = command(server.url, "m", *more)
        assert status == 1 and "key" in err and "secret" not in err
    assert len(server.seen) == 3


def test_extra_fields_are_added_and_taken_out(command, mock):
    server = mock()
    command(server.url, "m", "--workloads", "single", "--extra", '{"top_k": 40, "ignore_eos": null}')
    assert {(body["top_k"], "ignore_eos" in body) for body in server.bodies} == {(40, False)}


@pytest.mark.parametrize("flags", ["--runs 0", "--clients x", "--workloads fast", "--extra []", "--timeout -1"])
def test_a_bad_option_is_named(command, mock, capsys, flags):
    with pytest.raises(SystemExit):
        command(mock().url, "m", *flags.split())
    assert f"argument {flags.split()[0]}: must be" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("status", "text", "said"),
    [
        (404, "<p>\x1b[2Jgone\n</p>", "Check the model's name and the URL"),
        (308, "", "Check the model's name and the URL"),
        (400, '{"error": "what is ignore_eos?"}', "--extra"),
        (200, "<html>", "not a stream"),
        (200, 'data: {"choices": [{"delta": {"content": "a"}}]}', "no usage"),
        (200, 'data: {"error": {"message": "out of memory"}}\n\n', "middle of a reply: 'out of memory'"),
        (200, "data: {\n\n", "not in OpenAI's format"),
        (200, 'data: {"choices": [{"finish_reason": "stop"}], "usage": {"a": 1}}\n\n', "not in OpenAI's format"),
    ],
)
def test_a_bad_reply_ends_in_one_clear_line(command, mock, status, text, said):
    code, out, err = command(mock(lambda body: (status, text)).url, "m")
    assert (code, out) == (1, "") and said in err and err.removesuffix("\n").isprintable()


def test_a_dead_server_and_a_silent_one(command):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        assert "Check that the server runs" in command(url, "m")[2]
        held.listen()
        with pytest.raises(BenchError, match="silent"):
            measure(Client(url, timeout=0.05), ["m"], WARM_UP)


def test_replies_that_end_early_are_reported(command, mock):
    server = mock()
    server.answer = lambda body: server.stream_of(body, tokens=5)
    _, out, err = command(server.url, "m", "--workloads", "single", "--json")
    assert json.loads(out)["results"][0]["output_tokens"] == 15
    assert "3 of 3 replies did not have the 96 tokens" in err


@pytest.mark.extended
def test_https_checks_the_certificate(command, mock, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    server = mock(tls=tls)
    assert "isn't trusted" in command(server.url, "m")[2] and not server.seen
    monkeypatch.setenv("SSL_CERT_FILE", os.fspath(certificate))
    assert command(server.url, "m", "--workloads", "single")[0] == 0


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_times_are_those_of_tokens_however_the_stream_is_cut(size):
    lines = [
        ': ping\r\n\r\ndata: {"choices": [{"delta": {"role": "assistant", "content": ""}}]}',
        'data:{"choices": [{"delta": {"reasoning_content": "é"}}], "usage": null}',
        'data: {"choices": [{"delta": {"content": "four tokens at once"}}]}',
        'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 5}}',
        "data: [DONE]",
    ]
    parts = [f"{line}\r\n\r\n".encode() for line in lines]
    recording = [(at, part[i : i + size]) for at, part in enumerate(parts) for i in range(0, len(part), size)]
    reply = read_reply(recording)
    assert reply == Reply(1, 2, 9, 0, 5) and reply.per_token_s == 0.25


def test_rates_are_medians_and_percentiles_pool_the_runs():
    replies = [Reply(first, first + 95 * 0.02, 10, 0, 96) for first in (0.1, 0.2, 0.3)]
    runs = [Run(SINGLE, [reply], seconds) for reply, seconds in zip(replies, (1, 2, 12), strict=True)]
    summary = summarize("single", runs)
    assert (summary.output_tok_s, summary.prompt_tok_s) == (48, 5)
    assert summary.first_token_ms == {"p50": 200, "p90": 280, "p99": 298}
    assert summary.per_token_ms == {"p50": 20, "p90": 20, "p99": 20}
    prefill = Run(PREFILL, [Reply(1, 1, 1000, 0, 1)], 2)
    assert prefill.rate == 500 and summarize("prefill", [prefill]).per_token_ms is None
