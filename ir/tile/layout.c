// Offsets, strides and allocation sizes of tensors.
#include "ir/tile.h"

Size row_major_offset(SizePool *sizes, const Shape *shape, const Size *index) {
    Size offset = size_constant(sizes, 0);
    for (int d = 0; d < shape->rank; d++)
        offset = size_add(size_mul(offset, shape->sizes[d]), index[d]);
    return offset;
}

// Returns the number of elements allocated along axis `d`. Until tiles are sized, it uses the tensor's full extent.
static Size get_padded_extent(const Program *program, const Kernel *kernel, const Tensor *tensor, int d) {
    Size extent = tensor->shape.sizes[d];
    int k = tiling_find_axis(&tensor->tiling, d);
    if (k != NO_AXIS && kernel->axes[k].max_tile_size)
        extent = size_plus(size_times(kernel->axes[k].max_tile_size, tiling_get_scale(&tensor->tiling, k)),
                           tensor->tiling.halo[k].before + tensor->tiling.halo[k].after);
    int multiple = d != tensor->layout.inner_axis ? 1 : MAX(tensor->layout.panel_width, tensor->layout.padding);
    return size_times(size_ceil_div(extent, program_constant(program, multiple)), multiple);
}

static Size get_tile_local_index(const Tensor *tensor, const Size *index, int d, const Size *tile_starts) {
    int k = tiling_find_axis(&tensor->tiling, d);
    if (k == NO_AXIS || !tile_starts)
        return index[d];
    return size_plus(size_sub(index[d], size_times(tile_starts[k], tiling_get_scale(&tensor->tiling, k))),
                     tensor->tiling.halo[k].before);
}

// Returns the elements in one panel plus a cache line: a power-of-two stride would map all panels to one cache set.
static Size get_panel_stride(const Program *program, const Kernel *kernel, const Tensor *tensor) {
    Size elements = program_constant(program, tensor->layout.panel_width);
    for (int d = tensor->layout.batch_rank; d < tensor->shape.rank; d++)
        if (d != tensor->layout.inner_axis)
            elements = size_mul(elements, get_padded_extent(program, kernel, tensor, d));
    return tensor->layout.has_dense_panels ? elements : size_plus(elements, CACHE_LINE / dtype_bytes(tensor->dtype));
}

// Returns the number of panels for one index of the batch axes.
static Size count_panels(const Program *program, const Kernel *kernel, const Tensor *tensor) {
    Size extent = get_padded_extent(program, kernel, tensor, tensor->layout.inner_axis);
    if (!tensor->layout.stream_count)
        return size_div(extent, program_constant(program, tensor->layout.panel_width));
    int multiple = tensor->layout.stream_count;
    return size_times(size_ceil_div(extent, program_constant(program, (int64_t)multiple * tensor->layout.panel_width)),
                      multiple);
}

// Returns the position in memory, among count_panels(), of the panel that has `column`.
static Size get_panel_position(const Program *program, const Kernel *kernel, const Tensor *tensor, Size column) {
    Size panel = size_div(column, program_constant(program, tensor->layout.panel_width));
    if (!tensor->layout.stream_count)
        return panel;
    Size streams = program_constant(program, tensor->layout.stream_count);
    Size stream_length = size_div(count_panels(program, kernel, tensor), streams);
    return size_add(size_mul(size_mod(panel, streams), stream_length), size_div(panel, streams));
}

Size tensor_get_axis_stride(const Program *program, const Kernel *kernel, const Tensor *tensor, int axis) {
    int inner = tensor->layout.inner_axis;
    Size stride = get_padded_extent(program, kernel, tensor, inner);
    for (int d = tensor->shape.rank - 1; d >= MAX(axis, 0); d--) {
        if (tensor->layout.padded_strides & AXIS(d))
            stride = size_plus(stride, CACHE_LINE / dtype_bytes(tensor->dtype));
        if (d > axis && d != inner)
            stride = size_mul(stride, get_padded_extent(program, kernel, tensor, d));
    }
    return stride;
}

static Size get_padded_offset(const Program *program, const Kernel *kernel, const Tensor *tensor, const Size *index,
                              const Size *tile_starts) {
    Size offset = get_tile_local_index(tensor, index, tensor->layout.inner_axis, tile_starts);
    for (int d = 0; d < tensor->shape.rank; d++)
        if (d != tensor->layout.inner_axis)
            offset = size_add(offset, size_mul(get_tile_local_index(tensor, index, d, tile_starts),
                                               tensor_get_axis_stride(program, kernel, tensor, d)));
    return offset;
}

Size tensor_get_offset(const Program *program, const Kernel *kernel, const Tensor *tensor, const Size *index,
                       const Size *tile_starts) {
    Size row = program_constant(program, 0), batch = row;
    if (tensor->shape.rank == 0)
        return row;
    if (tensor->layout.padded_strides)
        return get_padded_offset(program, kernel, tensor, index, tile_starts);
    int inner = tensor->layout.inner_axis;
    for (int d = 0; d < tensor->shape.rank; d++) {
        Size *offset = d < tensor->layout.batch_rank ? &batch : &row;
        if (d != inner)
            *offset = size_add(size_mul(*offset, get_padded_extent(program, kernel, tensor, d)),
                               get_tile_local_index(tensor, index, d, tile_starts));
    }
    Size column = get_tile_local_index(tensor, index, inner, tile_starts);
    if (!tensor->layout.panel_width)
        return size_add(size_mul(row, get_padded_extent(program, kernel, tensor, inner)), column);
    Size width = program_constant(program, tensor->layout.panel_width);
    Size panel = size_add(size_mul(batch, count_panels(program, kernel, tensor)),
                          get_panel_position(program, kernel, tensor, column));
    return size_add(size_mul(panel, get_panel_stride(program, kernel, tensor)),
                    size_add(size_mul(row, width), size_mod(column, width)));
}

Size tensor_get_bytes(const Program *program, const Kernel *kernel, const Tensor *tensor) {
    Size bytes =
        size_times(tensor->is_present ? tensor->is_present : program_constant(program, 1), dtype_bytes(tensor->dtype));
    if (tensor->layout.padded_strides)
        return size_mul(bytes, tensor_get_axis_stride(program, kernel, tensor, -1));
    if (tensor->layout.panel_width) {
        Size panels = count_panels(program, kernel, tensor);
        for (int d = 0; d < tensor->layout.batch_rank; d++)
            panels = size_mul(panels, get_padded_extent(program, kernel, tensor, d));
        return size_mul(bytes, size_mul(panels, get_panel_stride(program, kernel, tensor)));
    }
    for (int d = 0; d < tensor->shape.rank; d++)
        bytes = size_mul(bytes, get_padded_extent(program, kernel, tensor, d));
    return bytes;
}

Size access_get_stride(const Program *program, const Kernel *kernel, const Tensor *tensor, const Size *index,
                       const Shape *domain, int axis) {
    // Vectors never straddle two panels.
    if (tensor->layout.panel_width && index_get_axis(index[tensor->layout.inner_axis]) == axis &&
        !(tensor->layout.has_dense_panels && index[0]->axes & AXIS(axis)))
        return program_constant(program, 1);
    Size offset = tensor_get_offset(program, kernel, tensor, index, NULL), stride, rest;
    if (!(offset->axes & AXIS(axis)))
        return program_constant(program, 0);
    bool is_linear = size_split_linear(offset, size_index(axis, domain->sizes[axis]), &stride, &rest);
    return is_linear && !((stride->axes | rest->axes) & AXIS(axis)) ? stride : NULL;
}
