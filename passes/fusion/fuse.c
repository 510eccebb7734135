// Greedy kernel fusion. Each stage starts as its own kernel. Two kernels that access the same tensor are merged,
// largest tensor first, if that is legal and the cost model estimates a gain.
#include "passes/analysis/kernel_class.h"
#include "passes/fusion/merge.h"
#include "passes/passes.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MAX_ROUNDS = 4,         // bounds compile time, as do the next three and the backend's `max_fused_stages`
    MAX_KERNEL_COST = 2500, // in issue slots
    MAX_STACKED_SCALARS = 96,
    MAX_RETRIED_EDGES = 512,
    SIBLING_WINDOW = 3,       // empirical: the number of earlier readers of a tensor to pair each reader with
    MIN_SIBLING_BYTES = 4096, // empirical: sharing the loads of a smaller tensor gains too little
};

// Empirical. A fused kernel may cost this fraction more than the separate ones, since the model underestimates traffic
// between cores. It underestimates poor tiles for contractions, so fusing two must save this fraction of the cheaper.
static const double FUSION_COST_TOLERANCE = 0.04;
static const double REUSE_EDGE_WEIGHT = 0.4; // empirical: a shared access, relative to a producer-consumer edge
static const char CYCLE_REASON[] = "another kernel has to run between them";

typedef struct FusionCandidate {
    FusionEdge edge;
    double bytes;
    int position;
} FusionCandidate;

typedef struct Fuser {
    Program *program;
    Compiler *compiler;
    LIST(FusionCandidate) candidates;
    Kernel **order; // by kernel id, with gaps; every kernel is after those that it depends on
    int *visited;   // by kernel id: the last `visit_epoch` that reached it
    int visit_epoch;
    Stage **critical_path;                 // the longest chain of dependent stages
    int *first_descendant, *last_ancestor; // by stage id: indices in `critical_path`
    KernelList worklist;
    LIST(const FusionEdge *) blocked_edges; // those that failed with CYCLE_REASON in this round
    Kernel merged;                          // the result of the current attempt
    Map failure_reasons;                    // by FusionAttempt
} Fuser;

typedef struct FusionAttempt {
    const Kernel *a, *b;
    AxisPairing pairing;
} FusionAttempt;

// ---- Candidates

// An access to a tensor that is written in place may cover very little of it.
static double estimate_shared_bytes(const FusionEdge *edge) {
    const Tensor *tensor = edge->tensor;
    if (!tensor->storage)
        return tensor_estimate_bytes(tensor);
    double first = shape_estimate_elements(&edge->first->domain, access_get_axes(tensor, edge->first_index));
    double second = shape_estimate_elements(&edge->second->domain, access_get_axes(tensor, edge->second_index));
    return MIN(MIN(first, second) * dtype_bytes(tensor->dtype), tensor_estimate_bytes(tensor));
}

static void add_candidate(Fuser *fuser, FusionEdge edge, double weight) {
    FusionCandidate candidate = {edge, weight * estimate_shared_bytes(&edge), fuser->candidates.count};
    APPEND(fuser->compiler, fuser->candidates, candidate);
}

static const Expr *find_load(const Stage *stage, const Tensor *tensor) {
    FOR_EACH (load, stage->loads)
        if (load->tensor == tensor)
            return load;
    return NULL;
}

static void add_sibling_candidates(Fuser *fuser, const Tensor *tensor) {
    for (int i = 1; i < tensor->readers.count && tensor_estimate_bytes(tensor) >= MIN_SIBLING_BYTES; i++) {
        for (int j = MAX(i - SIBLING_WINDOW, 0); j < i; j++) {
            Stage *first = tensor->readers.items[j], *second = tensor->readers.items[i];
            FusionEdge edge = {first, second, tensor, find_load(first, tensor)->index,
                               find_load(second, tensor)->index};
            add_candidate(fuser, edge, REUSE_EDGE_WEIGHT);
        }
    }
}

static int compare_candidates(const void *left, const void *right) {
    const FusionCandidate *a = left, *b = right;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? 1 : -1) : a->position - b->position;
}

static void find_candidates(Fuser *fuser) {
    FOR_EACH (stage, fuser->program->stages) {
        FOR_EACH (dependence, stage->dependences) {
            Stage *on = dependence.source;
            if (dependence.kind == DEPENDS_ON_VALUE)
                add_candidate(fuser, (FusionEdge){on, stage, on->output, on->store, dependence.load->index}, 1);
            else if (dependence.kind == DEPENDS_ON_READ &&
                     shape_equals(&dependence.load->tensor->shape, &stage->output->shape))
                add_candidate(fuser, (FusionEdge){on, stage, stage->output, dependence.load->index, stage->store},
                              REUSE_EDGE_WEIGHT);
        }
    }
    FOR_EACH (tensor, fuser->program->tensors)
        if (is_enabled(fuser->compiler, "fuse-siblings"))
            add_sibling_candidates(fuser, tensor);
    if (fuser->candidates.count > 0)
        qsort(fuser->candidates.items, fuser->candidates.count, sizeof(FusionCandidate), compare_candidates);
}

// ---- Keeping the kernels in order

// An index for reachability queries. A deep model's critical path runs through each layer, so it shows in constant time
// that a forward stage can't be fused with the backward stage that reads its output.
static void index_critical_path(Fuser *fuser) {
    StageList stages = fuser->program->stages;
    int *depths = NEW_ARRAY(fuser->compiler, int, stages.count), max_depth = 0;
    int *first = fuser->first_descendant = NEW_ARRAY(fuser->compiler, int, stages.count);
    int *last = fuser->last_ancestor = NEW_ARRAY(fuser->compiler, int, stages.count);
    FOR_EACH (stage, stages) {
        FOR_EACH (dependence, stage->dependences)
            depths[stage->id] = MAX(depths[stage->id], depths[dependence.source->id] + 1);
        max_depth = MAX(max_depth, depths[stage->id]);
        first[stage->id] = INT_MAX;
    }
    fuser->critical_path = (Stage **)NEW_ARRAY(fuser->compiler, Stage *, max_depth + 1);
    for (int id = stages.count - 1, depth = max_depth; id >= 0; id--) {
        if (depths[id] == depth && (depth == max_depth || first[id] == depth + 1)) {
            fuser->critical_path[depth] = stages.items[id];
            first[id] = last[id] = depth--;
        }
        FOR_EACH (dependence, stages.items[id]->dependences)
            first[dependence.source->id] = MIN(first[dependence.source->id], first[id]);
    }
    FOR_EACH (stage, stages)
        FOR_EACH (dependence, stage->dependences)
            last[stage->id] = MAX(last[stage->id], last[dependence.source->id]);
}

// Whether a stage of a third kernel is on the critical path between the edge's stages.
static bool spans_critical_path(const Fuser *fuser, const FusionEdge *edge) {
    for (int i = MAX(fuser->first_descendant[edge->first->id], 1); i <= fuser->last_ancestor[edge->second->id]; i++)
        if (fuser->critical_path[i]->kernel != edge->first->kernel &&
            fuser->critical_path[i]->kernel != edge->second->kernel)
            return true;
    return false;
}

// Marks the kernels after `a` that `b` depends on. Returns false if one depends on `a`: fusion would create a cycle.
static bool mark_prerequisites(Fuser *fuser, const Kernel *a, Kernel *b) {
    fuser->visit_epoch++;
    fuser->worklist.count = 0;
    APPEND(fuser->compiler, fuser->worklist, b);
    while (fuser->worklist.count > 0) {
        const Kernel *kernel = fuser->worklist.items[--fuser->worklist.count];
        for (int m = 0; m < kernel->stages.count; m++) {
            FOR_EACH (dependence, kernel->stages.items[m].stage->dependences) {
                Kernel *earlier = dependence.source->kernel;
                if (earlier == a && kernel != b)
                    return false;
                if (earlier->id <= a->id || earlier == b || fuser->visited[earlier->id] == fuser->visit_epoch)
                    continue;
                fuser->visited[earlier->id] = fuser->visit_epoch;
                APPEND(fuser->compiler, fuser->worklist, earlier);
            }
        }
    }
    return true;
}

static bool is_scalar_kernel(const Kernel *kernel) {
    FOR_EACH (fused, kernel->stages)
        if (shape_axes(&fused.stage->domain))
            return false;
    return true;
}

// Whether `kernel` depends on `a`, or on a kernel after `a` that is not marked.
static bool depends_on_unmarked(const Fuser *fuser, const Kernel *kernel, const Kernel *a) {
    FOR_EACH (fused, kernel->stages) {
        FOR_EACH (dependence, fused.stage->dependences) {
            const Kernel *earlier = dependence.source->kernel;
            if (earlier != kernel && earlier->id >= a->id && fuser->visited[earlier->id] != fuser->visit_epoch)
                return true;
        }
    }
    return false;
}

// Also marks each kernel between `a` and `b` that doesn't depend on `a`, so that `a` sinks to `b` and they keep their
// order. Scalars are computed first, so hoisting the prerequisites of `b` instead would move a whole backward pass
// ahead of its weight updates.
static void mark_independent_kernels(Fuser *fuser, const Kernel *a, const Kernel *b) {
    for (int id = a->id + 1; id < b->id; id++)
        if (fuser->order[id] && fuser->visited[id] != fuser->visit_epoch &&
            !depends_on_unmarked(fuser, fuser->order[id], a))
            fuser->visited[id] = fuser->visit_epoch;
}

// Reorders the kernels from `a` to `b`: those that are marked, then `merged`, then the rest.
static void replace_pair(Fuser *fuser, const Kernel *a, const Kernel *b, Kernel *merged) {
    KernelList *rest = &fuser->worklist;
    rest->count = 0;
    APPEND(fuser->compiler, *rest, merged);
    int next = a->id, end = b->id;
    for (int id = next + 1; id < end; id++) {
        Kernel *kernel = fuser->order[id];
        if (kernel && fuser->visited[id] == fuser->visit_epoch) {
            kernel->id = next;
            fuser->order[next++] = kernel;
        } else if (kernel) {
            APPEND(fuser->compiler, *rest, kernel);
        }
    }
    FOR_EACH (kernel, *rest) {
        kernel->id = next;
        fuser->order[next++] = kernel;
    }
    while (next <= end)
        fuser->order[next++] = NULL;
    FOR_EACH (fused, merged->stages)
        fused.stage->kernel = merged;
}

// ---- Merging

static bool is_too_large(const Backend *backend, const Kernel *a, const Kernel *b) {
    int cost = 0;
    FOR_EACH (fused, a->stages)
        cost += fused.stage->cost;
    FOR_EACH (fused, b->stages)
        cost += fused.stage->cost;
    return cost > MAX_KERNEL_COST || a->stages.count + b->stages.count > backend->max_fused_stages;
}

// Returns why the two kernels should not be fused, or NULL with the fused kernel in `fuser->merged`.
static const char *get_fusion_failure_reason(Fuser *fuser, const FusionAttempt *attempt) {
    Kernel *merged = &fuser->merged;
    if (!merge_kernels(fuser->compiler, attempt->a, attempt->b, &attempt->pairing, merged))
        return "the host has to check its result, or read a size from it, first";
    estimate_kernel(fuser->program, merged);
    double separate_cycles = attempt->a->cycles + attempt->b->cycles;
    bool has_two_contractions = kernel_has_contraction(attempt->a) && kernel_has_contraction(attempt->b);
    double tolerance =
        FUSION_COST_TOLERANCE * (has_two_contractions ? -MIN(attempt->a->cycles, attempt->b->cycles) : separate_cycles);
    if (merged->cycles <= separate_cycles + tolerance) {
        merged->cycles = MIN(merged->cycles, separate_cycles); // so that tolerances don't accumulate
        return NULL;
    }
    return merged->axis_count == 0 ? "each tile needs more than one tile of its result"
                                   : "tiles that suit both would be slower than two passes";
}

static const char *try_to_merge(Fuser *fuser, const FusionEdge *edge) {
    if (edge->first->kind == STAGE_LOOP || edge->second->kind == STAGE_LOOP)
        return "a loop has its own kernels";
    if (spans_critical_path(fuser, edge))
        return CYCLE_REASON;
    Kernel *first = edge->first->kernel, *second = edge->second->kernel;
    Kernel *a = first->id < second->id ? first : second, *b = a == first ? second : first;
    // A stack of many scalars, such as a model's gradient norms, would be estimated once for each of them.
    if (is_too_large(fuser->program->backend, a, b) ||
        (edge->second->loads.count > MAX_STACKED_SCALARS && !shape_axes(&edge->tensor->shape)))
        return "together they would be too large";
    const Program *program = fuser->program;
    bool pairs_strides = program->has_channels_last && !program->parent && is_enabled(fuser->compiler, "fuse-strides");
    FusionAttempt attempt = {a, b, pair_axes(a, b, edge, pairs_strides)};
    const char *reason = MAP_GET(&fuser->failure_reasons, attempt);
    if (reason)
        return reason;
    if (!mark_prerequisites(fuser, a, b))
        return CYCLE_REASON;
    reason = get_fusion_failure_reason(fuser, &attempt);
    if (reason) {
        MAP_PUT(fuser->compiler, &fuser->failure_reasons, attempt, reason);
        return reason;
    }
    if (is_scalar_kernel(a) && is_enabled(fuser->compiler, "sink-scalars"))
        mark_independent_kernels(fuser, a, b);
    replace_pair(fuser, a, b, CLONE(fuser->compiler, fuser->merged));
    fuser->merged.stages = a->stages; // reuses the list of `a`, which is now unreferenced
    return NULL;
}

static void record_failure(Fuser *fuser, const FusionEdge *edge, const char *reason) {
    Kernel *kernel = edge->second->kernel;
    FOR_EACH (failure, kernel->fusion_failures)
        if (failure.producer->kernel == edge->first->kernel)
            return;
    APPEND(fuser->compiler, kernel->fusion_failures, (FusionFailure){edge->first, reason});
}

// Retries the blocked edges of the kernel of `merged`, before edges of smaller tensors fuse their kernels with others.
static void retry_blocked_edges(Fuser *fuser, const Stage *merged) {
    for (int i = MAX(fuser->blocked_edges.count - MAX_RETRIED_EDGES, 0); i < fuser->blocked_edges.count; i++) {
        const FusionEdge *edge = fuser->blocked_edges.items[i];
        bool is_affected = (edge->first->kernel == merged->kernel) != (edge->second->kernel == merged->kernel);
        if (is_affected && !try_to_merge(fuser, edge))
            i = MAX(fuser->blocked_edges.count - MAX_RETRIED_EDGES, 0) - 1;
    }
}

static bool run_fusion_round(Fuser *fuser) {
    bool changed = false;
    fuser->blocked_edges.count = 0;
    FOR_EACH (stage, fuser->program->stages)
        stage->kernel->fusion_failures.count = 0;
    for (int i = 0; i < fuser->candidates.count; i++) {
        const FusionEdge *edge = &fuser->candidates.items[i].edge;
        if (edge->first->kernel == edge->second->kernel)
            continue;
        const char *reason = try_to_merge(fuser, edge);
        bool is_producer_edge = edge->first->output == edge->tensor;
        changed |= !reason;
        if (!reason)
            retry_blocked_edges(fuser, edge->first);
        else if (is_producer_edge)
            record_failure(fuser, edge, reason);
        if (reason == CYCLE_REASON && is_producer_edge)
            APPEND(fuser->compiler, fuser->blocked_edges, edge);
    }
    return changed;
}

void fuse_kernels(Program *program) {
    Compiler *c = program->compiler;
    int count = program->stages.count;
    Fuser fuser = {.program = program, .compiler = c};
    fuser.order = NEW_ARRAY(c, Kernel *, count);
    fuser.visited = NEW_ARRAY(c, int, count);
    FOR_EACH (stage, program->stages) {
        Kernel *kernel = kernel_new(program, stage);
        kernel->id = stage->id;
        fuser.order[kernel->id] = kernel;
        if (stage->kind != STAGE_LOOP)
            estimate_kernel(program, kernel);
    }
    find_candidates(&fuser);
    index_critical_path(&fuser);
    for (int round = 0; round < MAX_ROUNDS && is_enabled(c, "fuse") && run_fusion_round(&fuser); round++)
        continue;

    program->kernels.count = 0;
    for (int id = 0; id < count; id++) {
        if (fuser.order[id]) {
            fuser.order[id]->id = program->kernels.count;
            APPEND(c, program->kernels, fuser.order[id]);
        }
    }
}
