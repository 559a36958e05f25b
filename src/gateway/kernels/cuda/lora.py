"""Each row's own LoRA, for any mix of adapters and ranks.

An adapter is a line of `FIELDS` in a table at a fixed address, and no grid depends on a rank. So loading one needs no
new CUDA graph. Rows come in tiles, and the runs of one adapter within a tile are dealt out along the grid's last axis.
"""

import triton
import triton.language as tl

# Of a `StackedLora`, four addresses and two sizes; then the address of the gains and shifts, or 0.
FIELDS = ("a", "scales", "b", "starts", "rank", "width", "affine")
RANK_STEP = 16
_FIELDS, _STEP = tl.constexpr(len(FIELDS)), tl.constexpr(RANK_STEP)


@triton.jit
def _runs(slots, rows, ROWS: tl.constexpr):
    """This tile's rows, their slots, and the number of each one's run, from 1. Rows of the bare base have 0."""
    members = tl.arange(0, ROWS)
    row = tl.program_id(0) * ROWS + members
    own = tl.load(slots + row, row < rows, other=0)
    begins = (own != 0) & (own != tl.load(slots + row - 1, (row < rows) & (members > 0), other=0))
    return row.to(tl.int64), own, tl.where(own != 0, tl.cumsum(begins.to(tl.int32), 0), 0)


@triton.jit
def _pointer(field, element: tl.constexpr):
    return tl.multiple_of(tl.load(field).to(tl.pointer_type(element)), 16)


@triton.jit(do_not_specialize=["rows"])
def shrink(shrunk, x, slots, adapters, rows, inputs, MAX_RANK: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr):
    """Grid: tiles, splits of the inputs, runs. Writes scales * a(x) to shrunk[split, row, rank]."""
    row, own, runs = _runs(slots, rows, ROWS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    for run in range(1 + tl.program_id(2), tl.max(runs) + 1, tl.num_programs(2)):
        mine = runs == run
        adapter = adapters + tl.max(tl.where(mine, own, 0)) * _FIELDS
        a, scales = _pointer(adapter, x.dtype.element_ty), _pointer(adapter + 1, tl.float32)
        for first in range(0, tl.load(adapter + 4).to(tl.int32), _STEP):
            ranks = first + tl.arange(0, _STEP)
            result = tl.zeros([ROWS, _STEP], tl.float32)
            for start in range(split * INPUTS, inputs, splits * INPUTS):
                depth = start + tl.arange(0, INPUTS)
                within = depth < inputs
                block = tl.load(x + row[:, None] * inputs + depth[None, :], mine[:, None] & within[None, :], other=0.0)
                weights = tl.load(a + ranks[None, :] * inputs + depth[:, None], within[:, None], other=0.0)
                result = tl.dot(block, weights, result, input_precision="ieee")
            at = (split * rows + row[:, None]) * MAX_RANK + ranks[None, :]
            tl.store(shrunk + at, result * tl.load(scales + ranks)[None, :], mine[:, None])


@triton.jit(do_not_specialize=["rows"])
def expand(
    out,
    shrunk,
    slots,
    adapters,
    rows,
    outputs,
    MAX_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    PANEL: tl.constexpr,
    SPLITS: tl.constexpr,
):
    """Grid: tiles, panels of outputs, runs. Adds b(shrunk) to `out`, and applies the gains and shifts."""
    row, own, runs = _runs(slots, rows, ROWS)
    columns = tl.program_id(1) * PANEL + tl.arange(0, PANEL)
    for run in range(1 + tl.program_id(2), tl.max(runs) + 1, tl.num_programs(2)):
        mine = runs == run
        adapter = adapters + tl.max(tl.where(mine, own, 0)) * _FIELDS
        width = tl.multiple_of(tl.load(adapter + 5).to(tl.int32), _STEP)
        if width > 0:
            b = _pointer(adapter + 2, out.dtype.element_ty)
            start = tl.multiple_of(tl.load(_pointer(adapter + 3, tl.int32) + tl.program_id(1)), _STEP)
            result = tl.zeros([ROWS, PANEL], tl.float32)
            for first in range(0, width, _STEP):
                ranks = first + tl.arange(0, _STEP)
                summed = tl.zeros([ROWS, _STEP], tl.float32)
                for split in tl.static_range(SPLITS):
                    part = (split * rows + row[:, None]) * MAX_RANK + start + ranks[None, :]
                    summed += tl.load(shrunk + part, mine[:, None], other=0.0)
                weights = tl.load(
                    b + columns[None, :] * width + ranks[:, None], (columns < outputs)[None, :], other=0.0
                )
                result = tl.dot(summed.to(weights.dtype), weights, result, input_precision="ieee")
            at = out + row[:, None] * outputs + columns[None, :]
            inside = mine[:, None] & (columns < outputs)[None, :]
            affine = _pointer(adapter + 6, tl.float32) + 2 * columns
            given = (columns < outputs) & (tl.load(adapter + 6) != 0)
            gain, shift = tl.load(affine, given, other=1.0), tl.load(affine + 1, given, other=0.0)
            result += tl.load(at, inside, other=0.0).to(tl.float32)
            tl.store(at, result * gain[None, :] + shift[None, :], inside)
