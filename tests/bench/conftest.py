import importlib
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest


def stream_of(body, tokens=None):
    """As a server that sends all the tokens in two chunks, and takes a word for a token."""
    usage = {"prompt_tokens": len(body["messages"][0]["content"].split())}
    usage["completion_tokens"] = tokens or body["max_tokens"]
    chunks = [{"choices": [{"delta": {"content": "many tokens"}}]}] * 2 + [{"choices": [], "usage": usage}]
    return 200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, '{"total_slots": 2}')  # llama.cpp's /props

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path.startswith("/slots/"):
            self.server.erased.append(self.path)
            self.reply(200, "{}")
        else:
            self.server.seen.append((self.path, self.headers["authorization"], body))
            self.reply(*self.server.answer(body))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


class _Mock(ThreadingHTTPServer):
    request_queue_size = 64
    stream_of = staticmethod(stream_of)

    @property
    def bodies(self):
        return [body for *_, body in self.seen]


@pytest.fixture
def mock():
    """Starts a server whose `answer` gives the status and the text for a request's body."""
    with ExitStack() as stack:

        def start(answer=stream_of, tls=None):
            server = stack.enter_context(_Mock(("127.0.0.1", 0), _Handler))
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.answer, server.seen, server.erased = answer, [], []
            server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server

        yield start


@pytest.fixture
def script(monkeypatch):
    """Imports from benchmarks/, whose modules find each other as a script's do."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module
