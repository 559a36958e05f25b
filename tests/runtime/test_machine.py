import psutil
import pytest

from gateway.runtime.machine import free_host_memory, usable_cores
from tests.support import oracle
from tests.support.engine import LocalEngine
from tests.support.models import edit_json

V2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/memory.max": "max\n",
    "sys/fs/cgroup/pod/box/memory.current": "100\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    "sys/fs/cgroup/pod/cpu.max": "50000 100000\n",
}
V1 = {  # inside a container, whose own group is mounted as the root
    "proc/self/cgroup": "5:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_rss 500\ntotal_inactive_file 200\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [V2, V1])
def test_a_containers_limits_count(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert free_host_memory(tmp_path) == 500
    assert usable_cores(tmp_path) == 1


def test_without_limits_the_hosts_memory_counts(tmp_path):
    assert free_host_memory(tmp_path) == pytest.approx(psutil.virtual_memory().available, rel=0.1)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_the_cache_takes_memory_only_as_it_is_used(zoo, kernels):
    folder = zoo.copy(zoo.model("llama"))
    edit_json(folder / "config.json", max_position_embeddings=131072)
    engine = LocalEngine(folder, kernels=kernels)
    before = psutil.Process().memory_info().rss
    limits = engine.runner.allocate(2 << 30)
    assert (limits.pages + 1) * limits.page_size * 2 * 2 * 64 * 2 == 2 << 30  # layers, keys and values, width, bytes
    assert engine.generate(oracle.tokens(100)).tokens
    assert psutil.Process().memory_info().rss - before < 100 << 20
