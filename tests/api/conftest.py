import json

import pytest

from tests.support.models import edit_json
from tests.support.server import serving


@pytest.fixture(scope="session")
def base(zoo):
    folder = zoo.copy(zoo.model("llama"))
    edit_json(folder / "config.json", max_position_embeddings=100_000)
    return folder


@pytest.fixture(scope="session")
def adapter(zoo, base):
    return zoo.adapter(base)


@pytest.fixture(scope="package")
def server(base, adapter, tmp_path_factory):
    """`tiny` is the base, `endless` the same with a long context, and `tuned` and `team/set` its adapter."""
    folder = tmp_path_factory.mktemp("adapters")
    (folder / "tiny.toml").write_text(f"model = {json.dumps(str(base))}\ncontext_length = 200\ndefault = true")
    (folder / "set.toml").write_text(
        f'adapter = {json.dumps(str(adapter))}\naliases = ["team/set"]\nsystem = "Count."\n'
        "[defaults]\nmax_tokens = 5\ntemperature = 0"
    )
    with serving(f"tuned={adapter}", f"endless={base}", "--adapters", folder, "--dtype", "float32") as running:
        yield running
        assert "Traceback" not in running.log
