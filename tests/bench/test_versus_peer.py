import sys
from types import SimpleNamespace

import msgspec
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from gateway.bench.client import Client
from gateway.bench.stream import BenchError

SMOLLM2 = 49152, 960, 2560, 32, 15, 5, 64
BODY, HEAD, CACHE = 314_572_800, 47_185_920, 40_960  # its parameters, and its bytes for a token
FREE = float("inf")


def test_the_limit_counts_the_bytes_of_each_step(script):
    limits = script("limits")
    shape, memory = limits.Shape(*SMOLLM2), limits.Machine(1, FREE)
    weights = 2 * (BODY + HEAD)
    assert limits.Cost(shape, memory).seconds(1, 2, 10, 3, 0, 0) == 2 * (3 * weights + (11 + 12) * CACHE)
    assert limits.Cost(shape, memory).seconds(2, 2, 10, 2, 0, 6) == 2 * weights + (6 + 2 * 5) * CACHE
    mixed = limits.Cost(shape, memory, nf4=True, adapters=8)
    assert mixed.step(16, 16, 0, 0) == pytest.approx(0.5159 * BODY + 2 * HEAD + 8 * 2 * 8_683_520, rel=1e-4)


def test_the_limit_computes_a_shared_prefix_once(script):
    limits = script("limits")
    cost = limits.Cost(limits.Shape(*SMOLLM2), limits.Machine(FREE, 1))
    integers = limits.Cost(cost.shape, limits.Machine(FREE, 1, 2), nf4=True)
    assert integers.step(1, 10, 0, 0) == 10 * BODY + 2 * HEAD
    rows, pairs = 6 + 4 * 2, sum(range(3, 9)) + 4 * (9 + 10)
    assert cost.seconds(2, 4, 10, 1, 2, 6) == 2 * rows * BODY + 2 * 4 * HEAD + 4 * pairs * 32 * 960


@pytest.fixture
def compare(script, mock, tmp_path, monkeypatch):
    """Runs rows with a mock for every side."""
    versus, limits = script("versus_peer"), script("limits")
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    files = SimpleNamespace(model=tmp_path, shape=limits.Shape(*SMOLLM2))

    def run(peer, *flags):
        peers = ["--peer-16", f"f16={peer.url}", "--peer-4", peer.url, "--peer-lora", peer.url]
        monkeypatch.setattr(sys, "argv", ["versus_peer.py", *peers, "--kernels", "avx2", *flags])
        given, ours = versus.parse(), mock()
        rows = versus.chosen_rows(given.rows)
        sides = {side for name, row in rows.items() for side in (row.ours, *versus.rivals(name, given))}
        clients = {side: Client(getattr(side, "url", ours.url), extra=given.extra) for side in sides}
        return ours, list(versus.Comparison(given, files, clients).rows(rows, lambda: limits.Machine(2e10, 1e11)))

    return run


def test_both_sides_get_the_same_requests_and_no_round_repeats(compare, mock):
    ours, [result] = compare(peer := mock(), "--rows", "single-bf16")
    assert ours.bodies == [body for body in peer.bodies if body["max_tokens"] > 4]  # the others warm it up
    assert peer.erased == ["/slots/0?action=erase", "/slots/1?action=erase"] * 3
    assert len({body["messages"][0]["content"] for body in ours.bodies}) == 9
    assert (len(result.our_rates), result.against, result.target) == (3, "llama.cpp f16", 1.1)


def test_a_peer_that_does_other_work_stops_the_run(compare, mock):
    peer = mock()
    peer.answer = lambda body: peer.stream_of(body, tokens=5)
    with pytest.raises(BenchError, match="did not write the 96 tokens"):
        compare(peer, "--rows", "single-nf4")
    peer.answer = lambda body: peer.stream_of(body | {"messages": [{"content": "short"}]})
    with pytest.raises(BenchError, match="same model and chat template"):
        compare(peer, "--rows", "single-nf4")


def test_rows_add_up_in_the_file_and_are_judged(compare, mock, script, tmp_path):
    results, path = script("results"), tmp_path / "results.json"
    _, measured = compare(mock(), "--runs", "1")
    for result in [*measured, measured[0]]:
        results.add(path, result)
    rows = results.read(path)
    assert [row.row for row in rows] == list(script("versus_peer").ROWS)
    assert results.tables(rows).count("\n| ") == 1 + len(rows)

    def verdict(**changes):
        rates = {"our_rates": [1, 80, 900], "their_rates": [40], "target": 3, "limit": 101}
        return msgspec.structs.replace(rows[0], **rates | changes).verdict

    assert [verdict(), verdict(target=2), verdict(limit=100)] == ["missed", "met", "met by share"]
    assert verdict(limit=100, speculates=True) == "missed"
