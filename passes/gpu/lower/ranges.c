// Value range analysis of a kernel's integers, and the simplifications that it allows: it folds bounds checks, removes
// loops that have one iteration, and narrows index arithmetic to the 32 bits of a GPU's registers. A range holds for
// every thread and lane, even one that is masked off, so no rule changes a value.
#include "ir/loops_rewrite.h"
#include "passes/gpu/lower/lower.h"

#include <string.h>

typedef __int128 Int128;

typedef struct RangeSimplifier {
    Rewriter rewriter; // first, so that rewrite_inst() can convert a pointer to it
    const Launch *launch;
    Map ranges; // from an instruction of the new function to its Interval
} RangeSimplifier;

// ---- Analysis

static Interval get_range(RangeSimplifier *s, Inst *inst);

static Interval get_dtype_range(DType dtype) {
    return dtype == DTYPE_BOOL  ? (Interval){0, 1}
           : dtype == DTYPE_I32 ? (Interval){INT32_MIN, INT32_MAX}
                                : (Interval){INT64_MIN, INT64_MAX};
}

static bool has_range(const Inst *inst) {
    return inst->type.lanes &&
           (inst->type.dtype == DTYPE_BOOL || inst->type.dtype == DTYPE_I32 || inst->type.dtype == DTYPE_I64);
}

static bool fits_dtype(Int128 min, Int128 max, DType dtype) {
    return get_dtype_range(dtype).min <= min && max <= get_dtype_range(dtype).max;
}

// The range of an addition, subtraction or multiplication. Records in `inst` whether it may overflow.
static Interval infer_arithmetic_range(Inst *inst, Interval x, Interval y) {
    Int128 min = 0, max = 0;
    for (int corner = 0; corner < 4; corner++) {
        Int128 a = corner & 1 ? x.max : x.min, b = corner & 2 ? y.max : y.min;
        Int128 value = inst->op == OP_ADD ? a + b : inst->op == OP_SUB ? a - b : a * b;
        min = corner ? MIN(min, value) : value;
        max = corner ? MAX(max, value) : value;
    }
    inst->cannot_overflow = fits_dtype(min, max, inst->type.dtype);
    return inst->cannot_overflow ? (Interval){(int64_t)min, (int64_t)max} : get_dtype_range(inst->type.dtype);
}

static Interval make_bool_range(bool is_always_true, bool is_always_false) {
    return (Interval){is_always_true, !is_always_false};
}

static bool is_valid_shift(Interval count, DType dtype) {
    return count.min >= 0 && count.max < 8 * dtype_bytes(dtype);
}

static Interval infer_shift_range(const Inst *inst, Interval x, Interval count) {
    DType dtype = inst->type.dtype;
    if (!is_valid_shift(count, dtype) || (x.min < 0 && inst->op != OP_SHR))
        return get_dtype_range(dtype);
    if (inst->op != OP_SHL)
        return (Interval){x.min >> (x.min < 0 ? count.min : count.max), x.max >> (x.max < 0 ? count.max : count.min)};
    return fits_dtype(0, (Int128)x.max << count.max, dtype) ? (Interval){x.min << count.min, x.max << count.max}
                                                            : get_dtype_range(dtype);
}

static Interval infer_bitwise_range(const Inst *inst, Interval x, Interval y) {
    if (inst->op == OP_AND && (x.min >= 0 || y.min >= 0))
        return (Interval){0, MIN(x.min < 0 ? INT64_MAX : x.max, y.min < 0 ? INT64_MAX : y.max)};
    if (x.min < 0 || y.min < 0)
        return get_dtype_range(inst->type.dtype);
    return (Interval){0, (int64_t)(UINT64_MAX >> __builtin_clzll((uint64_t)(x.max | y.max | 1)))};
}

// If `difference` is `x - x / y * y`, returns `y`, and otherwise NULL.
static Inst *match_remainder(const Inst *difference) {
    const Inst *product = difference->operands[1];
    if (!inst_is_op(product, OP_MUL))
        return NULL;
    const Inst *quotient = product->operands[0];
    bool is_match = quotient->kind == INST_QUOTIENT && quotient->operands[0] == difference->operands[0] &&
                    quotient->operands[1] == product->operands[1];
    return is_match ? quotient->operands[1] : NULL;
}

static Interval infer_op_range(RangeSimplifier *s, Inst *inst) {
    Interval unknown = get_dtype_range(inst->type.dtype);
    int count = inst->operand_count;
    if (!has_range(inst->operands[count - 1]))
        return unknown;
    Interval x = get_range(s, inst->operands[MAX(count - 2, 0)]), y = get_range(s, inst->operands[count - 1]);
    switch (inst->op) {
    case OP_CAST: return fits_dtype(x.min, x.max, inst->type.dtype) ? x : unknown;
    case OP_SUB:
        if (x.min >= 0 && match_remainder(inst))
            return (Interval){0, MIN(x.max, MAX(get_range(s, match_remainder(inst)).max, 1) - 1)};
        return infer_arithmetic_range(inst, x, y);
    case OP_ADD:
    case OP_MUL: return infer_arithmetic_range(inst, x, y);
    case OP_SHL:
    case OP_SHR:
    case OP_LSHR: return infer_shift_range(inst, x, y);
    case OP_AND:
    case OP_OR:
    case OP_XOR: return infer_bitwise_range(inst, x, y);
    case OP_MIN: return (Interval){MIN(x.min, y.min), MIN(x.max, y.max)};
    case OP_MAX: return (Interval){MAX(x.min, y.min), MAX(x.max, y.max)};
    case OP_SELECT: return (Interval){MIN(x.min, y.min), MAX(x.max, y.max)};
    case OP_LT: return make_bool_range(x.max < y.min, x.min >= y.max);
    case OP_LE: return make_bool_range(x.max <= y.min, x.min > y.max);
    case OP_EQ: return make_bool_range(false, x.max < y.min || y.max < x.min);
    default: return unknown;
    }
}

// The ranges of the prelude's functions that return an index.
static Interval get_call_range(RangeSimplifier *s, const Inst *call) {
    enum { MAX_MMA_TILE = 1 << 12 }; // above the rows and the columns that fit a block's registers
    const char *name = call->c_function;
    const Function *function = s->launch->function;
    if (strcmp(name, "get_thread_index") == 0) // a TMA kernel has a producer warpgroup too
        return (Interval){0, (function->has_tma_branch ? MAX_BLOCK_THREADS : function->thread_count) - 1};
    if (strcmp(name, "get_block_index") == 0 || strcmp(name, "get_block_count") == 0)
        return (Interval){0, INT32_MAX};
    if (strcmp(name, "ceil_log2") == 0)
        return (Interval){0, 64 - __builtin_clzll((uint64_t)MAX(get_range(s, call->operands[0]).max, 2) - 1)};
    if (strcmp(name, "count_set_bits") == 0)
        return (Interval){0, WARP_SIZE};
    return strstr(name, "::get_fragment_") ? (Interval){0, MAX_MMA_TILE} : get_dtype_range(call->type.dtype);
}

static Interval infer_counter_range(RangeSimplifier *s, const Inst *loop) {
    Interval start = get_range(s, loop->operands[0]), step = get_range(s, loop->operands[2]);
    int64_t last = MAX(get_range(s, loop->operands[1]).max, start.min + 1) - 1;
    if (start.min == start.max && step.min == step.max)
        last -= (int64_t)(((Int128)last - start.min) % step.min);
    return (Interval){start.min, last};
}

static Interval infer_range(RangeSimplifier *s, Inst *inst) {
    Interval unknown = get_dtype_range(inst->type.dtype);
    switch (inst->kind) {
    case INST_CONSTANT: return (Interval){inst->constant.i, inst->constant.i};
    case INST_IOTA: return (Interval){0, inst->type.lanes - 1};
    case INST_PARAMETER: return size_interval(s->launch->sizes.items[inst->parameter - s->launch->memories.count]);
    case INST_SCALAR_OP: return infer_op_range(s, inst);
    case INST_SHUFFLE: return inst->operands[0] == inst->operands[1] ? get_range(s, inst->operands[0]) : unknown;
    case INST_LOOP: return infer_counter_range(s, inst);
    case INST_CALL: return get_call_range(s, inst);
    case INST_QUOTIENT: {
        Interval x = get_range(s, inst->operands[0]), y = get_range(s, inst->operands[1]);
        return x.min < 0 ? unknown : (Interval){0, x.max / MAX(y.min, 1)};
    }
    default: return unknown;
    }
}

static Interval get_range(RangeSimplifier *s, Inst *inst) {
    Interval *range = MAP_GET(&s->ranges, inst);
    if (!range) {
        Interval inferred = infer_range(s, inst);
        range = CLONE(s->rewriter.b.compiler, inferred);
        MAP_PUT(s->rewriter.b.compiler, &s->ranges, inst, range);
    }
    return *range;
}

// ---- Simplification

static bool is_in_i32_range(RangeSimplifier *s, Inst *inst) {
    return has_range(inst) && fits_dtype(get_range(s, inst).min, get_range(s, inst).max, DTYPE_I32);
}

// Returns an operand that always equals the result of `inst`, or NULL.
static Inst *find_equal_operand(RangeSimplifier *s, const Inst *inst) {
    if (!inst_is_op(inst, OP_MIN) && !inst_is_op(inst, OP_MAX) && !inst_is_op(inst, OP_AND))
        return NULL;
    for (int i = 0; i < 2; i++) {
        Interval x = get_range(s, inst->operands[i]), y = get_range(s, inst->operands[1 - i]);
        bool is_low_bit_mask = y.min == y.max && !(y.min & ((uint64_t)y.min + 1));
        if (inst->op == OP_MIN   ? x.max <= y.min
            : inst->op == OP_MAX ? x.min >= y.max
                                 : is_low_bit_mask && x.min >= 0 && x.max <= y.min)
            return inst->operands[i];
    }
    return NULL;
}

// Whether `inst` has i64 operands, and gives the same result on them as i32.
static bool can_narrow(RangeSimplifier *s, Inst *inst) {
    bool is_op = inst->kind == INST_SCALAR_OP;
    if ((!is_op && inst->kind != INST_QUOTIENT) || inst->operand_count < 2 || !is_in_i32_range(s, inst) ||
        inst->operands[1]->type.dtype != DTYPE_I64)
        return false;
    for (int i = 0; i < inst->operand_count; i++)
        if (!is_in_i32_range(s, inst->operands[i]))
            return false;
    return !is_op || !op_has_trait(inst->op, TRAIT_SHIFT) || is_valid_shift(get_range(s, inst->operands[1]), DTYPE_I32);
}

// A broadcast stays one, so that the printer sees that it is uniform.
static Inst *truncate_to_i32(Builder *b, Inst *x) {
    if (x->type.dtype != DTYPE_I64)
        return x;
    return emit_broadcast(b, emit_cast(b, get_uniform_scalar(x) ? get_uniform_scalar(x) : x, DTYPE_I32), x->type.lanes);
}

static Inst *emit_narrowed(RangeSimplifier *s, const Inst *inst) {
    Builder *b = &s->rewriter.b;
    Inst *operands[3];
    for (int i = 0; i < inst->operand_count; i++)
        operands[i] = truncate_to_i32(b, inst->operands[i]);
    Inst *narrowed = inst->kind == INST_QUOTIENT
                         ? emit_quotient(b, operands[0], operands[1])
                         : emit_op(b, inst->op, op_is_comparison(inst->op) ? DTYPE_BOOL : DTYPE_I32, operands);
    return emit_cast(b, narrowed, inst->type.dtype);
}

static Inst *simplify_value(RangeSimplifier *s, Inst *inst) {
    if (!has_range(inst))
        return inst;
    Interval range = get_range(s, inst);
    if (range.min == range.max)
        return emit_int(&s->rewriter.b, inst->type, range.min);
    Inst *simplified = find_equal_operand(s, inst);
    if (!simplified)
        simplified = can_narrow(s, inst) ? emit_narrowed(s, inst) : inst;
    get_range(s, simplified); // sets `cannot_overflow`
    return simplified;
}

// Replaces `loop` by a branch, or by its body alone.
static void rewrite_single_iteration(RangeSimplifier *s, const Inst *loop, Inst *start, Inst *end) {
    Builder *b = &s->rewriter.b;
    Inst *condition = simplify_value(s, emit_binary(b, OP_LT, start, end));
    Inst *branch = inst_is_one(condition) ? NULL : begin_if(b, condition);
    s->rewriter.values[loop->id] = start;
    rewrite_block(&s->rewriter, loop->body);
    if (branch)
        end_if(b, branch);
}

// Returns false if `loop` is to be copied as it is.
static bool rewrite_loop(RangeSimplifier *s, const Inst *loop) {
    Rewriter *r = &s->rewriter;
    Builder *b = &r->b;
    Inst *start = rewriter_get_operand(r, loop, 0), *end = rewriter_get_operand(r, loop, 1),
         *step = rewriter_get_operand(r, loop, 2);
    if (loop->operand_count > 3)
        return false;
    if ((Int128)get_range(s, start).min + MAX(get_range(s, step).min, 1) >= get_range(s, end).max) {
        rewrite_single_iteration(s, loop, start, end);
        return true;
    }
    if (!is_in_i32_range(s, start) || !is_in_i32_range(s, end) ||
        get_range(s, step).max > (Int128)INT32_MAX - MAX(get_range(s, end).max, 0))
        return false;
    Inst *narrowed = begin_loop(b, truncate_to_i32(b, start), truncate_to_i32(b, end), truncate_to_i32(b, step));
    narrowed->unroll_count = loop->unroll_count;
    r->values[loop->id] = emit_cast(b, narrowed, DTYPE_I64);
    rewrite_block(r, loop->body);
    end_loop(b, narrowed);
    return true;
}

static bool rewrite_inst(Rewriter *r, const Inst *inst) {
    RangeSimplifier *s = (RangeSimplifier *)r;
    if (inst->kind == INST_LOOP)
        return rewrite_loop(s, inst);
    if (!kind_is_pure(inst->kind))
        return false;
    r->values[inst->id] = simplify_value(s, rewriter_copy_inst(r, inst));
    return true;
}

void simplify_by_ranges(Compiler *c, Launch *launch) {
    if (!is_enabled(c, "value-ranges"))
        return;
    Function *function = launch->function;
    RangeSimplifier s = {rewriter_new(c, function, rewrite_inst), .launch = launch};
    rewrite_block(&s.rewriter, &function->body);
    launch->function = s.rewriter.b.function;
}
