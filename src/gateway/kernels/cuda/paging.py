"""Addresses in the cache. It has the reference's layout, so that either's kernel can stand in for the other's."""

import triton
import triton.language as tl

from gateway.kernels.protocol import PAGE_SIZE

_PAGE = tl.constexpr(PAGE_SIZE)


@triton.jit
def key_offsets(table, positions, valid, head, KV_HEADS: tl.constexpr, DIM: tl.constexpr):
    """In [page, token, key or value, head, dim]; so a value lies KV_HEADS * DIM after its key."""
    pages = tl.load(table + positions // _PAGE, valid, other=0).to(tl.int64)  # a large cache overflows 32 bits
    return ((pages * _PAGE + positions % _PAGE) * 2 * KV_HEADS + head) * DIM
