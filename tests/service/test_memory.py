from types import SimpleNamespace

from gateway.core.channel import Loaded
from gateway.service.memory import cache_sizes


def loaded(device, free, step=0):
    return Loaded(SimpleNamespace(device=device), free, step)


def test_bases_on_one_device_share_what_is_left_after_all_their_weights_and_steps():
    engines = [
        loaded("cuda:0", 9000, 600),
        loaded("cuda:1", 5000, 1000),
        loaded("cuda:0", 3000, 400),
        loaded("cpu", 800),
    ]
    assert cache_sizes(engines, None) == [900, 3600, 900, 400]
    assert cache_sizes(engines, 0.25) == [250, 1000, 250, 200]
    assert cache_sizes([loaded("cuda:0", 100, 600)], None) == [0]
