// Python's arithmetic on numbers: constants, sizes, and those known only at run time.
#include "frontend/trace/tensor.h"

#include <math.h>

enum { MAX_SIZE_POWER = 8, WORD_BITS = 64 };

Size expect_size(Evaluator *e, Value value, const char *what) {
    if (value.kind == VALUE_INT || value.kind == VALUE_BOOL)
        return size_constant(e->graph->sizes, value.integer);
    if (value.kind == VALUE_RUNTIME && value.node->dtype != DTYPE_F64)
        refuse(e, "%s cannot depend on the values in a tensor; use a tensor as the index, or an int parameter", what);
    if (!is_size(value))
        refuse(e, "%s must be an int, not %s", what, describe(e, value));
    Size size = value.kind == VALUE_SIZE ? value.size : condition_margin(*value.condition);
    if (size->pool != e->graph->sizes)
        refuse_foreign(e);
    if (value.kind == VALUE_SIZE)
        return size;
    return size_min(size_max(size_plus(size, 1), size_constant(size->pool, 0)), size_constant(size->pool, 1));
}

int64_t expect_constant(Evaluator *e, Value value, const char *what) {
    if (value.kind == VALUE_TENSOR && tensor_shape(value.tensor)->rank == 0)
        value = tensor_number(e, value.tensor);
    if (value.kind == VALUE_INT || value.kind == VALUE_BOOL)
        return value.integer;
    if (is_number(value) && number_dtype(value) != DTYPE_F64)
        refuse_run_time(e, value, what);
    refuse(e, "%s must be an int, not %s", what, describe(e, value));
}

Node *number_node(Evaluator *e, Value number, DType dtype) {
    static const Shape scalar;
    switch (number.kind) {
    case VALUE_FLOAT: return graph_splat(e->graph, dtype, &scalar, scalar_from_float(dtype, number.real));
    case VALUE_SIZE:
        if (number.size->axes) // inside _tabulate
            refuse(e, "a position must be an int that does not depend on the values in a tensor");
        return graph_cast(graph_index(e->graph, &scalar, expect_size(e, number, "")), dtype);
    case VALUE_CONDITION:
        expect_size(e, number, "");
        return graph_cast(graph_condition_mask(e->graph, &(IndexMap){.conditions = *number.condition}), dtype);
    case VALUE_RUNTIME:
        if (number.node->graph != e->graph)
            refuse_foreign(e);
        return graph_cast(number.node, dtype);
    default: return graph_splat(e->graph, dtype, &scalar, scalar_from_int(dtype, number.integer));
    }
}

Value number_from_node(Node *node) {
    DType dtype = dtype_is_float(node->dtype) ? DTYPE_F64 : node->dtype == DTYPE_BOOL ? DTYPE_BOOL : DTYPE_I64;
    if (node->kind == NODE_SPLAT || node->kind == NODE_LITERAL) {
        Scalar value = node->kind == NODE_SPLAT ? node->splat : scalar_load(node->dtype, node->bytes, 0);
        return dtype == DTYPE_F64 ? float_value(value.f) : (Value){dtype ? VALUE_INT : VALUE_BOOL, .integer = value.i};
    }
    if (node->kind == NODE_INDEX)
        return size_value(node->index);
    return (Value){VALUE_RUNTIME, .node = graph_cast(node, dtype)};
}

static _Noreturn void refuse_operands(Evaluator *e, Operator op, Value left, Value right) {
    refuse(e, "'%s' cannot be applied to %s and %s", operator_symbol(op), describe(e, left), describe(e, right));
}

// `order` is negative, zero or positive, as from strcmp().
static Value compare(Operator op, int order) {
    switch (op) {
    case OPERATOR_EQ: return bool_value(order == 0);
    case OPERATOR_NE: return bool_value(order != 0);
    case OPERATOR_LT: return bool_value(order < 0);
    case OPERATOR_LE: return bool_value(order <= 0);
    case OPERATOR_GT: return bool_value(order > 0);
    default: return bool_value(order >= 0);
    }
}

// A long double holds every int and every float exactly.
static long double to_real(Value constant) {
    return constant.kind == VALUE_FLOAT ? (long double)constant.real : (long double)constant.integer;
}

static double floored_remainder(double a, double b) {
    double remainder = fmod(a, b);
    return remainder == 0 ? copysign(0, b) : (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

static double floored_quotient(double a, double b) {
    double remainder = fmod(a, b), truncated = round((a - remainder) / b);
    return remainder != 0 && (remainder < 0) != (b < 0) ? truncated - 1 : truncated;
}

static Value float_binary(Evaluator *e, Operator op, long double left, long double right) {
    double a = (double)left, b = (double)right;
    switch (op) {
    case OPERATOR_ADD: return float_value(a + b);
    case OPERATOR_SUB: return float_value(a - b);
    case OPERATOR_MUL: return float_value(a * b);
    case OPERATOR_DIV: return float_value(a / b);
    case OPERATOR_FLOOR_DIV: return float_value(floored_quotient(a, b));
    case OPERATOR_MOD: return float_value(floored_remainder(a, b));
    case OPERATOR_POW:
        if (a < 0 && isfinite(a) && isfinite(b) && b != trunc(b))
            refuse(e, "a negative number to a fractional power is complex; convert it with complex() first");
        if (a == 0 && b < 0)
            refuse(e, "0 cannot be raised to a negative power");
        return float_value(pow(a, b));
    default: return isunordered(a, b) ? bool_value(op == OPERATOR_NE) : compare(op, (left > right) - (left < right));
    }
}

static bool power_overflows(int64_t base, int64_t exponent, int64_t *result) {
    for (*result = 1; exponent; exponent >>= 1)
        if (((exponent & 1) && __builtin_mul_overflow(*result, base, result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base)))
            return true;
    return false;
}

static Value int_binary(Evaluator *e, Operator op, int64_t a, int64_t b) {
    int64_t result = 0;
    bool overflows = false;
    if ((op == OPERATOR_SHL || op == OPERATOR_SHR) && b < 0)
        refuse(e, "cannot shift by a negative count");
    switch (op) {
    case OPERATOR_ADD: overflows = __builtin_add_overflow(a, b, &result); break;
    case OPERATOR_SUB: overflows = __builtin_sub_overflow(a, b, &result); break;
    case OPERATOR_MUL: overflows = __builtin_mul_overflow(a, b, &result); break;
    case OPERATOR_POW: overflows = power_overflows(a, b, &result); break;
    case OPERATOR_FLOOR_DIV:
        if (b == -1)
            return int_binary(e, OPERATOR_SUB, 0, a);
        return int_value(a / b - (a % b != 0 && (a < 0) != (b < 0)));
    case OPERATOR_MOD: return int_value(b == -1 ? 0 : a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0));
    case OPERATOR_AND: return int_value(a & b);
    case OPERATOR_OR: return int_value(a | b);
    case OPERATOR_XOR: return int_value(a ^ b);
    case OPERATOR_SHL: overflows = a && (b >= WORD_BITS || __builtin_mul_overflow(a, UINT64_C(1) << b, &result)); break;
    case OPERATOR_SHR: return int_value(a >> MIN(b, WORD_BITS - 1));
    default: return compare(op, (a > b) - (a < b));
    }
    if (overflows)
        refuse(e, "the result of this '%s' is too large: integers have 64 bits", operator_symbol(op));
    return int_value(result);
}

static Value divide_sizes(Evaluator *e, Operator op, Size a, Size b) {
    if (size_interval(b).max < 0) {
        Value mirrored = divide_sizes(e, op, size_times(a, -1), size_times(b, -1));
        return op == OPERATOR_MOD ? number_unary(e, OPERATOR_NEGATE, mirrored) : mirrored;
    }
    if (!e->frame->is_library) {
        Message message = {.span = origin_user_span(e->compiler->origin),
                           .text = "the divisor must be positive, but is {}"};
        APPEND(e->compiler, message.values, b);
        graph_require(e->graph, size_plus(b, -1), message);
    }
    return size_value(op == OPERATOR_MOD ? size_mod(a, b) : size_div(a, b));
}

// ABSENT if no size can stand for the result.
static Value size_binary(Evaluator *e, Operator op, Size a, Size b) {
    bool is_small = size_is_constant(b) && b->constant >= 0 && b->constant <= MAX_SIZE_POWER;
    switch (op) {
    case OPERATOR_ADD: return size_value(size_add(a, b));
    case OPERATOR_SUB: return size_value(size_sub(a, b));
    case OPERATOR_MUL: return size_value(size_mul(a, b));
    case OPERATOR_FLOOR_DIV:
    case OPERATOR_MOD: return divide_sizes(e, op, a, b);
    case OPERATOR_SHL: return is_small ? size_value(size_times(a, INT64_C(1) << b->constant)) : ABSENT;
    case OPERATOR_SHR: return is_small ? size_value(size_div(a, size_constant(a->pool, 1 << b->constant))) : ABSENT;
    case OPERATOR_POW: {
        Size power = size_constant(a->pool, 1);
        for (int i = 0; is_small && i < b->constant; i++)
            power = size_mul(power, a);
        return is_small ? size_value(power) : ABSENT;
    }
    case OPERATOR_LE: return condition_nonnegative(e, size_sub(b, a));
    case OPERATOR_LT: return condition_nonnegative(e, size_plus(size_sub(b, a), -1));
    case OPERATOR_GE: return size_binary(e, OPERATOR_LE, b, a);
    case OPERATOR_GT: return size_binary(e, OPERATOR_LT, b, a);
    case OPERATOR_EQ: return condition_and(e, size_binary(e, OPERATOR_LE, a, b), size_binary(e, OPERATOR_LE, b, a));
    case OPERATOR_NE: return condition_not(e, size_binary(e, OPERATOR_EQ, a, b));
    default: return ABSENT;
    }
}

// With a negative int, Python's power is a float and its shifts are errors.
static void check_not_negative(Evaluator *e, Operator op, Value right) {
    Node *holds = number_node(e, number_binary(e, OPERATOR_GE, right, int_value(0)), DTYPE_BOOL);
    const char *text = format(e->compiler, "the int on the right of '%s' is negative", operator_symbol(op));
    graph_check(holds, (Message){.span = origin_user_span(e->compiler->origin), .text = text});
}

// A fault unless an f64[()] node lies strictly between -2^63 and 2^63, which NaN doesn't.
static void check_int_range(Evaluator *e, Node *real, const char *text) {
    Node *limit = graph_splat(e->graph, DTYPE_F64, &real->shape, (Scalar){.f = 0x1p63});
    graph_check(graph_binary(OP_LT, graph_unary(OP_ABS, real), limit), (Message){.text = text});
}

// Python's ints don't wrap. An i64 `result` that has is a multiple of 2^64 away from the same operation in f64.
static void check_overflow(Evaluator *e, Operator op, Value left, Value right, Node *result) {
    Node *a = number_node(e, left, DTYPE_F64), *b = number_node(e, right, DTYPE_F64), *real = NULL;
    switch (op) {
    case OPERATOR_ADD: real = graph_binary(OP_ADD, a, b); break;
    case OPERATOR_SUB: real = graph_binary(OP_SUB, a, b); break;
    case OPERATOR_MUL: real = graph_binary(OP_MUL, a, b); break;
    case OPERATOR_POW: real = graph_binary(OP_POW, a, b); break;
    case OPERATOR_FLOOR_DIV: real = graph_binary(OP_DIV, a, b); break;
    case OPERATOR_SHL:
        real = graph_binary(OP_MUL, a, graph_binary(OP_POW, number_node(e, float_value(2), DTYPE_F64), b));
        break;
    default: return;
    }
    const char *text =
        format(e->compiler, "the result of this '%s' is too large: integers have 64 bits", operator_symbol(op));
    check_int_range(e, graph_binary(OP_SUB, real, graph_cast(result, DTYPE_F64)), text);
}

// Does the operation on 0-d tensors that are as wide as Python's numbers.
static Value runtime_binary(Evaluator *e, Operator op, Value left, Value right, DType dtype) {
    Value a = tensor_value(e, untraced(number_node(e, left, dtype)), dtype);
    if (dtype == DTYPE_I64 && (op == OPERATOR_POW || op == OPERATOR_SHL || op == OPERATOR_SHR))
        check_not_negative(e, op, right);
    bool keeps_exponent = op == OPERATOR_POW && is_constant_number(right);
    Value b = keeps_exponent ? right : tensor_value(e, untraced(number_node(e, right, dtype)), dtype);
    Node *result = tensor_read(e, apply_binary(e, op, a, b).tensor).node;
    if (dtype == DTYPE_I64)
        check_overflow(e, op, left, right, result);
    return number_from_node(result);
}

Value round_to_int(Evaluator *e, Op op, Value real) {
    Node *node = number_node(e, real, DTYPE_F64);
    if (real.kind == VALUE_FLOAT && !(real.real >= -0x1p63 && real.real < 0x1p63))
        refuse(e, "%s cannot be an int of 64 bits", to_repr(e, real));
    Size size = real.kind == VALUE_RUNTIME ? round_to_size(e, op, node) : NULL;
    if (size)
        return size_value(size_simplify(size));
    if (real.kind == VALUE_RUNTIME)
        check_int_range(e, node, "this float cannot be an int of 64 bits");
    return number_from_node(graph_cast(graph_unary(op, node), DTYPE_I64));
}

// Returns what a run-time int is without the constants added to it, and adds those to `*offset`.
static const Node *strip_constant_terms(const Node *node, __int128 *offset) {
    if (node->kind != NODE_POINTWISE || (node->op != OP_ADD && node->op != OP_SUB))
        return node;
    int constant_index = node->operands[1]->kind == NODE_SPLAT;
    if (node->operands[constant_index]->kind != NODE_SPLAT || (node->op == OP_SUB && constant_index == 0))
        return node;
    *offset += (node->op == OP_ADD ? 1 : -1) * (__int128)node->operands[constant_index]->splat.i;
    return strip_constant_terms(node->operands[!constant_index], offset);
}

Value find_constant_difference(Evaluator *e, Value a, Value b) {
    __int128 first = 0, second = 0;
    if (is_size(a) && is_size(b)) {
        Size x = expect_size(e, a, ""), y = expect_size(e, b, "");
        first = x->constant;
        second = y->constant;
        if (size_sub(x, size_constant(x->pool, x->constant)) != size_sub(y, size_constant(y->pool, y->constant)))
            return NONE;
    } else if (a.kind != VALUE_RUNTIME || b.kind != VALUE_RUNTIME ||
               strip_constant_terms(a.node, &first) != strip_constant_terms(b.node, &second)) {
        return NONE;
    }
    return first - second == (int64_t)(first - second) ? int_value((int64_t)(first - second)) : NONE;
}

Value number_binary(Evaluator *e, Operator op, Value left, Value right) {
    bool is_bitwise = op >= OPERATOR_AND && op <= OPERATOR_SHR;
    bool has_float = number_dtype(left) == DTYPE_F64 || number_dtype(right) == DTYPE_F64;
    if (op == OPERATOR_MATMUL || (is_bitwise && has_float))
        refuse_operands(e, op, left, right);
    if (op >= OPERATOR_DIV && op <= OPERATOR_MOD && is_constant_number(right) && to_real(right) == 0)
        refuse(e, "division by zero");
    if (op >= OPERATOR_AND && op <= OPERATOR_XOR && !number_dtype(left) && !number_dtype(right)) {
        if (op == OPERATOR_XOR)
            return number_binary(e, OPERATOR_NE, left, right);
        return (op == OPERATOR_AND ? condition_and : condition_or)(e, left, right);
    }
    bool is_float =
        has_float || op == OPERATOR_DIV || (op == OPERATOR_POW && right.kind == VALUE_INT && right.integer < 0);
    if (is_constant_number(left) && is_constant_number(right))
        return is_float ? float_binary(e, op, to_real(left), to_real(right))
                        : int_binary(e, op, left.integer, right.integer);
    Value result = ABSENT;
    if (!is_float && is_size(left) && is_size(right))
        result = size_binary(e, op, expect_size(e, left, ""), expect_size(e, right, ""));
    if (result.kind == VALUE_SIZE)
        return size_value(size_simplify(result.size));
    return result.kind ? result : runtime_binary(e, op, left, right, is_float ? DTYPE_F64 : DTYPE_I64);
}

Value number_unary(Evaluator *e, Operator op, Value operand) {
    if (op == OPERATOR_INVERT && number_dtype(operand) == DTYPE_F64)
        refuse(e, "'~' cannot be applied to float");
    if (op == OPERATOR_INVERT)
        return number_binary(e, OPERATOR_SUB, int_value(-1), operand);
    return number_binary(e, OPERATOR_MUL, operand, int_value(op == OPERATOR_NEGATE ? -1 : 1));
}
