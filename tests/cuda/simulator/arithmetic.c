// The instructions that touch only registers. Those that a GPU approximates are exact here.
#include "tests/cuda/simulator/machine.h"

#include <fenv.h>
#include <float.h>
#include <math.h>
#include <string.h>

#define ROUNDS_TO_INTEGER (WITH(rni) | WITH(rzi) | WITH(rmi) | WITH(rpi))
#define ROUNDS_ONE_WAY (WITH(rz) | WITH(rm) | WITH(rp))

typedef __int128 Wide;

uint64_t extended(uint64_t value, Type type) {
    int spare = 64 - type.bits;
    return type.kind == SIGNED ? (uint64_t)((int64_t)(value << spare) >> spare) : value << spare >> spare;
}

static Wide integer_from_bits(uint64_t bits, Type type) {
    return type.kind == SIGNED ? (Wide)(int64_t)extended(bits, type) : (Wide)extended(bits, type);
}

// ---- Floats

double float_from_bits(uint64_t bits, Type type) {
    union {
        uint64_t bits;
        _Float16 f16;
        float f32;
        double f64;
    } value = {type.kind == BRAIN_FLOAT ? bits << 16 : bits};
    return type.bits == 64 ? value.f64 : type.bits == 16 && type.kind == FLOAT ? (double)value.f16 : value.f32;
}

static float single(uint64_t bits) {
    return (float)float_from_bits(bits, (Type){FLOAT, 32});
}

static uint64_t bits_from_float(double x, Type type) {
    union {
        uint64_t bits;
        _Float16 f16;
        float f32;
        double f64;
    } value = {0};
    if (type.bits == 64)
        value.f64 = x;
    else if (type.bits == 16 && type.kind == FLOAT)
        value.f16 = (_Float16)x;
    else
        value.f32 = (float)x;
    if (type.kind != BRAIN_FLOAT)
        return value.bits;
    return isnan(x) ? 0x7FFF : (value.bits + 0x7FFF + (value.bits >> 16 & 1)) >> 16;
}

static double flushed(const Instruction *inst, double x, Type type) {
    return HAS(inst, ftz) && fabs(x) < (type.bits == 64 ? DBL_MIN : FLT_MIN) ? copysign(0, x) : x;
}

static uint64_t float_result(const Instruction *inst, double x) {
    x = HAS(inst, sat) ? fmin(fmax(x, 0), 1) : x;
    return bits_from_float(flushed(inst, x, inst->type), inst->type);
}

static double extreme(const Instruction *inst, double a, double b) {
    if (isnan(a) || isnan(b))
        return HAS(inst, NaN) ? NAN : isnan(a) ? b : a;
    return (a < b || (a == b && signbit(a))) == (inst->opcode == OP_min) ? a : b;
}

// Rounding twice, first to a double, changes nothing for these but a multiply-add.
static double float_operation(const Instruction *inst, double a, double b, double c) {
    switch (inst->opcode) {
    case OP_add: return a + b;
    case OP_sub: return a - b;
    case OP_mul: return a * b;
    case OP_div: return a / b;
    case OP_abs: return fabs(a);
    case OP_neg: return -a;
    case OP_min:
    case OP_max: return extreme(inst, a, b);
    case OP_rcp: return 1 / a;
    case OP_sqrt: return sqrt(a);
    case OP_rsqrt: return 1 / sqrt(a);
    case OP_ex2: return exp2(a);
    case OP_lg2: return log2(a);
    case OP_sin: return sin(a);
    case OP_cos: return cos(a);
    case OP_copysign: return copysign(b, a);
    default: return inst->type.bits == 64 ? fma(a, b, c) : fmaf((float)a, (float)b, (float)c);
    }
}

// ---- Integers

static uint64_t with_carry(Thread *thread, const Instruction *inst, uint64_t a, uint64_t b) {
    Type type = {UNSIGNED, inst->type.bits};
    bool carries = (inst->opcode == OP_addc || inst->opcode == OP_subc || inst->opcode == OP_madc) && thread->carry;
    Wide change = (Wide)extended(b, type) + carries;
    Wide sum = extended(a, type) + (inst->opcode == OP_sub || inst->opcode == OP_subc ? -change : change);
    if (HAS(inst, cc))
        thread->carry = sum >> type.bits != 0;
    return (uint64_t)sum;
}

static uint64_t product(const Instruction *inst, Wide a, Wide b) {
    return (uint64_t)((unsigned __int128)a * (unsigned __int128)b >> (HAS(inst, hi) ? inst->type.bits : 0));
}

static uint64_t funnel_shift(const Instruction *inst, uint32_t low, uint32_t high, uint32_t count) {
    uint64_t both = (uint64_t)high << 32 | low;
    count = HAS(inst, wrap) ? count % 32 : count < 32 ? count : 32;
    return HAS(inst, l) ? both << count >> 32 : both >> count;
}

static uint64_t extract_field(Wide a, Type type, int start, int length) {
    uint64_t field = (uint64_t)(a >> (start < 64 ? start : 64));
    return length ? extended(field, (Type){type.kind, length < 64 ? length : 64}) : 0;
}

static uint64_t insert_field(uint64_t field, uint64_t base, int start, int length) {
    uint64_t mask =
        start < 64 && length ? extended(UINT64_MAX, (Type){UNSIGNED, length < 64 ? length : 64}) << start : 0;
    return (base & ~mask) | (field << start % 64 & mask);
}

static uint64_t permute_bytes(uint32_t low, uint32_t high, uint64_t picks) {
    uint64_t both = (uint64_t)high << 32 | low, result = 0;
    for (int i = 0; i < 4; i++, picks >>= 4) {
        uint64_t byte = both >> picks % 8 * 8 & 0xFF;
        result |= (picks & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
}

// Of four bytes with four, or of two halves with the low or the high two.
static uint64_t dot_product(const Instruction *inst, const uint64_t *in) {
    int count = inst->opcode == OP_dp4a ? 4 : 2, bits = 32 / count;
    uint64_t sum = in[2];
    for (int i = 0; i < count; i++)
        sum += extended(in[0] >> i * bits, (Type){inst->type.kind, bits}) *
               extended(in[1] >> (i + 2 * HAS(inst, hi)) * 8, (Type){inst->source_type.kind, 8});
    return sum;
}

static uint64_t integer_operation(Thread *thread, const Instruction *inst, const uint64_t *in) {
    Wide a = integer_from_bits(in[0], inst->type), b = integer_from_bits(in[1], inst->type);
    uint32_t count = (uint32_t)in[1] < 64 ? (uint32_t)in[1] : 64;
    switch (inst->opcode) {
    case OP_mul: return product(inst, a, b);
    case OP_mad:
    case OP_madc:
        return HAS(inst, wide) ? product(inst, a, b) + in[2] : with_carry(thread, inst, product(inst, a, b), in[2]);
    case OP_div: return b ? (uint64_t)(a / b) : UINT64_MAX;
    case OP_rem: return b ? (uint64_t)(a % b) : UINT64_MAX;
    case OP_abs: return a < 0 ? -in[0] : in[0];
    case OP_neg: return -in[0];
    case OP_min: return a < b ? in[0] : in[1];
    case OP_max: return a > b ? in[0] : in[1];
    case OP_and: return in[0] & in[1];
    case OP_or: return in[0] | in[1];
    case OP_xor: return in[0] ^ in[1];
    case OP_not: return ~in[0];
    case OP_shl: return count < 64 ? in[0] << count : 0;
    case OP_shr: return (uint64_t)(a >> count);
    case OP_shf: return funnel_shift(inst, in[0], in[1], in[2]);
    case OP_bfe: return extract_field(a, inst->type, (uint8_t)in[1], (uint8_t)in[2]);
    case OP_bfi: return insert_field(in[0], in[1], (uint8_t)in[2], (uint8_t)in[3]);
    case OP_dp4a:
    case OP_dp2a: return dot_product(inst, in);
    case OP_prmt: return permute_bytes(in[0], in[1], in[2]);
    case OP_popc: return __builtin_popcountll((uint64_t)a);
    case OP_clz: return a ? __builtin_clzll((uint64_t)a) - (64 - inst->type.bits) : inst->type.bits;
    default: return with_carry(thread, inst, in[0], in[1]);
    }
}

// ---- Comparisons and conversions

static bool compare(const Instruction *inst, uint64_t x, uint64_t y) {
    const uint64_t below = WITH(ne) | WITH(lt) | WITH(le) | WITH(neu) | WITH(ltu) | WITH(leu) | WITH(num);
    const uint64_t level = WITH(eq) | WITH(le) | WITH(ge) | WITH(equ) | WITH(leu) | WITH(geu) | WITH(num);
    const uint64_t above = WITH(ne) | WITH(gt) | WITH(ge) | WITH(neu) | WITH(gtu) | WITH(geu) | WITH(num);
    const uint64_t unordered = WITH(equ) | WITH(neu) | WITH(ltu) | WITH(leu) | WITH(gtu) | WITH(geu) | WITH(nan);
    if (inst->type.kind < FLOAT) {
        Wide a = integer_from_bits(x, inst->type), b = integer_from_bits(y, inst->type);
        return inst->modifiers & (a < b ? below : a == b ? level : above);
    }
    double a = flushed(inst, float_from_bits(x, inst->type), inst->type),
           b = flushed(inst, float_from_bits(y, inst->type), inst->type);
    return inst->modifiers & (a < b ? below : a == b ? level : a > b ? above : unordered);
}

static uint64_t clamped(long double x, Type type) {
    long double least = type.kind == SIGNED ? -ldexpl(1, type.bits - 1) : 0;
    return (uint64_t)(Wide)fminl(fmaxl(x, least), least + ldexpl(1, type.bits) - 1);
}

static uint64_t convert(const Instruction *inst, uint64_t bits) {
    Type to = inst->type, from = inst->source_type;
    if (from.kind < FLOAT) {
        Wide x = integer_from_bits(bits, from);
        if (to.kind < FLOAT)
            return HAS(inst, sat) ? clamped((long double)x, to) : extended((uint64_t)x, to);
        return float_result(inst, to.bits == 32 ? (float)(long double)x : (double)(long double)x);
    }
    double x = flushed(inst, float_from_bits(bits, from), from);
    if (inst->modifiers & ROUNDS_TO_INTEGER)
        x = HAS(inst, rni) ? nearbyint(x) : HAS(inst, rzi) ? trunc(x) : HAS(inst, rmi) ? floor(x) : ceil(x);
    if (to.kind >= FLOAT)
        return float_result(inst, x);
    if (isnan(x))
        return from.bits == 64 || to.bits == 64 ? UINT64_C(1) << (to.bits - 1) : 0;
    return clamped(x, to);
}

// With braces, it splits a value into parts or joins them.
static void move(Thread *thread, const Instruction *inst, const uint64_t *in) {
    int results = inst->first_count, sources = inst->operand_count - results;
    uint64_t whole = sources == 1 ? in[0] : 0;
    for (int i = 0; i < sources && sources > 1; i++)
        whole |= extended(in[i], (Type){UNSIGNED, inst->type.bits / sources}) << i * inst->type.bits / sources;
    for (int i = 0; i < results; i++)
        thread->now.registers[inst->operands[i].index] = whole >> (i ? i * inst->type.bits / results : 0);
}

static uint64_t result_of(Thread *thread, const Instruction *inst, const uint64_t *in) {
    Type type = inst->type;
    switch (inst->opcode) {
    case OP_selp: return in[2] & 1 ? in[0] : in[1];
    case OP_setp: return compare(inst, in[0], in[1]);
    case OP_testp: return isfinite(float_from_bits(in[0], type));
    case OP_cvt: return convert(inst, in[0]);
    default: break;
    }
    if (type.kind < FLOAT)
        return integer_operation(thread, inst, in);
    double operands[3];
    for (int i = 0; i < 3; i++)
        operands[i] = flushed(inst, float_from_bits(in[i], type), type);
    return float_result(inst, float_operation(inst, operands[0], operands[1], operands[2]));
}

// It is never inlined, so that no arithmetic moves past a change of the rounding mode.
__attribute__((noinline)) static uint64_t result_in_mode(Thread *thread, const Instruction *inst, const uint64_t *in) {
    return result_of(thread, inst, in);
}

void compute(Thread *thread, const Instruction *inst) {
    uint64_t in[4] = {0}, *result = &thread->now.registers[inst->operands[0].index];
    for (int i = inst->first_count; i < inst->operand_count; i++)
        in[i - inst->first_count] = value_of(thread, inst->operands[i]);
    if (inst->opcode == OP_mov) {
        move(thread, inst, in);
    } else if (inst->opcode == OP_fma && inst->modifiers == WITH(rn) &&
               inst->type.bits == 32) { // most of all that runs
        *result = bits_from_float(fmaf(single(in[0]), single(in[1]), single(in[2])), (Type){FLOAT, 32});
    } else if (inst->modifiers & ROUNDS_ONE_WAY) {
        fesetround(HAS(inst, rz) ? FE_TOWARDZERO : HAS(inst, rm) ? FE_DOWNWARD : FE_UPWARD);
        *result = result_in_mode(thread, inst, in);
        fesetround(FE_TONEAREST);
    } else {
        *result = result_of(thread, inst, in);
    }
}
