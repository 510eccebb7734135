// Compiles functions to machine code. They are already vectorized, unrolled and hoisted, so only LLVM's back end runs.
#include "codegen/llvm/compile.h"

#include "codegen/llvm/data_object.h"
#include "codegen/llvm/translator.h"
#include "support/task_queue.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Support.h>
#include <llvm-c/TargetMachine.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MIN_UNIT_INSTS = 1500,      // enough to amortize LLVM's setup for another module; empirical
    UNIT_INSTS_DIVISOR = 24,    // a unit has this fraction of the instructions so far, which bounds the objects to link
    LARGE_DATA_BYTES = 1 << 20, // a constant too large to duplicate across units; empirical
};

// One LLVM module. It has its own Compiler, so that any thread can compile it.
typedef struct CodegenUnit {
    Compiler compiler;
    const Machine *machine;
    FunctionList functions;
    Map data_symbols;
    CodeKind kind;
    bool is_whole_program, is_cold;
    Outcome outcome;
    LLVMMemoryBufferRef code;
} CodegenUnit;

struct Codegen {
    Compiler *compiler;
    const Machine *machine;
    TaskQueue *queue;
    LIST(CodegenUnit *) units;
    Map added_kernels;
    FunctionList pending_kernels;           // too few for a unit yet
    int64_t inst_count, pending_inst_count; // of those two
    Map data_symbols;
};

// longjmp() can't unwind through LLVM's frames, so this exits. No output file has been written yet.
static void handle_fatal_error(const char *reason) {
    fprintf(stderr, "tdslc: internal error in LLVM: %s\n", reason);
    _Exit(3); // the exit status of every internal error
}

#define INITIALIZE_BACKEND(name)                                                                                       \
    (LLVMInitialize##name##TargetInfo(), LLVMInitialize##name##Target(), LLVMInitialize##name##TargetMC(),             \
     LLVMInitialize##name##AsmPrinter())

static void initialize_llvm(void) {
    LLVMInstallFatalErrorHandler(handle_fatal_error);
    const char *const options[] = {
        "tdslc",
        "-disable-lsr",          // addresses are already split into per-loop terms, which LSR would only rearrange
        "-enable-misched=false", // independent chains are already interleaved, and the scheduler would separate them
        "-disable-post-ra",      // out-of-order CPUs don't need post-RA scheduling
    };
    LLVMParseCommandLineOptions(COUNT_OF(options), options, NULL);
    INITIALIZE_BACKEND(X86);
    INITIALIZE_BACKEND(AArch64);
    INITIALIZE_BACKEND(ARM);
    INITIALIZE_BACKEND(WebAssembly);
}

static void dispose_translator(void *resource) {
    Translator *t = resource;
    LLVMDisposeBuilder(t->builder);
    LLVMContextDispose(t->context);
}

static void dispose_machine(void *machine) {
    LLVMDisposeTargetMachine(machine);
}

static void check_llvm_status(Compiler *c, bool failed, char **message) {
    const char *reason = failed ? format(c, "%s", *message) : NULL;
    LLVMDisposeMessage(*message);
    *message = NULL;
    if (failed)
        fail_bug(c, "%s", reason);
}

static LLVMTargetMachineRef create_target_machine(Compiler *c, const CodegenUnit *unit, LLVMModuleRef module) {
    const Machine *machine = unit->machine;
    char *triple = LLVMNormalizeTargetTriple(machine->triple), *message = NULL;
    LLVMSetTarget(module, triple);
    LLVMDisposeMessage(triple);
    LLVMTargetRef target;
    check_llvm_status(c, LLVMGetTargetFromTriple(LLVMGetTarget(module), &target, &message), &message);
    const char *cpu = machine->architecture == ARCHITECTURE_X86_64 ? "x86-64" : "generic", *features = "";
    LLVMRelocMode relocation = LLVMRelocPIC;
    if (machine_is_32_bit(machine)) { // it has one variant, and no shared libraries
        cpu = machine->targets.items[0]->cpu;
        features = machine->targets.items[0]->features;
        relocation = LLVMRelocStatic;
    }
    // Only the lowest level allocates registers in linear time, which thousands of parameters or host ops need.
    LLVMCodeGenOptLevel level = unit->is_cold ? LLVMCodeGenLevelNone : LLVMCodeGenLevelDefault;
    LLVMTargetMachineRef target_machine =
        LLVMCreateTargetMachine(target, LLVMGetTarget(module), cpu, features, level, relocation, LLVMCodeModelDefault);
    compiler_defer(c, dispose_machine, target_machine);
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(target_machine);
    LLVMSetModuleDataLayout(module, layout);
    LLVMDisposeTargetData(layout);
    return target_machine;
}

static void compile_unit(Compiler *c, void *argument) {
    CodegenUnit *unit = argument;
    c->pass = "llvm";
    Translator *t = NEW(c, Translator);
    *t = (Translator){
        .compiler = c, .machine = unit->machine, .data_symbols = unit->data_symbols, .context = LLVMContextCreate()};
    t->module = LLVMModuleCreateWithNameInContext("tdsl", t->context);
    t->builder = LLVMCreateBuilderInContext(t->context);
    compiler_defer(c, dispose_translator, t);
    LLVMTargetMachineRef target_machine = create_target_machine(c, unit, t->module);

    FOR_EACH (function, unit->functions)
        function_verify(c, function);
    translate_functions(t, unit->functions, unit->is_whole_program);
    protect_control_flow(t);
    char *message = NULL;
    check_llvm_status(c, LLVMVerifyModule(t->module, LLVMReturnStatusAction, &message), &message);
    if (unit->kind == CODE_LLVM_IR) {
        char *text = LLVMPrintModuleToString(t->module);
        unit->code = LLVMCreateMemoryBufferWithMemoryRangeCopy(text, strlen(text), "");
        LLVMDisposeMessage(text);
        return;
    }
    LLVMCodeGenFileType type = unit->kind == CODE_OBJECT ? LLVMObjectFile : LLVMAssemblyFile;
    check_llvm_status(c, LLVMTargetMachineEmitToMemoryBuffer(target_machine, t->module, type, &message, &unit->code),
                      &message);
}

// ---- Running units

static void run_unit(void *argument) {
    CodegenUnit *unit = argument;
    unit->outcome = compiler_protect(&unit->compiler, compile_unit, unit);
    if (unit->outcome == OUTCOME_OK)
        compiler_free(&unit->compiler);
}

static void dispose_units(void *resource) {
    const Codegen *codegen = resource;
    FOR_EACH (unit, codegen->units) {
        if (unit->code)
            LLVMDisposeMemoryBuffer(unit->code);
        compiler_free(&unit->compiler);
    }
}

Codegen *codegen_new(Compiler *c, const Machine *machine) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, initialize_llvm);
    Codegen *codegen = CLONE(c, ((Codegen){.compiler = c, .machine = machine}));
    compiler_defer(c, dispose_units, codegen); // runs after the queue's cleanup, which stops the threads
    codegen->queue = task_queue_new(c);
    return codegen;
}

static CodegenUnit *add_unit(Codegen *codegen, CodegenUnit model) {
    model.compiler.disabled_optimization = codegen->compiler->disabled_optimization;
    model.machine = codegen->machine;
    model.data_symbols = codegen->data_symbols;
    CodegenUnit *unit = CLONE(codegen->compiler, model);
    APPEND(codegen->compiler, codegen->units, unit);
    return unit;
}

// Returns the code of each unit, or reports the error of the first that failed.
static BytesList wait_for_units(Codegen *codegen) {
    Compiler *c = codegen->compiler;
    task_queue_wait(codegen->queue);
    BytesList codes = {0};
    FOR_EACH (unit, codegen->units) {
        if (unit->outcome != OUTCOME_OK) {
            c->diagnostic = format(c, "%s", unit->compiler.diagnostic);
            compiler_unwind(c, unit->outcome);
        }
        APPEND(c, codes, (Bytes){LLVMGetBufferStart(unit->code), LLVMGetBufferSize(unit->code)});
    }
    return codes;
}

Bytes compile_single_module(Compiler *c, const Machine *machine, FunctionList functions, CodeKind kind) {
    Codegen *codegen = codegen_new(c, machine);
    compiler_begin_pass(c, "llvm");
    run_unit(add_unit(codegen, (CodegenUnit){.functions = functions, .kind = kind, .is_whole_program = true}));
    return wait_for_units(codegen).items[0];
}

// ---- Partitioning. It depends only on the functions, so that the output is the same for any number of CPUs.

static void flush_kernels(Codegen *codegen) {
    if (codegen->pending_kernels.count)
        task_queue_add(codegen->queue, run_unit,
                       add_unit(codegen, (CodegenUnit){.functions = codegen->pending_kernels}));
    codegen->pending_kernels = (FunctionList){0};
    codegen->pending_inst_count = 0;
}

static bool is_new_kernel(const Codegen *codegen, const Function *function) {
    return function->target && !MAP_GET(&codegen->added_kernels, function);
}

void codegen_add_kernels(Codegen *codegen, FunctionList functions) {
    FOR_EACH (function, functions)
        codegen->inst_count += is_new_kernel(codegen, function) ? function->inst_count : 0;
    FOR_EACH (function, functions) {
        if (!is_new_kernel(codegen, function))
            continue;
        MAP_PUT(codegen->compiler, &codegen->added_kernels, function, function);
        APPEND(codegen->compiler, codegen->pending_kernels, function);
        codegen->pending_inst_count += function->inst_count;
        if (codegen->pending_inst_count >= MAX(MIN_UNIT_INSTS, codegen->inst_count / UNIT_INSTS_DIVISOR))
            flush_kernels(codegen);
    }
}

static void detect_large_data(const Inst *inst, void *has_large_data) {
    *(bool *)has_large_data |= inst->kind == INST_DATA && inst->byte_count >= LARGE_DATA_BYTES;
}

// Functions with large constants go in the same unit, so that each constant is emitted once.
static bool belongs_to_cold_unit(const Function *function) {
    bool has_large_data = false;
    block_walk(&function->body, detect_large_data, &has_large_data);
    return function->is_cold && !has_large_data;
}

static CodegenUnit *add_host_unit(Codegen *codegen, FunctionList functions, bool is_cold) {
    CodegenUnit unit = {.is_cold = is_cold};
    FOR_EACH (function, functions)
        if (!function->target && belongs_to_cold_unit(function) == is_cold)
            APPEND(codegen->compiler, unit.functions, function);
    return add_unit(codegen, unit);
}

ObjectList codegen_finish(Codegen *codegen, FunctionList functions) {
    Compiler *c = codegen->compiler;
    compiler_begin_pass(c, "llvm");
    DataObject data = build_data_object(c, codegen->machine, functions);
    codegen->data_symbols = data.symbols;
    task_queue_add(codegen->queue, run_unit, add_host_unit(codegen, functions, false));
    codegen_add_kernels(codegen, functions);
    flush_kernels(codegen);
    run_unit(add_host_unit(codegen, functions, true)); // often the longest, so it must not wait in the queue
    BytesList codes = wait_for_units(codegen);
    ObjectList objects = {0};
    for (int i = 0; i < codes.count; i++)
        APPEND(c, objects, (BytesList){&codes.items[i], 1, 1});
    if (data.chunks.count)
        APPEND(c, objects, data.chunks);
    return objects;
}
