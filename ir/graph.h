// The tensor graph: one exported function as pure, hash-consed operations on whole tensors.
//
// It has no implicit broadcasting, type promotion, aliasing or mutation: the frontend makes those explicit.
#pragma once

#include "ir/view.h"
#include "support/text.h"

typedef struct Graph Graph;
typedef struct OutlinedLoop OutlinedLoop; // see outline.h
typedef struct Region Region;             // see region.h. NULL stands for the function itself

enum { MAX_NODES = 1 << 18, MAX_OPERANDS = MAX_RANK + 2 }; // the node limit bounds compile time

typedef enum {
    NODE_PARAMETER,    // a tensor as the caller passed it, or a `float` as f64[()]
    NODE_RANDOM_STATE, // i64[2]: the context's seed and offset, which is 1 greater at the next call
    NODE_SPLAT,        // one value everywhere
    NODE_LITERAL,      // row-major bytes
    NODE_INDEX,        // i64: an expression of sizes and of the element's own index
    NODE_POINTWISE,    // operands of the node's own shape
    NODE_VIEW,         // (source); zero where the map's conditions fail
    NODE_GATHER,       // (source, an i64 index of the node's shape for each source axis); any value if out of range
    NODE_SCATTER,      // (base, values, an i64 index of the values' shape for each base axis); skips if out of range
    NODE_UPDATE,       // (base, values): the base, with the values in the region that an injective map selects
    NODE_REDUCE,       // (source); the reduced axes are removed
    NODE_SCAN,         // (source); inclusive
    NODE_SORT,         // (i32 or i64 keys): the first i64 indices of a stable ascending argsort of the last axis
    NODE_CARRIED,      // a loop variable's value at the start of an iteration
    NODE_LOOP,         // (condition, then carried, initial and next for each variable): i64[()], the iterations run
    NODE_FINAL,        // (loop, carried): the variable's value after the loop
    NODE_STACK,        // (loop, value): the value at each iteration, along a new first axis; any value past the last
    // Only in an outlined graph, which has none of the previous four
    NODE_BUFFER, // (initial?): memory that one call overwrites
    NODE_CALL,   // (an argument for each parameter of the body): runs a loop. A bool[()] that is true unless it fails
    NODE_OUTPUT, // (buffer, call): the buffer after the call
} NodeKind;

typedef struct Node {
    Graph *graph;
    int id; // its index in graph->nodes, greater than those of its operands
    NodeKind kind;
    DType dtype;
    Shape shape;
    Span span;
    Region *region;
    int operand_count;
    struct Node **operands;
    Op op;     // POINTWISE: any. REDUCE: add, mul, max_num, max or min. SCAN: add, mul or max
    Axes axes; // REDUCE, SCAN
    union {
        int parameter;
        int variable; // CARRIED, BUFFER: a number that no other has
        Region *body; // LOOP
        const OutlinedLoop *callee;
        Scalar splat;
        const void *bytes;
        Size index;
        const IndexMap *map; // UPDATE: from the values' index to the base's, with no conditions
    };
    const IndexMap *inverse; // UPDATE: from the base's index to the values'. Its conditions hold in the region
    const char *bound_name;  // LITERAL: the parameter that --bind gave it to, or NULL
    // LITERAL: if not 0, it is a packed matrix, which is never folded, and get_panel_offset() gives its layout.
    int panel_width;
    // SCATTER adds to the base; otherwise it keeps the last value in row-major order.
    // With the `op` OP_MAX it keeps the greatest instead; its base is then a splat, of i32 or i64.
    // UPDATE adds to the base, and may turn -0.0 into 0.0 outside its region.
    bool accumulates;
} Node;
typedef LIST(Node *) NodeList;

// The offset of an element in a matrix whose panels of `width` columns are each contiguous and row-major.
static inline int64_t get_panel_offset(int64_t row_count, int64_t width, int64_t row, int64_t column) {
    return (column / width * row_count + row) * width + column % width;
}

static inline bool node_is_multiply(const Node *node) {
    return node->kind == NODE_POINTWISE && node->op == OP_MUL;
}

static inline bool is_zero_splat(const Node *node) {
    return node->kind == NODE_SPLAT && node->splat.i == 0;
}

// How a scatter combines a value with the element at its destination, or OP_COUNT if it replaces that.
static inline Op scatter_get_op(const Node *scatter) {
    return scatter->accumulates ? OP_ADD : scatter->op == OP_MAX ? OP_MAX : OP_COUNT;
}

static inline bool node_belongs_to_call(const Node *node) {
    return node->kind == NODE_BUFFER || node->kind == NODE_CALL || node->kind == NODE_OUTPUT;
}

// Whether the node needs loops of its own, and can't be inlined into an expression.
static inline bool node_is_materialized(const Node *node) {
    return node->kind == NODE_REDUCE || node->kind == NODE_SCAN || node->kind == NODE_SORT ||
           node->kind == NODE_SCATTER || node->kind == NODE_UPDATE || node_belongs_to_call(node);
}

// Whether the node is operands[0] with some elements changed, so that it may be computed in that operand's memory.
static inline bool node_is_partial_write(const Node *node) {
    return node->kind == NODE_SCATTER || node->kind == NODE_UPDATE || node->kind == NODE_OUTPUT ||
           (node->kind == NODE_BUFFER && node->operand_count);
}

static inline bool node_is_control_flow(const Node *node) {
    return node->kind == NODE_CARRIED || node->kind == NODE_LOOP || node->kind == NODE_FINAL ||
           node->kind == NODE_STACK;
}

static inline const IndexMap *node_get_map(const Node *node) {
    return node->kind == NODE_VIEW || node->kind == NODE_UPDATE ? node->map : NULL;
}

typedef enum { PARAMETER_TENSOR, PARAMETER_FLOAT, PARAMETER_INT } ParameterKind;

// In the order of the C signature. The fields of a record are consecutive parameters with dotted names.
typedef struct Parameter {
    const char *name;
    ParameterKind kind;
    DType dtype;
    Shape shape;
    Size symbol;        // PARAMETER_INT
    Node *update;       // the value written back to the caller's memory, or NULL if it is not written
    const char *record; // the class of the outermost record that it is a field of, or NULL

    bool is_written_in_grad_mode; // outside no_grad, and not through `.data` or detach()
    bool is_complex;              // in the ABI, where the last axis of `shape` is part of the element
} Parameter;

// A parameter or a field of the type list[T, length]. Each tensor or number in it is a Parameter.
typedef struct ListParameter {
    const char *name;
    int length;
} ListParameter;

typedef enum { PRINT_TEXT, PRINT_NUMBER, PRINT_TENSOR } PrintKind;

enum { MAX_MESSAGE_ELEMENTS = 64 }; // the maximum number of a tensor's elements that a message shows
#define MESSAGE_PIECE_MARKER '\xFF'

// A segment of a message, formatted as print() would format it.
typedef struct MessagePiece {
    PrintKind kind;
    const char *text; // as in a Print
    DType dtype;
    // Computed only when the check fails. NUMBER: an i64[()] or f64[()], or NULL if a size has its bits.
    // TENSOR: its first MESSAGE_ELEMENTS elements.
    Node *value;
    int size_count;          // how many of Message.values it consumes: a tensor's shape, or a number's bits
    const char *description; // replaces the value in a compile-time error
} MessagePiece;
typedef LIST(MessagePiece) MessagePieceList;

// The message of a run-time error. Each {} in `text` is a placeholder for the next of `values`, and each
// MESSAGE_PIECE_MARKER for the next of `pieces`.
typedef struct Message {
    Span span;
    const char *text;
    SizeList values;
    MessagePieceList pieces;
} Message;

// Checked on entry, in order: each may rely on those before it.
typedef struct Requirement {
    Size nonnegative;
    Message message;
    int print_count;   // the number of prints that precede it
    bool prints_nodes; // `message` has only descriptions of its nodes; Graph.prefix computes their values
} Requirement;

// Checked before any parameter is written.
typedef struct Check {
    Node *condition; // bool[()]
    Message message;
    int print_count; // the number of prints that precede it
    Region *region;
} Check;

typedef struct ComputedSize {
    Size symbol;
    Node *value; // i64[()]
    Region *region;
} ComputedSize;

// A segment of print() output. A number is formatted as in Python, and a tensor as in PyTorch.
typedef struct Print {
    PrintKind kind;
    const char *text; // TEXT: itself. NUMBER: a format such as ".3f", or "". TENSOR: a suffix such as
                      // "requires_grad=True", or ""
    Node *value;
    bool is_complex; // as in a Parameter
    Region *region;
} Print;

struct Graph {
    Compiler *compiler;
    SizePool *sizes;
    const char *name, *docstring;
    Span span;
    SizeList dims; // the symbols of the run-time sizes, in the order of the C signature
    LIST(Parameter) parameters;
    int state_count; // its last parameters are so many tensors: all of the module's state, or none
    LIST(ListParameter) list_parameters;
    NodeList results;
    LIST(int) complex_results; // the indices of those that are complex in the ABI, as a Parameter may be
    LIST(Requirement) requirements;
    LIST(Check) checks;
    LIST(ComputedSize) computed_sizes;
    LIST(Print) prints;
    NodeList effectful_loops; // those whose region `has_effects`
    // The seed and offset after the file's top-level statements, for a context that the host hasn't seeded. NULL if
    // they set no seed.
    const int64_t *top_level_random_state;

    // The same function up to its last requirement that follows a print or shows nodes, with no results or updates. It
    // runs when a requirement fails, and may have its own prefix. NULL if there is no such requirement.
    Graph *prefix;
    bool is_prefix;
    // Its parameters may be left changed if a check fails, so writes neither wait for checks nor keep an undo log.
    bool is_loop_body;
    Graph *outlined; // if it has regions: the same function without them, which is what the backends compile
    // If not 0, graph_require() sets `is_prefix` and unwinds instead of adding the requirement with this number.
    int requirement_limit;

    NodeList nodes;
    Map interned, maps;
    Region *region; // the current one, for new nodes and effects
    int region_count, variable_count;
    Span current_span; // the span for new nodes when the compiler has no origin
};

Graph *graph_new(Compiler *c, const char *name, Span span);

// False for a node that graph_rewrite() has replaced or dropped.
static inline bool graph_contains(const Graph *graph, const Node *node) {
    return node->id < graph->nodes.count && graph->nodes.items[node->id] == node;
}

// ---- Builders. Each infers its node's type, and returns an existing node when there is an equal one. They fold
// operations on splats and compose nested views, so a result may have a different NodeKind than the builder's name.

Node *graph_parameter(Graph *graph, int parameter);
Node *graph_random_state(Graph *graph);
Node *graph_splat(Graph *graph, DType dtype, const Shape *shape, Scalar value);
Node *graph_literal(Graph *graph, DType dtype, const Shape *shape, const void *bytes); // does not copy `bytes`
Node *graph_packed_literal(Graph *graph, DType dtype, const Shape *shape, const void *bytes, int panel_width);
Node *graph_index(Graph *graph, const Shape *shape, Size index);
Node *graph_pointwise(Op op, DType result_type, Node *const *operands);
Node *graph_unary(Op op, Node *a);
Node *graph_binary(Op op, Node *a, Node *b);
Node *graph_binary_int(Op op, Node *a, int64_t b); // `b` is a constant of the dtype of `a`
Node *graph_binary_float(Op op, Node *a, double b);
Node *graph_cast(Node *a, DType dtype); // to its component, if `dtype` is complex
Node *graph_select(Node *condition, Node *a, Node *b);
Node *graph_view(Node *source, const IndexMap *map);
Node *graph_condition_mask(Graph *graph, const IndexMap *map); // bool: where the map's conditions hold
Node *graph_gather(Node *source, const Shape *shape, Node *const *indices);
Node *graph_scatter(Node *base, Node *values, Node *const *indices, bool accumulates);
// The greatest of the integer `values` at each element of `shape`, or their dtype's minimum where there are none.
Node *graph_scatter_max(const Shape *shape, Node *values, Node *const *indices);
// `region` is a view of the base that has no repeats, and no conditions in its forward map.
Node *graph_update(Node *base, Node *values, const View *region, bool accumulates);
// Returns the value of `update`, with new `operands`, as pointwise operations and views over its whole shape.
Node *graph_expand_update(const Node *update, Node *const *operands);
// Returns a + b, up to rounding and the signs of zeros. If one is a write to zeros, as the gradient of a slice or a
// gather is, the result is an accumulating write to the other.
Node *graph_add_sparse(Node *a, Node *b);
Node *graph_reduce(Op op, Node *source, Axes axes);
Node *graph_scan(Op op, Node *source, int axis);
Node *graph_sort(Node *keys, Size count);
// Builds a node like `model`, but with `operands`.
Node *graph_rebuild(const Node *model, Node *const *operands);

// A symbol in [0, upper] for the run-time value of the node `value`. The same node gives the same symbol.
Size graph_computed_size(Node *value, Size upper);
// Enforces `nonnegative >= 0`: by proof, by a compile error, by a Requirement, or by a Check if it is computed.
void graph_require(Graph *graph, Size nonnegative, Message message);
void graph_add_print(Graph *graph, Print print);
// Adds a run-time error with `message` unless every element of the bool tensor `condition` is true.
void graph_check(Node *condition, Message message);
// The location that a run-time error reports, as FILE:LINE:COLUMN in the user's code.
const char *format_source_location(const Graph *graph, Span span);

// ---- Messages

void message_add_piece(Compiler *c, Message *message, MessagePiece piece);
void message_add_text(Compiler *c, Message *message, const char *text, size_t length); // without placeholders
// Appends the calls in the user's code that led to the compiler's origin, if there are any.
void message_add_callers(const Graph *graph, Message *message);
MessagePieceList message_split(Compiler *c, const Message *message); // text, values and pieces, in order
const char *message_string(Compiler *c, const Message *message);     // with each value as an expression
Message message_without_values(Compiler *c, const Message *message); // its text is message_string()

// ---- Whole graphs

// The references to nodes from outside the nodes: results, updates, checks, computed sizes, prints and messages.
typedef LIST(Node **) RootList;
RootList graph_roots(Graph *graph);
RootList graph_primary_roots(Graph *graph); // omits those of messages, which only a failed call needs
// Rebuilds the nodes that the roots need, operands first, and drops the others. `rewrite` gets each old node with its
// new operands and returns its replacement, of the same type. NULL for `rewrite` means graph_rebuild().
void graph_rewrite(Graph *graph, Node *(*rewrite)(const Node *old, Node *const *operands, void *), void *context);
Graph *graph_clone(const Graph *original); // which has no regions
void graph_prune(Graph *graph);            // drops redundant checks, and the nodes that no root needs

// For a rewrite whose replacements may be newer than their users. Build them in the graph, add them, and then apply.
typedef struct Substitution {
    Graph *graph;
    Map replacements; // by node
    bool has_replacements;
} Substitution;
// `replacement` must not depend on `node`. It and its operands are themselves subject to the substitution.
void substitution_add(Substitution *substitution, const Node *node, Node *replacement);
// Redirects every use, sorts the nodes topologically and calls graph_rewrite(). Returns false if it had nothing to do.
bool substitution_apply(Substitution *substitution);

SizeList collect_index_symbols(const Node *node);                 // in its index expression or its map
void collect_extent_symbols(const Node *node, SizeList *symbols); // in its shape, or in a loop's trip count
SizeList collect_node_symbols(const Node *node);                  // both
int *graph_count_uses(Graph *graph); // by node id: uses by roots and by the nodes that they need
int *graph_count_uses_by(Graph *graph, NodeList roots);
// By node id: whether only messages need the node.
bool *graph_find_message_nodes(Graph *graph);
// As graph_count_uses(), but a message's uses count only for nodes that nothing else needs. For choices that must not
// depend on messages.
int *graph_count_primary_uses(Graph *graph);
void graph_verify(Graph *graph);
void node_verify(const Node *node);
void graph_print(Text *out, Graph *graph);
void node_print(Text *out, const Node *node);
void map_print(Text *out, const IndexMap *map);
