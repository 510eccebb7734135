// Temporary tensors, and the nests that copy values to them: for packing on a CPU, and shared memory on a GPU.
#include "passes/schedule/schedule.h"

#include <string.h>

const Expr *create_temporary(Program *program, const Nest *nest, DType dtype, AxisOrder order, MemorySpace space) {
    Shape shape = {0};
    Size index[MAX_RANK];
    Tiling tiling = tiling_new_empty();
    for (int d = 0; d < order.count; d++) {
        int axis = order.axes[d], k = tiling_find_axis(&nest->tiling, axis);
        index[d] = size_index(axis, nest->domain.sizes[axis]);
        shape_append(&shape, nest->domain.sizes[axis]);
        if (k != NO_AXIS && space == SPACE_SCRATCH) {
            tiling.axis[k] = (int8_t)d;
            tiling.halo[k] = nest->tiling.halo[k];
            tiling.scale_log2[k] = nest->tiling.scale_log2[k];
        }
    }
    Tensor *tensor = tensor_new(program, dtype, &shape);
    tensor->memory_space = space;
    tensor->tiling = tiling;
    return expr_load(program->exprs, tensor, index, NULL);
}

Nest *create_copy_nest(Program *program, const Nest *model, Axes axes, const Expr *destination, const Expr *value) {
    Compiler *c = program->compiler;
    Nest *nest = CLONE(c, ((Nest){.domain = model->domain, .tiling = model->tiling}));
    FOR_EACH_BIT (p, shape_axes(&nest->domain) & ~axes) {
        nest->domain.sizes[p] = program_constant(program, 1);
        int k = tiling_find_axis(&nest->tiling, (int)p);
        if (k != NO_AXIS)
            nest->tiling.axis[k] = NO_AXIS;
    }
    FOR_EACH (bound, model->loop_bounds)
        if (axes & AXIS(bound.axis) && destination->tensor->memory_space == SPACE_SCRATCH)
            APPEND(c, nest->loop_bounds, bound);
    APPEND(c, nest->statements,
           (Statement){STAGE_MAP, .target = destination->tensor, .store = destination->index, .value = value});
    loop_new_nest(program, nest);
    return nest;
}

static int64_t get_index_value(const Atom *atom, void *point) {
    return ((const int64_t *)point)[atom->position];
}

// The elements that a packed copy of a constant holds, and their order. Equal keys give equal bytes.
typedef struct PackingKey {
    const char *source; // the first element
    int64_t element_bytes, byte_count, panel_width, batch_rank, stream_count;
    int64_t extents[MAX_RANK], source_strides[MAX_RANK]; // by axis of the copy; the strides are in bytes
} PackingKey;

static PackingKey describe_packing(const Program *program, const Stage *stage) {
    const Expr *load = stage->body;
    const Tensor *packed = stage->output;
    PackingKey key = {.element_bytes = dtype_bytes(load->dtype),
                      .byte_count = tensor_get_bytes(program, NULL, packed)->constant,
                      .panel_width = packed->layout.panel_width,
                      .batch_rank = packed->layout.batch_rank,
                      .stream_count = packed->layout.stream_count};
    int64_t origin[MAX_RANK] = {0};
    Size offset = tensor_get_offset(program, NULL, load->tensor, load->index, NULL);
    key.source =
        (const char *)load->tensor->memory.bytes + size_evaluate(offset, get_index_value, origin) * key.element_bytes;
    for (int d = 0; d < packed->shape.rank; d++) {
        int axis = index_get_axis(stage->store[d]);
        Size stride = access_get_stride(program, NULL, load->tensor, load->index, &stage->domain, axis);
        key.extents[d] = packed->shape.sizes[d]->constant;
        key.source_strides[d] = stride->constant * key.element_bytes;
    }
    return key;
}

// Makes one axis of adjacent ones in a panel that are contiguous in the source, as after a split into heads.
static PackingKey coalesce_rows(PackingKey key) {
    PackingKey result = key;
    int rank = 0;
    for (int d = 0; d < MAX_RANK && key.extents[d]; d++) {
        bool is_row_axis = rank > key.batch_rank && d + 1 < MAX_RANK && key.extents[d + 1];
        bool is_contiguous = is_row_axis && key.source_strides[d - 1] == key.source_strides[d] * key.extents[d];
        result.extents[d] = result.source_strides[d] = 0;
        rank += !is_contiguous;
        result.extents[rank - 1] = key.extents[d] * (is_contiguous ? result.extents[rank - 1] : 1);
        result.source_strides[rank - 1] = key.source_strides[d];
    }
    return result;
}

static void gather_elements(char *destination, const char *source, int64_t stride, int64_t count, int64_t bytes) {
    for (int64_t i = 0; i < count; i++) {
        if (bytes == sizeof(float)) // a constant length needs no call
            memcpy(destination + i * sizeof(float), source + i * stride, sizeof(float));
        else if (bytes == sizeof(int16_t))
            memcpy(destination + i * sizeof(int16_t), source + i * stride, sizeof(int16_t));
        else
            memcpy(destination + i * bytes, source + i * stride, bytes);
    }
}

// Each iteration copies the rows of one panel along the last axis but one. A layout with no panels is one panel.
static const void *pack_constant(const Program *program, const Stage *stage, const PackingKey *key) {
    const Tensor *packed = stage->output;
    char *bytes = allocate(program->graph->compiler, key->byte_count, 1);
    Size offset = tensor_get_offset(program, NULL, packed, stage->store, NULL);
    int last = packed->shape.rank - 1;
    int64_t width = key->panel_width ? key->panel_width : key->extents[last], point[MAX_RANK] = {0};
    int64_t *index[MAX_RANK] = {point}; // by axis of the copy
    for (int d = 0; d <= last; d++)
        index[d] = &point[index_get_axis(stage->store[d])];
    int64_t row_count = last ? key->extents[last - 1] : 1, row_stride = 0;
    if (row_count > 1) {
        *index[last - 1] = 1;
        row_stride = size_evaluate(offset, get_index_value, point) * key->element_bytes;
        *index[last - 1] = 0;
    }
    for (; *index[last] < key->extents[last]; *index[last] += width) {
        for (int d = 0; d >= 0;) {
            const char *source = key->source;
            for (d = 0; d <= last; d++)
                source += *index[d] * key->source_strides[d];
            char *destination = bytes + size_evaluate(offset, get_index_value, point) * key->element_bytes;
            for (int64_t row = 0; row < row_count; row++)
                gather_elements(destination + row * row_stride, source + row * key->source_strides[MAX(last - 1, 0)],
                                key->source_strides[last], MIN(width, key->extents[last] - *index[last]),
                                key->element_bytes);
            for (d = last - 2; d >= 0 && ++*index[d] == key->extents[d]; d--)
                *index[d] = 0;
        }
    }
    return bytes;
}

bool has_packed_copy(const Program *program, const Tensor *tensor) {
    const Map *packed = program->graph->compiler->packed_constants;
    return packed && tensor->memory.kind == MEMORY_CONSTANT && MAP_GET(packed, tensor->memory.bytes);
}

void fold_constant_copy(Program *program, const Stage *stage) {
    Compiler *c = program->graph->compiler;
    if (!c->packed_constants)
        c->packed_constants = NEW(c, Map);
    PackingKey key = describe_packing(program, stage);
    PackingKey canonical_key = coalesce_rows(key);
    const void *bytes = MAP_GET(c->packed_constants, canonical_key);
    if (!bytes || !is_enabled(c, "share-packed-constants")) {
        bytes = pack_constant(program, stage, &key);
        MAP_PUT(c, c->packed_constants, canonical_key, bytes);
        MAP_PUT(c, c->packed_constants, stage->body->tensor->memory.bytes, bytes);
    }
    stage->output->memory = (Memory){.kind = MEMORY_CONSTANT, .bytes = bytes, .byte_count = key.byte_count};
    stage->output->writer = NULL;
}
