// The `schedule` pass. It runs the backend's kernel passes on the first kernel of each class, and gives every kernel
// the operands for that schedule. A schedule may add stages before and after the kernel, such as one that packs an
// operand or combines partial results. Each kernel gets its own instances of those, which are scheduled recursively.
#include "passes/schedule/schedule.h"

#include "passes/analysis/kernel_class.h"
#include "passes/loops/loops.h"
#include "passes/pipeline.h"

#include <string.h>

// A kernel, with the map from its representative's tensors to its own.
typedef struct Instance {
    Program *program;
    Kernel *kernel;
    Map replacements;
} Instance;

// A tensor that the schedule added is cloned at its first use.
static Tensor *map_tensor(Instance *instance, Tensor *formal) {
    Tensor *tensor = MAP_GET(&instance->replacements, formal);
    if (!tensor) {
        tensor =
            instance->kernel == instance->kernel->representative ? formal : tensor_clone(instance->program, formal);
        MAP_PUT(instance->program->compiler, &instance->replacements, formal, tensor);
    }
    return tensor;
}

// Clones `model` with the instance's tensors in its loads. The caller must replace the clone's `output`.
static Stage *instantiate_stage(Instance *instance, const Stage *model) {
    Stage *stage = duplicate(instance->program->compiler, model, 1, sizeof *model);
    FOR_EACH (load, model->loads)
        map_tensor(instance, load->tensor);
    stage->body = expr_replace(model->body, &instance->replacements);
    stage_analyze(instance->program, stage);
    for (int i = 0; i < instance->kernel->stages.count; i++) {
        Span span = instance->kernel->representative->stages.items[i].stage->span;
        if (span.source == model->span.source && span.start == model->span.start)
            stage->span = instance->kernel->stages.items[i].stage->span;
    }
    return stage;
}

// `precomputed` has the outputs of earlier kernels' `stages_before` stages, for later kernels to reuse.
static void schedule_kernel(Program *program, Map *precomputed, Kernel *kernel);

// Returns a kernel of one stage, which is tiled only along `axes` of its domain.
static Kernel *create_stage_kernel(Program *program, Stage *stage, Axes axes, bool is_for_message) {
    Kernel *kernel = kernel_new(program, stage);
    kernel->is_for_message = is_for_message;
    kernel_keep_axes(kernel, get_kernel_axes(&kernel->stages.items[0].tiling, axes));
    estimate_kernel(program, kernel);
    return kernel;
}

static void schedule_stage(Program *program, Map *precomputed, Stage *stage, Axes axes, bool is_for_message) {
    schedule_kernel(program, precomputed, create_stage_kernel(program, stage, axes, is_for_message));
}

static void add_stage_after(Instance *instance, Map *precomputed, const Stage *model, int fused_id) {
    Program *program = instance->program;
    Stage *stage = instantiate_stage(instance, model);
    stage->output = map_tensor(instance, model->output);
    stage->output->memory_space = SPACE_GLOBAL; // the representative's may have moved into its reader's scratch
    Kernel *kernel = create_stage_kernel(program, stage, ~stage->reduction_axes, instance->kernel->is_for_message);
    if (!program->backend->fuses_combines || kernel->is_for_message || !fuse_combine(program, kernel, fused_id))
        schedule_kernel(program, precomputed, kernel);
}

static void add_stage_before(Instance *instance, Map *precomputed, const Stage *model) {
    Program *program = instance->program;
    Stage *stage = instantiate_stage(instance, model);
    Layout layout = model->output->layout;
    intptr_t key[5 + 2 * MAX_RANK] = {(intptr_t)stage->body, stage->kind, layout.padding, layout.panel_width,
                                      layout.batch_rank};
    memcpy(key + 5, (const void *)stage->domain.sizes, sizeof stage->domain.sizes);
    memcpy(key + 5 + MAX_RANK, (const void *)stage->store, sizeof stage->store);
    Tensor *earlier = MAP_GET(precomputed, key); // a stage without loads initializes memory that its kernel overwrites
    if (earlier && stage->loads.count && is_enabled(program->compiler, "reuse-packs")) {
        MAP_PUT(program->compiler, &instance->replacements, model->output, earlier);
        return;
    }
    stage->output = map_tensor(instance, model->output);
    stage->output->writer = stage;
    MAP_PUT(program->compiler, precomputed, key, stage->output);
    if (stage->output->memory.kind == MEMORY_CONSTANT)
        fold_constant_copy(program, stage);
    else
        schedule_stage(program, precomputed, stage, ~(Axes)0, instance->kernel->is_for_message);
}

static void add_formal(Program *program, Kernel *kernel, Tensor *tensor, const Nest *nest) {
    int index = 0;
    while (index < kernel->formals.count && kernel->formals.items[index] != tensor)
        index++;
    if (index == kernel->formals.count) {
        APPEND(program->compiler, kernel->formals, tensor);
        APPEND(program->compiler, kernel->operands, (Operand){.tensor = tensor});
    }
    kernel->operands.items[index].is_written |= nest->scan_states == tensor;
    FOR_EACH (statement, nest->statements)
        kernel->operands.items[index].is_written |= statement.target == tensor;
}

static void schedule_representative(Program *program, Kernel *kernel) {
    pipeline_run_kernel_passes(program, kernel);
    FOR_EACH (nest, kernel->nests) {
        TensorList tensors = nest_list_tensors(program, nest);
        FOR_EACH (tensor, tensors)
            if (tensor->memory_space == SPACE_GLOBAL)
                add_formal(program, kernel, tensor, nest);
    }
}

static void schedule_kernel(Program *program, Map *precomputed, Kernel *kernel) {
    TensorList tensors;
    KernelClass *class = classify_kernel(program, kernel, &tensors);
    if (!class->representative) {
        class->representative = kernel;
        class->tensors =
            (Tensor **)duplicate(program->compiler, (const void *)tensors.items, tensors.count, sizeof(Tensor *));
        schedule_representative(program, kernel);
    }
    const Kernel *representative = kernel->representative = class->representative;

    Instance instance = {.program = program, .kernel = kernel};
    for (int i = 0; i < tensors.count; i++) {
        tensors.items[i]->memory_space = class->tensors[i]->memory_space;
        MAP_PUT(program->compiler, &instance.replacements, class->tensors[i], tensors.items[i]);
    }
    FOR_EACH (model, representative->stages_before)
        add_stage_before(&instance, precomputed, model);
    kernel->operands = representative->operands;
    kernel->operands.items =
        duplicate(program->compiler, kernel->operands.items, kernel->operands.count, sizeof(Operand));
    for (int i = 0; i < kernel->operands.count; i++)
        kernel->operands.items[i].tensor = map_tensor(&instance, representative->formals.items[i]);
    int fused_id = kernel->id;
    kernel->id = program->kernels.count;
    APPEND(program->compiler, program->kernels, kernel);
    FOR_EACH (model, representative->stages_after)
        add_stage_after(&instance, precomputed, model, fused_id);
}

// A message runs at its check, which may come before any other kernel's `stages_before` stages.
static void schedule_message(Program *program, MessageProgram *message) {
    int first = program->kernels.count;
    Map precomputed = {0};
    FOR_EACH (stage, message->stages)
        schedule_stage(program, &precomputed, stage, 0, true);
    for (int id = first; id < program->kernels.count; id++) {
        APPEND(program->compiler, message->kernels, program->kernels.items[id]);
        APPEND(program->compiler, program->message_kernels, program->kernels.items[id]);
    }
}

// A loop's buffer is written by its call, which is its only reader.
static const Kernel *get_writing_kernel(const Stage *write) {
    return write->kind == STAGE_LOOP ? write->output->readers.items[0]->kernel : write->kernel;
}

// Appends to the message of `check` the kernels that undo the writes before it, last first. `writes` are in order.
static void add_undo_kernels(Program *program, const PendingHostOp *check, StageList writes) {
    for (int i = writes.count - 1; i >= 0; i--)
        if (get_writing_kernel(writes.items[i])->id <= check->tensor->writer->kernel->id)
            FOR_EACH (kernel, writes.items[i]->undo->kernels)
                APPEND(program->compiler, check->message_program->kernels, kernel);
}

static void schedule_undo_logs(Program *program) {
    StageList writes = {0};
    FOR_EACH (stage, program->stages) {
        if (stage->undo) {
            schedule_message(program, stage->undo);
            APPEND(program->compiler, writes, stage);
        }
    }
    FOR_EACH (pending, program->host_ops)
        if (pending.message_program)
            add_undo_kernels(program, &pending, writes);
}

void schedule_kernels(Program *program) {
    Map precomputed = {0};
    KernelList fused = program->kernels;
    program->kernels = (KernelList){0};
    FOR_EACH (kernel, fused)
        if (kernel->stages.items[0].stage->kind == STAGE_LOOP)
            schedule_loop_stage(program, kernel);
        else
            schedule_kernel(program, &precomputed, kernel);
    FOR_EACH (pending, program->host_ops)
        if (pending.message_program)
            schedule_message(program, pending.message_program);
    schedule_undo_logs(program);
    program->kernels.count -= program->message_kernels.count;
}
