#include "passes/fusion/merge.h"

enum { MAX_HALO = 24 };      // empirical, in elements; the sum of two must fit in a Halo's int8_t
enum { MAX_SCALE_LOG2 = 1 }; // empirical: a halo doubles with each stride

// Whether `index` is `stride` times the index of domain axis `axis`, plus an offset within MAX_HALO. If so, sets
// `*required_halo`, which is negative on a side that the offsets are away from.
static bool match_stencil_index(Size index, const Stage *stage, int axis, int stride, Halo *required_halo) {
    if (stage->partition.row_axis & AXIS(axis)) {
        *required_halo = (Halo){0};
        return stride == 1 && index == stage->store[stage->partition.output_axis];
    }
    if (!(index->axes & AXIS(axis)))
        return false;
    Size offset = size_sub(index, size_times(size_index(axis, stage->domain.sizes[axis]), stride));
    Interval range = size_interval(offset);
    if (offset->axes & AXIS(axis) || range.min < -MAX_HALO || range.max > MAX_HALO)
        return false;
    *required_halo = (Halo){(int8_t)-range.min, (int8_t)(range.max - (stride - 1))};
    return true;
}

// A kernel axis, each point of which covers 2 ^ `scale_log2` elements along an axis of a tensor.
typedef struct IndexingAxis {
    int axis, scale_log2;
} IndexingAxis;

// Finds the kernel axis that `index` matches, or NO_AXIS. Of two, as in a convolution's `y + dy`, the longer.
static IndexingAxis find_indexing_axis(const Stage *stage, Size index, int max_stride_log2) {
    const Kernel *kernel = stage->kernel;
    const Tiling *tiling = &kernel_find_stage(kernel, stage)->tiling;
    IndexingAxis best = {NO_AXIS, 0};
    for (int k = 0; k < kernel->axis_count; k++) {
        Halo required_halo;
        for (int stride_log2 = 0; stride_log2 <= max_stride_log2; stride_log2++)
            if (match_stencil_index(index, stage, tiling->axis[k], 1 << stride_log2, &required_halo) &&
                (best.axis == NO_AXIS ||
                 size_estimate(kernel->axes[k].extent) > size_estimate(kernel->axes[best.axis].extent)))
                best = (IndexingAxis){k, tiling->scale_log2[k] + stride_log2};
    }
    return best;
}

// The extent of an axis in units of 2 ^ `scale_log2` points, or of one point if that is negative.
static Size scale_extent(const TileAxis *axis, int scale_log2) {
    return size_ceil_div(axis->extent, size_constant(axis->extent->pool, 1 << MAX(scale_log2, 0)));
}

// Tiles of axes with unrelated extents would barely overlap.
static bool are_extents_related(Size a, Size b) {
    Interval difference = size_interval(size_sub(a, b));
    bool is_cropped = size_is_at_most(a, b) || size_is_at_most(b, a);
    // A dynamic slice of a static axis, as of a KV cache, could fall in a single tile.
    is_cropped &= size_is_constant(a) == size_is_constant(b);
    return is_cropped || (difference.min >= -MAX_HALO && difference.max <= MAX_HALO);
}

AxisPairing create_empty_pairing(void) {
    AxisPairing pairing = {0};
    for (int k = 0; k < MAX_RANK; k++)
        pairing.partner[k] = NO_AXIS;
    return pairing;
}

AxisPairing pair_axes(const Kernel *a, const Kernel *b, const FusionEdge *edge, bool pairs_strides) {
    bool is_forward = edge->first->kernel == a;
    AxisPairing pairing = create_empty_pairing();
    Axes paired = 0;
    for (int d = 0; d < edge->tensor->shape.rank; d++) {
        IndexingAxis first = find_indexing_axis(edge->first, edge->first_index[d], pairs_strides);
        IndexingAxis second = find_indexing_axis(edge->second, edge->second_index[d], pairs_strides);
        IndexingAxis in_a = is_forward ? first : second, in_b = is_forward ? second : first;
        if (in_a.axis == NO_AXIS || in_b.axis == NO_AXIS || pairing.partner[in_a.axis] != NO_AXIS ||
            paired & AXIS(in_b.axis))
            continue;
        int scale_log2 = in_b.scale_log2 - in_a.scale_log2;
        if (!are_extents_related(scale_extent(&a->axes[in_a.axis], scale_log2),
                                 scale_extent(&b->axes[in_b.axis], -scale_log2)))
            continue;
        pairing.partner[in_a.axis] = (int8_t)in_b.axis;
        pairing.scale_log2[in_a.axis] = (int8_t)scale_log2;
        paired |= AXIS(in_b.axis);
    }
    return pairing;
}

static void combine_kernels(Compiler *c, const Kernel *a, const Kernel *b, const AxisPairing *pairing, Kernel *merged) {
    int8_t a_axis[MAX_RANK], b_axis[MAX_RANK];
    merged->axis_count = merged->stages.count = 0;
    for (int k = 0; k < a->axis_count; k++) {
        if (pairing->partner[k] == NO_AXIS)
            continue;
        a_axis[merged->axis_count] = (int8_t)k;
        b_axis[merged->axis_count] = pairing->partner[k];
        Size extent = size_max(scale_extent(&a->axes[k], pairing->scale_log2[k]),
                               scale_extent(&b->axes[pairing->partner[k]], -pairing->scale_log2[k]));
        const TileAxis *dominant_axis = a->cycles > b->cycles ? &a->axes[k] : &b->axes[pairing->partner[k]];
        merged->axes[merged->axis_count++] =
            (TileAxis){.extent = extent, .estimated_tile_size = dominant_axis->estimated_tile_size};
    }
    const FusedStage *left = a->stages.items, *right = b->stages.items;
    const FusedStage *left_end = left + a->stages.count, *right_end = right + b->stages.count;
    while (left < left_end || right < right_end) {
        bool is_from_a = right == right_end || (left < left_end && left->stage->id < right->stage->id);
        const FusedStage *fused = is_from_a ? left++ : right++;
        APPEND(c, merged->stages, (FusedStage){fused->stage, tiling_new_empty()});
        for (int k = 0; k < merged->axis_count; k++) {
            int old = is_from_a ? a_axis[k] : b_axis[k], a_scale_log2 = pairing->scale_log2[a_axis[k]];
            LAST(merged->stages).tiling.axis[k] = fused->tiling.axis[old];
            LAST(merged->stages).tiling.scale_log2[k] =
                (int8_t)(fused->tiling.scale_log2[old] + MAX(is_from_a ? a_scale_log2 : -a_scale_log2, 0));
        }
    }
}

// The stride at which `reader` must index the output of `writer` along axis `k`, or 0 if its tiles are the larger.
static int get_tile_stride(const FusedStage *writer, const FusedStage *reader, int k) {
    return tiling_get_scale(&writer->tiling, k) / tiling_get_scale(&reader->tiling, k);
}

// Finds the halo that `load` in `reader` needs of the output of `writer` along axis `k`. Returns false if unbounded.
static bool find_load_halo(const FusedStage *writer, const FusedStage *reader, const Expr *load, int k,
                           Halo *required_halo) {
    int d = stage_get_output_axis(writer->stage, writer->tiling.axis[k]);
    // A scatter to a diagonal indexes two axes of its base, and its readers assume that the first is the tiled one.
    bool is_rewritten = reader->stage->output == load->tensor || reader->stage->base == load->tensor;
    if (is_rewritten && stage_get_output_axis(reader->stage, reader->tiling.axis[k]) != d)
        return false;
    int stride = get_tile_stride(writer, reader, k);
    return d != NO_AXIS && stride && shape_equals(&load->tensor->shape, &writer->stage->output->shape) &&
           match_stencil_index(load->index[d], reader->stage, reader->tiling.axis[k], stride, required_halo);
}

// Widens the producer's halo to cover `load`. Tiles recompute a halo, so the tensor must be private to the kernel.
static bool extend_producer_halo(const Kernel *kernel, FusedStage *producer, const FusedStage *consumer,
                                 const Expr *load, int k) {
    Halo required_halo, *halo = &producer->tiling.halo[k];
    if (!find_load_halo(producer, consumer, load, k, &required_halo))
        return false;
    int stride = get_tile_stride(producer, consumer, k);
    halo->before = (int8_t)MAX(halo->before, stride * consumer->tiling.halo[k].before + required_halo.before);
    halo->after = (int8_t)MAX(halo->after, stride * consumer->tiling.halo[k].after + required_halo.after);
    if (halo_is_empty(*halo))
        return true;
    const Tensor *tensor = producer->stage->output;
    return is_enabled(size_pool_compiler(kernel->axes[k].extent->pool), "halos") &&
           MAX(halo->before, halo->after) <= MAX_HALO && tensor->writer->kind != STAGE_SCATTER &&
           kernel_owns_tensor(kernel, tensor);
}

// An output-partitioned scatter has few tiles, too few to bound the scratch of a superlinear tensor.
static bool partitions_superlinear(const Kernel *kernel, int k) {
    bool is_partitioned = false, has_superlinear = false;
    FOR_EACH (fused, kernel->stages) {
        is_partitioned |= fused.stage->partition.row_axis & AXIS(fused.tiling.axis[k]);
        has_superlinear |= fused.stage->output->is_superlinear;
    }
    return is_partitioned && has_superlinear;
}

// A tile of a scan waits for the tiles before it along `k`, so each must be a task of its own, and can't overlap
// another.
static bool breaks_tiled_scan(const Kernel *kernel, int k) {
    bool has_scan = false, has_conflict = false;
    FOR_EACH (fused, kernel->stages) {
        bool is_scan = fused.stage->spans_tiles && fused.stage->reduction_axes & AXIS(fused.tiling.axis[k]);
        has_scan |= is_scan;
        has_conflict |= is_scan ? !halo_is_empty(fused.tiling.halo[k]) : fused.stage->kind != STAGE_MAP;
    }
    return has_scan && has_conflict;
}

// Visits later stages first, so that a stage's halo is complete before it propagates to its producers.
static bool can_tile_along(Kernel *kernel, int k) {
    for (int m = kernel->stages.count - 1; m >= 0; m--) {
        const FusedStage *fused = &kernel->stages.items[m];
        bool can_scale = !kind_is_sequential(fused->stage->kind) && !fused->stage->output->storage;
        if (fused->tiling.scale_log2[k] > (can_scale ? MAX_SCALE_LOG2 : 0))
            return false;
        FOR_EACH (dependence, fused->stage->dependences) {
            FusedStage *other = (FusedStage *)kernel_find_stage(kernel, dependence.source);
            if (other && dependence.kind == DEPENDS_ON_VALUE &&
                !extend_producer_halo(kernel, other, fused, dependence.load, k))
                return false;
        }
    }
    FOR_EACH (fused, kernel->stages) {
        FOR_EACH (dependence, fused.stage->dependences) {
            const FusedStage *reader =
                dependence.kind == DEPENDS_ON_READ ? kernel_find_stage(kernel, dependence.source) : NULL;
            Halo required_halo;
            if (reader && reader->tiling.scale_log2[k] != fused.tiling.scale_log2[k])
                return false;
            if (reader && !(find_load_halo(&fused, reader, dependence.load, k, &required_halo) &&
                            halo_is_empty(required_halo) && halo_is_empty(reader->tiling.halo[k])))
                return false;
        }
    }
    return true;
}

bool merge_kernels(Compiler *c, const Kernel *a, const Kernel *b, const AxisPairing *pairing, Kernel *merged) {
    FOR_EACH (fused, b->stages)
        FOR_EACH (dependence, fused.stage->dependences)
            if (dependence.kind == DEPENDS_ON_HOST && dependence.source->kernel == a)
                return false;
    combine_kernels(c, a, b, pairing, merged);
    Axes kept = 0;
    for (int k = 0; k < merged->axis_count; k++)
        if (can_tile_along(merged, k) && !partitions_superlinear(merged, k) && !breaks_tiled_scan(merged, k))
            kept |= AXIS(k);
    kernel_keep_axes(merged, kept);
    return true;
}
