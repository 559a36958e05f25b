import pytest
import torch
from hypothesis import settings

from gateway.backends.quantization import bitsandbytes
from tests.support.models import Zoo
from tests.support.spec import validator

bitsandbytes()  # before the oracle imports it, which would reach for the Hub
torch.compiler.set_stance("force_eager")  # or bitsandbytes spends half a minute compiling for the odd shapes
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_FILES = (
    "tests/test_deployment",
    "tests/cluster",
    "tests/cuda",
    "tests/cli",
    "tests/service",
    "tests/operations",
    "tests/api/test_console",
    "tests/api/test_served_parity",
)


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="also run the tests on OpenAI's spec, Triton, the browser and Ray"
    )


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.nodeid.startswith(SLOW_FILES))  # first, so that the processes end together
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("extended")])
        items[:] = [item for item in items if not item.get_closest_marker("extended")]


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def base(zoo):
    return zoo.llama_with_context(100_000)


@pytest.fixture(scope="session")
def adapter(zoo, base):
    return zoo.adapter(base)


@pytest.fixture(scope="module", params=["local", pytest.param("ray", marks=pytest.mark.extended)])
def launch(request):
    """Flags that say where a server's engines run. Whatever depends on this is tested both ways."""
    return ["--ray"] if request.param == "ray" else []


@pytest.fixture(scope="session")
def validate():
    """Checks a body against a schema of OpenAI's spec, by name. For tests marked `extended`."""
    return validator()
