/* Plain layers, fused. Each SIMD lane holds one prompt, so norms, softmax and short dot products
 * vectorise at any width, and a token never leaves the cache. */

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
typedef struct { int width, heads, norm, activation, causal; float eps, scale; } Shape;

/* A tensor of torch's, or none. Each prompt's numbers lie together, `step` after the last's. */
typedef struct { float *data; long step; } Tap;
/* A layer reads the memory of the positions before its own from `past`, and skips its attention if
 * the heads' outputs are `given`. It writes to the others. */
typedef struct { Tap past, given, memory, normed, q, pattern, z, mlp_in, mlp, out; } Taps;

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

static void softmax(vec *scores, int count, float scale) {
    vec top = scores[0], total = ZERO;
    for (int i = 1; i < count; i++) top = larger(top, scores[i]);
    for (int i = 0; i < count; i++) total += scores[i] = exp_negative((scores[i] - top) * scale);
    total = 1 / total;
    for (int i = 0; i < count; i++) scores[i] *= total;
}

static inline int fewer(int a, int b) { return a < b ? a : b; }

/* By perfect shuffles, of which compilers make vector instructions. */
static inline void transpose(vec square[LANES]) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) {
        float before[2][LANES * LANES / 2], after[LANES * LANES / 2][2];
        memcpy(before, square, sizeof before);
        for (int i = 0; i < LANES * LANES / 2; i++) {
            after[i][0] = before[0][i];
            after[i][1] = before[1][i];
        }
        memcpy(square, after, sizeof after);
    }
}

/* The prompts that share the lanes. Spare lanes repeat the last one. */
typedef struct { long first, live; } Tile;

/* Copies `count` of each prompt's numbers, from `offset` on, into the lanes or out of them. */
static inline __attribute__((always_inline)) void
exchange(Tile tile, Tap tap, long offset, vec *lanes, long count, const int inward) {
    if (!tap.data) return;
    float *own[LANES];
    for (int lane = 0; lane < LANES; lane++)
        own[lane] = tap.data + (tile.first + fewer(lane, tile.live - 1)) * tap.step + offset;
    long i = 0;
    for (; i + LANES <= count; i += LANES) {
        vec square[LANES];
        for (int j = 0; j < LANES; j++) square[j] = inward ? *(vec *)(own[j] + i) : lanes[i + j];
        transpose(square);
        for (int j = 0; j < LANES; j++) *(inward ? lanes + i + j : (vec *)(own[j] + i)) = square[j];
    }
    for (; i < count; i++)
        for (int lane = 0; lane < LANES; lane++)
            if (inward) lanes[i][lane] = own[lane][i];
            else own[lane][i] = lanes[i][lane];
}

static void load(Tile tile, Tap tap, long offset, vec *lanes, long count) {
    exchange(tile, tap, offset, lanes, count, 1);
}

static void store(Tile tile, Tap tap, long offset, vec *lanes, long count) {
    exchange(tile, tap, offset, lanes, count, 0);
}

/* The positions from `start` to `stop` run, and the last layer's output is wanted at those from
 * `first` to `last`. */
typedef struct { int start, stop, first, last; } Span;
/* One tile's activations. Those after `memory` hold ROWS tokens. */
typedef struct { vec *stream, *normed, *memory, *query, *scores, *mixed, *spare, *hidden; } Scratch;

static long memory_size(const Shape *shape, const Layer *layer) {
    return layer->memory.outputs ? layer->memory.outputs : shape->width;
}

/* The keys and values at every position. */
static void remember(const Shape *shape, const Layer *layer, const Taps *taps, Tile tile, Span span,
                     Scratch *at) {
    const long width = shape->width, kept = memory_size(shape, layer);
    load(tile, taps->past, 0, at->memory, span.start * kept);
    for (int pos = span.start; pos < span.stop; pos++)
        norm(shape, &layer->norm1, at->stream + pos * width, at->normed + pos * width);
    for (int pos = span.start; pos < span.stop; pos += ROWS)
        linear(&layer->memory, at->normed + pos * width, at->memory + pos * kept,
               fewer(ROWS, span.stop - pos), 0);
    store(tile, taps->normed, 0, at->normed, span.stop * width);
    store(tile, taps->memory, 0, at->memory, span.stop * kept);
}

/* The queries, patterns and outputs of the heads, at `rows` tokens from `pos` on. */
static void attend(const Shape *shape, const Layer *layer, int pos, int rows, int stop,
                   Scratch *at) {
    const long mixing = layer->query.outputs, size = mixing / shape->heads;
    const long kept = memory_size(shape, layer);
    linear(&layer->query, at->normed + pos * shape->width, at->query, rows, 0);
    for (int head = 0; head < rows * shape->heads; head++) {
        const int keys = shape->causal ? pos + head / shape->heads + 1 : stop;
        const vec *key = at->memory + (layer->memory.outputs ? head % shape->heads * size : 0);
        const vec *value = layer->memory.outputs ? key + mixing : key;
        vec *scores = at->scores + head * stop;
        contract(at->query + head * size, key, scores, size, 1, keys, kept);
        softmax(scores, keys, shape->scale);
        contract(scores, value, at->mixed + head * size, keys, kept, size, 1);
        for (int hidden = keys; hidden < stop; hidden++) scores[hidden] = ZERO;
    }
}

/* One layer, at the positions from `span.first` to `span.last`. Unless `whole`, only its heads. */
static void step(const Shape *shape, const Layer *layer, const Taps *taps, Tile tile, Span span,
                 int whole, Scratch *at) {
    const long width = shape->width, mixing = layer->query.outputs;
    const long weights = shape->heads * span.stop;
    if (!taps->given.data) remember(shape, layer, taps, tile, span, at);
    for (int pos = span.first; pos < span.last; pos += ROWS) {
        const int rows = fewer(ROWS, span.last - pos), row = pos - span.first;
        vec *resid = at->stream + pos * width;
        load(tile, taps->given, row * mixing, at->mixed, rows * mixing);
        if (!taps->given.data) attend(shape, layer, pos, rows, span.stop, at);
        store(tile, taps->q, row * mixing, at->query, rows * mixing);
        store(tile, taps->pattern, row * weights, at->scores, rows * weights);
        store(tile, taps->z, row * mixing, at->mixed, rows * mixing);
        if (!whole) continue;
        linear(&layer->attn_out, at->mixed, resid, rows, 1);
        if (layer->mlp_in.outputs) {
            store(tile, taps->mlp_in, row * width, resid, rows * width);
            for (int i = 0; i < rows * width; i += width)
                norm(shape, &layer->norm2, resid + i, at->spare + i);
            linear(&layer->mlp_in, at->spare, at->hidden, rows, 0);
            activate(shape->activation, at->hidden, rows * layer->mlp_in.outputs);
            linear(&layer->mlp_out, at->hidden, at->spare, rows, 0);
            store(tile, taps->mlp, row * width, at->spare, rows * width);
            for (int i = 0; i < rows * width; i++) resid[i] += at->spare[i];
        }
        store(tile, taps->out, row * width, resid, rows * width);
    }
}

/* Runs `depth` layers on the stream `entering`. The last stops after its heads, unless it has an
 * `out`. Returns 0, or 1 if it cannot allocate its scratch space. */
int run(const Shape *shape, const Layer *layers, const Taps *taps, int depth, Tap entering,
        int prompts, Span span) {
    const long width = shape->width, mixing = layers->query.outputs, stop = span.stop;
    const long kept = layers->memory.outputs, weights = shape->heads * stop;
    const long each_row = 2 * mixing + weights + width + layers->mlp_in.outputs;
    const long total = stop * (2 * width + kept) + ROWS * each_row;
    Scratch at = {aligned_alloc(sizeof(vec), total * sizeof(vec))};
    if (!at.stream) return 1;
    at.normed = at.stream + stop * width;
    at.memory = kept ? at.normed + stop * width : at.normed;
    at.query = at.normed + stop * (width + kept);
    at.scores = at.query + ROWS * mixing;
    at.mixed = at.scores + ROWS * weights;
    at.spare = at.mixed + ROWS * mixing;
    at.hidden = at.spare + ROWS * width;

    const Span every = {span.start, span.stop, span.start, span.stop};
    const int last = depth - 1;
    for (long first = 0; first < prompts; first += LANES) {
        const Tile tile = {first, fewer(LANES, prompts - first)};
        load(tile, entering, 0, at.stream + span.start * width, (stop - span.start) * width);
        for (int i = 0; i < last; i++) step(shape, layers + i, taps + i, tile, every, 1, &at);
        step(shape, layers + last, taps + last, tile, span, !!taps[last].out.data, &at);
    }
    free(at.stream);
    return 0;
}
