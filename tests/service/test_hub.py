"""Downloads, against a Hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.server import run

COMMIT = "a" * 40


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        headers, status, body = {}, 200, b""
        if "/gated/" in self.path and not self.path.startswith("/api/"):
            status, headers = 401, {"X-Error-Code": "GatedRepo"}
        elif "/absent" in self.path:
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in self.server.files]
            body = json.dumps({"id": "own/model", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            name = self.path.partition("/resolve/")[2].partition("/")[2]
            body = self.server.files[name]
            self.server.revisions.add(self.path.split("/")[4])
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()}
            self.server.asked.add(name)
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(zoo, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.needed = {path.name: path.read_bytes() for path in zoo.model("llama").iterdir()}
        extras = ["pytorch_model.bin", "consolidated.safetensors", "original/params.json", "training_args.bin"]
        server.files, server.asked = server.needed | dict.fromkeys(extras, b"?"), set()
        server.revisions = set()
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_TOKEN": "",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_what_is_needed_is_downloaded_and_it_then_serves_offline(hub):
    first = run("check", "own/model", **hub.variables)
    assert first.returncode == 0, first.stderr
    assert "downloading model.safetensors" in first.stderr
    assert hub.asked == hub.needed.keys()
    offline = run("check", "own/model", HF_HUB_OFFLINE="1", **hub.variables)
    assert (offline.returncode, offline.stdout) == (0, first.stdout)


def test_an_adapter_at_a_revision_and_in_a_subfolder(hub, zoo):
    own = {f"runs/checkpoint-5/{path.name}": path.read_bytes() for path in zoo.adapter(zoo.model("llama")).iterdir()}
    hub.files = own | {"runs/checkpoint-5/optimizer.pt": b"?"}
    assert "such as own/lora/runs/checkpoint-5." in run("check", "own/lora", **hub.variables).stderr
    result = run("check", "own/lora/runs/checkpoint-5@v2", **hub.variables)
    assert "LoRA, rank 8" in result.stdout, result.stderr
    assert hub.asked == own.keys() - {"runs/checkpoint-5/README.md"}
    assert hub.revisions == {"v2", COMMIT}


@pytest.mark.parametrize(("model", "message"), [("own/gated", "is gated. Accept"), ("own/absent", "no such model")])
def test_a_model_that_cant_be_had_gets_one_line(hub, model, message):
    result = run("serve", model, "--port", 0, **hub.variables)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert model in line
    assert message in line
    assert "HF_TOKEN" in line
