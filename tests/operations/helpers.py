import json
import socket

from prometheus_client.parser import text_string_to_metric_families

ENDLESS = {"model": "secret", "prompt": "a", "max_tokens": 99_000, "ignore_eos": True, "stream": True}


def complete(client, **fields):
    return client.post("/v1/completions", json={"model": "secret", "prompt": "a b", "max_tokens": 2} | fields)


def unread(server, secret, **fields):
    """A socket on which a request for hours of text has been sent."""
    body = json.dumps(ENDLESS | fields)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {secret}\r\n"
    client = socket.create_connection((server.http.base_url.host, server.http.base_url.port))
    client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
    return client


def samples(server, name, **labels):
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    found = (sample for family in families for sample in family.samples)
    return [sample for sample in found if sample.name == name and labels.items() <= sample.labels.items()]


def metric(server, name, **labels):
    return sum(sample.value for sample in samples(server, name, **labels))


def is_idle(server):
    gauges = "vllm:num_requests_waiting", "vllm:num_requests_running", "vllm:kv_cache_usage_perc"
    return not any(metric(server, name) for name in gauges)


def logged(server, **fields):
    lines = (json.loads(line) for line in server.log.split("\n")[:-1] if line.startswith("{"))
    return [line for line in lines if fields.items() <= line.items()]
