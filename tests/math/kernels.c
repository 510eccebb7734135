// Builds the elementary functions' kernels.
#include "tests/math/kernels.h"

#include "codegen/llvm/link.h"
#include "passes/lower/math/math.h"

#include <dlfcn.h>
#include <math.h>

static long double expp1l(long double x) {
    return expl(x) + 1;
}

const MathFunction math_functions[MATH_FUNCTION_COUNT] = {
    {OP_EXP, expl, NULL, -20, 20},     {OP_EXPM1, expm1l, NULL, -2, 2}, {OP_LOG, logl, NULL, 0.1, 4},
    {OP_LOG1P, log1pl, NULL, -0.9, 3}, {OP_TANH, tanhl, NULL, -3, 3},   {OP_ERF, erfl, NULL, -6, 6},
    {OP_ERFC, erfcl, NULL, -2, 9},     {OP_SIN, sinl, NULL, -99, 99},   {OP_COS, cosl, NULL, -99, 99},
    {OP_ATAN, atanl, NULL, -4, 4},     {OP_POW, NULL, powl, 0.1, 9},    {OP_REM, NULL, fmodl, -9, 9},
    {OP_EXPP1, expp1l, NULL, -20, 20},
};

static Function *kernel_routine(Compiler *c, const Target *target, Op op, Type type) {
    Builder b = builder_new(c, format(c, "%s_%s", dtype_name(type.dtype), op_info[op].name), target, TYPE_VOID);
    b.function->is_exported = true;
    Inst *count = emit_parameter(&b, TYPE_I64);
    Inst *arrays[3];
    for (int i = 0; i < 3; i++)
        arrays[i] = emit_parameter(&b, TYPE_POINTER);
    Inst *loop = begin_loop(&b, emit_i64(&b, 0), count, emit_i64(&b, type.lanes));
    Inst *operands[2];
    for (int i = 0; i < op_info[op].operand_count; i++)
        operands[i] = emit_load(&b, type, emit_address(&b, arrays[i], loop, dtype_bytes(type.dtype)), NULL);
    Inst *result = emit_math(&b, op, type.dtype, operands);
    emit_store(&b, emit_address(&b, arrays[2], loop, dtype_bytes(type.dtype)), result, NULL);
    end_loop(&b, loop);
    emit_return(&b, NULL);
    function_verify(c, b.function);
    return b.function;
}

Kernel *load_kernel(Compiler *c, const char *cpu, Op op, DType dtype) {
    const Machine *machine = machine_new(c, NULL, cpu);
    FunctionList functions = {0};
    APPEND(c, functions, kernel_routine(c, machine->targets.items[0], op, (Type){dtype, WIDEST_LANES}));
    return dlsym(load_functions(c, machine, functions, NULL), functions.items[0]->name);
}

Kernels kernels_load(Compiler *c, const char *cpu, int lanes) {
    const Machine *machine = machine_new(c, NULL, cpu);
    const Target *target = machine->targets.items[0];
    FunctionList routines = {0};
    for (DType dtype = DTYPE_F32; dtype <= DTYPE_F64; dtype++) {
        Type type = {dtype, lanes ? lanes : target->vector_bytes / dtype_bytes(dtype)};
        for (int i = 0; i < MATH_FUNCTION_COUNT; i++)
            APPEND(c, routines, kernel_routine(c, target, math_functions[i].op, type));
    }
    void *library = load_functions(c, machine, routines, NULL);
    Kernels kernels;
    for (int i = 0; i < MATH_FUNCTION_COUNT; i++) {
        kernels.f32[i] = dlsym(library, routines.items[i]->name);
        kernels.f64[i] = dlsym(library, routines.items[MATH_FUNCTION_COUNT + i]->name);
    }
    return kernels;
}
