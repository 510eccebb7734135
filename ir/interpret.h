// The reference interpreter, which defines the semantics of a graph element by element. Floats are computed in f64.
#pragma once

#include "ir/graph.h"

// A tensor in row-major order.
typedef struct Array {
    int rank;
    int64_t sizes[MAX_RANK];
    int64_t count;
    Scalar *elements;
} Array;

typedef struct Interpreter Interpreter;

enum { NO_SLOT = -1 };

typedef struct InterpreterArguments {
    const int64_t *dims;           // as graph->dims
    const void *const *parameters; // as graph->parameters: a tensor's memory, a double or an int64_t. Only read
    uint64_t seed, offset;
    bool rounds_every_node; // round every node's value to its dtype, and not only those of casts
    // If not NULL, called after each node is computed. `values`, by node id, holds the node's and its operands'.
    void (*observe)(Interpreter *, const Node *, const Array *values, void *context);
    // If not NULL, called after a loop copies `values[source]` into `values[destination]`, from the element `offset`
    // on. With the source NO_SLOT, the destination is a new tensor that is exact. `values` has two slots for each node:
    // the second, at its id plus the node count, holds a variable's next value.
    void (*observe_copy)(const Array *values, int destination, int source, int64_t offset, void *context);
    void *context;
} InterpreterArguments;

typedef struct Interpretation {
    const Message *error;   // the requirement or check that failed, or NULL
    const char *error_text; // its text, with the placeholders filled in
    // By node id, unless there was an error: the value of each root, such as a result or a parameter's update.
    Array *values;
} Interpretation;

// The values are valid until compiler_free(), and do not count against the memory limit.
Interpretation interpret(Graph *graph, const InterpreterArguments *arguments);
// For `observe`: evaluates `node` on other `operands`, without rounding. The caller frees the elements.
Array interpret_node(Interpreter *in, const Node *node, const Array *operands);
// Returns the row-major bytes of `nodes`, which are in id order and use no parameter or symbol. Rounds every node.
const void **interpret_constants(Graph *graph, NodeList nodes);
