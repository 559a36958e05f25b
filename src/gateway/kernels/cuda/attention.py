"""Attention over the paged cache, with an online softmax.

A row that is its sequence's only one in the step goes to `decode`, and the others go to `prefill`. Each kernel finds
its own rows, so the host needn't describe the batch.
"""

import triton
import triton.language as tl

from gateway.kernels.cuda.paging import key_offsets

_LOWEST = tl.constexpr(-1e30)  # finite, so that a query which has seen no key yet gives 0 and not NaN


@triton.jit
def _is_alone(sequences, row, rows):
    own = tl.load(sequences + row, row < rows, other=-1)
    before = tl.load(sequences + row - 1, (row > 0) & (row < rows), other=-2)
    after = tl.load(sequences + row + 1, row + 1 < rows, other=-2)
    return (own != before) & (own != after)


@triton.jit
def _attend(
    queries,
    positions,
    cache,
    table,
    head,
    first,
    end,
    window,
    QUERIES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Over the keys from `first` to `end`. Returns the attended values, and log2 of the weights' sum."""
    dims = tl.arange(0, BLOCK_DIM)
    top = tl.full([QUERIES], _LOWEST, tl.float32)
    total = tl.zeros([QUERIES], tl.float32)
    result = tl.zeros([QUERIES, BLOCK_DIM], tl.float32)
    for start in range(first, end, KEYS):
        seen = start + tl.arange(0, KEYS)
        at = cache + key_offsets(table, seen, seen < end, head, KV_HEADS, DIM)[:, None] + dims[None, :]
        # Masked when loaded: beyond the sequence's end, a reused page may hold anything.
        written = (seen < end)[:, None] & (dims < DIM)[None, :]
        keys = tl.load(at, written, other=0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (1.4426950408889634 * DIM**-0.5)
        distance = positions[:, None] - seen[None, :]
        scores = tl.where((distance >= 0) & (distance < window) & (seen < end)[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        values = tl.load(at + KV_HEADS * DIM, written, other=0.0)
        result = tl.dot(weights.to(values.dtype), values, result * kept[:, None], input_precision="ieee")
        total, top = total * kept + tl.sum(weights, 1), new_top
    total = tl.where(total == 0, 1.0, total)
    return result / total[:, None], top + tl.log2(total)


@triton.jit(do_not_specialize=["table_width", "rows", "window", "mixed"])
def decode(
    partials,
    log_sums,
    qkv,
    cache,
    positions,
    sequences,
    tables,
    table_width,
    rows,
    window,
    mixed,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Grid: rows, key heads, splits of the context. The query heads of a group share one read of the keys."""
    row, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(2)
    if (mixed == 0) | _is_alone(sequences, row, rows):
        members, dims = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)
        heads, real = head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
        inside = real[:, None] & (dims < DIM)[None, :]
        at = (row * (HEADS + 2 * KV_HEADS) + heads[:, None]) * DIM + dims[None, :]
        queries = tl.load(qkv + at, inside, other=0.0)

        position = tl.load(positions + row)
        oldest = tl.maximum(position + 1 - window, 0)
        span = tl.cdiv(tl.cdiv(position + 1 - oldest, splits), KEYS) * KEYS
        first = oldest + split * span
        end = tl.minimum(first + span, position + 1)
        table = tables + tl.load(sequences + row).to(tl.int64) * table_width
        own = position + tl.zeros([QUERIES], tl.int32)
        result, log_sum = _attend(
            queries, own, cache, table, head, first, end, window, QUERIES, KV_HEADS, DIM, BLOCK_DIM, KEYS
        )
        entries = (row * HEADS + heads) * splits + split
        tl.store(partials + entries[:, None] * DIM + dims[None, :], result, inside)
        tl.store(log_sums + entries, log_sum, real)


@triton.jit(do_not_specialize=["rows", "splits", "mixed"])
def merge(
    out,
    partials,
    log_sums,
    sequences,
    rows,
    splits,
    mixed,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Grid: rows, query heads. Joins the splits of `decode`."""
    row = tl.program_id(0).to(tl.int64)
    if (mixed == 0) | _is_alone(sequences, row, rows):
        entry = row * tl.num_programs(1) + tl.program_id(1)
        parts, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, BLOCK_DIM)
        sums = tl.load(log_sums + entry * splits + parts, parts < splits, other=_LOWEST)
        weights = tl.exp2(sums - tl.max(sums))
        inside = (parts < splits)[:, None] & (dims < DIM)[None, :]
        values = tl.load(partials + (entry * splits + parts[:, None]) * DIM + dims[None, :], inside, other=0.0)
        tl.store(out + entry * DIM + dims, tl.sum(values * weights[:, None], 0) / tl.sum(weights), dims < DIM)


@triton.jit(do_not_specialize=["table_width", "rows", "window"])
def prefill(
    out,
    qkv,
    cache,
    positions,
    sequences,
    tables,
    table_width,
    rows,
    window,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Grid: tiles of rows, query heads. A tile takes the sequences that it spans in turn."""
    head = tl.program_id(1)
    members, dims = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)
    row = tl.program_id(0) * QUERIES + members
    ours = (row < rows) & (_is_alone(sequences, row, rows) == 0)
    owners = tl.load(sequences + row, ours, other=-1)
    begins = ours & (owners != tl.load(sequences + row - 1, ours & (members > 0), other=-1))
    runs = tl.cumsum(begins.to(tl.int32), 0)
    own = tl.load(positions + row, ours, other=0)
    wide = row.to(tl.int64)[:, None]

    for run in range(1, tl.max(runs) + 1):
        mine = ours & (runs == run)
        inside = mine[:, None] & (dims < DIM)[None, :]
        queries = tl.load(qkv + (wide * (HEADS + 2 * KV_HEADS) + head) * DIM + dims[None, :], inside, other=0.0)
        end = tl.max(tl.where(mine, own, 0)) + 1
        first = tl.maximum(tl.min(tl.where(mine, own, end)) + 1 - window, 0)
        table = tables + tl.max(tl.where(mine, owners, 0)).to(tl.int64) * table_width
        key_head = head // (HEADS // KV_HEADS)
        result, _ = _attend(
            queries, own, cache, table, key_head, first, end, window, QUERIES, KV_HEADS, DIM, BLOCK_DIM, KEYS
        )
        tl.store(out + (wide * HEADS + head) * DIM + dims[None, :], result, inside)
