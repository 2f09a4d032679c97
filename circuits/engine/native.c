/* The plain layers after the last edit, fused. Each SIMD lane holds one prompt, so norms,
 * softmax and short dot products vectorise at any width, and a token never leaves the cache. */

#include <stdlib.h>
#include <string.h>

/* setup.py defines LANES. `linear` keeps ROWS tokens by BLOCK outputs in registers. */
#define ROWS 3
#define BLOCK 4

/* Torch's tensors need not be aligned to a whole vector. */
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int bits __attribute__((vector_size(4 * LANES)));

enum { NO_NORM, LAYER_NORM, RMS_NORM };
enum { RELU, GELU, GELU_NEW, SILU };

/* `weights` is [outputs / BLOCK][1 + inputs][BLOCK], padded with zeros, the bias first. */
typedef struct { const float *weights; int inputs, outputs; } Linear;
/* A map with no outputs is absent: without `memory`, keys and values are the normed stream.
 * A norm's one input row is its scale. */
typedef struct { Linear norm1, norm2, memory, query, attn_out, mlp_in, mlp_out; } Layer;
typedef struct { int width, heads, norm, activation, causal; float eps; } Shape;

static const vec ZERO;

static inline vec where(bits mask, vec a, vec b) { return (vec)(mask & (bits)a | ~mask & (bits)b); }
static inline vec larger(vec a, vec b) { return where(a < b, b, a); }

/* exp(x) for x <= 0, as 2^n times a Taylor series. Below -60 it is 0, which avoids denormals. */
static inline vec exp_negative(vec x) {
    const float rounder = 12582912.f; /* Adding 1.5 * 2^23 leaves n in the lowest bits. */
    vec shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f, sum = ZERO + 1.f / 5040;
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    for (int i = 0; i < 7; i++) sum = sum * r + terms[i];
    return where(x < -60, ZERO, sum * (vec)((((bits)shifted & 511) + 127 & 255) << 23));
}

static inline vec sigmoid(vec x) {
    vec tail = exp_negative(-larger(x, -x));
    return where(x < 0, tail, ZERO + 1) / (1 + tail);
}

/* By the erf of Abramowitz and Stegun, 7.1.28, which is within 3e-7. */
static inline vec gelu(vec x) {
    const float terms[] = {0.0002765672f, 0.0001520143f, 0.0092705272f, 0.0422820123f,
                           0.0705230784f, 1};
    vec size = (vec)((bits)x & 0x7fffffff), z = size * 0.70710678f, base = ZERO + 0.0000430638f;
    for (int i = 0; i < 6; i++) base = base * z + terms[i];
    for (int i = 0; i < 4; i++) base *= base;
    return 0.5f * (x + size - size / base);
}

static void activate(int kind, vec *x, int count) {
    vec *end = x + count;
    if (kind == RELU) for (; x < end; x++) *x = larger(*x, ZERO);
    if (kind == GELU) for (; x < end; x++) *x = gelu(*x);
    if (kind == SILU) for (; x < end; x++) *x *= sigmoid(*x);
    if (kind == GELU_NEW)
        for (; x < end; x++) *x *= sigmoid(*x * (1.59576912f + 0.0713548163f * *x * *x));
}

/* Inlined for each constant `rows`, which keeps `sums` in registers. */
static inline __attribute__((always_inline)) void
linear_rows(const Linear *map, const vec *in, vec *restrict out, const int rows, int add) {
    const float *w = map->weights;
    for (int left = map->outputs; left > 0; left -= BLOCK, out += BLOCK) {
        vec sums[ROWS][BLOCK];
        for (int j = 0; j < BLOCK; j++, w++)
            for (int row = 0; row < rows; row++) sums[row][j] = *w - ZERO;
        for (int i = 0; i < map->inputs; i++)
            for (int j = 0; j < BLOCK; j++, w++)
                for (int row = 0; row < rows; row++) sums[row][j] += in[row * map->inputs + i] * *w;
        for (int row = 0; row < rows; row++)
#pragma GCC unroll 4
            for (int j = 0; j < BLOCK; j++) {
                vec *target = out + row * map->outputs + j;
                if (j < left) *target = add ? *target + sums[row][j] : sums[row][j];
            }
    }
}

/* out = in @ W + b, or out += that, on up to ROWS tokens. */
static void linear(const Linear *map, const vec *in, vec *restrict out, int rows, int add) {
    if (rows == 1) linear_rows(map, in, out, 1, add);
    if (rows == 2) linear_rows(map, in, out, 2, add);
    if (rows == 3) linear_rows(map, in, out, 3, add);
}

static void norm(const Shape *shape, const Linear *map, const vec *in, vec *restrict out) {
    vec mean = ZERO, squares = ZERO, scale = ZERO + 1;
    if (shape->norm == LAYER_NORM)
        for (int i = 0; i < shape->width; i++) mean += in[i];
    mean /= (float)shape->width;
    if (shape->norm != NO_NORM) {
        for (int i = 0; i < shape->width; i++) squares += (in[i] - mean) * (in[i] - mean);
        squares = squares / (float)shape->width + shape->eps;
        for (int lane = 0; lane < LANES; lane++) scale[lane] /= __builtin_sqrtf(squares[lane]);
    }
    for (int i = 0; i < shape->width; i++) {
        const float *shift = map->weights + i / BLOCK * 2 * BLOCK + i % BLOCK;
        out[i] = (in[i] - mean) * scale * shift[BLOCK] + *shift;
    }
}

/* out[j] = the sum over i of a[i] * b[i * step_i + j * step_j], several j at a time. */
static inline void contract(const vec *a, const vec *b, vec *restrict out, int count_i, long step_i,
                            int count_j, long step_j) {
    int first = 0;
    for (; first + 4 <= count_j; first += 4) {
        vec sums[4] = {ZERO, ZERO, ZERO, ZERO};
        for (int i = 0; i < count_i; i++)
            for (int j = 0; j < 4; j++) sums[j] += a[i] * b[i * step_i + (first + j) * step_j];
        for (int j = 0; j < 4; j++) out[first + j] = sums[j];
    }
    for (; first < count_j; first++) {
        vec sum = ZERO;
        for (int i = 0; i < count_i; i++) sum += a[i] * b[i * step_i + first * step_j];
        out[first] = sum;
    }
}

static void softmax(vec *scores, int count) {
    vec top = scores[0], total = ZERO;
    for (int i = 1; i < count; i++) top = larger(top, scores[i]);
    for (int i = 0; i < count; i++) total += scores[i] = exp_negative(scores[i] - top);
    total = 1 / total;
    for (int i = 0; i < count; i++) scores[i] *= total;
}

static inline int fewer(int a, int b) { return a < b ? a : b; }

/* Runs `depth` layers on `entering` [prompts][stop - start][width], and writes the stream at
 * `readout` to `final` [prompts][width]. `cached` [depth][tiles][stop][kept] has the memory of the
 * positions before `start`. Returns 0, or 1 if it cannot allocate its scratch space. */
int run(const Shape *shape, const Layer *layers, int depth, const float *entering, float *final,
        const vec *cached, int prompts, int start, int stop, int readout) {
    const long width = shape->width, mixing = layers->query.outputs, size = mixing / shape->heads;
    const long own_memory = layers->memory.outputs, kept = own_memory ? own_memory : width;
    const long units = layers->mlp_in.outputs, tiles = (prompts + LANES - 1) / LANES;
    const long total = stop * (kept + 2 * width + 1) + ROWS * (2 * mixing + units);
    vec *memory = aligned_alloc(sizeof(vec), total * sizeof(vec));
    if (!memory) return 1;
    vec *spare = memory + stop * kept, *scores = spare + stop * width, *query = scores + stop;
    vec *mixed = query + ROWS * mixing, *hidden = mixed + ROWS * mixing;
    vec *stream = hidden + ROWS * units, *normed = own_memory ? spare : memory;

    for (long tile = 0; tile < tiles; tile++) {
        const long count = (stop - start) * width, live = fewer(LANES, prompts - tile * LANES);
        for (int lane = 0; lane < LANES; lane++) { /* Spare lanes repeat a prompt. */
            const float *own = entering + (tile * LANES + lane % live) * count;
            for (long i = 0; i < count; i++) stream[i][lane] = own[i];
        }
        for (long index = 0; index < depth; index++) {
            const Layer *layer = layers + index;
            memcpy(memory, cached + (index * tiles + tile) * stop * kept, start * kept * sizeof(vec));
            for (int pos = start; pos < stop; pos++)
                norm(shape, &layer->norm1, stream + (pos - start) * width, normed + pos * width);
            for (int pos = start; pos < stop; pos += ROWS)
                linear(&layer->memory, normed + pos * width, memory + pos * kept,
                       fewer(ROWS, stop - pos), 0);

            const int last = index == depth - 1, end = last ? readout + 1 : stop;
            for (int pos = last ? readout : start; pos < end; pos += ROWS) {
                const int rows = fewer(ROWS, end - pos);
                vec *resid = stream + (pos - start) * width, *before_mlp = spare + pos * width;
                linear(&layer->query, normed + pos * width, query, rows, 0);
                for (int at = 0; at < rows * mixing; at += size) {
                    const int keys = shape->causal ? pos + at / mixing + 1 : stop;
                    const vec *key = own_memory ? memory + at % mixing : memory;
                    const vec *value = own_memory ? key + mixing : memory;
                    contract(query + at, key, scores, size, 1, keys, kept);
                    softmax(scores, keys);
                    contract(scores, value, mixed + at, keys, kept, size, 1);
                }
                linear(&layer->attn_out, mixed, resid, rows, 1);
                for (int row = 0; row < rows; row++)
                    norm(shape, &layer->norm2, resid + row * width, before_mlp + row * width);
                linear(&layer->mlp_in, before_mlp, hidden, rows, 0);
                activate(shape->activation, hidden, rows * units);
                linear(&layer->mlp_out, hidden, resid, rows, 1);
            }
        }
        for (int lane = 0; lane < live; lane++)
            for (int i = 0; i < width; i++) *final++ = stream[(readout - start) * width + i][lane];
    }
    free(memory);
    return 0;
}
