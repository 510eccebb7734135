// The tape: how each value that needs a gradient was computed.
//
// It lies beside the graph. Two tensors with equal values share a node but not a history, and the graph needs no
// operation for stopping a gradient.
#pragma once

#include "ir/graph.h"

typedef struct TapeEntry TapeEntry;
typedef struct TapeLoop TapeLoop; // see loop.h

// A value and its history, which is NULL if no gradient flows to it.
typedef struct Traced {
    Node *node;
    TapeEntry *grad_fn;
} Traced;

typedef struct Tape {
    Graph *graph;
    bool is_recording;
    bool is_transposing; // the backward pass in progress is traced only for its transpose, which is forward mode
    int step_count;
    TapeLoop *loop; // that of graph->region
    // If not NULL, tape_import() tries it first. It returns the entry to use for one of a closed loop, or NULL.
    TapeEntry *(*import_hook)(void *context, TapeEntry *entry);
    void *import_context;
    // For --check-finite: the name of the user's operation in progress, or NULL. Each call has a copy of its own.
    const char *checked_operation;
    Map overwritten; // see tape_note_overwrite()
} Tape;

// Given a gradient for each result of a call, sets one for each operand. A NULL node stands for none.
typedef void GradientRule(void *context, const TapeEntry *call, const Traced *of_results, Traced *of_operands);

typedef enum {
    TAPE_LEAF,
    TAPE_POINTWISE,
    TAPE_VIEW,
    TAPE_VIEW_ADJOINT,
    TAPE_GATHER,
    TAPE_SCATTER,
    TAPE_UPDATE,
    TAPE_REDUCE,
    TAPE_SCAN,
    TAPE_CALL, // of a function with its own rule
    TAPE_LOOP,
    TAPE_RESULT,  // one result of a call or a loop
    TAPE_CARRIED, // a loop variable at the start of an iteration
} TapeEntryKind;

struct TapeEntry {
    TapeEntryKind kind;
    int order; // greater than its operands'
    Span span;
    const char *checked_operation; // as in the Tape
    TapeLoop *loop;                // the innermost one around it, or NULL
    bool has_list_items; // its rows stand for tensors with histories of their own, which it can't give gradients for
    Node *result;
    int operand_count;
    Traced *operands; // in the order of the graph's node
    void *grad_owner; // whoever wants the gradient that arrives here, if anyone does
    union {
        struct {
            Op op;
            Axes axes;
        };
        const View *view;
        bool accumulates;
        TapeLoop *body;
        int position; // STEP_RESULT
        struct {
            GradientRule *rule;
            void *context;
            int result_count;
        };
    };
};

static inline Traced untraced(Node *node) {
    return (Traced){node, NULL};
}

TapeEntry *tape_add_entry(Tape *tape, TapeEntry entry, const Traced *operands, int count);

// Each builds nodes as its namesake in the graph does, and records a step if an operand has a history.
// The views must last.

Traced traced_leaf(Tape *tape, Node *node);
Traced traced_pointwise(Tape *tape, Op op, DType result_type, const Traced *operands);
Traced traced_binary(Tape *tape, Op op, Traced a, Traced b);
Traced traced_cast(Tape *tape, Traced a, DType dtype);
Traced traced_copy(Tape *tape, Traced a); // the same node, with a step of its own
Traced traced_select(Tape *tape, Node *condition, Traced a, Traced b);
Traced traced_view(Tape *tape, Traced source, const View *view);
Traced traced_broadcast(Tape *tape, Traced source, const Shape *shape);
// The transpose of a view: for each element of its source, the sum of the values at the places that show it.
Traced traced_view_adjoint(Tape *tape, Traced values, const View *view);
Traced traced_update(Tape *tape, Traced base, Traced values, const View *region);
Traced traced_add_gradients(Tape *tape, Traced a, Traced b); // with graph_add_sparse()
// `indices` has an entry for each axis of the source or base.
Traced traced_gather(Tape *tape, Traced source, const Shape *shape, Node *const *indices);
Traced traced_scatter(Tape *tape, Traced base, Traced values, Node *const *indices, bool accumulates);
Traced traced_reduce(Tape *tape, Op op, Traced source, Axes axes);
Traced traced_scan(Tape *tape, Op op, Traced source, int axis);

// Records a call whose gradient comes from `rule`. NULL if no gradient flows to any operand.
TapeEntry *tape_call(Tape *tape, const Traced *operands, int operand_count, int result_count, GradientRule *rule,
                     void *context);
Traced traced_result(Tape *tape, TapeEntry *call, int position, Node *node);

// Notes a write that PyTorch's autograd would not notice, and after which it would use the new values in the
// gradients of earlier steps. A backward pass through such a step is refused.
void tape_note_overwrite(Tape *tape, const Node *old);
bool tape_is_stale(const Tape *tape, const TapeEntry *entry);
