// The rewrites of a whole module that store its constants as small integers. They run before the graph passes, and
// all functions share each packed copy.
#pragma once

#include "ir/graph.h"

typedef enum { QUANTIZE_NONE, QUANTIZE_Q8_0, QUANTIZE_Q4_0, QUANTIZE_FORMAT_COUNT } QuantizeFormat;
extern const char *const QUANTIZE_FORMAT_NAMES[QUANTIZE_FORMAT_COUNT];

// The 8-bit weights that the machine's dot products are fastest with.
typedef enum { DOT_PRODUCTS_NONE, DOT_PRODUCTS_SIGNED, DOT_PRODUCTS_UNSIGNED } DotProducts;

// Quantizes the bound weights of linear layers and embeddings, and returns their names. If `dot_products`, a
// linear layer's input is rounded to 8 bits too.
StringList quantize_weights(Compiler *c, Graph *const *graphs, int count, QuantizeFormat format,
                            DotProducts dot_products);
// Rewrites the sums of products of an i8 tensor and a constant matrix of small integers to use OP_DOT. It is exact.
void pack_integer_products(Graph *const *graphs, int count);
