// The tensors that a variable of a run-time loop or branch may be.
#include "frontend/control/aliases.h"

struct MergeAliases {
    TensorImplList sources, targets; // both are transitive. The targets are the tensors that have this as a source
    const void *group;
    bool is_stale; // in PyTorch, `write` may have changed this tensor
    Span write;
};

bool contains_tensor(TensorImplList list, const TensorImpl *tensor) {
    FOR_EACH (item, list)
        if (item == tensor)
            return true;
    return false;
}

bool lists_intersect(TensorImplList a, TensorImplList b) {
    FOR_EACH (item, a)
        if (contains_tensor(b, item))
            return true;
    return false;
}

bool add_unique_tensor(Compiler *c, TensorImplList *list, TensorImpl *tensor) {
    bool is_new = !contains_tensor(*list, tensor);
    if (is_new)
        APPEND(c, *list, tensor);
    return is_new;
}

static MergeAliases *get_aliases(Evaluator *e, TensorImpl *base) {
    if (!base->merge_aliases)
        base->merge_aliases = NEW(e->compiler, MergeAliases);
    return base->merge_aliases;
}

TensorImplList list_possible_bases(Evaluator *e, const TensorImpl *tensor) {
    TensorImplList bases = {0};
    APPEND(e->compiler, bases, tensor->base);
    FOR_EACH (source, get_aliases(e, tensor->base)->sources)
        APPEND(e->compiler, bases, source);
    count_steps(e, bases.count);
    return bases;
}

void set_merge_sources(Evaluator *e, TensorImpl *merged, TensorImplList sources, const void *group) {
    get_aliases(e, merged)->group = group;
    FOR_EACH (source, sources) {
        APPEND(e->compiler, merged->merge_aliases->sources, source);
        APPEND(e->compiler, get_aliases(e, source)->targets, merged);
    }
}

static void mark_stale(Evaluator *e, TensorImpl *base) {
    MergeAliases *aliases = get_aliases(e, base);
    aliases->is_stale = true;
    aliases->write = origin_user_span(e->compiler->origin);
}

void record_merge_hazards(Evaluator *e, TensorImpl *base) {
    const MergeAliases *own = base->merge_aliases;
    if (!own)
        return;
    FOR_EACH (target, own->targets)
        mark_stale(e, target);
    FOR_EACH (source, own->sources) {
        const MergeAliases *aliases = get_aliases(e, source);
        mark_stale(e, source);
        count_steps(e, aliases->targets.count);
        FOR_EACH (target, aliases->targets)
            if (target != base &&
                (!own->group || get_aliases(e, target)->group != own->group || aliases->group == own->group))
                mark_stale(e, target);
    }
}

const char merge_hazard_error[] =
    "whether an in-place write changes another tensor that is used later depends on a run-time loop or branch, "
    "which assigns one of them to a variable; assign a clone(), or don't write in place";

bool has_merge_hazard(const TensorImpl *base) {
    return base->merge_aliases && base->merge_aliases->is_stale;
}

void check_merge_hazard(Evaluator *e, const TensorImpl *base) {
    if (has_merge_hazard(base))
        fail_at(e->compiler, base->merge_aliases->write.source ? base->merge_aliases->write : e->graph->span, "%s",
                merge_hazard_error);
}

static bool is_merged(const TensorImpl *tensor) {
    return tensor->merge_aliases && tensor->merge_aliases->sources.count;
}

void check_merged_identities(Evaluator *e, const TensorImpl *a, const TensorImpl *b) {
    if (a != b && (is_merged(a) || is_merged(b)) &&
        lists_intersect(list_possible_bases(e, a), list_possible_bases(e, b)))
        refuse(e, "whether these are the same tensor depends on a run-time loop or branch; keep a bool that tells");
}

void check_merged_gradient(Evaluator *e, const TensorImpl *tensor) {
    for (int i = 0; is_merged(tensor) && i < tensor->merge_aliases->sources.count; i++) {
        const TensorImpl *source = tensor->merge_aliases->sources.items[i];
        if (source->grad.kind == VALUE_TENSOR || (source->value.grad_fn && source->value.grad_fn->grad_owner))
            refuse(e, "which tensor's .grad this is depends on a run-time loop or branch; use the .grad of each");
    }
}
