// Outlined loops. The backends see no regions: each is a graph of its own, which its parent calls once an iteration.
//
//     %2 = buffer %1                    graph f.loop0(variable0, stack0, x):
//     %3 = buffer                           %3 = view x[t, i0]
//     %4 = call f.loop0 %2, %3, %0          %4 = mul variable0, %3
//     %5 = output %2, %4                    update variable0 = %4
//     %6 = output %3, %4                    update stack0 = update stack0, %4 at [t, i0]
#pragma once

#include "ir/region.h"

enum { NO_CONDITION = -1 };

// Three parameters of a body: a variable, and stacks of the offsets that each iteration writes and of their old values.
typedef struct LoopUndoLog {
    int variable, offsets, values;
} LoopUndoLog;
typedef LIST(LoopUndoLog) LoopUndoLogList;

struct OutlinedLoop {
    const Region *region;
    Graph *body;             // it has a parameter for each operand of the call, and may update those that are buffers
    int condition_parameter; // the bool that must be true at the start of each iteration, or NO_CONDITION
    SizeList symbols;        // the computed symbols that it mentions
    LoopUndoLogList undo_logs;
};

// A new buffer on each call. Its elements are undefined if `initial` is NULL.
Node *graph_buffer(Graph *graph, DType dtype, const Shape *shape, Node *initial);
Node *graph_call(Graph *graph, const OutlinedLoop *loop, NodeList arguments);
Node *graph_output(Node *buffer, Node *call);
