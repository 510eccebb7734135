// A kernel's key holds everything that the kernel passes and the lowering read, except the identity of its tensors.
// Those are numbered in order of appearance and replaced by placeholders. Expressions are hash-consed, so each is then
// one word of the key.
#include "passes/analysis/kernel_class.h"

#include "passes/backend.h"

#include <string.h>

// A stage's expressions with placeholders for its tensors. It is cached, since fusion tries a stage in many kernels.
typedef struct CanonicalStage {
    const Expr *body, *enabled, *store;
    TensorList tensors; // in order of appearance
} CanonicalStage;

// A tensor's `index` in KeyBuilder.tensors. It is valid only while `key_count` equals the builder's.
typedef struct TensorNumber {
    int key_count, index;
} TensorNumber;

typedef struct KeyBuilder {
    Program *program;
    Map classes, placeholders, canonical_stages, tensor_numbers;
    int key_count; // the number of keys started so far

    const Kernel *kernel;
    TensorList tensors;
    LIST(int64_t) key;
} KeyBuilder;

static void add_bytes(KeyBuilder *builder, const void *bytes, size_t length) {
    for (size_t offset = 0; offset < length; offset += sizeof(int64_t)) {
        APPEND(builder->program->compiler, builder->key, 0);
        memcpy(&LAST(builder->key), (const char *)bytes + offset, MIN(length - offset, sizeof(int64_t)));
    }
}

#define ADD_WORDS(builder, ...) add_bytes(builder, (int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}))

static Tensor *get_placeholder(KeyBuilder *builder, const Tensor *tensor, int index) {
    Compiler *c = builder->program->compiler;
    int64_t key[2 + MAX_RANK] = {index, tensor->dtype};
    for (int d = 0; d < tensor->shape.rank; d++)
        key[2 + d] = (intptr_t)tensor->shape.sizes[d];
    Tensor *placeholder = MAP_GET(&builder->placeholders, key);
    if (!placeholder) {
        placeholder = CLONE(c, ((Tensor){.dtype = tensor->dtype, .shape = tensor->shape}));
        MAP_PUT(c, &builder->placeholders, key, placeholder);
    }
    return placeholder;
}

static const CanonicalStage *canonicalize_stage(KeyBuilder *builder, const Stage *stage) {
    Compiler *c = builder->program->compiler;
    const void *key[] = {stage, stage->body};
    CanonicalStage *canonical = MAP_GET(&builder->canonical_stages, key);
    if (canonical)
        return canonical;
    canonical = NEW(c, CanonicalStage);
    Map replacements = {0};
    for (int i = 0; i <= stage->loads.count; i++) {
        Tensor *tensor = i < stage->loads.count ? stage->loads.items[i]->tensor : stage->output;
        if (MAP_GET(&replacements, tensor))
            continue;
        MAP_PUT(c, &replacements, tensor, get_placeholder(builder, tensor, canonical->tensors.count));
        APPEND(c, canonical->tensors, tensor);
    }
    canonical->body = expr_replace(stage->body, &replacements);
    canonical->enabled = stage->predicate ? expr_replace(stage->predicate, &replacements) : NULL;
    canonical->store = expr_replace(expr_load(stage->body->pool, stage->output, stage->store, NULL), &replacements);
    MAP_PUT(c, &builder->canonical_stages, key, canonical);
    return canonical;
}

static void add_tensor(KeyBuilder *builder, Tensor *tensor) {
    Compiler *c = builder->program->compiler;
    TensorNumber *number = MAP_GET(&builder->tensor_numbers, tensor);
    if (!number)
        MAP_PUT(c, &builder->tensor_numbers, tensor, number = NEW(c, TensorNumber));
    if (number->key_count == builder->key_count) {
        ADD_WORDS(builder, number->index);
        return;
    }
    *number = (TensorNumber){builder->key_count, builder->tensors.count};
    APPEND(c, builder->tensors, tensor);
    const Kernel *kernel = builder->kernel;
    const Graph *graph = builder->program->graph;
    bool is_updated = tensor->memory.kind == MEMORY_PARAMETER && graph->parameters.items[tensor->memory.index].update;
    int first_alias = is_updated || tensor->storage ? 0 : number->index;
    while (!tensors_share_memory(builder->tensors.items[first_alias], tensor))
        first_alias++;
    int writer_kind = !tensor->writer ? -1 : kernel_writes(kernel, tensor) ? (int)tensor->writer->kind : -2;
    ADD_WORDS(builder, number->index, first_alias, writer_kind, kernel_owns_tensor(kernel, tensor),
              tensor->is_superlinear, tensor->memory.kind, is_updated, memory_is_number(graph, tensor->memory),
              tensor->storage != NULL);
    add_bytes(builder, &tensor->layout, sizeof tensor->layout);
}

static void add_stage(KeyBuilder *builder, const FusedStage *fused) {
    const Stage *stage = fused->stage;
    const CanonicalStage *canonical = canonicalize_stage(builder, stage);
    ADD_WORDS(builder, (intptr_t)canonical->body, (intptr_t)canonical->enabled, (intptr_t)canonical->store, stage->kind,
              stage->op, stage->base != NULL, stage->reduction_axes, stage->partition.row_axis,
              stage->output->writer ? stage->output->writer->kind : STAGE_MAP, stage->domain.rank);
    add_bytes(builder, (const void *)stage->domain.sizes, stage->domain.rank * sizeof(Size));
    if (stage->spans_tiles)
        add_bytes(builder, &stage->merge, sizeof stage->merge);
    add_bytes(builder, &fused->tiling, sizeof fused->tiling);
    FOR_EACH (tensor, canonical->tensors)
        add_tensor(builder, tensor);
    if (stage->base)
        add_tensor(builder, stage->base);
}

KernelClass *classify_kernel(Program *program, const Kernel *kernel, TensorList *tensors) {
    Compiler *c = program->compiler;
    if (!program->key_builder)
        program->key_builder = CLONE(c, ((KeyBuilder){.program = program}));
    KeyBuilder *builder = program->key_builder;
    builder->kernel = kernel;
    builder->key_count++;
    builder->key.count = builder->tensors.count = 0;
    ADD_WORDS(builder, kernel->is_for_message, kernel->is_in_loop_launch, kernel->axis_count, kernel->stages.count,
              (int64_t)kernel->serial_cycles, (int64_t)kernel->max_tile_count);
    for (int k = 0; k < kernel->axis_count; k++)
        ADD_WORDS(builder, (intptr_t)kernel->axes[k].extent, (int64_t)kernel->axes[k].estimated_tile_size);
    FOR_EACH (fused, kernel->stages)
        add_stage(builder, &fused);
    *tensors = builder->tensors;

    size_t key_bytes = builder->key.count * sizeof *builder->key.items;
    KernelClass *class = map_get(&builder->classes, builder->key.items, key_bytes);
    if (!class || !is_enabled(c, "kernel-classes"))
        map_put(c, &builder->classes, builder->key.items, key_bytes, class = NEW(c, KernelClass));
    return class;
}

void estimate_kernel(Program *program, Kernel *kernel) {
    TensorList tensors;
    kernel->serial_cycles = kernel->max_tile_count = 0;
    KernelClass *class = classify_kernel(program, kernel, &tensors);
    if (!class->estimate) {
        class->estimate = duplicate(program->compiler, kernel, 1, sizeof *kernel);
        program->backend->estimate_kernel(program, class->estimate);
    }
    kernel->cycles = class->estimate->cycles;
    kernel->serial_cycles = class->estimate->serial_cycles;
    kernel->max_tile_count = class->estimate->max_tile_count;
    memcpy(kernel->axes, class->estimate->axes, kernel->axis_count * sizeof *kernel->axes);
}
