// --quantize: stores bound weights in GGUF's Q8_0 or Q4_0 blocks, of 32 integers and one f16 scale.
#include "passes/quantize/quantize.h"

#include "passes/quantize/factors.h"
#include "passes/quantize/packed_matrix.h"
#include "support/simd.h"
#include "support/task_queue.h"

#include <math.h>

const char *const QUANTIZE_FORMAT_NAMES[] = {"none", "q8_0", "q4_0"};

enum { Q8_MAX = 127, Q4_MIN = -8, Q4_MAX = 7 };
enum { FRACTION_BITS = 7 }; // a pair of fractions adds up to at most 128

typedef struct QuantizedWeight {
    const Node *literal;
    int term_axis; // of the literal: the axis that is divided into blocks
    PackedMatrix matrix;
    uint16_t *scales; // f16: a table with a row for each block
    bool overflows;   // a scale is not finite
} QuantizedWeight;

typedef struct Quantizer {
    QuantizeFormat format;
    DotProducts dot_products;
    Map weights;                             // by the literal's bytes and row length
    LIST(QuantizedWeight *) ordered_weights; // by first use
    TaskQueue *queue;
} Quantizer;

// ---- One block. The results are those of GGUF's reference quantizer.

enum { BLOCK_VECTORS = QUANTIZED_BLOCK_LENGTH / 4 };

// The greatest magnitude, or a NaN. Magnitudes are ordered as their bits are.
static float find_max_magnitude(const F32x4 *values) {
    I32x4 max_bits = {0};
    for (int i = 0; i < BLOCK_VECTORS; i++)
        max_bits = select_max(max_bits, (I32x4)values[i] & INT32_MAX);
    max_bits[0] = reduce_max(max_bits);
    return ((F32x4)max_bits)[0];
}

// The first value of the greatest magnitude, or a NaN.
static float find_extreme_value(const F32x4 *values) {
    float magnitude = find_max_magnitude(values);
    // The key of such a value is twice its distance from the end, plus its sign bit.
    I32x4 max_keys = {0}, distances = (int)QUANTIZED_BLOCK_LENGTH - (I32x4){0, 1, 2, 3};
    for (int i = 0; i < BLOCK_VECTORS; i++, distances -= 4) {
        I32x4 is_extreme = (F32x4)((I32x4)values[i] & INT32_MAX) == magnitude;
        max_keys = select_max(max_keys, is_extreme & (distances + distances - ((I32x4)values[i] >> 31)));
    }
    return (float)(1 - 2 * (reduce_max(max_keys) & 1)) * magnitude;
}

// 0 if the scale is 0 in f16 too, where its reciprocal might overflow.
static float invert_scale(float scale) {
    return fabsf(scale) > 0x1p-100F ? 1 / scale : 0;
}

static void quantize_q8_0(const F32x4 *values, float scale, I32x4 *integers) {
    enum { ALMOST_HALF_BITS = 0x3EFFFFFF }; // adding that with a value's sign, and truncating, is roundf()
    float reciprocal = invert_scale(scale);
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        F32x4 scaled = values[i] * reciprocal;
        integers[i] =
            __builtin_convertvector(scaled + (F32x4)(((I32x4)scaled & INT32_MIN) | (int)ALMOST_HALF_BITS), I32x4);
    }
}

static void quantize_q4_0(const F32x4 *values, float scale, I32x4 *integers) {
    float reciprocal = invert_scale(scale);
    for (int i = 0; i < BLOCK_VECTORS; i++) {
        F32x4 scaled = values[i] * reciprocal;
        I32x4 rounded = __builtin_convertvector(scaled + (0.5F - Q4_MIN), I32x4) + (int)Q4_MIN;
        integers[i] = rounded + (rounded > (int)Q4_MAX); // a true comparison is -1
    }
}

// ---- One weight

// Returns false if a scale is not finite as an f16.
static bool quantize_column(const QuantizedWeight *weight, int64_t column) {
    static const float F16_OVERFLOW = 65520;
    const Node *literal = weight->literal;
    const PackedMatrix *matrix = &weight->matrix;
    int64_t row_length = literal->shape.sizes[1]->constant, term_stride = weight->term_axis ? 1 : row_length;
    int64_t first = weight->term_axis ? column * row_length : column;
    int64_t first_scale = get_table_offset(matrix, matrix->block_count, 0, column);
    PackedColumn packed = get_packed_column(matrix, column);
    for (int64_t block = 0; block < matrix->block_count; block++) {
        F32x4 values[BLOCK_VECTORS];
        load_as_f32(literal->dtype, literal->bytes, first + block * QUANTIZED_BLOCK_LENGTH * term_stride, term_stride,
                    QUANTIZED_BLOCK_LENGTH, (float *)values);
        float scale = matrix->is_4_bit ? find_extreme_value(values) / Q4_MIN : find_max_magnitude(values) / Q8_MAX;
        if (!(fabsf(scale) < F16_OVERFLOW))
            return false;
        I32x4 integers[BLOCK_VECTORS];
        (matrix->is_4_bit ? quantize_q4_0 : quantize_q8_0)(values, scale, integers);
        append_packed_block(&packed, (const int32_t *)integers);
        scalar_store(DTYPE_F16, weight->scales, first_scale + block * matrix->panel_width, (Scalar){.f = scale});
    }
    return true;
}

static void quantize_matrix(void *argument) {
    QuantizedWeight *weight = argument;
    for (int64_t column = 0; column < weight->matrix.column_count && !weight->overflows; column++)
        weight->overflows = !quantize_column(weight, column);
}

static bool is_bound_matrix(const Node *node) {
    return node->kind == NODE_LITERAL && node->bound_name && node->shape.rank == 2 && dtype_is_float(node->dtype) &&
           dtype_widened(node->dtype) == DTYPE_F32;
}

typedef struct WeightKey {
    const void *bytes;
    int64_t row_count, row_length;
} WeightKey;

static WeightKey get_weight_key(const Node *literal) {
    return (WeightKey){literal->bytes, literal->shape.sizes[0]->constant, literal->shape.sizes[1]->constant};
}

static const QuantizedWeight *find_weight(const Quantizer *quantizer, const Node *node) {
    if (!is_bound_matrix(node))
        return NULL;
    WeightKey key = get_weight_key(node);
    return MAP_GET(&quantizer->weights, key);
}

// A weight's first use decides its `term_axis`.
static void add_weight(Quantizer *quantizer, const Node *literal, int term_axis) {
    Compiler *c = literal->graph->compiler;
    int64_t term_count = literal->shape.sizes[term_axis]->constant;
    if (find_weight(quantizer, literal) || term_count % QUANTIZED_BLOCK_LENGTH != 0)
        return;
    PackedMatrix matrix = {.column_count = literal->shape.sizes[!term_axis]->constant,
                           .block_count = term_count / QUANTIZED_BLOCK_LENGTH,
                           .is_4_bit = quantizer->format == QUANTIZE_Q4_0};
    matrix.min_value = matrix.is_4_bit ? Q4_MIN : quantizer->dot_products == DOT_PRODUCTS_UNSIGNED ? INT8_MIN : 0;
    matrix.panel_width = quantizer->dot_products ? PACKED_PANEL_WIDTH : matrix.column_count;
    matrix.plane_count = quantizer->dot_products ? PACKED_PLANE_COUNT : 1;
    QuantizedWeight *weight = CLONE(c, ((QuantizedWeight){literal, term_axis, .matrix = packed_matrix_new(c, matrix)}));
    weight->scales = NEW_ARRAY(c, uint16_t, count_table_elements(&matrix, matrix.block_count));
    task_queue_add(quantizer->queue, quantize_matrix, weight);
    WeightKey key = get_weight_key(literal);
    MAP_PUT(c, &quantizer->weights, key, weight);
    APPEND(c, quantizer->ordered_weights, weight);
}

// Returns the names of the weights.
static StringList wait_for_weights(Compiler *c, const Quantizer *quantizer) {
    task_queue_wait(quantizer->queue);
    StringList names = {0};
    FOR_EACH (weight, quantizer->ordered_weights) {
        if (weight->overflows)
            fail(c, "cannot quantize '%s': it has a value that is not finite, or too large for an f16 scale",
                 weight->literal->bound_name);
        APPEND(c, names, weight->literal->bound_name);
    }
    return names;
}

// ---- Finding the layers

typedef struct LinearLayer {
    Factor input, weight;
    int term_axis;        // of the product
    int weight_term_axis; // of the weight's literal
} LinearLayer;

// Matches a sum, along a whole axis of a bound matrix, of its products with an input that all of its columns share.
static bool match_linear_layer(const Node *node, LinearLayer *layer) {
    layer->term_axis = find_term_axis(node);
    const Node *product = layer->term_axis < 0 ? NULL : node->operands[0];
    if (!product || !node_is_multiply(product) || product->dtype != DTYPE_F32)
        return false;
    for (int side = 1; side >= 0; side--) {
        layer->weight = resolve_factor(product->operands[side]);
        if (!is_bound_matrix(layer->weight.source))
            continue;
        layer->input = resolve_factor(product->operands[!side]);
        layer->weight_term_axis = find_enumerated_axis(&layer->weight, layer->term_axis);
        if (layer->weight_term_axis >= 0 && (layer->input.axes & layer->weight.axes) == AXIS(layer->term_axis))
            return true;
    }
    return false;
}

// Returns the bound matrix of which `node` gathers whole rows, or NULL.
static const Node *match_embedding(const Node *node) {
    if (node->kind != NODE_GATHER || node->operands[0]->shape.rank != 2)
        return NULL;
    Factor table = resolve_factor(node->operands[0]);
    bool reads_rows = resolve_factor(node->operands[2]).source->kind == NODE_INDEX;
    return reads_rows && is_bound_matrix(table.source) && find_enumerated_axis(&table, 1) == 1 ? table.source : NULL;
}

static void find_weights(Quantizer *quantizer, Graph *graph) {
    const int *use_counts = graph_count_uses(graph);
    FOR_EACH (node, graph->nodes) {
        LinearLayer layer;
        if (use_counts[node->id] && match_linear_layer(node, &layer))
            add_weight(quantizer, layer.weight.source, layer.weight_term_axis);
        else if (use_counts[node->id] && match_embedding(node))
            add_weight(quantizer, match_embedding(node), 1);
    }
}

// ---- Rewriting their uses

static Node *build_scales(Graph *graph, const QuantizedWeight *weight, const MatrixIndex *index) {
    const PackedMatrix *matrix = &weight->matrix;
    return graph_cast(
        build_table_view(graph, matrix, index, DTYPE_F16, weight->scales, matrix->block_count, index->block),
        DTYPE_F32);
}

// Returns the weight's values, in the shape and dtype of its literal. They are inlined into each use.
static Node *build_dequantized(const Node *literal, const QuantizedWeight *weight) {
    Graph *graph = literal->graph;
    IndexMap identity = map_identity(&literal->shape);
    Size length = size_constant(graph->sizes, QUANTIZED_BLOCK_LENGTH), term = identity.index[weight->term_axis];
    MatrixIndex index = {literal->shape, identity.index[!weight->term_axis], size_div(term, length)};
    Node *integers = build_unpacked_terms(graph, &weight->matrix, &index, size_mod(term, length));
    return graph_cast(graph_binary(OP_MUL, graph_cast(integers, DTYPE_F32), build_scales(graph, weight, &index)),
                      literal->dtype);
}

// Returns the greatest magnitude in each block, over Q8_MAX.
static Node *build_term_scales(Node *blocks) {
    Node *magnitudes = graph_reduce(OP_MAX, graph_unary(OP_ABS, blocks), AXIS(blocks->shape.rank - 1));
    return graph_binary_float(OP_MUL, magnitudes, 1.0 / Q8_MAX);
}

// The same, including the sums of pairs of terms. With those scales, products with unsigned bytes add up in pairs to an
// i16, so x86-64 needs no instructions to move signs.
static Node *build_pair_scales(Node *blocks) {
    enum { HALF = QUANTIZED_BLOCK_LENGTH / 2 };
    Node *a = build_term_slice(blocks, 0, HALF), *b = build_term_slice(blocks, HALF, HALF);
    Node *larger = graph_binary(OP_MAX, graph_unary(OP_ABS, a), graph_unary(OP_ABS, b));
    Node *mean = graph_binary(OP_ADD, graph_binary_float(OP_MUL, a, 0.5), graph_binary_float(OP_MUL, b, 0.5));
    Node *halves =
        graph_binary(OP_MAX, graph_binary_float(OP_MUL, larger, 0.5), graph_unary(OP_ABS, mean)); // no overflow
    return graph_binary_float(OP_MUL, graph_reduce(OP_MAX, halves, AXIS(blocks->shape.rank - 1)), 2.0 / Q8_MAX);
}

// Divides each block of f32 `blocks` by a scale, which leaves magnitudes of at most Q8_MAX, and sets `*scales`. The
// scale of a block with a NaN or an infinity is not finite, and so neither is any sum that it is a part of.
static Node *normalize_input(Node *blocks, bool bounds_pairs, Node **scales) {
    static const double MIN_SCALE = 0x1p-118; // keeps a scale, its fraction and its reciprocal normal
    *scales = graph_binary_float(OP_MAX, (bounds_pairs ? build_pair_scales : build_term_scales)(blocks), MIN_SCALE);
    Node *one = graph_splat(blocks->graph, DTYPE_F32, &(*scales)->shape, (Scalar){.f = 1});
    IndexMap broadcast = map_identity(&blocks->shape);
    broadcast.index[--broadcast.rank] = NULL;
    return graph_binary(OP_MUL, blocks, graph_view(graph_binary(OP_DIV, one, *scales), &broadcast));
}

// Rounds small f32 values to i32.
static Node *round_to_integers(Node *values) {
    static const double INTEGER_SHIFTER = 0x1.8p23; // adding it leaves a small integer in the low bits
    Node *shifted = graph_binary_float(OP_ADD, graph_unary(OP_ROUND, values), INTEGER_SHIFTER);
    return graph_binary_int(OP_SUB, graph_pointwise(OP_BITCAST, DTYPE_I32, &shifted), 0x4B400000);
}

// A product with one row waits for its weights to come from memory, so it has time for a second dot product, with
// FRACTION_BITS more bits of the input. With 4-bit weights those would make no difference.
static bool should_keep_fraction(const Node *blocks, const PackedMatrix *matrix) {
    Size element_count = shape_count_elements(blocks->graph->sizes, &blocks->shape);
    return !matrix->is_4_bit && size_is(element_count, matrix->block_count * QUANTIZED_BLOCK_LENGTH);
}

static Node *build_quantized_linear(const LinearLayer *layer, const QuantizedWeight *weight) {
    const PackedMatrix *matrix = &weight->matrix;
    IndexMap block_map;
    Node *input_scales, *blocks = graph_cast(split_into_blocks(&layer->input, layer->term_axis, &block_map), DTYPE_F32);
    Node *normalized = normalize_input(blocks, !matrix->is_4_bit, &input_scales),
         *integers = round_to_integers(normalized);
    MatrixIndex index = {block_map.domain, layer->weight.map.index[!weight->term_axis],
                         block_map.index[block_map.rank - 1]};
    Node *sums = build_block_dot(matrix, &index, integers, &block_map);
    if (should_keep_fraction(blocks, matrix)) {
        Node *scaled = round_to_integers(graph_binary_float(OP_MUL, normalized, 1 << FRACTION_BITS));
        Node *fractions = graph_binary(OP_SUB, scaled, graph_binary_int(OP_SHL, integers, FRACTION_BITS));
        sums = graph_binary(OP_ADD, graph_binary_int(OP_SHL, sums, FRACTION_BITS),
                            build_block_dot(matrix, &index, fractions, &block_map));
        input_scales = graph_binary_float(OP_MUL, input_scales, 1.0 / (1 << FRACTION_BITS));
    }
    Node *terms = graph_binary(OP_MUL, graph_cast(sums, DTYPE_F32), build_scales(blocks->graph, weight, &index));
    return graph_reduce(OP_ADD, graph_binary(OP_MUL, terms, graph_view(input_scales, &block_map)),
                        AXIS(layer->term_axis));
}

static Node *rewrite_linear_layer(const Node *old, Node *const *operands, void *quantizer) {
    Node *node = graph_rebuild(old, operands);
    LinearLayer layer;
    const QuantizedWeight *weight =
        match_linear_layer(node, &layer) ? find_weight(quantizer, layer.weight.source) : NULL;
    return weight && weight->term_axis == layer.weight_term_axis ? build_quantized_linear(&layer, weight) : node;
}

static Node *rewrite_literal(const Node *old, Node *const *operands, void *quantizer) {
    const QuantizedWeight *weight = find_weight(quantizer, old);
    return weight ? build_dequantized(old, weight) : graph_rebuild(old, operands);
}

StringList quantize_weights(Compiler *c, Graph *const *graphs, int count, QuantizeFormat format,
                            DotProducts dot_products) {
    Quantizer quantizer = {.format = format, .dot_products = dot_products, .queue = task_queue_new(c)};
    for (int i = 0; i < count; i++)
        find_weights(&quantizer, graphs[i]);
    StringList names = wait_for_weights(c, &quantizer);
    for (int i = 0; i < count; i++) {
        for (Graph *graph = graphs[i]; graph; graph = graph->prefix) {
            if (dot_products)
                graph_rewrite(graph, rewrite_linear_layer, &quantizer);
            graph_rewrite(graph, rewrite_literal, &quantizer);
        }
    }
    return names;
}
