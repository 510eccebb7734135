// A run-time branch: each arm is a region of at most one iteration, and what the arms change is merged after them.
#include "frontend/control/aliases.h"
#include "frontend/control/control.h"

// A slot at the end of an arm.
typedef struct Change {
    WriteSlot slot;
    ValueTree *tree;
    Appended appended; // its side is GROWTH_NONE for any other change
} Change;

typedef struct Arm {
    Body body;
    bool is_then;
    Value condition;
    Failure failure; // if it raises an exception
    LIST(Change) changes;
    Map change_indices; // by slot: 1 + the index
} Arm;

// A leaf of a merged type. It is a variable of the arms that `variables` has an index for, or else `value`.
typedef struct MergedLeaf {
    ValueTree *type;
    int variables[2];
    Value value;
} MergedLeaf;

typedef struct MergedSlot {
    WriteSlot slot;
    ValueTree *before, *type;
    const ValueTree *after[2]; // at the end of each arm, or NULL if it doesn't end
    Traced else_carried;       // of a storage that the first arm writes
    LIST(MergedLeaf) leaves;
} MergedSlot;

typedef struct Branch {
    Evaluator *evaluator;
    ArmFunction *run_arm;
    void *context;
    Arm arms[2], *current;
    LIST(MergedSlot *) slots;
    Map by_slot;
} Branch;

static const Change *find_change(const Arm *arm, WriteSlot slot) {
    int64_t key[] = {slot.kind, (intptr_t)slot.address};
    const int *index = MAP_GET(&arm->change_indices, key);
    return index ? &arm->changes.items[*index] : NULL;
}

// ---- Tracing the arms

static Region *begin_arm_region(Evaluator *e, Value condition) {
    if (condition.kind == VALUE_RUNTIME)
        return graph_begin_branch(e->graph, size_constant(e->graph->sizes, 1), (SizeList){0});
    return graph_begin_branch(e->graph, expect_size(e, condition, "a condition"),
                              condition.kind == VALUE_CONDITION ? *condition.condition : (SizeList){0});
}

// The second arm reads a buffer that the first one writes through a variable, so that both work in place.
static void carry_written_storage(Branch *branch) {
    Evaluator *e = branch->evaluator;
    FOR_EACH (merged, branch->slots) {
        if (merged->slot.kind != SLOT_STORAGE)
            continue;
        const ValueTree *before = merged->before;
        merged->else_carried = traced_carried(&e->tape, e->tape.loop, before->traced.node->dtype, &before->shape, true);
        write_slot(e, merged->slot,
                   tensor_value(e, (Traced){merged->else_carried.node, before->traced.grad_fn}, before->dtype));
    }
}

static void trace_arm(Evaluator *e, void *argument) {
    Branch *branch = argument;
    Arm *arm = branch->current;
    if (!arm->is_then)
        carry_written_storage(branch);
    branch->run_arm(e, branch->context, arm->is_then);
    finish_body(e, &arm->body);
    for (int i = 0; i < arm->body.log->writes.count; i++) {
        LoggedWrite write = arm->body.log->writes.items[i];
        if (!has_changed(write))
            continue;
        Change change = {write.slot, .tree = capture_slot(e, write.slot, arm->body.log)};
        if (get_growth(write))
            change.appended = capture_appended(e, write.slot.list, write.old_items, get_growth(write));
        int64_t key[] = {write.slot.kind, (intptr_t)write.slot.address};
        MAP_PUT(e->compiler, &arm->change_indices, key, CLONE(e->compiler, arm->changes.count));
        APPEND(e->compiler, arm->changes, change);
    }
}

static void add_slots(Branch *branch, const Arm *arm) {
    Evaluator *e = branch->evaluator;
    FOR_EACH (change, arm->changes) {
        int64_t key[] = {change.slot.kind, (intptr_t)change.slot.address};
        if (MAP_GET(&branch->by_slot, key))
            continue;
        MergedSlot merged = {change.slot, .before = capture_slot(e, change.slot, NULL)};
        APPEND(e->compiler, branch->slots, CLONE(e->compiler, merged));
        MAP_PUT(e->compiler, &branch->by_slot, key, LAST(branch->slots));
    }
}

// An exception that the user's code raises in an arm, and that nothing could catch, is a run-time error.
static void run_arm_in_region(Branch *branch, Arm *arm) {
    Evaluator *e = branch->evaluator;
    branch->current = arm;
    arm->body = begin_body(e, begin_arm_region(e, arm->condition));
    arm->failure = catch_failure(e, trace_arm, branch);
    arm->failure.exception = ABSENT;
    bool is_raised = arm->failure.raised && !e->try_depth;
    if (is_raised)
        graph_check(number_node(e, bool_value(false), DTYPE_BOOL), *arm->failure.raised);
    end_body(e, &arm->body);
    if (arm->failure.outcome != OUTCOME_OK && (!is_raised || (!arm->is_then && branch->arms[0].failure.raised))) {
        graph_discard_region(arm->body.loop->region);
        graph_discard_region(branch->arms[0].body.loop->region);
        arm->failure.raised = NULL;
        resume_failure(e, arm->failure);
    }
    add_slots(branch, arm);
}

// ---- Merging

// A slot that the arm doesn't assign may still hold a tensor that it writes to, so this applies its writes again.
static void capture_arm_end(Branch *branch, int index) {
    Evaluator *e = branch->evaluator;
    const Arm *arm = &branch->arms[index];
    if (arm->failure.raised)
        return;
    tape_enter_loop(&e->tape, arm->body.loop);
    const WriteLog *log = begin_write_log(e);
    FOR_EACH (change, arm->changes)
        if (change.slot.kind == SLOT_STORAGE)
            write_slot(e, change.slot, change.tree->value);
    bool has_writes = log->writes.count;
    FOR_EACH (merged, branch->slots) {
        const Change *change = find_change(arm, merged->slot);
        merged->after[index] = change       ? change->tree
                               : has_writes ? capture_slot(e, merged->slot, NULL)
                                            : merged->before;
    }
    undo_write_log(e, log);
    tape_leave_loop(&e->tape, arm->body.loop);
}

static Value select_condition(Evaluator *e, Value condition, Value a, Value b) {
    if (is_false(a) || is_true(b))
        return (is_true(b) ? condition_or : condition_and)(e, condition_not(e, condition), is_true(b) ? a : b);
    if (is_true(a) || is_false(b))
        return (is_true(a) ? condition_or : condition_and)(e, condition, is_true(a) ? b : a);
    return condition_or(e, condition_and(e, condition, a), condition_and(e, condition_not(e, condition), b));
}

// Chooses between two numbers from outside the arms. Conditions and sizes stay such where they can.
static Value select_number(Evaluator *e, Value condition, DType dtype, Value a, Value b) {
    if (dtype == DTYPE_BOOL)
        return select_condition(e, condition, a, b);
    if (dtype == DTYPE_I64 && is_size(condition) && is_size(a) && is_size(b)) {
        Size first = expect_size(e, a, ""), second = expect_size(e, b, "");
        return size_value(size_add(second, size_mul(expect_size(e, condition, ""), size_sub(first, second))));
    }
    return number_from_node(
        graph_select(number_node(e, condition, DTYPE_BOOL), number_node(e, a, dtype), number_node(e, b, dtype)));
}

static bool is_constant_number_tree(const ValueTree *tree) {
    return !tree || (tree->kind == TREE_NUMBER && tree->is_constant);
}

static bool is_from_outside(const Arm *arm, Traced traced) {
    return !region_contains(arm->body.loop->region, traced.node->region) &&
           !(traced.grad_fn && tape_loop_contains(arm->body.loop, traced.grad_fn->loop));
}

static void add_sources(Evaluator *e, Leaf leaf) {
    TensorImplList bases = list_leaf_bases(e, leaf);
    FOR_EACH (base, bases)
        add_unique_tensor(e->compiler, &leaf.type->sources, base);
}

// The second arm's variable gets its initial value when the first arm has been closed.
static MergedLeaf merge_leaf(Branch *branch, const MergedSlot *merged, Leaf first, Leaf second) {
    Evaluator *e = branch->evaluator;
    const Arm *arms = branch->arms;
    MergedLeaf leaf = {first.type, {-1, -1}, ABSENT};
    if (leaf.type->kind == TREE_NUMBER && is_constant_number_tree(first.tree) && is_constant_number_tree(second.tree)) {
        leaf.value = !first.tree || !second.tree
                         ? (first.tree    ? first.tree
                            : second.tree ? second.tree
                                          : leaf.type)
                               ->value
                         : select_number(e, arms[0].condition, leaf.type->dtype, first.tree->value, second.tree->value);
        return leaf;
    }
    add_sources(e, first);
    add_sources(e, second);
    bool is_storage = merged->slot.kind == SLOT_STORAGE;
    Traced a = convert_leaf_in_loop(e, arms[0].body.loop, first),
           b = convert_leaf_in_loop(e, arms[1].body.loop, second);
    bool skips_second = is_storage ? b.node == merged->else_carried.node : is_from_outside(&arms[1], b);
    Traced initial = is_storage ? merged->before->traced : skips_second ? b : convert_leaf(e, (Leaf){leaf.type, NULL});
    TapeLoop *then_loop = arms[0].body.loop, *else_loop = arms[1].body.loop;
    leaf.variables[0] =
        tape_add_variable(&e->tape, then_loop, (TracedVariable){create_carried(e, then_loop, leaf.type), initial, a});
    if (merged->else_carried.node || !skips_second) {
        Traced carried = merged->else_carried.node ? merged->else_carried : create_carried(e, else_loop, leaf.type);
        carried.grad_fn = leaf.type->has_own_history ? carried.grad_fn : NULL;
        leaf.variables[1] = tape_add_variable(&e->tape, else_loop, (TracedVariable){carried, .next = b});
    }
    return leaf;
}

// Whether the arms append different numbers of items to the list.
static bool needs_segments(const Branch *branch, const MergedSlot *merged) {
    const Change *a = find_change(&branch->arms[0], merged->slot), *b = find_change(&branch->arms[1], merged->slot);
    return (!a || a->appended.side) && (!b || b->appended.side) &&
           !(a && b && a->tree->children.count == b->tree->children.count);
}

static void merge_slot(Branch *branch, MergedSlot *merged) {
    Evaluator *e = branch->evaluator;
    const Arm *arms = branch->arms;
    Join join = {describe_slot(e, merged->slot), {arms[0].body.loop, arms[1].body.loop}};
    const ValueTree *a = merged->after[0], *b = merged->after[1];
    merged->type = create_type(e, a ? a : b);
    join_tree(e, &join, merged->type, a ? b : NULL);
    for (int i = 0; i < 2; i++)
        hoist_type(e, &join, merged->type, arms[i].body.loop);
    LeafList first = list_leaves(e, merged->type, a), second = list_leaves(e, merged->type, b);
    for (int i = 0; i < first.count; i++)
        APPEND(e->compiler, merged->leaves, merge_leaf(branch, merged, first.items[i], second.items[i]));
}

static void close_arms(Branch *branch) {
    Evaluator *e = branch->evaluator;
    TapeLoop *then_loop = branch->arms[0].body.loop, *else_loop = branch->arms[1].body.loop;
    bool is_computed = branch->arms[0].condition.kind == VALUE_RUNTIME;
    Node *is_taken = number_node(e, branch->arms[0].condition, DTYPE_BOOL), *is_skipped = graph_unary(OP_NOT, is_taken);
    tape_close_loop(&e->tape, then_loop, is_computed ? is_taken : NULL, is_taken);
    FOR_EACH (merged, branch->slots)
        FOR_EACH (leaf, merged->leaves)
            if (leaf.variables[1] >= 0)
                else_loop->variables.items[leaf.variables[1]].initial =
                    traced_final(&e->tape, then_loop, leaf.variables[0]);
    tape_close_loop(&e->tape, else_loop, is_computed ? is_skipped : NULL, is_skipped);
}

static Value finish_leaf(Branch *branch, const MergedSlot *merged, MergedLeaf leaf) {
    Evaluator *e = branch->evaluator;
    if (leaf.value.kind)
        return leaf.value;
    int arm = leaf.variables[1] >= 0;
    Value value = create_leaf(e, leaf.type, traced_final(&e->tape, branch->arms[arm].body.loop, leaf.variables[arm]));
    if (value.kind == VALUE_TENSOR && merged->slot.kind != SLOT_STORAGE)
        set_merge_sources(e, value.tensor, leaf.type->sources, NULL);
    return value;
}

static void commit_slot(Branch *branch, const MergedSlot *merged) {
    Evaluator *e = branch->evaluator;
    for (int i = 0; !merged->type && i < 2; i++) {
        const Change *change = find_change(&branch->arms[i], merged->slot);
        if (change)
            commit_appended(e, change->appended, branch->arms[i].body.loop);
    }
    ValueList leaves = {0};
    FOR_EACH (leaf, merged->leaves)
        APPEND(e->compiler, leaves, finish_leaf(branch, merged, leaf));
    if (merged->type)
        write_slot(e, merged->slot, assemble_value(e, describe_slot(e, merged->slot), merged->type, leaves));
}

void run_branches(Evaluator *e, Value condition, ArmFunction *run_arm, void *context) {
    if (condition.kind == VALUE_BOOL) {
        run_arm(e, context, condition.integer);
        return;
    }
    if (condition.kind == VALUE_CONDITION && condition_margin(*condition.condition)->axes)
        refuse_run_time(e, condition, "this condition");
    round_for_user(e);
    Branch branch = {e, run_arm, context,
                     .arms = {{.is_then = true, .condition = condition}, {.condition = condition_not(e, condition)}}};
    enter_recursion(e);
    for (int i = 0; i < 2; i++)
        run_arm_in_region(&branch, &branch.arms[i]);
    leave_recursion(e);
    for (int i = 0; i < 2; i++)
        capture_arm_end(&branch, i);
    FOR_EACH (merged, branch.slots)
        if (!needs_segments(&branch, merged))
            merge_slot(&branch, merged);
    close_arms(&branch);
    FOR_EACH (merged, branch.slots)
        commit_slot(&branch, merged);
}
