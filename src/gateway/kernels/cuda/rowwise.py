"""The kernels that treat each row alone. All arithmetic is float32."""

import triton
import triton.language as tl

from gateway.kernels.cuda.paging import key_offsets


@triton.jit
def add_norm(out, residual, delta, weights, slots, width, eps, ADD: tl.constexpr, BLOCK: tl.constexpr):
    """Grid: rows."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    x = tl.load(residual + at, inside, other=0.0)
    if ADD:
        x = (x.to(tl.float32) + tl.load(delta + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide) / width + eps)
    weight = weights + tl.load(slots + tl.program_id(0)) * width
    tl.store(out + at, wide * scale * tl.load(weight + columns, inside), inside)


@triton.jit
def gated(out, gate_up, width, BLOCK: tl.constexpr):
    """Grid: rows, blocks of columns."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + 2 * row * width + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + columns, inside, other=0.0).to(tl.float32)
    decay = tl.exp(-tl.abs(gate))
    tl.store(out + row * width + columns, gate * tl.where(gate < 0, decay, 1.0) / (1 + decay) * up, inside)


@triton.jit(do_not_specialize=["table_width"])
def rope_cache(
    qkv,
    cache,
    positions,
    sequences,
    tables,
    table_width,
    cos,
    sin,
    query_norms,
    key_norms,
    slots,
    eps,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
    HALF: tl.constexpr,
    NORMED: tl.constexpr,
):
    """Grid: rows, query heads and then key heads. A key head's program also writes its values."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, BLOCK_DIM)
    inside, rotated = dims < DIM, dims < 2 * HALF
    partners = tl.where(dims < HALF, dims + HALF, dims - HALF)
    own = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * DIM
    x = tl.load(own + dims, inside, other=0.0).to(tl.float32)
    partner = tl.load(own + partners, rotated, other=0.0).to(tl.float32)
    if NORMED:
        weight = (query_norms if head < HEADS else key_norms) + tl.load(slots + row) * DIM
        scale = tl.rsqrt(tl.sum(x * x) / DIM + eps)
        x *= scale * tl.load(weight + dims, inside, other=0.0)
        partner *= scale * tl.load(weight + partners, rotated, other=0.0)
    angles = row * HALF + dims % HALF
    signed = tl.where(dims < HALF, -partner, partner)
    x = x * tl.load(cos + angles, rotated, other=1.0) + signed * tl.load(sin + angles, rotated, other=0.0)

    tl.debug_barrier()  # a query is overwritten in place, and its elements are other threads' partners
    if head < HEADS:
        tl.store(own + dims, x, inside)
    else:
        table = tables + tl.load(sequences + row).to(tl.int64) * table_width
        key = cache + key_offsets(table, tl.load(positions + row), True, head - HEADS, KV_HEADS, DIM)
        tl.store(key + dims, x, inside)
        tl.store(key + KV_HEADS * DIM + dims, tl.load(own + KV_HEADS * DIM + dims, inside), inside)
