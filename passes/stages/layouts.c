// Layout assignment across kernels. A convolution is fastest with its channels innermost, so the stages between
// convolutions, and their tensors, are permuted to match:
//
//     t1[n, c, y, x] = relu(t0[n, c, y, x])    becomes    t1[n, y, x, c] = relu(t0[n, y, x, c])
//
// The backend seeds sets of inner axes, which then propagate along loads in both directions. Arguments and results
// keep their layouts, so the stages next to them transpose.
#include "passes/stages/layouts.h"

enum { MIN_INNER_ELEMENTS = 8 }; // empirical: fewer channels would leave most lanes idle

typedef struct StageLayout {
    Axes inner_axes;       // of the domain, which move to its end; 0 until they are chosen
    bool has_fixed_domain; // its axes can't be renumbered, nor can those of the tensors that it loads
    bool has_fixed_output; // the axes of its output can't be reordered
    bool has_earlier_contraction, has_later_contraction; // among its transitive producers and consumers
    int order[MAX_RANK];                                 // the new domain's axis p is the old one's order[p]
    int output_order[MAX_RANK];
} StageLayout;

typedef struct LayoutAssigner {
    Program *program;
    StageLayout *layouts; // by stage id
} LayoutAssigner;

static StageLayout *get_writer_layout(const LayoutAssigner *assigner, const Expr *load) {
    return load->tensor->writer ? &assigner->layouts[load->tensor->writer->id] : NULL;
}

// ---- Constraints

static bool has_data_dependent_index(const Program *program, const Stage *stage) {
    ExprList exprs = expr_flatten(program->exprs, &stage->body, 1);
    FOR_EACH (expr, exprs)
        if (expr_has_data_dependent_index(expr))
            return true;
    return false;
}

static void find_constraints(const LayoutAssigner *assigner) {
    const Program *program = assigner->program;
    FOR_EACH (stage, program->stages) {
        StageLayout *layout = &assigner->layouts[stage->id];
        const Tensor *output = stage->output;
        layout->has_fixed_domain = kind_is_sequential(stage->kind) || output->writer != stage || output->storage ||
                                   has_data_dependent_index(program, stage);
        layout->has_fixed_output = layout->has_fixed_domain || output->escapes;
        FOR_EACH (load, stage->loads)
            if (layout->has_fixed_domain && load->tensor->writer)
                get_writer_layout(assigner, load)->has_fixed_output = true;
    }
    FOR_EACH (pending, program->host_ops)
        if (pending.message_program)
            FOR_EACH (input, pending.message_program->inputs)
                assigner->layouts[input->writer->id].has_fixed_output = true;
}

static bool is_contraction(const Stage *stage) {
    return stage->contraction.left && (stage->contraction.m_axes || stage->contraction.n_axes);
}

static void find_neighboring_contractions(const LayoutAssigner *assigner) {
    StageList stages = assigner->program->stages;
    FOR_EACH (stage, stages)
        FOR_EACH (load, stage->loads)
            if (load->tensor->writer)
                assigner->layouts[stage->id].has_earlier_contraction |=
                    is_contraction(load->tensor->writer) || get_writer_layout(assigner, load)->has_earlier_contraction;
    for (int id = stages.count - 1; id >= 0; id--)
        FOR_EACH (load, stages.items[id]->loads)
            if (load->tensor->writer)
                get_writer_layout(assigner, load)->has_later_contraction |=
                    is_contraction(stages.items[id]) || assigner->layouts[id].has_later_contraction;
}

static Axes get_stored_axes(const Stage *stage) {
    return shape_axes(&stage->domain) & ~stage->reduction_axes;
}

// Returns whether the stage, which must have no inner axes yet, can take `axes`.
static bool try_set_inner_axes(const LayoutAssigner *assigner, const Stage *stage, Axes axes) {
    StageLayout *layout = &assigner->layouts[stage->id];
    Axes moved = axes & get_stored_axes(stage);
    bool reorders_output = moved && (get_stored_axes(stage) & ~axes) > (moved & -moved);
    if (layout->inner_axes || layout->has_fixed_domain || (layout->has_fixed_output && reorders_output) ||
        shape_estimate_elements(&stage->domain, moved ? moved : axes) < MIN_INNER_ELEMENTS)
        return false;
    layout->inner_axes = axes;
    return true;
}

// ---- Seeds

// The reduction axes that slide over a longer parallel axis, as `dy` does in `image[y + dy]`.
static Axes find_sliding_axes(const Stage *stage) {
    Axes sliding = 0;
    FOR_EACH (load, stage->loads) {
        for (int d = 0; d < load->tensor->shape.rank; d++) {
            Axes reduced = load->index[d]->axes & stage->reduction_axes;
            Axes pixels = load->index[d]->axes & stage->contraction.n_axes;
            if (pixels &&
                shape_estimate_elements(&stage->domain, pixels) >= shape_estimate_elements(&stage->domain, reduced))
                sliding |= reduced;
        }
    }
    return sliding;
}

// Whether the stage is a 1 x 1 convolution: weights times an image, which has an axis for each of several pixel axes.
static bool is_pointwise_convolution(const LayoutAssigner *assigner, const Stage *stage) {
    const Contraction *contraction = &stage->contraction;
    FOR_EACH (load, stage->loads) {
        const Stage *writer = load->tensor->writer;
        if (!(load->axes & contraction->n_axes) && writer &&
            (is_contraction(writer) || get_writer_layout(assigner, load)->has_earlier_contraction))
            return false;
        for (int d = 0; d < load->tensor->shape.rank; d++)
            if (load->index[d]->axes & contraction->n_axes && __builtin_popcount(load->index[d]->axes) > 1)
                return false;
    }
    return __builtin_popcount(contraction->n_axes) >= 2 && __builtin_popcount(contraction->k_axes) == 1 &&
           contraction->m_axes;
}

// The channel axes of a convolution. 0 for any other stage, such as the gradient of the weights.
static Axes find_channel_axes(const LayoutAssigner *assigner, const Stage *stage) {
    const Contraction *contraction = &stage->contraction;
    Axes sliding = find_sliding_axes(stage);
    if (!contraction->n_axes || !(sliding || is_pointwise_convolution(assigner, stage)))
        return 0;
    return contraction->left->axes & ~sliding;
}

static void seed_inner_axes(const LayoutAssigner *assigner, LayoutSeeder choose_inner_axes) {
    FOR_EACH (stage, assigner->program->stages) {
        const StageLayout *layout = &assigner->layouts[stage->id];
        LayoutContext context = {find_channel_axes(assigner, stage), layout->has_earlier_contraction,
                                 layout->has_later_contraction};
        try_set_inner_axes(assigner, stage, choose_inner_axes(assigner->program, stage, context));
    }
}

// ---- Propagation. It stops at a contraction, which has its own preference, and doesn't reach a convolution's weights.

static bool propagate_to_reader(const LayoutAssigner *assigner, const Stage *reader, const Expr *load) {
    const Stage *writer = load->tensor->writer;
    Axes axes = 0;
    for (int d = 0; d < load->tensor->shape.rank; d++)
        axes |= writer->store[d]->axes & assigner->layouts[writer->id].inner_axes ? load->index[d]->axes : 0;
    return !reader->contraction.reuses_loads && try_set_inner_axes(assigner, reader, axes);
}

static bool propagate_to_writer(const LayoutAssigner *assigner, const Stage *reader, const Expr *load) {
    const Stage *writer = load->tensor->writer;
    Axes inner_axes = assigner->layouts[reader->id].inner_axes, axes = 0;
    for (int d = 0; d < load->tensor->shape.rank; d++)
        axes |= load->index[d]->axes && !(load->index[d]->axes & ~inner_axes) ? writer->store[d]->axes : 0;
    bool is_weight = reader->contraction.n_axes && !(load->axes & reader->contraction.n_axes);
    return !is_weight && !writer->contraction.reuses_loads && try_set_inner_axes(assigner, writer, axes);
}

static bool propagate_inner_axes(const LayoutAssigner *assigner) {
    StageList stages = assigner->program->stages;
    bool has_changed = false;
    FOR_EACH (stage, stages)
        FOR_EACH (load, stage->loads)
            if (load->tensor->writer && get_writer_layout(assigner, load)->inner_axes)
                has_changed |= propagate_to_reader(assigner, stage, load);
    for (int id = stages.count - 1; id >= 0; id--)
        FOR_EACH (load, stages.items[id]->loads)
            if (load->tensor->writer && assigner->layouts[id].inner_axes)
                has_changed |= propagate_to_writer(assigner, stages.items[id], load);
    return has_changed;
}

// ---- Permuting

static void compute_orders(const Stage *stage, StageLayout *layout) {
    Axes all = AXIS(stage->domain.rank) - 1, dropped = stage->kind == STAGE_REDUCE ? stage->reduction_axes : 0;
    Axes moved = layout->inner_axes, moved_stored = moved & ~dropped;
    if (layout->has_fixed_output) // the output's later axes have extent 1, and must stay last
        moved |= all & ~dropped & -(moved_stored & -moved_stored);
    int count = 0;
    FOR_EACH_BIT (p, all & ~moved)
        layout->order[count++] = (int)p;
    FOR_EACH_BIT (p, moved)
        layout->order[count++] = (int)p;
    for (int d = 0; d < MAX_RANK; d++)
        layout->output_order[d] = d;
    for (int p = 0, d = 0; p < count && layout->inner_axes; p++)
        if (!(dropped & AXIS(layout->order[p])))
            layout->output_order[d++] = __builtin_popcount(~dropped & (AXIS(layout->order[p]) - 1));
}

// Returns the stage's body with each load's indices in the new order of its tensor's axes.
static const Expr *permute_loads(const LayoutAssigner *assigner, const Stage *stage) {
    Program *program = assigner->program;
    Map replacements = {0};
    FOR_EACH (load, stage->loads) {
        const StageLayout *source = get_writer_layout(assigner, load);
        Size index[MAX_RANK];
        for (int d = 0; d < load->tensor->shape.rank; d++)
            index[d] = load->index[source ? source->output_order[d] : d];
        MAP_PUT(program->compiler, &replacements, load, expr_load(program->exprs, load->tensor, index, load->guard));
    }
    return expr_replace(stage->body, &replacements);
}

static void permute_output(Stage *stage, const StageLayout *layout, const Size *new_index) {
    Stage old = *stage;
    Shape shape = stage->output->shape;
    for (int d = 0; d < shape.rank; d++) {
        shape.sizes[d] = stage->output->shape.sizes[layout->output_order[d]];
        stage->store[d] = size_substitute_indices(old.store[layout->output_order[d]], new_index);
    }
    tensor_set_shape(stage->output, &shape);
}

static void permute_stage(const LayoutAssigner *assigner, Stage *stage) {
    Program *program = assigner->program;
    const StageLayout *layout = &assigner->layouts[stage->id];
    Stage old = *stage;
    Size new_index[MAX_RANK];
    stage->reduction_axes = 0;
    for (int p = 0; p < old.domain.rank; p++) {
        stage->domain.sizes[p] = old.domain.sizes[layout->order[p]];
        stage->reduction_axes |= old.reduction_axes & AXIS(layout->order[p]) ? AXIS(p) : 0;
        new_index[layout->order[p]] = size_index(p, stage->domain.sizes[p]);
    }
    permute_output(stage, layout, new_index);
    stage->body = expr_substitute_indices(permute_loads(assigner, stage), new_index);
    stage_analyze(program, stage);
}

static bool needs_permuting(const LayoutAssigner *assigner, const Stage *stage) {
    bool is_affected = assigner->layouts[stage->id].inner_axes;
    FOR_EACH (load, stage->loads)
        is_affected |= load->tensor->writer && get_writer_layout(assigner, load)->inner_axes;
    return is_affected && !assigner->layouts[stage->id].has_fixed_domain;
}

bool assign_layouts(Program *program, LayoutSeeder choose_inner_axes) {
    LayoutAssigner assigner = {program, NEW_ARRAY(program->compiler, StageLayout, program->stages.count)};
    find_constraints(&assigner);
    find_neighboring_contractions(&assigner);
    seed_inner_axes(&assigner, choose_inner_axes);
    while (propagate_inner_axes(&assigner))
        continue;
    bool has_inner_axes = false;
    FOR_EACH (stage, program->stages) {
        compute_orders(stage, &assigner.layouts[stage->id]);
        has_inner_axes |= assigner.layouts[stage->id].inner_axes != 0;
        if (needs_permuting(&assigner, stage))
            permute_stage(&assigner, stage);
    }
    return has_inner_axes;
}
