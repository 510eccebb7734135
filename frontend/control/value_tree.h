// Values as trees, whose leaves are the numbers and tensors that a run-time loop or branch carries in its variables.
//
// A tree is first a snapshot of one value. Joining the snapshots from several paths gives a type: a tree that fits all
// of them, in which whatever they have in common stays a compile-time value.
#pragma once

#include "frontend/autodiff/loop.h"
#include "frontend/control/write_log.h"

typedef enum {
    TREE_UNDEFINED, // an unassigned variable
    TREE_OPAQUE,    // a value that no variable can carry, such as a function
    TREE_NUMBER,
    TREE_TENSOR,
    TREE_CONTAINER,
    TREE_OPTIONAL, // its children are a value, and a bool that tells whether the variable has it
    TREE_CONFLICT, // the paths disagree
} TreeKind;

typedef struct ValueTree {
    TreeKind kind;
    Value value;
    bool is_constant;  // `value` is valid outside the region. In a type: on every path
    const char *error; // CONFLICT
    LIST(struct ValueTree *) children;
    bool may_be_shared; // CONTAINER: on some path it is one from outside the region

    DType dtype;
    Traced traced; // TENSOR. In a type, `grad_fn` is the history on every path, unless `has_own_history`
    Shape shape;
    bool has_own_history, is_permuted;
    TensorImplList sources; // see aliases.h
    bool is_written;        // of a loop's type: the body writes to the variable's tensor
} ValueTree;

// `log` tells what is from outside the current region. If it is NULL, everything is.
ValueTree *capture_value(Evaluator *e, Value value, const WriteLog *log);
ValueTree *create_type(Evaluator *e, const ValueTree *tree); // a copy

// Widens `type` to fit `tree`, and returns whether that changed it. A NULL tree fits any type.
typedef struct Join {
    const char *name;  // of the variable, for messages
    TapeLoop *arms[2]; // of a branch: where the type's values and the tree's are from. Otherwise NULL
} Join;
bool join_tree(Evaluator *e, const Join *join, ValueTree *type, const ValueTree *tree);
// Replaces each part of `type` that has no meaning outside `loop`'s region by a conflict.
void hoist_type(Evaluator *e, const Join *join, ValueTree *type, const TapeLoop *loop);
const char *find_conflict(const ValueTree *type); // its error, or NULL

typedef struct Leaf {
    ValueTree *type;
    const ValueTree *tree; // NULL where any value will do
} Leaf;
typedef LIST(Leaf) LeafList;

LeafList list_leaves(Evaluator *e, ValueTree *type, const ValueTree *tree); // those that aren't constants
TensorImplList list_leaf_bases(Evaluator *e, Leaf leaf);                    // those that its tensor may have
Traced convert_leaf(Evaluator *e, Leaf leaf);
Traced convert_leaf_in_loop(Evaluator *e, TapeLoop *loop, Leaf leaf); // which has been left, but not closed
Traced create_carried(Evaluator *e, TapeLoop *loop, const ValueTree *type);
Value create_leaf(Evaluator *e, const ValueTree *type, Traced traced);
// The value of `type` that has these `leaves`. A conflict gives poison.
Value assemble_value(Evaluator *e, const char *name, const ValueTree *type, ValueList leaves);

// ---- slot.c: each kind of slot as one value

const char *describe_slot(Evaluator *e, WriteSlot slot);
ValueTree *capture_slot(Evaluator *e, WriteSlot slot, const WriteLog *log);
void write_slot(Evaluator *e, WriteSlot slot, Value value);
