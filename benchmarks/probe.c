// The best that THREADS cores can do: prints the bytes that they read a second, then a matrix product's
// operations a second, in floats and in 16-bit integers.
#define _GNU_SOURCE
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <immintrin.h>
#ifdef __AVX512F__
enum { WIDTH = 64, ROWS = 12 };
#else
enum { WIDTH = 32, ROWS = 6 };
#endif
enum { LINE = 64, DEPTH = 128, PRODUCTS = 40000 };  // at this depth, a product's operands stay in the first cache
#define SHARE ((size_t)512 << 20)                   // for each thread; far more than any cache holds
#define INLINE static inline __attribute__((always_inline))

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef long Bits __attribute__((vector_size(WIDTH)));

static volatile float sink;

INLINE void read_streams(const char *memory, int streams, int ahead) {
    Bits sum = {0};
    size_t length = SHARE / streams - 5 * LINE;  // off a power of two, or the streams would share cache sets
    for (size_t at = 0; at < length; at += LINE)
        for (int stream = 0; stream < streams; stream++) {
            const char *line = memory + stream * length + at;
            if (ahead) __builtin_prefetch(line + ahead);
            for (int part = 0; part < LINE; part += WIDTH) sum ^= *(const Bits *)(line + part);
        }
    long all = 0;
    for (int lane = 0; lane < WIDTH / 8; lane++) all ^= sum[lane];
    sink = all;
}

// CPUs differ in how many streams, and how much prefetching, suit them.
enum { WAYS = 8 };
static void read_all(const char *memory, int way) {
    switch (way) {
        case 0: read_streams(memory, 1, 0); break;
        case 1: read_streams(memory, 2, 0); break;
        case 2: read_streams(memory, 4, 0); break;
        case 3: read_streams(memory, 8, 0); break;
        case 4: read_streams(memory, 1, 4096); break;
        case 5: read_streams(memory, 2, 2048); break;
        case 6: read_streams(memory, 4, 1024); break;
        default: read_streams(memory, 8, 512);
    }
}

enum { FLOAT32, BFLOAT16, INT16 };

INLINE Floats multiply_add(Floats sum, float a, Floats b, int type) {
#ifdef __AVX512BF16__
    if (type == BFLOAT16) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#endif
    if (type == INT16) {  // in assembly, or the compiler would spill the sums
#ifdef __AVX512VNNI__
        __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(_mm512_set1_ps(a)), "v"(b));
#elif !defined(__AVX512F__)
        Floats product;
        __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(product) : "x"(_mm256_set1_ps(a)), "x"(b));
#endif
        return sum;
    }
    return sum + a * b;
}

// A GEMM's innermost tile, with nothing to pack and nothing to wait for: no whole product is faster.
INLINE void multiply(const char *memory, int type) {
    const Floats *b = (const Floats *)memory;
    const float *a = (const float *)(b + 2 * DEPTH);
    Floats sums[ROWS][2] = {0}, all = {0};
    for (int product = 0; product < PRODUCTS; product++)
        for (int k = 0; k < DEPTH; k++)
#pragma GCC unroll 12
            for (int row = 0; row < ROWS; row++) {
                sums[row][0] = multiply_add(sums[row][0], a[k * ROWS + row], b[2 * k], type);
                sums[row][1] = multiply_add(sums[row][1], a[k * ROWS + row], b[2 * k + 1], type);
            }
#pragma GCC unroll 12
    for (int row = 0; row < ROWS; row++) all += sums[row][0] + sums[row][1];
    float total = 0;
    for (int lane = 0; lane < WIDTH / 4; lane++) total += all[lane];
    sink = total;
}

static void multiply_all(const char *memory, int type) {
    type == INT16 ? multiply(memory, INT16) : type == BFLOAT16 ? multiply(memory, BFLOAT16) : multiply(memory, FLOAT32);
}

static double fastest(void (*work)(const char *, int), const char *memory, int way, int threads) {
    double least = 1e9;
    for (int round = 0; round < 4; round++) {
        double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        work(memory + omp_get_thread_num() * SHARE, way);
        double seconds = omp_get_wtime() - start;
        if (seconds < least) least = seconds;
    }
    return least;
}

int main(int count, char **arguments) {
    int threads = count == 2 ? atoi(arguments[1]) : 0;
    char *memory = threads > 0 ? aligned_alloc(2 << 20, threads * SHARE) : NULL;
    if (!memory) return fputs("usage: probe THREADS, with 512 MiB free for each\n", stderr), 1;
#ifdef MADV_HUGEPAGE
    madvise(memory, threads * SHARE, MADV_HUGEPAGE);
#endif
    omp_set_dynamic(0);
#pragma omp parallel num_threads(threads)
    memset(memory + omp_get_thread_num() * SHARE, 0x3c, SHARE);  // about 0.01, as float32 and as bfloat16

    double bytes = 0, flops = 0, integers = 0, work = 2.0 * PRODUCTS * DEPTH * ROWS * 2 * (WIDTH / 4) * threads;
    for (int way = 0; way < WAYS; way++) {
        double rate = threads * SHARE / fastest(read_all, memory, way, threads);
        if (rate > bytes) bytes = rate;
    }
    flops = work / fastest(multiply_all, memory, FLOAT32, threads);
#ifdef __AVX512BF16__
    double paired = 2 * work / fastest(multiply_all, memory, BFLOAT16, threads);
    if (paired > flops) flops = paired;
#endif
#if defined(__AVX512VNNI__) || !defined(__AVX512F__)
    integers = 2 * work / fastest(multiply_all, memory, INT16, threads);
#endif
    printf("%.0f %.0f %.0f\n", bytes, flops, integers);
}
