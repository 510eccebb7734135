// Run-time loops and branches on the tape.
//
// A loop is one entry of the tape around it. Its operands are the initial values of its variables, and then the
// entries that its body captures. Its results are final values and stacks. The body has entries of its own, which a
// mirror of the loop differentiates. An entry of a mirror that uses one of the original's gets a row of a stack
// instead, so gradients of any order need no other rule.
#pragma once

#include "frontend/autodiff/tape.h"
#include "ir/region.h"

typedef struct TracedVariable {
    Traced carried, initial, next; // gradients flow through it only if `carried` is a TAPE_CARRIED
} TracedVariable;

// The final value of `variable`, or if that is -1, the stack of `value`.
typedef struct LoopResult {
    int variable;
    Traced value;
    TapeEntry *entry;
} LoopResult;

struct TapeLoop {
    Region *region;
    TapeLoop *parent;
    int first_order; // of the entries in it
    LIST(TracedVariable) variables;
    LIST(Traced) captures;
    LIST(LoopResult) results;
    Map capture_set;
    Node *has_run; // bool[()]: whether there was an iteration, or NULL for true
    TapeEntry *entry;
};

// These follow their namesakes in ir/region.h. `region` has just been begun.
TapeLoop *tape_begin_loop(Tape *tape, Region *region);
void tape_enter_loop(Tape *tape, TapeLoop *loop);
void tape_leave_loop(Tape *tape, TapeLoop *loop);
void tape_close_loop(Tape *tape, TapeLoop *loop, Node *condition, Node *has_run);

Traced traced_carried(Tape *tape, TapeLoop *loop, DType dtype, const Shape *shape, bool has_history);
int tape_add_variable(Tape *tape, TapeLoop *loop, TracedVariable variable); // returns its index
Traced traced_final(Tape *tape, TapeLoop *loop, int variable);
Traced traced_stack(Tape *tape, TapeLoop *loop, Traced value);
// The part of `stack` that has the current iteration's value, of type `shape`.
Traced traced_stack_row(Tape *tape, Traced stack, const Region *region, const Shape *shape);

// Makes `value` usable in `tape->loop`: notes a capture, or imports it from a closed loop of an open one's family.
Traced tape_import(Tape *tape, Traced value);
bool tape_loop_contains(const TapeLoop *outer, const TapeLoop *inner); // as region_contains()
