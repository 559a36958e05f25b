"""Products with 4-bit weights, read as bitsandbytes stores them: two codes a byte, the even input's on top."""

import triton
import triton.language as tl

from gateway.kernels.protocol import BLOCK_SIZE

_BLOCK = tl.constexpr(BLOCK_SIZE)


@triton.jit
def _decoded(codes, scales, table, columns, start, outputs, inputs, INPUTS: tl.constexpr):
    """The weights of the outputs `columns` for INPUTS inputs from `start`, in float32; 0 outside the matrix."""
    pairs = start // 2 + tl.arange(0, INPUTS // 2)
    inside = (columns < outputs)[:, None] & (pairs < inputs // 2)[None, :]
    wide = columns.to(tl.int64)[:, None]
    byte = tl.load(codes + wide * (inputs // _BLOCK) * (_BLOCK // 2) + pairs[None, :], inside, other=0).to(tl.int32)
    scale = tl.load(scales + wide * (inputs // _BLOCK) + (pairs // (_BLOCK // 2))[None, :], inside, other=0.0)
    return tl.interleave(tl.load(table + (byte >> 4)) * scale, tl.load(table + (byte & 15)) * scale)


@triton.jit
def decode(out, codes, scales, table, outputs, inputs, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr):
    """Grid: blocks of outputs, blocks of inputs. Writes the dense weight."""
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    start = tl.program_id(1) * INPUTS
    depth = start + tl.arange(0, INPUTS)
    weights = _decoded(codes, scales, table, columns, start, outputs, inputs, INPUTS)
    inside = (columns < outputs)[:, None] & (depth < inputs)[None, :]
    tl.store(out + columns.to(tl.int64)[:, None] * inputs + depth[None, :], weights, inside)


@triton.jit(do_not_specialize=["rows"])
def matrix_product(
    out, x, codes, scales, table, outputs, inputs, rows, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr
):
    """Grid: blocks of outputs. For up to ROWS rows, on the tensor cores."""
    row = tl.arange(0, ROWS)
    columns = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    result = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for start in range(0, inputs, INPUTS):
        depth = start + tl.arange(0, INPUTS)
        inside = (depth < inputs)[:, None] & (row < rows)[None, :]
        block = tl.load(x + row[None, :] * inputs + depth[:, None], inside, other=0.0)
        weights = _decoded(codes, scales, table, columns, start, outputs, inputs, INPUTS)
        result = tl.dot(weights.to(block.dtype), block, result, input_precision="ieee")
    inside = (columns < outputs)[:, None] & (row < rows)[None, :]
    tl.store(out + row[None, :] * outputs + columns[:, None], result, inside)


@triton.jit
def vector_product(out, x, words, scales, table, outputs, inputs, OUTPUTS: tl.constexpr, WORDS: tl.constexpr):
    """Grid: rows, blocks of outputs. Reads the codes eight to a word, and needs no tensor cores."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * OUTPUTS + tl.arange(0, OUTPUTS)
    blocks = inputs // _BLOCK
    first_block = columns.to(tl.int64)[:, None] * blocks
    sums = tl.zeros([OUTPUTS, WORDS], tl.float32)
    for start in range(0, blocks * (_BLOCK // 8), WORDS):
        index = start + tl.arange(0, WORDS)
        within = index < blocks * (_BLOCK // 8)
        inside = (columns < outputs)[:, None] & within[None, :]
        word = tl.load(words + first_block * (_BLOCK // 8) + index[None, :], inside, other=0)
        unscaled = tl.zeros([OUTPUTS, WORDS], tl.float32)
        for k in tl.static_range(8):
            value = tl.load(table + ((word >> (4 * (k ^ 1))) & 15))
            unscaled += value * tl.load(x + row * inputs + index * 8 + k, within, other=0.0).to(tl.float32)[None, :]
        sums += unscaled * tl.load(scales + first_block + (index // (_BLOCK // 8))[None, :], inside, other=0.0)
    tl.store(out + row * outputs + columns, tl.sum(sums, 1), columns < outputs)
