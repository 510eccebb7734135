// Constant matrices of 8-bit or 4-bit integers, in the K-interleaved layout that OP_DOT reads, and the nodes that
// read them. The layout is the same for every instruction set, so an object holds one copy.
#pragma once

#include "ir/graph.h"

enum {
    QUANTIZED_BLOCK_LENGTH = 32, // the terms in one unrolled dot product
    PACKED_PANEL_WIDTH = 16,     // columns: one cache line of i32, and a multiple of every vector's lanes
    PACKED_PLANE_COUNT = 4,      // a core reads memory much faster as so many distant streams than as one
};

// A column is one output feature, and has `block_count` blocks of terms. A block is 8 words, or 4 if `is_4_bit`. The
// bytes of word j are terms j, j + 16, j + 8 and j + 24. With 4 bits, those are the low nibbles, and each high nibble
// is 4 terms later. Nibbles are unsigned offsets from `min_value`. So are bytes, unless that is 0: then they are
// signed.
typedef struct PackedMatrix {
    int64_t column_count, block_count;
    int64_t panel_width; // each panel of so many columns is contiguous: see Node.panel_width
    int plane_count;     // word j of each block is in plane j % plane_count. Each plane is a table of its own
    bool is_4_bit;
    int min_value;
    uint32_t *words;
} PackedMatrix;

// Allocates the words of `model`.
PackedMatrix packed_matrix_new(Compiler *c, PackedMatrix model);
int64_t count_packed_words(const PackedMatrix *matrix);
// The element count of a table with `row_count` rows and the matrix's panels, and the offset of one of its elements.
int64_t count_table_elements(const PackedMatrix *matrix, int64_t row_count);
int64_t get_table_offset(const PackedMatrix *matrix, int64_t row_count, int64_t row, int64_t column);

// Writes the blocks of one column, in order.
typedef struct PackedColumn {
    const PackedMatrix *matrix;
    uint32_t *next_row; // in plane 0
    int64_t plane_length;
} PackedColumn;

PackedColumn get_packed_column(const PackedMatrix *matrix, int64_t column);
// `values` are QUANTIZED_BLOCK_LENGTH terms. None may be -128.
void append_packed_block(PackedColumn *column, const int32_t *values);

// A position in the matrix for each point of `domain`.
typedef struct MatrixIndex {
    Shape domain;
    Size column, block;
} MatrixIndex;

// Returns `table[row, index->column]`, for a table of `row_count` rows with the matrix's panels.
Node *build_table_view(Graph *graph, const PackedMatrix *matrix, const MatrixIndex *index, DType dtype,
                       const void *table, int64_t row_count, Size row);
// Returns term number `term` of each block, as i32.
Node *build_unpacked_terms(Graph *graph, const PackedMatrix *matrix, const MatrixIndex *index, Size term);
// Returns `count` terms from `first` on of `blocks`, which is [..., QUANTIZED_BLOCK_LENGTH].
Node *build_term_slice(Node *blocks, int first, int count);
// Returns the i32 dot product of each block with a row of `inputs`: an i32[..., QUANTIZED_BLOCK_LENGTH] whose values
// fit in i8. `input_map` goes from the domain to its leading axes. For a matrix of unsigned bytes, inputs i
// and i + 16 of a block must add up to at most 128 in magnitude.
Node *build_block_dot(const PackedMatrix *matrix, const MatrixIndex *index, Node *inputs, const IndexMap *input_map);
