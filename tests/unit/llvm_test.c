// Runs translated functions for each target, and compares them with ir/scalar.h.
#include "codegen/llvm/link.h"

#include <dlfcn.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

static const double FLOATS[] = {
    0,           0.25,
    0.5,         1,
    1.5,         2.5,
    3,           127.9,
    255.5,       65504,
    65519,       65520,
    65536,       0x1p-14,
    0x1.ffcp-15, 0x1.8p-24,
    0x1p-25,     0x1p-140,
    1.00390625,  1.01171875,
    0x1p23,      0x1p23 - 0.5,
    0x1p31 - 1,  0x1p31,
    0x1.8p32,    0x1p52 - 0.5,
    0x1.23p40,   0x1.fp62,
    0x1p63,      0x1.fffffep127,
    1e300,       INFINITY,
    NAN,
};
static const int64_t INTEGERS[] = {
    0,
    1,
    2,
    3,
    7,
    8,
    16,
    31,
    32,
    63,
    64,
    127,
    128,
    255,
    32767,
    32768,
    65519,
    16777217,
    INT32_MAX,
    0x80000000,
    0x20000020000001,
    0x4000004000000001,
    INT64_MAX,
    INT64_MIN,
};
enum { SAMPLES = 2 * COUNT_OF(FLOATS), COUNT = (SAMPLES * SAMPLES + 63) / 64 * 64 };

typedef void CompiledFunction(void *result, const void *x, const void *y);

typedef struct Case {
    const char *name;
    Op op;
    DType from, to;
} Case;

typedef struct Fixture {
    Compiler compiler;
    Machine *machine;
    LIST(const Target *) targets;
    FunctionList functions;
    LIST(Case) cases;
} Fixture;

static int set_up(void **state) {
    Fixture *f = *state = test_calloc(1, sizeof *f);
    Compiler *c = &f->compiler;
    f->machine = machine_new(c, NULL, NULL);
    const Target *native = machine_new(c, NULL, "native")->targets.items[0];
    FOR_EACH (listed, f->machine->targets) {
        // For a target that this processor lacks, the same IR is made, and LLVM splits it into what the processor has.
        Target *target = duplicate(c, listed, 1, sizeof *target);
        if (target->level > native->level)
            target->cpu = native->cpu, target->features = native->features;
        if (target->level <= native->level || native->has_fma)
            APPEND(c, f->targets, target);
    }
    return 0;
}

static int tear_down(void **state) {
    compiler_free(&((Fixture *)*state)->compiler);
    test_free(*state);
    return 0;
}

static Builder begin_function(Fixture *f, const Target *target, const char *name, Inst **parameters) {
    Builder b = builder_new(&f->compiler, name, target, TYPE_VOID);
    b.function->is_exported = true;
    APPEND(&f->compiler, f->functions, b.function);
    for (int i = 0; i < 3; i++)
        parameters[i] = emit_parameter(&b, TYPE_POINTER);
    return b;
}

static Scalar sample(DType dtype, int index) {
    if (dtype_is_float(dtype))
        return scalar_from_float(dtype, (index % 2 ? -1 : 1) * FLOATS[index / 2 % COUNT_OF(FLOATS)]);
    uint64_t value = INTEGERS[index / 2 % COUNT_OF(INTEGERS)];
    return scalar_from_int(dtype, (int64_t)(index % 2 ? -value : value));
}

static void build_case(Fixture *f, const Target *target, Case one, int lanes) {
    Inst *pointers[3], *operands[2];
    Builder b = begin_function(f, target, one.name, pointers);
    Inst *i = begin_loop(&b, emit_i64(&b, 0), emit_i64(&b, COUNT), emit_i64(&b, lanes));
    for (int k = 0; k < 2; k++)
        operands[k] =
            emit_load(&b, (Type){one.from, lanes}, emit_address(&b, pointers[1 + k], i, dtype_bytes(one.from)), NULL);
    emit_store(&b, emit_address(&b, pointers[0], i, dtype_bytes(one.to)), emit_op(&b, one.op, one.to, operands), NULL);
    end_loop(&b, i);
}

static bool agree(Case one, Scalar got, Scalar expected) {
    if (!dtype_is_float(one.to) || got.i == expected.i)
        return got.i == expected.i;
    bool is_either_zero = one.op >= OP_MAX_NUM && one.op <= OP_MIN && got.f == expected.f;
    return is_either_zero || (isnan(expected.f) && (isnan(got.f) || one.op == OP_MAX_NUM));
}

static void check_case(Compiler *c, CompiledFunction *function, Case one) {
    static int64_t x[COUNT], y[COUNT], result[COUNT];
    for (int i = 0; i < COUNT; i++) {
        scalar_store(one.from, x, i, sample(one.from, i % SAMPLES));
        scalar_store(one.from, y, i, sample(one.from, i / SAMPLES));
    }
    function(result, x, y);
    for (int i = 0; i < COUNT; i++) {
        Scalar operands[] = {scalar_load(one.from, x, i), scalar_load(one.from, y, i)};
        Scalar expected = scalar_round(one.to, scalar_apply(one.op, one.to, one.from, operands));
        Scalar got = scalar_load(one.to, result, i);
        if (!agree(one, got, expected))
            fail_msg("%s(%s, %s) is %s, not %s", one.name, scalar_string(c, one.from, operands[0]),
                     scalar_string(c, one.from, operands[1]), scalar_string(c, one.to, got),
                     scalar_string(c, one.to, expected));
    }
}

static bool is_native(Op op, DType dtype) {
    bool is_bitwise = op == OP_NOT || (op >= OP_AND && op <= OP_XOR), is_shift = op >= OP_SHL && op <= OP_LSHR;
    if ((op >= OP_EXP && op <= OP_ATAN) || op == OP_POW || op == OP_BITCAST || op == OP_DROPPABLE ||
        op == OP_MATERIALIZE || op_info[op].operand_count == 3)
        return false;
    if (dtype == DTYPE_BOOL)
        return is_bitwise || op == OP_MAX || op == OP_MIN || op_is_comparison(op);
    if (dtype_is_float(dtype))
        return dtype >= DTYPE_F32 && !is_bitwise && !is_shift && op != OP_REM;
    return (op < OP_FLOOR || op > OP_SQRT) && op != OP_MAX_NUM;
}

static void build_cases(Fixture *f, const Target *target, int lanes) {
    Compiler *c = &f->compiler;
    for (Op op = 0; op < OP_COUNT; op++)
        for (DType from = 0; from < DTYPE_REAL_COUNT; from++)
            for (DType to = 0; to < DTYPE_REAL_COUNT; to++) {
                if (op != OP_CAST && !(is_native(op, from) && to == (op_is_comparison(op) ? DTYPE_BOOL : from)))
                    continue;
                const char *name = format(c, "%s_%s_%s_%s_%d", target->name, op_info[op].name, dtype_name(from),
                                          dtype_name(to), lanes);
                APPEND(c, f->cases, (Case){name, op, from, to});
                build_case(f, target, LAST(f->cases), lanes);
            }
}

static void operations_match_their_definitions(void **state) {
    Fixture *f = *state;
    FOR_EACH (target, f->targets) {
        build_cases(f, target, 1);
        build_cases(f, target, target->vector_bytes / 4);
    }
    void *library = load_functions(&f->compiler, f->machine, f->functions, NULL);
    FOR_EACH (one, f->cases)
        check_case(&f->compiler, (CompiledFunction *)dlsym(library, one.name), one);
}

static const char *assembly_of(Fixture *f, const Machine *machine) {
    Bytes code = compile_single_module(&f->compiler, machine, f->functions, CODE_ASSEMBLY);
    return format(&f->compiler, "%.*s", (int)code.length, (const char *)code.start);
}

static void no_operation_calls_a_library(void **state) {
    Fixture *f = *state;
    const char *const triples[] = {"x86_64-linux-gnu", "aarch64-linux-gnu"}, *const calls[] = {"\tcall", "\tbl\t"};
    for (int i = 0; i < COUNT_OF(triples); i++) {
        Machine *machine = machine_new(&f->compiler, triples[i], NULL);
        f->functions.count = 0;
        FOR_EACH (target, machine->targets)
            build_cases(f, target, target->vector_bytes / 4);
        assert_null(strstr(assembly_of(f, machine), calls[i]));
    }
}

// Copies the first `*y` elements of x, both by a masked load and by a masked gather, and then all lanes of the load.
static void build_masked_copy(Fixture *f, const Target *target, const char *name, Type type) {
    Inst *pointers[3];
    Builder b = begin_function(f, target, name, pointers);
    Inst *lanes = emit_iota(&b, (Type){DTYPE_I32, type.lanes});
    Inst *mask = emit_binary(&b, OP_LT, lanes, emit_load(&b, (Type){DTYPE_I32, 1}, pointers[2], NULL));
    Inst *values[] = {emit_load(&b, type, pointers[1], mask), emit_gather(&b, type.dtype, pointers[1], lanes, mask)};
    for (int k = 0; k < 3; k++)
        emit_store(&b, emit_address(&b, pointers[0], emit_i64(&b, k), dtype_bytes(type.dtype) * type.lanes),
                   values[k % 2], k < 2 ? mask : NULL);
}

static void check_masked_copy(CompiledFunction *function, Type type, char *guard) {
    int bytes = dtype_bytes(type.dtype), vector = bytes * type.lanes;
    for (int32_t count = 0; count <= type.lanes; count++) {
        char result[3 * 8 * MAX_LANES], *source = guard - count * bytes;
        memset(result, -1, sizeof result);
        function(result, source, &count);
        for (int i = 0; i < 3 * vector; i++)
            assert_int_equal(result[i],
                             i % vector < count * bytes ? source[i % vector] : (char)(i < 2 * vector ? -1 : 0));
    }
}

static void masked_lanes_touch_no_memory(void **state) {
    Fixture *f = *state;
    LIST(Type) types = {0};
    FOR_EACH (target, f->targets)
        for (DType dtype = DTYPE_U8; dtype < DTYPE_REAL_COUNT; dtype++)
            for (int lanes = 1; lanes <= 16; lanes *= 2) {
                APPEND(&f->compiler, types, (Type){dtype, lanes});
                build_masked_copy(f, target, format(&f->compiler, "copy%d", types.count), LAST(types));
            }
    void *library = load_functions(&f->compiler, f->machine, f->functions, NULL);
    long page = sysconf(_SC_PAGESIZE);
    char *memory = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (long i = 0; i < page; i++)
        memory[i] = (char)(1 + i % 100);
    assert_int_equal(mprotect(memory + page, page, PROT_NONE), 0);
    for (int i = 0; i < types.count; i++)
        check_masked_copy((CompiledFunction *)dlsym(library, f->functions.items[i]->name), types.items[i],
                          memory + page);
    munmap(memory, 2 * page);
}

// For each lane, whether any row of x is negative; and the sum of the odd rows' numbers less that of the even ones'.
static void build_scan(Fixture *f, const Target *target) {
    Inst *pointers[3];
    Builder b = begin_function(f, target, target->name, pointers);
    Type row = {DTYPE_F32, 8};
    Inst *seen = emit_variable(&b, emit_int(&b, (Type){DTYPE_BOOL, row.lanes}, 0)),
         *sum = emit_variable(&b, emit_i64(&b, 0));
    Inst *i = begin_loop(&b, emit_i64(&b, 0), emit_load(&b, TYPE_I64, pointers[2], NULL), emit_i64(&b, 1));
    Inst *x = emit_load(&b, row, emit_address(&b, pointers[1], i, 4 * row.lanes), NULL);
    emit_set(&b, seen, emit_binary(&b, OP_OR, emit_get(&b, seen), emit_binary(&b, OP_LT, x, emit_int(&b, row, 0))));
    Inst *branch = begin_if(&b, emit_cast(&b, emit_binary(&b, OP_AND, i, emit_i64(&b, 1)), DTYPE_BOOL));
    emit_set(&b, sum, emit_binary(&b, OP_ADD, emit_get(&b, sum), i));
    begin_else(&b, branch);
    emit_set(&b, sum, emit_binary(&b, OP_SUB, emit_get(&b, sum), i));
    end_if(&b, branch);
    end_loop(&b, i);
    emit_store(&b, pointers[0], emit_get(&b, sum), NULL);
    emit_store(&b, emit_address(&b, pointers[0], emit_i64(&b, 1), 8), emit_get(&b, seen), NULL);
}

static void variables_pass_through_loops_and_branches(void **state) {
    Fixture *f = *state;
    FOR_EACH (target, f->targets)
        build_scan(f, target);
    void *library = load_functions(&f->compiler, f->machine, f->functions, NULL);
    const float rows[5][8] = {[0][1] = -1, [3][6] = -2, [4][1] = 1};
    FOR_EACH (target, f->targets) {
        CompiledFunction *scan = (CompiledFunction *)dlsym(library, target->name);
        int64_t result[2];
        scan(result, rows, &(int64_t){5});
        assert_int_equal(result[0], -2);
        assert_memory_equal(&result[1], "\0\1\0\0\0\0\1\0", 8);
        scan(result, rows, &(int64_t){0});
        assert_true(result[0] == 0 && result[1] == 0);
    }
}

enum { RUN = 8 };

// Each size of a symbol that is bound to a run of values, as a vector, and then bound again to each as a scalar.
static void build_sizes(Fixture *f, const Target *target, Size symbol, const Size *sizes, int count) {
    Inst *pointers[3];
    Builder b = begin_function(f, target, target->name, pointers);
    Inst *run =
        emit_binary(&b, OP_ADD, emit_load(&b, TYPE_I64, pointers[1], NULL), emit_iota(&b, (Type){DTYPE_I64, RUN}));
    for (int lane = -1; lane < RUN; lane++) {
        bind_symbol(&b, symbol, lane < 0 ? run : emit_lane(&b, run, lane));
        for (int i = 0; i < count; i++) {
            Inst *offset = emit_i64(&b, 2 * RUN * i + (lane < 0 ? 0 : RUN + lane));
            emit_store(&b, emit_address(&b, pointers[0], offset, sizeof(int64_t)), emit_size(&b, sizes[i]), NULL);
        }
    }
}

static int64_t the_value(const Atom *atom, void *value) {
    (void)atom;
    return *(int64_t *)value;
}

static void sizes_round_down(void **state) {
    Fixture *f = *state;
    SizePool *pool = size_pool_new(&f->compiler);
    Size x = size_symbol(pool, (Symbol){.name = "x", .min = -40, .max = 40}), natural = size_plus(x, 40);
    Size four = size_constant(pool, 4), seven = size_constant(pool, 7), divisor = size_max(size_plus(x, -9), four);
    const Size sizes[] = {
        size_div(x, four),
        size_mod(x, seven),
        size_div(size_constant(pool, 99), size_plus(x, 41)),
        size_div(x, divisor),
        size_div(size_mul(natural, natural), seven),
        size_div(size_times(natural, 1 << 30), divisor),
        size_min(size_mod(size_times(x, 3), divisor), size_ceil_div(x, seven)),
    };
    FOR_EACH (target, f->targets)
        build_sizes(f, target, x, sizes, COUNT_OF(sizes));
    void *library = load_functions(&f->compiler, f->machine, f->functions, NULL);
    FOR_EACH (target, f->targets)
        for (int64_t start = -40; start < 40; start += RUN) {
            int64_t results[COUNT_OF(sizes)][2 * RUN];
            ((CompiledFunction *)dlsym(library, target->name))(results, &start, NULL);
            for (int i = 0; i < COUNT_OF(sizes); i++)
                for (int k = 0; k < 2 * RUN; k++)
                    assert_int_equal(results[i][k], size_evaluate(sizes[i], the_value, &(int64_t){start + k % RUN}));
        }
}

enum { ROWS = 6, COLUMNS = 2 };

static void build_microkernel(Fixture *f, const Target *target) {
    Inst *pointers[3], *sums[ROWS * COLUMNS];
    Builder b = begin_function(f, target, "microkernel", pointers);
    Type vector = {DTYPE_F32, 8};
    for (int i = 0; i < ROWS * COLUMNS; i++)
        sums[i] = emit_variable(&b, emit_int(&b, vector, 0));
    Inst *depth = emit_load(&b, TYPE_I64, pointers[0], NULL);
    Inst *k = begin_loop(&b, emit_i64(&b, 0), depth, emit_i64(&b, 1)), *right[COLUMNS];
    for (int j = 0; j < COLUMNS; j++) {
        Inst *offset = emit_binary(&b, OP_ADD, emit_binary(&b, OP_MUL, k, emit_i64(&b, COLUMNS)), emit_i64(&b, j));
        right[j] = emit_load(&b, vector, emit_address(&b, pointers[2], offset, 32), NULL);
    }
    for (int i = 0; i < ROWS; i++) {
        Inst *offset = emit_binary(&b, OP_ADD, k, emit_binary(&b, OP_MUL, depth, emit_i64(&b, i)));
        Inst *left = emit_load(&b, (Type){DTYPE_F32, 1}, emit_address(&b, pointers[1], offset, 4), NULL);
        for (int j = 0; j < COLUMNS; j++)
            emit_set(&b, sums[i * COLUMNS + j], emit_fma(&b, left, right[j], emit_get(&b, sums[i * COLUMNS + j])));
    }
    end_loop(&b, k);
    for (int i = 0; i < ROWS * COLUMNS; i++)
        emit_store(&b, emit_address(&b, pointers[0], emit_i64(&b, i), 32), emit_get(&b, sums[i]), NULL);
}

static void a_microkernel_stays_in_registers(void **state) {
    Fixture *f = *state;
    Machine *machine = machine_new(&f->compiler, "x86_64-linux-gnu", "avx2");
    build_microkernel(f, machine->targets.items[0]);
    const char *assembly = assembly_of(f, machine);
    assert_null(strstr(assembly, "(%rsp)"));
    // Two loads, six broadcasts, twelve multiply-adds, and a few to count and branch.
    int lines = 0;
    const char *first = strstr(assembly, "vfmadd");
    while (strncmp(first, "\n.LBB", strlen("\n.LBB")) != 0)
        first--;
    for (const char *at = first + 1; at < strstr(first, "\n\tj"); at++)
        lines += *at == '\n';
    if (lines < 20 || lines > 25)
        fail_msg("the loop has %d instructions:%s", lines, first);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(operations_match_their_definitions, set_up, tear_down),
        cmocka_unit_test_setup_teardown(no_operation_calls_a_library, set_up, tear_down),
        cmocka_unit_test_setup_teardown(masked_lanes_touch_no_memory, set_up, tear_down),
        cmocka_unit_test_setup_teardown(variables_pass_through_loops_and_branches, set_up, tear_down),
        cmocka_unit_test_setup_teardown(sizes_round_down, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_microkernel_stays_in_registers, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
