import itertools
import json

import httpx
import pytest

from tests.support.keys import bearer, create_key
from tests.support.server import serving

QUEUE = 200


@pytest.fixture(scope="session")
def state(tmp_path_factory):
    return tmp_path_factory.mktemp("state")


@pytest.fixture(scope="session")
def server(zoo, base, state, tmp_path_factory):
    """With keys. `secret` is the default model, also called `hush`; `tuned` is its adapter. `http` is an admin's."""
    folder = tmp_path_factory.mktemp("adapters")
    (folder / "secret.toml").write_text(f'model = {json.dumps(str(base))}\ndefault = true\naliases = ["hush"]')
    flags = "--max-queue", QUEUE, "--send-timeout", 2, "--log-format", "json", "--threads", 1, "--state", state
    with serving(f"tuned={zoo.adapter(base)}", "--adapters", folder, *flags, GATEWAY_API_KEY="root-key") as running:
        running.http.headers.update(bearer("root-key"))
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def caller(server, state):
    """Makes a key, and returns a client that has it. The client's `name` is the key's."""
    names, clients = (f"key{index}" for index in itertools.count()), []

    def caller(**terms):
        secret = create_key(state, name := next(names), **terms)
        clients.append(
            client := httpx.Client(base_url=server.url, headers=bearer(secret), timeout=120, trust_env=False)
        )
        client.name, client.secret = name, secret
        return client

    yield caller
    for client in clients:
        client.close()
