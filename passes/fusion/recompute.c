// Rematerialization. Recomputes a tensor in each kernel that reads it, if fusion left it in memory and it is far larger
// than its sources. The gradient of attention thus needs no matrix of weights, only memory linear in the length.
#include "passes/fusion/recompute.h"

#include "passes/passes.h"

enum { MAX_CHAIN_LENGTH = 16, MIN_EXPANSION = 4 }; // a bound on code size, in stages, and an empirical ratio of bytes
static const double STORED_BYTE_CYCLES = 0.25;     // empirical: the cost of writing or reading a byte in memory

typedef struct RecomputeChain {
    const Tensor *tensor;
    Stage *stages[MAX_CHAIN_LENGTH]; // operands first
    int count;
    double cycles;
} RecomputeChain;

static bool is_small_source(const RecomputeChain *chain, const Tensor *source) {
    if (chain->tensor->is_superlinear)
        return !source->is_superlinear;
    return tensor_estimate_bytes(source) * MIN_EXPANSION <= tensor_estimate_bytes(chain->tensor);
}

// Collects the stages that compute `tensor` from small sources. Returns false if a large one can't be recomputed.
static bool collect_chain(const Program *program, RecomputeChain *chain, const Tensor *tensor, int depth) {
    Stage *stage = tensor->writer;
    for (int i = 0; i < chain->count; i++)
        if (chain->stages[i] == stage)
            return true;
    if (!stage || kind_is_sequential(stage->kind) || tensor->escapes || tensor->storage || depth == MAX_CHAIN_LENGTH)
        return false;
    FOR_EACH (load, stage->loads)
        if (!is_small_source(chain, load->tensor) && !collect_chain(program, chain, load->tensor, depth + 1))
            return false;
    if (chain->count == MAX_CHAIN_LENGTH)
        return false;
    chain->stages[chain->count++] = stage;
    chain->cycles += estimate_stage_cycles(program, stage);
    return true;
}

static bool is_worth_recomputing(const Program *program, const Kernel *kernel, const Tensor *tensor,
                                 RecomputeChain *chain) {
    double bytes = tensor_estimate_bytes(tensor), l3_bytes = (double)program->target->l3_bytes;
    *chain = (RecomputeChain){.tensor = tensor};
    if (!(tensor->is_superlinear || bytes >= l3_bytes / 2) || !collect_chain(program, chain, tensor, 0))
        return false;
    // Avoiding superlinear memory is worth extra time: any amount on a GPU, and otherwise twice the kernel's work.
    if (tensor->is_superlinear && program->backend->always_recomputes_superlinear)
        return true;
    return chain->cycles <= 2 * bytes * STORED_BYTE_CYCLES +
                                (tensor->is_superlinear || bytes > 4 * l3_bytes ? 2 * kernel->serial_cycles : 0);
}

// Redirects the loads of `stage` to the tensors' replacements in `copies`.
static void redirect_loads(Program *program, Stage *stage, const Map *copies) {
    Map replacements = {0};
    FOR_EACH (load, stage->loads) {
        Tensor *copy = MAP_GET(copies, load->tensor);
        if (copy && load->operand_count == (load->guard != NULL))
            MAP_PUT(program->compiler, &replacements, load, expr_load(program->exprs, copy, load->index, load->guard));
    }
    stage->body = expr_replace(stage->body, &replacements);
    stage_analyze(program, stage);
}

static void copy_chain(Program *program, const RecomputeChain *chain, Map *copies) {
    for (int i = 0; i < chain->count; i++) {
        const Stage *model = chain->stages[i];
        if (MAP_GET(copies, model->output))
            continue;
        Stage *copy = stage_new(program, model->kind, &model->domain, model->reduction_axes, model->body);
        copy->id = program->stages.count;
        copy->op = model->op;
        copy->is_recomputed = true;
        copy->output->is_superlinear = model->output->is_superlinear;
        copy->span = model->span;
        copy->spans = model->spans;
        redirect_loads(program, copy, copies);
        APPEND(program->compiler, program->stages, copy);
        MAP_PUT(program->compiler, copies, model->output, copy->output);
    }
}

static bool recompute_inputs(Program *program, const Kernel *kernel) {
    Map copies = {0};
    FOR_EACH (fused, kernel->stages) {
        if (kind_is_sequential(fused.stage->kind))
            continue;
        FOR_EACH (load, fused.stage->loads) {
            const Stage *writer = load->tensor->writer;
            RecomputeChain chain;
            if (writer && writer->kernel != kernel && is_worth_recomputing(program, kernel, load->tensor, &chain))
                copy_chain(program, &chain, &copies);
        }
        if (copies.count > 0)
            redirect_loads(program, fused.stage, &copies);
    }
    return copies.count > 0;
}

void copy_superlinear_inputs(Program *program, StageList readers) {
    Map copies = {0};
    FOR_EACH (reader, readers) {
        FOR_EACH (load, reader->loads) {
            RecomputeChain chain = {.tensor = load->tensor};
            if (load->tensor->is_superlinear && collect_chain(program, &chain, load->tensor, 0))
                copy_chain(program, &chain, &copies);
        }
        redirect_loads(program, reader, &copies);
    }
}

static void drop_unread_stages(Program *program) {
    bool *is_read = NEW_ARRAY(program->compiler, bool, program->tensors.count);
    StageList *stages = &program->stages;
    for (int id = stages->count - 1; id >= 0; id--) {
        const Stage *stage = stages->items[id];
        is_read[stage->output->id] |= stage->output->escapes;
        FOR_EACH (load, stage->loads)
            is_read[load->tensor->id] |= is_read[stage->output->id];
        if (stage->base)
            is_read[stage->base->id] |= is_read[stage->output->id];
    }
    int kept = 0;
    FOR_EACH (stage, *stages) {
        stage->id = kept;
        if (is_read[stage->output->id])
            stages->items[kept++] = stage;
    }
    stages->count = kept;
}

void reorder_recomputed_stages(Program *program) {
    order_stages(program);
    drop_unread_stages(program);
    order_stages(program);
}

void recompute_tensors(Program *program) {
    bool changed = false;
    FOR_EACH (kernel, program->kernels)
        changed |= recompute_inputs(program, kernel);
    if (!changed)
        return;
    reorder_recomputed_stages(program);
    fuse_kernels(program);
}
