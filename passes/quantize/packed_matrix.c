// Packs integer matrices for OP_DOT, and builds the nodes that read them.
#include "passes/quantize/packed_matrix.h"

#include "support/simd.h"

#include <string.h>

enum { WORD_BYTES = 4, BLOCK_WORDS = QUANTIZED_BLOCK_LENGTH / WORD_BYTES };

static const int FIRST_TERMS[WORD_BYTES] = {0, 16, 8, 24}; // by byte: its term in word 0

static int count_block_words(const PackedMatrix *matrix) {
    return matrix->is_4_bit ? BLOCK_WORDS / 2 : BLOCK_WORDS;
}

// Of one plane.
static int64_t count_word_rows(const PackedMatrix *matrix) {
    return matrix->block_count * count_block_words(matrix) / matrix->plane_count;
}

int64_t count_table_elements(const PackedMatrix *matrix, int64_t row_count) {
    return (matrix->column_count + matrix->panel_width - 1) / matrix->panel_width * matrix->panel_width * row_count;
}

int64_t get_table_offset(const PackedMatrix *matrix, int64_t row_count, int64_t row, int64_t column) {
    return get_panel_offset(row_count, matrix->panel_width, row, column);
}

int64_t count_packed_words(const PackedMatrix *matrix) {
    return matrix->plane_count * count_table_elements(matrix, count_word_rows(matrix));
}

static uint32_t *get_plane(const PackedMatrix *matrix, int plane) {
    return matrix->words + plane * count_table_elements(matrix, count_word_rows(matrix));
}

PackedMatrix packed_matrix_new(Compiler *c, PackedMatrix model) {
    model.words = NEW_ARRAY(c, uint32_t, count_packed_words(&model));
    return model;
}

PackedColumn get_packed_column(const PackedMatrix *matrix, int64_t column) {
    int64_t row_count = count_word_rows(matrix);
    return (PackedColumn){matrix, matrix->words + get_table_offset(matrix, row_count, 0, column),
                          count_table_elements(matrix, row_count)};
}

// Returns four consecutive words, of which the first starts at `values`.
static U32x4 pack_words(const int32_t *values, int32_t offset) {
    U32x4 words = {0}, terms;
    for (int byte = 0; byte < WORD_BYTES; byte++) {
        memcpy(&terms, values + FIRST_TERMS[byte], sizeof terms);
        words |= ((terms - (uint32_t)offset) & 0xFF) << 8 * byte;
    }
    return words;
}

void append_packed_block(PackedColumn *column, const int32_t *values) {
    const PackedMatrix *matrix = column->matrix;
    U32x4 halves[] = {pack_words(values, matrix->min_value), pack_words(values + BLOCK_WORDS / 2, matrix->min_value)};
    if (matrix->is_4_bit)
        halves[0] |= halves[1] << 4;
    uint32_t words[BLOCK_WORDS];
    memcpy(words, halves, sizeof words);
    for (int j = 0; j < count_block_words(matrix); column->next_row += matrix->panel_width)
        for (int plane = 0; plane < matrix->plane_count; plane++)
            column->next_row[plane * column->plane_length] = words[j++];
}

// ---- Nodes

// Columns that start at a later panel get a literal of their own, so that they are still read as whole vectors.
Node *build_table_view(Graph *graph, const PackedMatrix *matrix, const MatrixIndex *index, DType dtype,
                       const void *table, int64_t row_count, Size row) {
    int64_t first = index->column->constant, width = matrix->panel_width;
    Size column = size_plus(index->column, -first);
    if (first % width != 0 || !size_is_nonnegative(column)) {
        first = 0;
        column = index->column;
    }
    int64_t end = MIN(size_interval(index->column).max, matrix->column_count - 1) / width * width + width;
    Shape shape = {2, {size_constant(graph->sizes, row_count), size_constant(graph->sizes, end - first)}};
    const char *bytes = (const char *)table + first * row_count * dtype_bytes(dtype);
    IndexMap map = {.domain = index->domain, .rank = 2, .index = {row, column}};
    return graph_view(graph_packed_literal(graph, dtype, &shape, bytes, (int)width), &map);
}

static Node *build_word_view(Graph *graph, const PackedMatrix *matrix, const MatrixIndex *index, Size word) {
    Size plane_count = size_constant(graph->sizes, matrix->plane_count);
    Size row = size_add(size_times(index->block, count_block_words(matrix) / matrix->plane_count),
                        size_div(word, plane_count));
    Node *plane_index = graph_cast(graph_index(graph, &index->domain, size_mod(word, plane_count)), DTYPE_I32),
         *result = NULL;
    for (int plane = 0; plane < matrix->plane_count; plane++) {
        if (plane_index->kind == NODE_SPLAT && plane_index->splat.i != plane)
            continue;
        Node *view =
            build_table_view(graph, matrix, index, DTYPE_I32, get_plane(matrix, plane), count_word_rows(matrix), row);
        Node *number = graph_splat(graph, DTYPE_I32, &index->domain, (Scalar){.i = plane});
        result = result ? graph_select(graph_binary(OP_EQ, plane_index, number), view, result) : view;
    }
    return result;
}

Node *build_unpacked_terms(Graph *graph, const PackedMatrix *matrix, const MatrixIndex *index, Size term) {
    Size block_words = size_constant(graph->sizes, BLOCK_WORDS);
    Size stored_words = size_constant(graph->sizes, count_block_words(matrix));
    Size quarter = size_div(term, block_words), two = size_constant(graph->sizes, 2);
    Size byte = size_add(size_times(size_mod(quarter, two), 2), size_div(quarter, two)); // inverts FIRST_TERMS
    Size bit = size_add(size_times(byte, 8), size_times(size_div(size_mod(term, block_words), stored_words), 4));
    Node *word = build_word_view(graph, matrix, index, size_mod(term, stored_words));
    Node *shifted = graph_binary(OP_LSHR, word, graph_cast(graph_index(graph, &index->domain, bit), DTYPE_I32));
    if (matrix->is_4_bit || matrix->min_value)
        return graph_binary_int(OP_ADD, graph_binary_int(OP_AND, shifted, matrix->is_4_bit ? 0xF : 0xFF),
                                matrix->min_value);
    return graph_binary_int(OP_SHR, graph_binary_int(OP_SHL, shifted, 24), 24);
}

Node *build_term_slice(Node *blocks, int first, int count) {
    SizePool *sizes = blocks->graph->sizes;
    View slice =
        view_slice(&blocks->shape, blocks->shape.rank - 1, size_constant(sizes, first), 1, size_constant(sizes, count));
    return graph_view(blocks, &slice.forward);
}

// Packs i32[..., QUANTIZED_BLOCK_LENGTH] into i32[..., BLOCK_WORDS], in the order of a matrix's bytes. That order needs
// no strided loads.
static Node *build_input_words(Node *inputs) {
    Node *words = NULL;
    for (int64_t i = 0; i < WORD_BYTES; i++) {
        Node *byte = graph_binary_int(OP_AND, build_term_slice(inputs, FIRST_TERMS[i], BLOCK_WORDS), 0xFF);
        words = words ? graph_binary(OP_OR, words, graph_binary_int(OP_SHL, byte, 8 * i)) : byte;
    }
    return words;
}

Node *build_block_dot(const PackedMatrix *matrix, const MatrixIndex *index, Node *inputs, const IndexMap *input_map) {
    Graph *graph = inputs->graph;
    Node *input_words = build_input_words(inputs), *sum = graph_splat(graph, DTYPE_I32, &index->domain, (Scalar){0});
    IndexMap word_map = *input_map;
    word_map.rank++;
    Op op = !matrix->is_4_bit && matrix->min_value ? OP_UDOT : OP_DOT;
    for (int step = 0; step < BLOCK_WORDS; step++) {
        // The two nibbles of a word are used consecutively, so that few registers are live.
        int word = matrix->is_4_bit ? step / 2 : step;
        bool is_high_nibble = matrix->is_4_bit && step % 2;
        Node *weights = build_word_view(graph, matrix, index, size_constant(graph->sizes, word));
        if (is_high_nibble)
            weights = graph_binary_int(OP_LSHR, weights, 4);
        if (matrix->is_4_bit)
            weights = graph_binary_int(OP_AND, weights, LOW_NIBBLES);
        word_map.index[input_map->rank] = size_constant(graph->sizes, word + is_high_nibble * BLOCK_WORDS / 2);
        sum = graph_pointwise(op, DTYPE_I32, (Node *[]){graph_view(input_words, &word_map), weights, sum});
    }
    if (!matrix->min_value)
        return sum;
    Node *offsets = graph_reduce(OP_ADD, graph_binary_int(OP_MUL, inputs, matrix->min_value), AXIS(input_map->rank));
    return graph_binary(OP_ADD, sum, graph_view(offsets, input_map));
}
