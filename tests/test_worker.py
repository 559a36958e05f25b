import queue
from types import SimpleNamespace

import pytest

from gateway.core import channel
from gateway.worker import Worker
from tests.support.engine import LocalEngine


def test_a_step_that_leaves_the_gpu_unusable_fails_its_requests_and_ends_the_process(zoo, monkeypatch):
    def poisoned(*arguments):
        raise RuntimeError("an illegal memory access was encountered")

    local, sent = LocalEngine(zoo.model("llama")), []
    monkeypatch.setattr(local.runner, "run", poisoned)
    link = SimpleNamespace(inbox=queue.SimpleQueue(), send=sent.append)
    link.inbox.put(channel.Submit([local.request([5])]))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        Worker.serve(SimpleNamespace(_link=link, engine=local.engine, check_device=poisoned))
    assert "illegal memory access" in sent[0].events[0].error
