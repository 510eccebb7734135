// The body of a nest whose stacked axis is unrolled. Its values are emitted in an order that keeps few of them live,
// and each item is stored as soon as it is computed.
//
// The order is depth-first, except that once all users of a live value can be computed, they are.
#include "passes/cpu/lower/lower.h"

typedef struct StackValue {
    const Expr *expr;
    struct StackValue *operands[3];
    LIST(struct StackValue *) users;
    LIST(int) items; // the indices along the stacked axis that store it
    bool is_emitted;
} StackValue;
typedef LIST(StackValue *) StackValueList;

typedef struct StackEmitter {
    NestLowering *n;
    Map values; // by expression
} StackEmitter;

static int count_operands(const StackValue *value) {
    return value->expr->kind == EXPR_OP ? value->expr->operand_count : 0;
}

static StackValue *get_value(StackEmitter *emitter, const Expr *expr) {
    Compiler *c = emitter->n->b->compiler;
    expr = resolve_selects(emitter->n, expr);
    StackValue *value = MAP_GET(&emitter->values, expr);
    if (value)
        return value;
    value = CLONE(c, ((StackValue){.expr = expr}));
    MAP_PUT(c, &emitter->values, expr, value);
    for (int i = 0; i < count_operands(value); i++) {
        value->operands[i] = get_value(emitter, expr->operands[i]);
        APPEND(c, value->operands[i]->users, value);
    }
    return value;
}

static bool is_temporary(const StackValue *value) {
    return value->users.count == 1 && value->items.count == 0;
}

// Whether computing `value` needs only live values, loads and temporaries.
static bool is_ready(const StackValue *value) {
    for (int i = 0; i < count_operands(value) && !value->is_emitted; i++) {
        const StackValue *operand = value->operands[i];
        if (!operand->is_emitted && count_operands(operand) && !(is_temporary(operand) && is_ready(operand)))
            return false;
    }
    return true;
}

// Follows temporaries to their users, as far as those are ready.
static StackValue *find_result(StackValue *value) {
    while (is_temporary(value) && is_ready(value->users.items[0]))
        value = value->users.items[0];
    return value;
}

static void emit_stack_value(StackEmitter *emitter, StackValue *value);

// Ends the live range of `value` if that is possible.
static void retire_value(StackEmitter *emitter, const StackValue *value) {
    if (!value->is_emitted || !value->expr->has_loads)
        return;
    FOR_EACH (user, value->users)
        if (!is_ready(user) || (!user->is_emitted && is_temporary(find_result(user))))
            return;
    FOR_EACH (user, value->users)
        emit_stack_value(emitter, find_result(user));
}

// Appends the values that this emits or reads to `touched`.
static void emit_tree(StackEmitter *emitter, StackValue *value, StackValueList *touched) {
    NestLowering *n = emitter->n;
    for (int i = 0; i < count_operands(value) && !value->is_emitted; i++)
        emit_tree(emitter, value->operands[i], touched);
    APPEND(n->b->compiler, *touched, value);
    if (value->is_emitted)
        return;
    value->is_emitted = true;
    emit_value(n, value->expr, (UnrollPosition){0, 0});
    FOR_EACH (item, value->items)
        for (UnrollPosition position = {0, item}; position.vector < n->vectors; position.vector++)
            store_target(n, n->nest->statements.items, position, emit_value(n, value->expr, position));
}

static void emit_shared_operands(StackEmitter *emitter, const StackValue *value) {
    for (int i = 0; i < count_operands(value) && !value->is_emitted; i++) {
        if (is_temporary(value->operands[i]))
            emit_shared_operands(emitter, value->operands[i]);
        else if (count_operands(value->operands[i]))
            emit_stack_value(emitter, value->operands[i]);
    }
}

static void emit_stack_value(StackEmitter *emitter, StackValue *value) {
    emit_shared_operands(emitter, value);
    if (value->is_emitted)
        return;
    StackValueList touched = {0};
    emit_tree(emitter, value, &touched);
    FOR_EACH (other, touched)
        retire_value(emitter, other);
}

static const Expr *resolve_item(NestLowering *n, int index) {
    LoopRange *range = &n->ranges[n->schedule->unroll_axis], full_range = *range;
    *range = (LoopRange){n->unrolled_index[index], size_plus(n->unrolled_index[index], 1)};
    const Expr *item = resolve_selects(n, n->nest->statements.items[0].value);
    *range = full_range;
    return item;
}

static bool can_store_early(const NestLowering *n) {
    const Statement *statement = n->nest->statements.items;
    return !nest_reads_target_memory(n->nest, statement->target) &&
           !is_interleaved_store(n->k->program, n->k->kernel, n->nest, n->schedule, statement);
}

bool try_emit_stack(NestLowering *n) {
    if (!n->nest->stacked_axis || !can_store_early(n) || !is_enabled(n->b->compiler, "order-stacks"))
        return false;
    StackEmitter emitter = {.n = n};
    StackValue *items[MAX_STACKED_ITEMS];
    for (int index = 0; index < n->unroll_factor; index++) {
        items[index] = get_value(&emitter, resolve_item(n, index));
        APPEND(n->b->compiler, items[index]->items, index);
        if (items[index]->expr->axes & n->nest->stacked_axis)
            return false;
    }
    for (int index = 0; index < n->unroll_factor; index++)
        emit_stack_value(&emitter, items[index]);
    return true;
}
