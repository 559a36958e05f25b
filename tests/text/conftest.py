import pytest

from gateway.text.tokenizer import Tokenizer
from tests.support.tokenizers import save_byte_level, save_sentencepiece


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return Tokenizer(save_byte_level(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="session")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_sentencepiece(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="session", params=["byte_level", "sentencepiece"])
def tokenizer(request):
    return request.getfixturevalue(request.param)
