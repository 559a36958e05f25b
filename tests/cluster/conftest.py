import pytest

from tests.support.cluster import two_nodes


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster
