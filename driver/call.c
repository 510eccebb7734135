// One function, compiled into this process.
#include "driver/call.h"

#include "codegen/llvm/link.h"
#include "driver/progress.h"
#include "driver/state.h"

#include <dlfcn.h>
#include <string.h>

// The loaded library has its own copy of the runtime, which holds the message and the random state.
#define GET_RUNTIME_FUNCTION(call, function) ((__typeof__(function) *)dlsym((call)->library, #function))

static const Signature *choose_function(const Compilation *compilation) {
    Text names = {.compiler = compilation->compiler};
    const Graph *last = compilation->function_count == 2 ? compilation->signatures[1].graph : NULL;
    if (last && strcmp(last->name, "main") == 0 && !last->prints.count && !last->checks.count &&
        compilation->signatures->graph->state_count)
        return compilation->signatures; // the top-level statements only make its state
    for (const Signature *s = compilation->signatures; s < compilation->signatures + compilation->function_count; s++) {
        if (compilation->function_count == 1 || strcmp(s->graph->name, "main") == 0)
            return s;
        text_add(&names, " %s", s->graph->name);
    }
    if (!compilation->function_count)
        fail(compilation->compiler, "%s has no exported function", compilation->options->source);
    fail(compilation->compiler, "choose one function with --entry:%s", text_string(&names));
}

InProcessCall call_prepare(Compiler *c, const Options *options, bool generates_inputs) {
    InProcessCall call = {.compilation = compilation_load(c, options)};
    call.signature = choose_function(call.compilation);
    call.frame = NEW_ARRAY(c, int64_t, call.signature->slots.count + 1);
    call.tensors = NEW_ARRAY(c, tdsl_tensor *, call.signature->slots.count);
    call_parse_arguments(&call, generates_inputs);
    return call;
}

LaunchPlanList call_lower(InProcessCall *call) {
    compilation_lower(call->compilation, call->signature, 1);
    compilation_compile_kernels(call->compilation);
    return compilation_get_plans(call->compilation, call->signature);
}

static void check_runtime_status(const InProcessCall *call, tdsl_status status) {
    if (status != TDSL_OK)
        fail(call->compilation->compiler, "%s", tdsl_message(NULL));
}

static void free_tensor(void *tensor) {
    tdsl_tensor_free(tensor);
}

static void copy_to_device(InProcessCall *call) {
    Compiler *c = call->compilation->compiler;
    call->device_tensors = NEW_ARRAY(c, tdsl_tensor *, call->signature->slots.count);
    for (int i = 0; i < call->signature->slots.count; i++) {
        const tdsl_tensor *tensor = call->tensors[i];
        if (!slot_is_tensor(&call->signature->slots.items[i]) || signature_is_state_slot(call->signature, i))
            continue;
        check_runtime_status(call, tdsl_tensor_empty(NULL, tensor->dtype, tensor->rank, tensor->shape, TDSL_CUDA,
                                                     &call->device_tensors[i]));
        compiler_defer(c, free_tensor, call->device_tensors[i]);
        check_runtime_status(call, tdsl_tensor_copy(NULL, call->device_tensors[i], tensor));
        call->frame[i] = (intptr_t)call->device_tensors[i]->data;
    }
}

void call_copy_to_host(const InProcessCall *call) {
    call_wait(call);
    for (int i = 0; call->device_tensors && i < call->signature->slots.count; i++) {
        const tdsl_tensor *tensor = call->device_tensors[i];
        if (signature_is_state_slot(call->signature, i)) {
            check_runtime_status(
                call, tdsl_tensor_empty(NULL, tensor->dtype, tensor->rank, tensor->shape, TDSL_CPU, &call->tensors[i]));
            compiler_defer(call->compilation->compiler, free_tensor, call->tensors[i]);
        } else if (!tensor || !call->signature->slots.items[i].is_written) {
            continue;
        }
        check_runtime_status(call, tdsl_tensor_copy(NULL, call->tensors[i], tensor));
    }
}

void call_wait(const InProcessCall *call) {
    if (call->device_tensors)
        call_check(call, GET_RUNTIME_FUNCTION(call, tdsl_synchronize)(NULL));
}

typedef struct OwnedState {
    tdsl_state *state;
    void (*destroy)(tdsl_state *state);
} OwnedState;

static void destroy_state(void *argument) {
    const OwnedState *owned = argument;
    owned->destroy(owned->state);
}

// Creates the state, loads its checkpoints, and puts its tensors in the frame.
static void prepare_state(InProcessCall *call) {
    const Compilation *compilation = call->compilation;
    tdsl_status (*create)(tdsl_context *, tdsl_state **) =
        (__typeof__(create))dlsym(call->library, compilation->state->symbols[STATE_CREATE]);
    tdsl_state *state;
    call_check(call, create(NULL, &state));
    compiler_defer(compilation->compiler, destroy_state,
                   CLONE(compilation->compiler, ((OwnedState){state, GET_RUNTIME_FUNCTION(call, tdsl_state_destroy)})));
    FOR_EACH (checkpoint, call->state_checkpoints) {
        tdsl_load_options options = {checkpoint.variable, compilation->options->frontend.allows_partial_binding};
        call_check(call,
                   GET_RUNTIME_FUNCTION(call, tdsl_state_load_with_options)(NULL, state, checkpoint.path, options));
    }
    tdsl_tensor **tensors = call->device_tensors ? call->device_tensors : call->tensors;
    int slot = call->signature->first_state;
    FOR_EACH (tensor, compilation->module->state) {
        tensors[slot] = GET_RUNTIME_FUNCTION(call, tdsl_state_get_tensor)(state, tensor.names.items[0]);
        call->frame[slot] = (intptr_t)tensors[slot]->data;
        slot++;
    }
}

void call_load(InProcessCall *call, FunctionList entries) {
    Compilation *compilation = call->compilation;
    FunctionList functions = call->signature->state_argument ? state_build_functions(compilation) : (FunctionList){0};
    FOR_EACH (entry, entries)
        APPEND(compilation->compiler, functions, entry);
    call->library = load_functions(compilation->compiler, compilation->options->machine, functions,
                                   compilation_find_runtime(compilation));
    progress_clear();
    if (compilation->device_module)
        copy_to_device(call);
    if (call->signature->state_argument)
        prepare_state(call);
}

PackedEntry *call_get_entry(const InProcessCall *call, const Function *entry) {
    return (PackedEntry *)dlsym(call->library, entry->name);
}

void call_check(const InProcessCall *call, tdsl_status status) {
    if (status != TDSL_OK)
        fail(call->compilation->compiler, "%s", GET_RUNTIME_FUNCTION(call, tdsl_message)(NULL));
}
