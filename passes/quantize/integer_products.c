// Sums of products of an i8 tensor and a constant matrix of small integers become chains of OP_DOT. The matrix is
// stored in as few bits as its values need, however the program unpacks it, so any block format gets the same code.
#include "passes/quantize/quantize.h"

#include "passes/graph/fold_constants.h"
#include "passes/quantize/factors.h"
#include "passes/quantize/packed_matrix.h"

#include <string.h>

enum { MAX_TERMS = 1 << 16 };        // their sum fits in an i32
enum { MIN_MATRIX_ELEMENTS = 1024 }; // empirical

// The matrix as the product reads it: [columns, groups, terms]. A group is an axis that the input has too.
enum { COLUMN, GROUP, TERM, MATRIX_RANK };
typedef struct IntegerMatrix {
    const Node *literal;
    int axes[MATRIX_RANK]; // of the product, or -1
    int64_t extents[MATRIX_RANK], strides[MATRIX_RANK], first;
    int64_t min_value, max_value;
} IntegerMatrix;

// Which bits of `value - min_value` a packed matrix holds.
typedef enum { WHOLE_BYTE, LOW_NIBBLE, HIGH_NIBBLE } BitField;

// ---- Matching

static bool find_matrix_axes(const Factor *input, const Factor *weight, int term_axis, IntegerMatrix *matrix) {
    Axes roles[MATRIX_RANK] = {weight->axes & ~input->axes, weight->axes & input->axes & ~AXIS(term_axis),
                               weight->axes & input->axes & AXIS(term_axis)};
    SizePool *sizes = weight->source->graph->sizes;
    Size offset = size_constant(sizes, 0), stride = offset;
    for (int d = 0; d < weight->map.rank; d++)
        offset = size_add(size_mul(offset, weight->source->shape.sizes[d]), weight->map.index[d]);
    for (int role = 0; role < MATRIX_RANK; role++) {
        int axis = matrix->axes[role] = roles[role] ? __builtin_ctz(roles[role]) : -1;
        Size extent = axis < 0 ? size_constant(sizes, 1) : weight->map.domain.sizes[axis];
        if (axis < 0 ? role != GROUP : !size_split_linear(offset, size_index(axis, extent), &stride, &offset))
            return false;
        if (!size_is_constant(extent) || !size_is_constant(stride))
            return false;
        matrix->extents[role] = extent->constant;
        matrix->strides[role] = stride->constant;
    }
    matrix->first = offset->constant;
    return size_is_constant(offset) && matrix->extents[TERM] <= MAX_TERMS &&
           matrix->extents[COLUMN] * matrix->extents[GROUP] * matrix->extents[TERM] >= MIN_MATRIX_ELEMENTS;
}

// Loads the terms of block number `block` of a column.
static void load_block(const IntegerMatrix *matrix, int64_t column, int64_t block, int64_t *values) {
    int64_t term = block * QUANTIZED_BLOCK_LENGTH, term_count = matrix->extents[TERM];
    int64_t first = matrix->first + column * matrix->strides[COLUMN] + term / term_count * matrix->strides[GROUP] +
                    term % term_count * matrix->strides[TERM];
    for (int i = 0; i < QUANTIZED_BLOCK_LENGTH; i++)
        values[i] = scalar_load(matrix->literal->dtype, matrix->literal->bytes, first + i * matrix->strides[TERM]).i;
}

static int64_t count_blocks(const IntegerMatrix *matrix) {
    return matrix->extents[GROUP] * matrix->extents[TERM] / QUANTIZED_BLOCK_LENGTH;
}

// Returns whether the values are those of an i8 or a u8.
static bool find_value_range(IntegerMatrix *matrix) {
    int64_t values[QUANTIZED_BLOCK_LENGTH];
    matrix->min_value = INT64_MAX;
    matrix->max_value = INT64_MIN;
    for (int64_t column = 0; column < matrix->extents[COLUMN]; column++) {
        for (int64_t block = 0; block < count_blocks(matrix); block++) {
            load_block(matrix, column, block, values);
            for (int i = 0; i < QUANTIZED_BLOCK_LENGTH; i++) {
                matrix->min_value = MIN(matrix->min_value, values[i]);
                matrix->max_value = MAX(matrix->max_value, values[i]);
            }
        }
    }
    return matrix->min_value >= INT8_MIN && matrix->max_value <= (matrix->min_value < 0 ? INT8_MAX : UINT8_MAX);
}

static bool match_integer_matrix(const Factor *input, const Factor *weight, int term_axis, IntegerMatrix *matrix) {
    if (input->source->dtype != DTYPE_I8 || is_foldable(input->source) || !is_foldable(weight->source) ||
        !find_matrix_axes(input, weight, term_axis, matrix))
        return false;
    matrix->literal = weight->source->kind == NODE_LITERAL ? weight->source : fold_constant(weight->source);
    return matrix->literal->kind == NODE_LITERAL && find_value_range(matrix);
}

// ---- Rewriting

// Returns the copy that an earlier function made, if it is equal.
static PackedMatrix deduplicate_matrix(Compiler *c, Map *copies, PackedMatrix packed) {
    size_t byte_count = count_packed_words(&packed) * sizeof *packed.words;
    uint64_t key[] = {hash_bytes(packed.words, byte_count), byte_count};
    uint32_t *earlier = MAP_GET(copies, key);
    if (earlier && memcmp(earlier, packed.words, byte_count) == 0)
        packed.words = earlier;
    else
        MAP_PUT(c, copies, key, packed.words);
    return packed;
}

static PackedMatrix pack_bit_field(const IntegerMatrix *matrix, BitField field, Map *copies) {
    Compiler *c = matrix->literal->graph->compiler;
    PackedMatrix packed =
        packed_matrix_new(c, (PackedMatrix){matrix->extents[COLUMN], count_blocks(matrix), PACKED_PANEL_WIDTH,
                                            PACKED_PLANE_COUNT, .is_4_bit = field != WHOLE_BYTE});
    int64_t values[QUANTIZED_BLOCK_LENGTH];
    int32_t fields[QUANTIZED_BLOCK_LENGTH];
    for (int64_t column = 0; column < packed.column_count; column++) {
        PackedColumn packed_column = get_packed_column(&packed, column);
        for (int64_t block = 0; block < packed.block_count; block++) {
            load_block(matrix, column, block, values);
            for (int i = 0; i < QUANTIZED_BLOCK_LENGTH; i++)
                fields[i] = (int32_t)(field == WHOLE_BYTE
                                          ? values[i]
                                          : (values[i] - matrix->min_value) >> 4 * (field == HIGH_NIBBLE) & 0xF);
            append_packed_block(&packed_column, fields);
        }
    }
    packed.min_value = field == LOW_NIBBLE ? (int)matrix->min_value : 0;
    return deduplicate_matrix(c, copies, packed);
}

// OP_DOT takes neither -128 nor unsigned bytes, so a matrix with those is split into two of nibbles.
static Node *build_integer_product(const Factor *input, const IntegerMatrix *matrix, Map *copies) {
    IndexMap block_map;
    Node *inputs = graph_cast(split_into_blocks(input, matrix->axes[TERM], &block_map), DTYPE_I32);
    IndexMap identity = map_identity(&block_map.domain);
    MatrixIndex index = {block_map.domain, identity.index[matrix->axes[COLUMN]], identity.index[matrix->axes[TERM]]};
    if (matrix->axes[GROUP] >= 0)
        index.block = size_add(index.block, size_times(identity.index[matrix->axes[GROUP]],
                                                       matrix->extents[TERM] / QUANTIZED_BLOCK_LENGTH));
    bool fits_nibble = matrix->max_value - matrix->min_value <= 0xF;
    bool fits_byte = matrix->min_value > INT8_MIN && matrix->max_value <= INT8_MAX;
    PackedMatrix packed = pack_bit_field(matrix, fits_byte && !fits_nibble ? WHOLE_BYTE : LOW_NIBBLE, copies);
    Node *sums = build_block_dot(&packed, &index, inputs, &block_map);
    if (!fits_byte && !fits_nibble) {
        packed = pack_bit_field(matrix, HIGH_NIBBLE, copies);
        Node *high_sums = build_block_dot(&packed, &index, inputs, &block_map);
        sums = graph_binary(OP_ADD, sums, graph_binary_int(OP_SHL, high_sums, 4));
    }
    return graph_reduce(OP_ADD, sums, AXIS(matrix->axes[TERM]));
}

// The multiplication whose exact results `node` sums, or NULL.
static const Node *find_integer_product(const Node *node) {
    if (find_term_axis(node) < 0 || !dtype_is_integer(node->dtype))
        return NULL;
    const Node *terms = is_widening_cast(node->operands[0]) ? node->operands[0]->operands[0] : node->operands[0];
    return node_is_multiply(terms) && dtype_bytes(terms->dtype) >= 2 ? terms : NULL;
}

static Node *rewrite_integer_product(const Node *old, Node *const *operands, void *copies) {
    Node *node = graph_rebuild(old, operands);
    const Node *product = find_integer_product(node);
    for (int side = 0; product && side < 2; side++) {
        Factor input = resolve_factor(product->operands[side]), weight = resolve_factor(product->operands[!side]);
        IntegerMatrix matrix;
        if (match_integer_matrix(&input, &weight, find_term_axis(node), &matrix))
            return graph_cast(build_integer_product(&input, &matrix, copies), node->dtype);
    }
    return node;
}

static bool has_integer_product(const Graph *graph) {
    FOR_EACH (node, graph->nodes)
        if (find_integer_product(node))
            return true;
    return false;
}

void pack_integer_products(Graph *const *graphs, int count) {
    Map copies = {0};
    for (int i = 0; i < count; i++)
        if (has_integer_product(graphs[i]))
            graph_rewrite(graphs[i], rewrite_integer_product, &copies);
}
