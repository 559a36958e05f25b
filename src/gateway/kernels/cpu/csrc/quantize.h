// Rounds weights to 4 bits, with the same float32 operations as bitsandbytes and so to the same codes.
#pragma once
#include "simd.h"

enum { TASK_BLOCKS = 256 };

INLINE void quantize_block(const Quantize *op, long block) {
    vec weights[BLOCK / LANES], largest = splat(0);
    ivec is_nan = {0};
    UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
        weights[v] = load_as(op->format, op->weights, block * BLOCK + v * LANES);
        largest = maximum(largest, (vec)((uvec)weights[v] & 0x7fffffff));
        is_nan |= weights[v] != weights[v];
    }
    const float scale = max_lanes(largest), factor = 1 / (scale > 1e-38f ? scale : 1e-38f);
    op->scales[block] = scale + sum_lanes(choose(is_nan, splat(NAN), splat(0)));

    int32_t ranks[BLOCK];
    UNROLL for (int v = 0; v < BLOCK / LANES; v++) {
        const vec scaled = weights[v] * factor;
        ivec rank = {0};
        UNROLL for (int i = 0; i < 15; i++) rank -= scaled > op->borders[i];
        store(ranks + v * LANES, (vec)rank);
    }
    const uint8_t *order = op->order;
    uint8_t *restrict codes = op->codes + block * BLOCK / 2;
    for (int i = 0; i < BLOCK / 2; i++) codes[i] = order[ranks[2 * i]] << 4 | order[ranks[2 * i + 1]];
}

static TARGET void quantize(Worker *w, const Quantize *op) {
    FOR_TASKS(task, w, ceil_div(op->blocks, TASK_BLOCKS))
        for (long block = task * TASK_BLOCKS; block < min((task + 1) * TASK_BLOCKS, op->blocks); block++)
            quantize_block(op, block);
}
