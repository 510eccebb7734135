// Construction, constant folding, traversal and printing of expressions.
#include "ir/tile.h"

struct ExprPool {
    Compiler *compiler;
    SizePool *sizes;
    Map interned;
    Map symbols;       // (expression, extent) to its symbol
    Map sources;       // the symbol's atom to its expression
    LIST(int) visited; // by expression id: the last `visit_epoch` that reached it
    int visit_epoch;
};

ExprPool *expr_pool_new(Compiler *c, SizePool *sizes) {
    ExprPool *pool = NEW(c, ExprPool);
    *pool = (ExprPool){.compiler = c, .sizes = sizes};
    return pool;
}

const Expr *expr_get_symbol_source(const ExprPool *pool, const Atom *atom) {
    return atom->kind == ATOM_SYMBOL ? MAP_GET(&pool->sources, atom) : NULL;
}

static int count_indices(const Expr *expr) {
    return expr->kind == EXPR_LOAD ? expr->tensor->shape.rank : 0;
}

static void add_sources(ExprPool *pool, Size size, ExprList *operands) {
    if (pool->sources.count == 0)
        return;
    SizeList symbols = {0};
    size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        const Expr *source = expr_get_symbol_source(pool, size_as_atom(symbol));
        if (source)
            APPEND(pool->compiler, *operands, source);
    }
}

static Expr *create_expr(ExprPool *pool, const Expr *model) {
    Compiler *c = pool->compiler;
    Expr *expr = duplicate(c, model, 1, sizeof *model);
    ExprList operands = {0};
    for (int i = 0; i < model->operand_count; i++)
        APPEND(c, operands, model->operands[i]);
    if (expr->guard)
        APPEND(c, operands, expr->guard);
    if (expr->size) {
        expr->axes |= expr->size->axes;
        add_sources(pool, expr->size, &operands);
    }
    expr->index = duplicate(c, model->index, count_indices(expr), sizeof(Size));
    for (int d = 0; d < count_indices(expr); d++) {
        expr->axes |= expr->index[d]->axes;
        add_sources(pool, expr->index[d], &operands);
    }
    expr->has_loads = expr->kind == EXPR_LOAD;
    FOR_EACH (operand, operands) {
        expr->axes |= operand->axes;
        expr->has_loads |= operand->has_loads;
    }
    expr->pool = pool;
    expr->id = pool->visited.count;
    expr->operands = operands.items;
    expr->operand_count = operands.count;
    APPEND(c, pool->visited, 0);
    return expr;
}

static const Expr *intern_expr(ExprPool *pool, const Expr *model) {
    uintptr_t key[8 + MAX_RANK] = {(model->kind * DTYPE_COUNT + model->dtype) * OP_COUNT + model->op,
                                   (uintptr_t)model->constant.i, (uintptr_t)model->size, (uintptr_t)model->tensor,
                                   (uintptr_t)model->guard};
    size_t length = 5;
    for (int i = 0; i < model->operand_count; i++)
        key[length++] = (uintptr_t)model->operands[i];
    for (int d = 0; d < count_indices(model); d++)
        key[length++] = (uintptr_t)model->index[d];
    const Expr *expr = map_get(&pool->interned, key, length * sizeof *key);
    if (!expr) {
        expr = create_expr(pool, model);
        map_put(pool->compiler, &pool->interned, key, length * sizeof *key, expr);
    }
    return expr;
}

const Expr *expr_set_span(const Expr *expr, const Span *span) {
    if (expr->kind == EXPR_OP && !expr->span)
        ((Expr *)expr)->span = span;
    return expr;
}

const Expr *expr_constant(ExprPool *pool, DType dtype, Scalar value) {
    return intern_expr(pool, &(Expr){.kind = EXPR_CONSTANT, .dtype = dtype, .constant = value});
}

const Expr *expr_index(ExprPool *pool, Size size) {
    if (size_is_constant(size))
        return expr_constant(pool, DTYPE_I64, (Scalar){.i = size->constant});
    return intern_expr(pool, &(Expr){.kind = EXPR_INDEX, .dtype = DTYPE_I64, .size = size});
}

const Expr *expr_condition(ExprPool *pool, Size nonnegative) {
    bool is_always_true = size_is_nonnegative(nonnegative);
    if (is_always_true || size_less(nonnegative, size_constant(pool->sizes, 0)))
        return expr_constant(pool, DTYPE_BOOL, (Scalar){.i = is_always_true});
    return intern_expr(pool, &(Expr){.kind = EXPR_CONDITION, .dtype = DTYPE_BOOL, .size = nonnegative});
}

const Expr *expr_load(ExprPool *pool, Tensor *tensor, const Size *index, const Expr *guard) {
    if (guard && guard->kind == EXPR_CONSTANT)
        return guard->constant.i ? expr_load(pool, tensor, index, NULL)
                                 : expr_constant(pool, tensor->dtype, scalar_from_int(tensor->dtype, 0));
    return intern_expr(
        pool, &(Expr){.kind = EXPR_LOAD, .dtype = tensor->dtype, .tensor = tensor, .index = index, .guard = guard});
}

// ---- Folding. Arithmetic on indices stays in the size algebra, where loops can be split and bounded by it.

// Returns `expr` as a size if its magnitude is at most `limit`, so that arithmetic on it can't wrap; otherwise NULL.
// One with loads stays an expression, since a scatter finds the loads of its position only through its range check.
static Size convert_to_size(const Expr *expr, int64_t limit) {
    if (expr->dtype != DTYPE_I64 || (expr->kind != EXPR_INDEX && expr->kind != EXPR_CONSTANT) || expr->has_loads)
        return NULL;
    Size size = expr->kind == EXPR_INDEX ? expr->size : size_constant(expr->pool->sizes, expr->constant.i);
    Interval range = size_interval(size);
    return range.min >= -limit && range.max <= limit && size->weight < 32 ? size : NULL;
}

// `size >= 0`. A min or max over two axes, as in `abs(i - j) <= c`, gives a linear condition for each of its operands.
static const Expr *split_condition(ExprPool *pool, Size size) {
    for (int t = 0; t < size->term_count; t++) {
        const Term *term = &size->terms[t];
        const Atom *atom = term->factors[0];
        if (term->degree > 1 || (atom->kind != ATOM_MIN && atom->kind != ATOM_MAX) ||
            __builtin_popcount(atom->size->axes) != 2)
            continue;
        Size rest = size_sub(size, size_times(atom->size, term->coefficient));
        const Expr *sides[] = {expr_condition(pool, size_add(rest, size_times(atom->a, term->coefficient))),
                               expr_condition(pool, size_add(rest, size_times(atom->b, term->coefficient)))};
        return expr_op((atom->kind == ATOM_MIN) == (term->coefficient > 0) ? OP_AND : OP_OR, DTYPE_BOOL, sides);
    }
    return expr_condition(pool, size);
}

static const Expr *fold_indices(Op op, const Expr *const *operands) {
    ExprPool *pool = operands[0]->pool;
    int64_t limit = op == OP_MUL ? INT32_MAX : 2 * SIZE_LIMIT;
    Size a = convert_to_size(operands[0], limit);
    Size b = a && op_info[op].operand_count == 2 ? convert_to_size(operands[1], limit) : a;
    if (!a || !b)
        return NULL;
    switch (op) {
    case OP_NEG: return expr_index(pool, size_times(a, -1));
    case OP_ADD: return expr_index(pool, size_add(a, b));
    case OP_SUB: return expr_index(pool, size_sub(a, b));
    case OP_MUL: return expr_index(pool, size_mul(a, b));
    case OP_ABS: return expr_index(pool, size_max(a, size_times(a, -1)));
    case OP_MAX: return expr_index(pool, size_max(a, b));
    case OP_MIN: return expr_index(pool, size_min(a, b));
    case OP_LE: return split_condition(pool, size_sub(b, a));
    case OP_LT: return split_condition(pool, size_plus(size_sub(b, a), -1));
    case OP_EQ: {
        const Expr *both[] = {expr_condition(pool, size_sub(a, b)), expr_condition(pool, size_sub(b, a))};
        return expr_op(OP_AND, DTYPE_BOOL, both);
    }
    default: return NULL;
    }
}

static bool is_zero(const Expr *expr) {
    return expr->kind == EXPR_CONSTANT && expr->constant.i == 0;
}

static const Expr *fold_select(const Expr *condition, const Expr *a, const Expr *b) {
    if (condition->kind == EXPR_CONSTANT)
        return condition->constant.i ? a : b;
    if (a == b || (a->guard == condition && is_zero(b)))
        return a;
    if (a->dtype == DTYPE_BOOL && is_zero(b))
        return expr_op(OP_AND, DTYPE_BOOL, (const Expr *[]){condition, a});
    if (a->kind == EXPR_OP && a->op == OP_SELECT && a->operands[0] == condition)
        return expr_op(OP_SELECT, a->dtype, (const Expr *[]){condition, a->operands[1], b});
    return NULL;
}

static const Expr *fold_logic(Op op, const Expr *const *operands) {
    if (op == OP_NOT && operands[0]->kind == EXPR_CONDITION)
        return expr_condition(operands[0]->pool, size_plus(size_times(operands[0]->size, -1), -1));
    if (op != OP_AND && op != OP_OR)
        return NULL;
    for (int i = 0; i < 2; i++)
        if (operands[i]->kind == EXPR_CONSTANT)
            return operands[i]->constant.i == (op == OP_AND) ? operands[1 - i] : operands[i];
    return operands[0] == operands[1] ? operands[0] : NULL;
}

// Folds only what is exact on every target: a float operation must round the same wherever it is evaluated.
static const Expr *fold_constants(Op op, DType dtype, const Expr *const *operands) {
    Scalar values[3];
    int count = op_info[op].operand_count;
    for (int i = 0; i < count; i++) {
        if (operands[i]->kind != EXPR_CONSTANT || (dtype_is_float(operands[i]->dtype) && op != OP_CAST))
            return NULL;
        values[i] = operands[i]->constant;
    }
    Scalar result = scalar_apply(op, dtype, operands[count - 1]->dtype, values);
    return expr_constant(operands[0]->pool, dtype, scalar_round(dtype, result));
}

const Expr *expr_op(Op op, DType dtype, const Expr *const *operands) {
    if (op == OP_MATERIALIZE) // choose_stages() has applied it
        return operands[0];
    const Expr *folded = fold_constants(op, dtype, operands);
    if (!folded && op == OP_SELECT)
        folded = fold_select(operands[0], operands[1], operands[2]);
    else if (!folded)
        folded = operands[0]->dtype == DTYPE_BOOL ? fold_logic(op, operands) : fold_indices(op, operands);
    if (folded)
        return folded;
    int count = op_info[op].operand_count;
    return intern_expr(
        operands[0]->pool,
        &(Expr){.kind = EXPR_OP, .dtype = dtype, .op = op, .operand_count = count, .operands = operands});
}

const Expr *expr_and(const Expr *a, const Expr *b) {
    const Expr *both = a && b ? expr_op(OP_AND, DTYPE_BOOL, (const Expr *[]){a, b}) : a ? a : b;
    return both && both->kind == EXPR_CONSTANT && both->constant.i ? NULL : both;
}

Size expr_as_index(const Expr *position, Size extent) {
    ExprPool *pool = position->pool;
    Size size = convert_to_size(position, 2 * SIZE_LIMIT);
    if (size && size_is_nonnegative(size) && size_less(size, extent))
        return size;
    const void *key[] = {position, extent};
    Size symbol = MAP_GET(&pool->symbols, key);
    if (!symbol) {
        Symbol properties = {
            .name = expr_get_name(position), .max = SIZE_LIMIT, .axes = position->axes, .source = position};
        properties.upper = size_max(size_plus(extent, -1), size_constant(pool->sizes, 0));
        symbol = size_symbol(pool->sizes, properties);
        const Atom *atom = size_as_atom(symbol);
        MAP_PUT(pool->compiler, &pool->symbols, key, symbol);
        MAP_PUT(pool->compiler, &pool->sources, atom, position);
    }
    return symbol;
}

// ---- Traversal

static void flatten_into(const Expr *expr, ExprList *list) {
    ExprPool *pool = expr->pool;
    if (pool->visited.items[expr->id] == pool->visit_epoch)
        return;
    pool->visited.items[expr->id] = pool->visit_epoch;
    for (int i = 0; i < expr->operand_count; i++)
        flatten_into(expr->operands[i], list);
    APPEND(pool->compiler, *list, expr);
}

ExprList expr_flatten(ExprPool *pool, const Expr *const *roots, int count) {
    ExprList list = {0};
    pool->visit_epoch++;
    for (int i = 0; i < count; i++)
        if (roots[i])
            flatten_into(roots[i], &list);
    return list;
}

typedef struct ReplaceContext {
    ExprPool *pool;
    Map *replacements;
} ReplaceContext;

static Size replace_symbol(const Atom *atom, void *context) {
    const ReplaceContext *replace_context = context;
    const Expr *source = expr_get_symbol_source(replace_context->pool, atom);
    const Expr *replaced = source ? expr_replace(source, replace_context->replacements) : NULL;
    return replaced == source ? NULL : expr_as_index(replaced, size_plus(atom->symbol.upper, 1));
}

static const Expr *rebuild_expr(const Expr *expr, Map *replacements) {
    ExprPool *pool = expr->pool;
    ReplaceContext replace_context = {pool, replacements};
    if (expr->kind == EXPR_OP) {
        const Expr *operands[3] = {0};
        for (int i = 0; i < expr->operand_count; i++)
            operands[i] = expr_replace(expr->operands[i], replacements);
        return expr_op(expr->op, expr->dtype, operands);
    }
    if (expr->kind == EXPR_LOAD) {
        Size index[MAX_RANK];
        for (int d = 0; d < count_indices(expr); d++)
            index[d] = size_substitute(expr->index[d], replace_symbol, &replace_context);
        Tensor *tensor = MAP_GET(replacements, expr->tensor);
        return expr_load(pool, tensor ? tensor : expr->tensor, index,
                         expr->guard ? expr_replace(expr->guard, replacements) : NULL);
    }
    Size size = size_substitute(expr->size, replace_symbol, &replace_context);
    return expr->kind == EXPR_INDEX ? expr_index(pool, size) : expr_condition(pool, size);
}

const Expr *expr_replace(const Expr *root, Map *replacements) {
    const Expr *result = MAP_GET(replacements, root);
    if (!result) {
        result = root->operand_count || root->kind == EXPR_LOAD
                     ? expr_set_span(rebuild_expr(root, replacements), root->span)
                     : root;
        MAP_PUT(root->pool->compiler, replacements, root, result);
    }
    return result;
}

// `substituted` has the results for the operands of `expr`.
static const Expr *substitute_in_expr(const Expr *expr, const Size *index, const Map *substituted) {
    const Expr *operands[3] = {0};
    for (int i = 0; i < expr->operand_count; i++)
        operands[i] = MAP_GET(substituted, expr->operands[i]);
    Size load_index[MAX_RANK];
    for (int d = 0; d < count_indices(expr); d++)
        load_index[d] = size_substitute_indices(expr->index[d], index);
    switch (expr->kind) {
    case EXPR_INDEX: return expr_index(expr->pool, size_substitute_indices(expr->size, index));
    case EXPR_CONDITION: return expr_condition(expr->pool, size_substitute_indices(expr->size, index));
    case EXPR_LOAD: return expr_load(expr->pool, expr->tensor, load_index, operands[0]);
    case EXPR_OP: return expr_op(expr->op, expr->dtype, operands);
    default: return expr;
    }
}

const Expr *expr_substitute_indices(const Expr *root, const Size *index) {
    Map substituted = {0};
    ExprList exprs = expr_flatten(root->pool, &root, 1);
    FOR_EACH (expr, exprs)
        MAP_PUT(root->pool->compiler, &substituted, expr, substitute_in_expr(expr, index, &substituted));
    return MAP_GET(&substituted, root);
}

int expr_cost(const Expr *expr) {
    if (expr->kind == EXPR_CONSTANT || expr->axes == 0)
        return 0;
    return expr->kind == EXPR_OP ? op_info[expr->op].cost : 1;
}

// ---- Printing

const char *format_indices(Compiler *c, const Size *index, int rank) {
    Text text = {.compiler = c};
    for (int d = 0; d < rank; d++)
        text_add(&text, "%s%s", d ? ", " : "", size_string(index[d]));
    return format(c, "[%s]", text_string(&text));
}

const char *expr_get_name(const Expr *expr) {
    Compiler *c = expr->pool->compiler;
    return expr->kind == EXPR_CONSTANT ? scalar_string(c, expr->dtype, expr->constant) : format(c, "e%d", expr->id);
}

static void print_definition(Text *out, const Expr *expr) {
    if (expr->kind == EXPR_OP) {
        text_add(out, "%s", op_info[expr->op].name);
        for (int i = 0; i < expr->operand_count; i++)
            text_add(out, "%s %s", i ? "," : "", expr_get_name(expr->operands[i]));
    } else if (expr->kind == EXPR_LOAD) {
        text_add(out, "t%d%s", expr->tensor->id, format_indices(out->compiler, expr->index, count_indices(expr)));
        if (expr->guard)
            text_add(out, " if %s", expr_get_name(expr->guard));
    } else {
        text_add(out, "%s%s", size_string(expr->size), expr->kind == EXPR_CONDITION ? " >= 0" : "");
    }
}

void expr_print(Text *out, int indent, ExprList exprs) {
    FOR_EACH (expr, exprs) {
        if (expr->kind == EXPR_CONSTANT)
            continue;
        text_add(out, "%*s%s: %s = ", indent, "", expr_get_name(expr), dtype_name(expr->dtype));
        print_definition(out, expr);
        text_add(out, "\n");
    }
}
