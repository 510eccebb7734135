// Compiles a file's functions, all into one library.
#include "tests/programs/runner/subject.h"

#include "codegen/cuda/nvrtc.h"
#include "codegen/llvm/link.h"
#include "runtime/abi.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

StringList subject_cpus(Compiler *c) {
    const Machine *machine = machine_new(c, NULL, NULL);
    StringList names = {0};
    FOR_EACH (target, machine->targets)
        APPEND(c, names, target->name);
    APPEND(c, names, "fallback");
    APPEND(c, names, "cramped");
    APPEND(c, names, "scalar");
    return names;
}

static Machine *machine_to_test(Compiler *c, const char *cpu) {
    if (!cpu)
        return machine_new(c, NULL, NULL);
    bool is_cramped = strcmp(cpu, "cramped") == 0, is_scalar = strcmp(cpu, "scalar") == 0;
    Machine *machine = machine_new(c, NULL,
                                   is_cramped || is_scalar        ? "native"
                                   : strcmp(cpu, "fallback") == 0 ? NULL
                                                                  : cpu);
    Target *target = duplicate(c, LAST(machine->targets), 1, sizeof(Target));
    machine->targets.items[0] = target;
    machine->targets.count = 1;
    if (is_cramped) {
        target->l1_bytes = 1 << 10;
        target->l2_bytes = 4 << 10;
        target->l3_bytes = 16 << 10;
    } else if (is_scalar) {
        const Target *microcontroller = machine_new(c, "thumbv7em-none-eabihf", NULL)->targets.items[0];
        Target native = *target;
        *target = *microcontroller;
        target->cpu = native.cpu;
        target->features = native.features;
        target->has_fma = native.has_fma;
        target->has_32_bit_pointers = false;
    } else if (target->level > tdsl_cpu_level()) {
        const Target *host = machine_new(c, NULL, "native")->targets.items[0];
        target->cpu = host->cpu;
        target->features = host->features;
        target->level = host->level;
        target->has_fma = host->has_fma;
    }
    return machine;
}

typedef struct Lowering {
    Compilation *program;
    SubjectFunction *function;
    FunctionList entries;
    const PlanFilter *filter;
} Lowering;

static void mark_launched_kernels(Compiler *c, const LaunchPlan *plan, bool *is_launched) {
    HostOpList ops = host_ops_flatten(c, plan->ops);
    FOR_EACH (op, ops)
        if (op.kind == HOST_LAUNCH)
            is_launched[device_kernel(plan->module, op.launch)->index] = true;
}

static void prepend_return(Compiler *c, Function *function) {
    InstList insts = function->body.insts;
    function->body.insts = (InstList){0};
    emit_return(&(Builder){c, function, .block = &function->body}, NULL);
    FOR_EACH (inst, insts)
        APPEND(c, function->body.insts, inst);
}

// NVRTC still type-checks unreachable code, but doesn't optimize it, which takes nine tenths of its time.
static void disable_unlaunched_kernels(Compiler *c, const Lowering *lowering, LaunchPlanList plans) {
    const DeviceModule *module = lowering->program->device_module;
    int function_index = (int)(lowering->function->signature - lowering->program->signatures);
    bool *is_launched = NEW_ARRAY(c, bool, module->kernels.count);
    for (int i = 0; i < plans.count; i++)
        if (lowering->filter->may_select(plans, i, function_index, lowering->filter->context))
            mark_launched_kernels(c, plans.items[i], is_launched);
    for (const LaunchPlan *prefix = LAST(plans)->prefix; prefix; prefix = prefix->prefix)
        mark_launched_kernels(c, prefix, is_launched);
    FOR_EACH (kernel, module->kernels)
        if (!is_launched[kernel->index])
            prepend_return(c, kernel->launch->function);
}

static void lower(Compiler *c, void *argument) {
    Lowering *lowering = argument;
    const Signature *signature = lowering->function->signature;
    compilation_lower(lowering->program, signature, 1);
    LaunchPlanList plans = compilation_get_plans(lowering->program, signature);
    if (lowering->filter && lowering->program->device_module)
        disable_unlaunched_kernels(c, lowering, plans);
    compilation_compile_kernels(lowering->program);
    if (lowering->program->device_module) // each function has its own here
        lowering->program->device_module->prefix = signature->packed_symbol;
    FOR_EACH (step, plans.items[0]->ops)
        lowering->function->kernel_count += step.kind == HOST_LAUNCH;
    Function *entry = entry_build_packed(signature, plans, signature->packed_symbol, false);
    APPEND(c, lowering->entries, entry);
}

SubjectFunctions subject_load(Compiler *c, const char *path, const char *cpu, FrontendOptions options,
                              const PlanFilter *filter) {
    bool is_simulated = cpu && strcmp(cpu, "simulated-gpu") == 0;
    const char *capability = getenv("TDSL_SIMULATED_GPU");
    bool is_hopper = capability && strcmp(capability, "90") == 0;
    options.device = is_simulated ? DEVICE_CUDA : DEVICE_CPU;
    Options *command = NEW(c, Options);
    *command = (Options){.source = path,
                         .prefix = "test",
                         .frontend = options,
                         .machine = machine_to_test(c, is_simulated ? NULL : cpu),
                         .gpu_architectures = gpu_architectures_parse(c, is_hopper ? "compute_90a" : "compute_80")};
    Lowering lowering = {.program = compilation_load(c, command), .filter = filter};
    const Module *untouched = frontend_load(c, path, &options);

    SubjectFunctions functions = {0};
    for (int i = 0; i < untouched->functions.count; i++) {
        APPEND(c, functions,
               (SubjectFunction){.signature = &lowering.program->signatures[i],
                                 .reference = untouched->functions.items[i],
                                 .is_on_gpu = is_simulated});
        lowering.function = &LAST(functions);
        if (compiler_protect(c, lower, &lowering) != OUTCOME_OK)
            LAST(functions).diagnostic = c->diagnostic;
    }
    if (!lowering.entries.count)
        return functions;
    void *library = load_functions(c, command->machine, lowering.entries, RUNTIME_PATH);
    for (SubjectFunction *function = functions.items; function < functions.items + functions.count; function++) {
        function->library = library;
        function->entry = (PackedEntry *)dlsym(library, function->signature->packed_symbol);
    }
    return functions;
}
