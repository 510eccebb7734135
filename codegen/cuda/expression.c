// Pure instructions as expressions of CUDA C.
#include "codegen/cuda/printer.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// The CUDA operator or function of each Op, for floats and for integers.
static const struct Spelling {
    const char *for_floats, *for_integers;
} SPELLINGS[OP_COUNT] = {
    [OP_NEG] = {"-", "negate"},
    [OP_ABS] = {"fabs", "absolute"},
    [OP_NOT] = {NULL, "~"},
    [OP_FLOOR] = {"floor", NULL},
    [OP_CEIL] = {"ceil", NULL},
    [OP_ROUND] = {"rint", NULL},
    [OP_TRUNC] = {"trunc", NULL},
    [OP_SQRT] = {"sqrt", NULL},
    [OP_EXP] = {"exp", NULL},
    [OP_EXPM1] = {"expm1", NULL},
    [OP_LOG] = {"log", NULL},
    [OP_LOG1P] = {"log1p", NULL},
    [OP_TANH] = {"tanh", NULL},
    [OP_ERF] = {"erf", NULL},
    [OP_ERFC] = {"erfc", NULL},
    [OP_SIN] = {"sin", NULL},
    [OP_COS] = {"cos", NULL},
    [OP_ATAN] = {"atan", NULL},
    [OP_ADD] = {"+", "add"},
    [OP_SUB] = {"-", "sub"},
    [OP_MUL] = {"*", "mul"},
    [OP_DIV] = {"/", "divide"},
    [OP_REM] = {"fmod", "rem"},
    [OP_POW] = {"power", NULL},
    [OP_MAX] = {"maximum", "maximum"},
    [OP_MIN] = {"minimum", "minimum"},
    [OP_AND] = {NULL, "&"},
    [OP_OR] = {NULL, "|"},
    [OP_XOR] = {NULL, "^"},
    [OP_SHL] = {NULL, "shl"},
    [OP_SHR] = {NULL, "shr"},
    [OP_LSHR] = {NULL, "lshr"},
    [OP_EQ] = {"==", "=="},
    [OP_NE] = {"!=", "!="},
    [OP_LT] = {"<", "<"},
    [OP_LE] = {"<=", "<="},
    [OP_FMA] = {"fma", NULL},
    [OP_SELECT] = {"select", "select"},
};

static bool is_half(DType dtype) {
    return dtype == DTYPE_F16 || dtype == DTYPE_BF16;
}

const char *format_type(Compiler *c, Type type) {
    if (type.dtype == DTYPE_POINTER)
        return "auto";
    return type.lanes == 1 ? dtype_name(type.dtype) : format(c, "Lanes<%s, %d>", dtype_name(type.dtype), type.lanes);
}

// ---- Constants

// Uses the fewest digits that round-trip in `dtype`.
static const char *format_float(Compiler *c, DType dtype, double value) {
    const char *digits = NULL;
    for (int count = 6; !digits || (dtype == DTYPE_F32 ? strtof(digits, NULL) : strtod(digits, NULL)) != value; count++)
        digits = format(c, "%.*g", count, value);
    return format(c, "%s%s%s", digits, strpbrk(digits, ".e") ? "" : ".0", dtype == DTYPE_F32 ? "f" : "");
}

static const char *format_constant(Compiler *c, DType dtype, Scalar value) {
    if (dtype == DTYPE_BOOL)
        return value.i ? "true" : "false";
    if (dtype == DTYPE_I64)
        return value.i == INT64_MIN ? "i64(1ULL << 63)" : format(c, "%" PRId64 "LL", value.i);
    if (!dtype_is_float(dtype))
        return format(c, dtype == DTYPE_I32 && value.i != INT32_MIN ? "%.0s%" PRId64 : "%s(%" PRId64 ")",
                      dtype_name(dtype), value.i);
    if (!is_half(dtype) && isfinite(value.f))
        return format_float(c, dtype, value.f);
    uint64_t bits = 0;
    scalar_store(dtype, &bits, 0, value);
    if (is_half(dtype))
        return format(c, "%s{0x%04" PRIx64 "}", dtype_name(dtype), bits);
    return format(c, "bitcast<%s>(0x%" PRIx64 "%s)", dtype_name(dtype), bits, dtype == DTYPE_F64 ? "ULL" : "U");
}

// Returns a string literal, with every byte escaped that is unprintable or could end it or start a trigraph.
static const char *format_string(Compiler *c, const unsigned char *bytes, int64_t count) {
    Text text = {.compiler = c};
    for (int64_t i = 0; i < count; i++)
        text_add(&text, bytes[i] < ' ' || bytes[i] > '~' || strchr("\"\\?", bytes[i]) ? "\\%03o" : "%c", bytes[i]);
    return format(c, "\"%s\"", text_string(&text));
}

// ---- Operations

static const char *format_cast(CudaPrinter *p, DType to, const Inst *operand) {
    Compiler *c = p->compiler;
    DType from = operand->type.dtype;
    const char *text = format_inst(p, operand);
    if (is_half(from)) {
        text = format(c, "to_f32(%s)", text);
        from = DTYPE_F32;
    }
    if (dtype_is_float(from) && to != DTYPE_BOOL && !dtype_is_float(to)) {
        text = format(c, "saturate_to_i64(%s)", text);
        from = DTYPE_I64;
    }
    DType intermediate = is_half(to) ? DTYPE_F32 : to;
    if (from != intermediate)
        text = format(c, "%s(%s)", dtype_name(intermediate), text);
    return is_half(to) ? format(c, "to_%s(%s)", dtype_name(to), text) : text;
}

static const char *get_spelling(const Inst *inst) {
    DType dtype = inst->operands[0]->type.dtype;
    if (dtype == DTYPE_BOOL && inst->op == OP_NOT)
        return "!";
    if (inst->cannot_overflow && dtype != DTYPE_BOOL)
        return SPELLINGS[inst->op].for_floats;
    return dtype_is_float(dtype) ? SPELLINGS[inst->op].for_floats : SPELLINGS[inst->op].for_integers;
}

static bool is_operator(const char *spelling) {
    return spelling && (*spelling < 'a' || *spelling > 'z');
}

// Whether C's integer promotion widens the result of `inst`, so that it needs a cast back.
static bool is_promoted(const Inst *inst) {
    return dtype_bytes(inst->type.dtype) < 4 &&
           (inst->op == OP_NOT ? inst->type.dtype != DTYPE_BOOL : op_has_trait(inst->op, TRAIT_BITWISE));
}

static const char *format_call(CudaPrinter *p, const char *callee, const Inst *inst) {
    Text text = {.compiler = p->compiler};
    for (int i = 0; i < inst->operand_count; i++)
        text_add(&text, "%s%s", i ? ", " : "", format_inst(p, inst->operands[i]));
    return format(p->compiler, "%s(%s)", callee, text_string(&text));
}

static const char *format_operation(CudaPrinter *p, const Inst *inst) {
    Compiler *c = p->compiler;
    Inst **operands = inst->operands;
    if (inst->op == OP_CAST)
        return format_cast(p, inst->type.dtype, operands[0]);
    if (inst->op == OP_BITCAST)
        return format_call(p, format(c, "bitcast<%s>", dtype_name(inst->type.dtype)), inst);
    const char *spelling = get_spelling(inst);
    if (!spelling)
        fail_bug(c, "no CUDA spelling for operation %s on %s", op_info[inst->op].name,
                 dtype_name(operands[0]->type.dtype));
    if (!is_operator(spelling))
        return format_call(p, spelling, inst);
    const char *text = inst->operand_count == 1 ? format(c, "%s%s", spelling, format_operand(p, operands[0]))
                                                : format(c, "%s %s %s", format_operand(p, operands[0]), spelling,
                                                         format_operand(p, operands[1]));
    return is_promoted(inst) ? format(c, "%s(%s)", dtype_name(inst->type.dtype), text) : text;
}

// GPU lowering emits only shuffles that broadcast a scalar or select one lane.
static const char *format_shuffle(CudaPrinter *p, const Inst *inst) {
    const Inst *source = inst->operands[0];
    if (source->type.lanes == 1)
        return format_operand(p, source);
    VERIFY(p->compiler, p->infos[source->id].name && inst->shuffle_mask[0] == inst->shuffle_mask[inst->type.lanes - 1]);
    return format(p->compiler, "%s.lane[%d]", p->infos[source->id].name, inst->shuffle_mask[0]);
}

const char *format_definition(CudaPrinter *p, const Inst *inst) {
    Compiler *c = p->compiler;
    switch (inst->kind) {
    case INST_CONSTANT: return format_constant(c, inst->type.dtype, inst->constant);
    case INST_IOTA: return inst->type.dtype == DTYPE_I32 ? "l" : format(c, "%s(l)", dtype_name(inst->type.dtype));
    case INST_DATA: return format_string(c, inst->bytes, inst->byte_count);
    case INST_SCALAR_OP: return format_operation(p, inst);
    case INST_QUOTIENT: return format_call(p, "divide_unsigned", inst);
    case INST_SHUFFLE: return format_shuffle(p, inst);
    case INST_ADDRESS: {
        const char *offset = format_operand(p, inst->operands[1]);
        offset = inst->element_bytes == 1 ? offset : format(c, "%d * %s", inst->element_bytes, offset);
        const Inst *base = inst->operands[0];
        return format(c, "%s + %s", base->kind == INST_ADDRESS ? format_inst(p, base) : format_operand(p, base),
                      offset);
    }
    default: fail_bug(c, "cannot print instruction kind %d as a CUDA expression", inst->kind);
    }
}

const char *format_inst(CudaPrinter *p, const Inst *inst) {
    const char *name = p->infos[inst->id].name;
    if (!name)
        return format_definition(p, inst);
    return inst->type.lanes > 1 ? format(p->compiler, "%s.lane[l]", name) : name;
}

const char *format_operand(CudaPrinter *p, const Inst *inst) {
    const char *text = format_inst(p, inst);
    bool is_infix = inst->kind == INST_ADDRESS ||
                    (inst->kind == INST_SCALAR_OP && ((is_operator(get_spelling(inst)) && !is_promoted(inst))));
    return *text == '-' || (is_infix && !p->infos[inst->id].name) ? format(p->compiler, "(%s)", text) : text;
}
