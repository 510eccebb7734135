// Forward error analysis, which runs beside the interpreter.
#include "tests/random/reference.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    FUNCTION_ROUNDINGS = 8, // an elementary function is within 4 ulp
    SUM_ROUNDINGS = 64,     // however long a sum is, it loses no more than a plain one of this many terms
};

typedef struct Analysis {
    Graph *graph;
    Interpreter *interpreter;
    const Array *values;
    Array *errors;    // by slot
    bool *is_inexact; // by slot: it has had an error, in any iteration
    int slot_count;
    int *uses;
} Analysis;

static double error_at(const Array *errors, int64_t at) {
    return errors->elements ? errors->elements[at].f : 0;
}

static double as_double(DType dtype, Scalar value) {
    return dtype_is_float(dtype) ? value.f : (double)value.i;
}

// The relative error of one rounding. That of f64 leaves room for the reference's own.
static double unit_roundoff(DType dtype) {
    return dtype == DTYPE_F64 ? 0x1p-50 : dtype == DTYPE_F32 ? 0x1p-24 : 0;
}

static double finite_magnitude(double value) {
    return isfinite(value) ? fabs(value) : 0;
}

static double distance(DType dtype, Scalar a, Scalar b) {
    if (!dtype_is_float(dtype))
        return a.i == b.i ? 0 : fmax(fabs((double)a.i - (double)b.i), 1);
    if (a.f == b.f || (isnan(a.f) && isnan(b.f)))
        return 0;
    return isnan(a.f - b.f) ? INFINITY : fabs(a.f - b.f);
}

static Array filled_like(const Analysis *a, const Array *model, double value) {
    Array array = *model;
    array.elements = malloc(MAX(array.count, 1) * sizeof(Scalar));
    VERIFY(a->graph->compiler, array.elements != NULL);
    for (int64_t at = 0; at < array.count; at++)
        array.elements[at].f = value;
    return array;
}

static const Array *operand_value(const Analysis *a, const Node *node, int position) {
    return &a->values[node->operands[position]->id];
}

static const Array *operand_error(const Analysis *a, const Node *node, int position) {
    return &a->errors[node->operands[position]->id];
}

// For each element of an operand: `scale` times its magnitude, plus its error.
static Array widened_errors(const Analysis *a, const Node *node, int position, double scale) {
    const Array *values = operand_value(a, node, position), *errors = operand_error(a, node, position);
    Array array = filled_like(a, values, 0);
    for (int64_t at = 0; at < array.count; at++)
        array.elements[at].f = error_at(errors, at) + (scale ? scale * finite_magnitude(values->elements[at].f) : 0);
    return array;
}

// Runs a node on f64 arrays, which it frees, in place of its first operands.
static Array run_on(const Analysis *a, const Node *node, Op op, int count, Array *replacements) {
    Node model = *node;
    model.dtype = DTYPE_F64;
    model.op = op;
    Array operands[MAX_OPERANDS];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = i < count ? replacements[i] : *operand_value(a, node, i);
    Array result = interpret_node(a->interpreter, &model, operands);
    for (int i = 0; i < count; i++)
        free(replacements[i].elements);
    return result;
}

// ---- Pointwise operations

// Whether a float's cast to an integer type wraps around somewhere in its range.
static bool wraps_within(const Node *cast, DType dtype, double value, double error) {
    uint64_t spans[2] = {0};
    for (int i = 0; i < 2; i++) {
        DType type = i ? cast->dtype : DTYPE_I64;
        spans[i] = (uint64_t)scalar_apply(OP_CAST, type, dtype, &(Scalar){.f = value + error}).i -
                   (uint64_t)scalar_apply(OP_CAST, type, dtype, &(Scalar){.f = value - error}).i;
    }
    return spans[0] != spans[1];
}

// Whether the operation's extremes over the operands' ranges lie at their ends.
static bool is_monotonic(const Node *node, const Scalar *values, const double *errors) {
    DType dtype = node->operands[node->operand_count - 1]->dtype;
    for (int i = 0; i < node->operand_count; i++)
        if (errors[i] && node->operands[i]->dtype != DTYPE_BOOL && (!dtype_is_float(dtype) || isinf(errors[i])))
            return false;
    switch (node->op) {
    case OP_BITCAST:
    case OP_REM: return false;
    case OP_SIN:
    case OP_COS: return errors[0] < 0.01;
    case OP_DIV: return fabs(values[1].f) > errors[1] || !errors[1];
    case OP_POW: return values[0].f > errors[0];
    case OP_CAST:
        if (dtype == DTYPE_BOOL || dtype_is_float(node->dtype))
            return true;
        return node->dtype == DTYPE_BOOL ? fabs(values[0].f) > errors[0]
                                         : !wraps_within(node, dtype, values[0].f, errors[0]);
    case OP_EQ:
    case OP_NE: return dtype == DTYPE_BOOL || !(fabs(values[0].f - values[1].f) <= errors[0] + errors[1]);
    default: return true;
    }
}

// How far the result moves as each operand goes to either end of its range.
static double carried_error(const Node *node, const Scalar *values, const double *errors, Scalar result) {
    if (node->op == OP_SELECT && !errors[0])
        return errors[values[0].i ? 1 : 2];
    if (!is_monotonic(node, values, errors))
        return node->dtype == DTYPE_BOOL ? 1 : INFINITY;
    int count = node->operand_count;
    double error = 0;
    for (int corner = 0; corner < 1 << count; corner++) {
        Scalar moved[3];
        for (int i = 0; i < count; i++) {
            bool is_high = corner >> i & 1;
            moved[i] = values[i];
            if (errors[i] && node->operands[i]->dtype == DTYPE_BOOL)
                moved[i].i = is_high;
            else if (errors[i])
                moved[i].f += is_high ? errors[i] : -errors[i];
        }
        Scalar other = scalar_apply(node->op, node->dtype, node->operands[count - 1]->dtype, moved);
        error = fmax(error, distance(node->dtype, other, result));
    }
    return error;
}

static double with_rounding(const Node *node, double result, double carried) {
    Op op = node->op;
    bool is_function = (op >= OP_EXP && op <= OP_ATAN) || op == OP_POW;
    bool is_arithmetic = (op >= OP_ADD && op <= OP_DIV) || op == OP_SQRT || op == OP_FMA;
    if (!is_function && (!is_arithmetic || (!carried && result == (float)result && node->dtype == DTYPE_F32)))
        return carried;
    double least = node->dtype == DTYPE_F32 ? FLT_MIN : DBL_MIN;
    double magnitude = fmax(finite_magnitude(result) + carried, result || carried || is_function ? least : 0);
    magnitude = op == OP_NDTR ? 1 : magnitude;
    return carried + (is_function ? FUNCTION_ROUNDINGS : 1) * unit_roundoff(node->dtype) * magnitude;
}

static Array pointwise_errors(const Analysis *a, const Node *node) {
    const Array *results = &a->values[node->id];
    Array out = filled_like(a, results, 0);
    for (int64_t at = 0; at < out.count; at++) {
        Scalar values[3] = {0}, result = results->elements[at];
        double errors[3] = {0};
        for (int i = 0; i < node->operand_count; i++) {
            values[i] = operand_value(a, node, i)->elements[at];
            errors[i] = error_at(operand_error(a, node, i), at);
        }
        double error = errors[0] || errors[1] || errors[2] ? carried_error(node, values, errors, result) : 0;
        out.elements[at].f = dtype_is_float(node->dtype) ? with_rounding(node, result.f, error) : error;
    }
    return out;
}

// A value is the same wherever it is used, so `x == max(x)` is not in doubt where only one element comes close.
static void settle_extremes(const Analysis *a, const Node *node, Array *out) {
    const Node *view = node->operands[1], *extreme = view->kind == NODE_VIEW ? view->operands[0] : NULL;
    if (!extreme || extreme->kind != NODE_REDUCE || extreme->operands[0] != node->operands[0] ||
        (extreme->op != OP_MAX && extreme->op != OP_MIN) || view->map->conditions.count)
        return;
    for (int p = 0, kept = 0; p < node->shape.rank; p++)
        if (!(extreme->axes & AXIS(p)) && view->map->index[kept++] != size_index(p, node->shape.sizes[p]))
            return;
    Array close = filled_like(a, out, 0);
    for (int64_t at = 0; at < out->count; at++) {
        bool is_unknown = isinf(error_at(operand_error(a, node, 1), at));
        close.elements[at].f = is_unknown ? 2 : out->elements[at].f || a->values[node->id].elements[at].i;
    }
    Array counts = run_on(a, extreme, OP_ADD, 1, &close);
    counts = run_on(a, view, view->op, 1, &counts);
    for (int64_t at = 0; at < out->count; at++)
        if (counts.elements[at].f == 1)
            out->elements[at].f = 0;
    free(counts.elements);
}

// ---- Operations across elements

static bool has_errors(const Analysis *a, const Node *node, int first) {
    for (int i = first; i < node->operand_count; i++)
        if (operand_error(a, node, i)->elements)
            return true;
    return false;
}

static Array gather_errors(const Analysis *a, const Node *node) {
    Array out = run_on(a, node, node->op, 1, (Array[]){widened_errors(a, node, 0, 0)});
    for (int i = 1; i < node->operand_count; i++)
        for (int64_t at = 0; at < out.count; at++)
            if (error_at(operand_error(a, node, i), at))
                out.elements[at].f = INFINITY;
    return out;
}

// Each addition to an element may round what has gathered there so far.
static Array scatter_errors(const Analysis *a, const Node *node) {
    if (has_errors(a, node, 2))
        return filled_like(a, &a->values[node->id], INFINITY);
    double unit = node->accumulates ? unit_roundoff(node->dtype) : 0;
    Array out = run_on(a, node, node->op, 2, (Array[]){widened_errors(a, node, 0, 0), widened_errors(a, node, 1, 0)});
    if (!unit)
        return out;
    Array totals =
        run_on(a, node, node->op, 2, (Array[]){widened_errors(a, node, 0, 1), widened_errors(a, node, 1, 1)});
    Array counts =
        run_on(a, node, node->op, 2, (Array[]){filled_like(a, &out, 0), filled_like(a, operand_value(a, node, 1), 1)});
    for (int64_t at = 0; at < out.count; at++)
        if (counts.elements[at].f)
            out.elements[at].f += unit * counts.elements[at].f * totals.elements[at].f;
    free(totals.elements);
    free(counts.elements);
    return out;
}

// Where the terms' magnitudes add up to more than f32 holds, whether the sum overflows depends on its order.
static void allow_overflow(const Analysis *a, const Node *sum, Array *errors) {
    Array magnitudes = run_on(a, sum, OP_ADD, 1, (Array[]){widened_errors(a, sum, 0, 1)});
    for (int64_t at = 0; at < errors->count; at++)
        if (magnitudes.elements[at].f > FLT_MAX)
            errors->elements[at].f = INFINITY;
    free(magnitudes.elements);
}

static Array reduction_errors(const Analysis *a, const Node *node) {
    const Array *results = &a->values[node->id];
    double terms = 1, unit = unit_roundoff(node->dtype);
    FOR_EACH_BIT (axis, node->axes)
        terms *= (double)operand_value(a, node, 0)->sizes[axis];
    if (terms == 0)
        return (Array){0};
    if (node->op >= OP_MAX_NUM && node->op <= OP_MIN)
        return run_on(a, node, OP_MAX, 1, (Array[]){widened_errors(a, node, 0, 0)});
    if (node->op == OP_ADD) {
        double reference_loss = unit ? (terms - 1) * DBL_EPSILON / 2 : 0; // the interpreter's sum is a plain one
        double loss = unit * fmin(terms - 1, SUM_ROUNDINGS) + reference_loss;
        Array out = run_on(a, node, OP_ADD, 1, (Array[]){widened_errors(a, node, 0, loss)});
        if (node->dtype == DTYPE_F32)
            allow_overflow(a, node, &out);
        return out;
    }
    if (!unit)
        return filled_like(a, results, INFINITY);
    Array out = run_on(a, node, OP_MUL, 1, (Array[]){widened_errors(a, node, 0, 1 + 2 * unit)});
    for (int64_t at = 0; at < out.count; at++) {
        double error = out.elements[at].f - fabs(results->elements[at].f) + terms * FLT_TRUE_MIN;
        out.elements[at].f = error >= 0 ? error : INFINITY;
    }
    return out;
}

static Array node_errors(const Analysis *a, const Node *node) {
    if (!node->operand_count || (!dtype_is_float(node->dtype) && !has_errors(a, node, 0)))
        return (Array){0};
    switch (node->kind) {
    case NODE_POINTWISE: {
        Array out = pointwise_errors(a, node);
        if (node->op == OP_EQ)
            settle_extremes(a, node, &out);
        return out;
    }
    case NODE_VIEW:
        return has_errors(a, node, 0) ? run_on(a, node, node->op, 1, (Array[]){widened_errors(a, node, 0, 0)})
                                      : (Array){0};
    case NODE_GATHER: return gather_errors(a, node);
    case NODE_UPDATE:
    case NODE_SCATTER: return scatter_errors(a, node);
    case NODE_SORT: return filled_like(a, &a->values[node->id], INFINITY);
    default: return reduction_errors(a, node);
    }
}

static void forget(Array *errors) {
    free(errors->elements);
    errors->elements = NULL;
}

static void observe(Interpreter *interpreter, const Node *node, const Array *values, void *context) {
    Analysis *a = context;
    a->interpreter = interpreter;
    a->values = values;
    Array *errors = &a->errors[node->id];
    forget(errors);
    *errors = node_errors(a, node);
    bool is_exact = true;
    for (int64_t at = 0; at < errors->count; at++) {
        double *error = &errors->elements[at].f, value = as_double(node->dtype, values[node->id].elements[at]);
        if (node->dtype == DTYPE_F32 && isfinite(value) && fabs(value) + *error > FLT_MAX)
            *error = INFINITY; // it may overflow
        is_exact &= *error == 0;
    }
    if (is_exact)
        forget(errors);
    a->is_inexact[node->id] |= !is_exact;
    for (int i = 0; i < node->operand_count && !a->graph->region_count; i++)
        if (--a->uses[node->operands[i]->id] == 0)
            forget(&a->errors[node->operands[i]->id]);
}

static void observe_copy(const Array *values, int destination, int source, int64_t offset, void *context) {
    Analysis *a = context;
    Array *errors = &a->errors[destination];
    if (source == NO_SLOT) {
        forget(errors);
    } else if (a->errors[source].elements) {
        if (!errors->elements)
            *errors = filled_like(a, &values[destination], 0);
        memcpy(errors->elements + offset, a->errors[source].elements, values[source].count * sizeof(Scalar));
        a->is_inexact[destination] = true;
    }
}

static void free_errors(void *analysis) {
    Analysis *a = analysis;
    for (int slot = 0; slot < a->slot_count; slot++)
        forget(&a->errors[slot]);
}

Reference reference_run(Graph *graph, InterpreterArguments arguments) {
    Compiler *c = graph->compiler;
    Analysis *a = NEW(c, Analysis);
    *a = (Analysis){.graph = graph, .slot_count = 2 * graph->nodes.count, .uses = graph_count_uses(graph)};
    a->errors = NEW_ARRAY(c, Array, a->slot_count);
    a->is_inexact = NEW_ARRAY(c, bool, a->slot_count);
    compiler_defer(c, free_errors, a);
    arguments.observe = observe;
    arguments.observe_copy = observe_copy;
    arguments.context = a;
    Reference reference = {.run = interpret(graph, &arguments), .errors = a->errors};
    FOR_EACH (computed, graph->computed_sizes)
        reference.is_borderline |= a->is_inexact[computed.value->id];
    FOR_EACH (check, graph->checks)
        reference.is_borderline |= a->is_inexact[check.condition->id];
    FOR_EACH (node, graph->nodes)
        reference.is_borderline |= node->kind == NODE_LOOP && a->is_inexact[node->operands[0]->id];
    return reference;
}

double reference_error(const Reference *reference, const Node *root, int64_t element) {
    return error_at(&reference->errors[root->id], element);
}

bool reference_allows(const Reference *reference, const Node *root, int64_t element, Scalar value) {
    Scalar expected = reference->run.values[root->id].elements[element];
    return distance(root->dtype, value, expected) <= reference_error(reference, root, element);
}
