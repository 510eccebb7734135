// A run-time loop: its body is traced until the types of the slots that it changes reach a fixed point.
//
// The first trace finds slots that change. The next gives those the values of loop variables, which may lead to other
// slots or wider types. Each trace but the last is discarded.
#include "frontend/control/aliases.h"
#include "frontend/control/control.h"

enum { MAX_TRACES = 24 }; // each trace but the last finds something new, so chains of dependent slots need the most

typedef struct CarriedSlot {
    WriteSlot slot;
    ValueTree *initial, *type;
    // If not NULL, the initial value has another type, or there is none. The body gets this poison instead.
    const Poison *unreadable;
    bool is_growing_list; // and then a GrowingList stands for it
    // In the current trace
    const ValueTree *next;
    LIST(Traced) carried;
    ValueList leaves;
} CarriedSlot;

// A list that the body appends to. The entries carry its length and its last item, in case the body reads those.
typedef struct GrowingList {
    Sequence *list;
    Growth side;
    ValueList installed; // its items at the start of the current trace
    Entry summary[2];
    Appended appended;
} GrowingList;

typedef struct LoopTracer {
    Evaluator *evaluator;
    RuntimeLoop *loop;
    LIST(CarriedSlot *) slots;
    LIST(GrowingList *) lists;
    Map by_slot;
    TensorImpl *shared_source; // a source of each variable that may be the same tensor as another
    Body body;
    Node *next_condition;
    bool is_changed;
} LoopTracer;

static const char *const summary_functions[] = {"_count_items", "_get_last_item"};

static Join make_join(Evaluator *e, const CarriedSlot *carried) {
    return (Join){.name = describe_slot(e, carried->slot)};
}

// ---- The start of an iteration

static void install_slot(LoopTracer *tracer, CarriedSlot *carried) {
    Evaluator *e = tracer->evaluator;
    carried->carried.count = carried->leaves.count = 0;
    carried->next = NULL;
    if (carried->unreadable) {
        set_entry(e, carried->slot.entry, (Value){VALUE_POISON, .poison = carried->unreadable});
        return;
    }
    LeafList leaves = list_leaves(e, carried->type, NULL);
    FOR_EACH (leaf, leaves) {
        APPEND(e->compiler, carried->carried, create_carried(e, tracer->body.loop, leaf.type));
        APPEND(e->compiler, carried->leaves, create_leaf(e, leaf.type, LAST(carried->carried)));
        if (leaf.type->kind == TREE_TENSOR && carried->slot.kind != SLOT_STORAGE)
            set_merge_sources(e, LAST(carried->leaves).tensor, leaf.type->sources, tracer->shared_source);
    }
    write_slot(e, carried->slot, assemble_value(e, describe_slot(e, carried->slot), carried->type, carried->leaves));
}

static void install_list(Evaluator *e, GrowingList *growing) {
    Object *class = from_prelude(e, growing->side == GROWTH_BACK ? "_EarlierItems" : "_PrependedItems").object;
    Value segment = object_value(e, VALUE_INSTANCE, (Object){"list", .parent = class});
    table_set(e->compiler, &segment.object->attributes, "count", growing->summary[0].value);
    table_set(e->compiler, &segment.object->attributes, "last", growing->summary[1].value);
    insert_segment(e, growing->list, segment, growing->side);
    growing->installed = copy_values(e->compiler, growing->list->items);
}

// ---- The end of an iteration

static void trace_body(Evaluator *e, void *argument) {
    LoopTracer *tracer = argument;
    FOR_EACH (carried, tracer->slots)
        install_slot(tracer, carried);
    FOR_EACH (growing, tracer->lists)
        install_list(e, growing);

    Value condition = tracer->loop->run_body(e, tracer->loop->context, tracer->body.loop->region->index);
    tracer->next_condition = number_node(e, condition, DTYPE_BOOL);

    FOR_EACH (growing, tracer->lists) {
        growing->appended = capture_appended(e, growing->list, growing->installed, growing->side);
        for (int part = 0; part < COUNT_OF(growing->summary); part++)
            set_entry(e, &growing->summary[part], call_on_items(e, summary_functions[part], growing->list));
    }
    finish_body(e, &tracer->body);
    for (int i = 0; i < tracer->body.log->writes.count; i++) {
        LoggedWrite write = tracer->body.log->writes.items[i];
        int64_t key[] = {write.slot.kind, (intptr_t)write.slot.address};
        CarriedSlot *carried = MAP_GET(&tracer->by_slot, key);
        if (!carried && has_changed(write)) {
            carried = CLONE(e->compiler, ((CarriedSlot){write.slot, .is_growing_list = get_growth(write)}));
            MAP_PUT(e->compiler, &tracer->by_slot, key, carried);
            if (carried->is_growing_list)
                APPEND(e->compiler, tracer->lists,
                       CLONE(e->compiler, ((GrowingList){write.slot.list, .side = get_growth(write)})));
            else
                APPEND(e->compiler, tracer->slots, carried);
            tracer->is_changed = true;
        }
        if (carried && !carried->is_growing_list)
            carried->next = capture_slot(e, write.slot, tracer->body.log);
    }
}

static void start_summary(Evaluator *e, GrowingList *growing) {
    static const char *const names[] = {"the length of the list", "the last item of the list"};
    for (int part = 0; part < COUNT_OF(names); part++)
        if (!growing->summary[part].name)
            growing->summary[part] = (Entry){names[part], call_on_items(e, summary_functions[part], growing->list),
                                             .generation = e->generation};
}

static void add_sources(LoopTracer *tracer, Leaf leaf) {
    Evaluator *e = tracer->evaluator;
    TensorImplList bases = list_leaf_bases(e, leaf);
    FOR_EACH (base, bases)
        if (base->id < tracer->body.log->first_tensor_id)
            tracer->is_changed |= add_unique_tensor(e->compiler, &leaf.type->sources, base);
}

static void update_type(LoopTracer *tracer, CarriedSlot *carried) {
    Evaluator *e = tracer->evaluator;
    Join join = make_join(e, carried);
    if (!carried->initial) {
        carried->initial = capture_slot(e, carried->slot, NULL);
        carried->type = create_type(e, carried->initial);
    }
    if (carried->unreadable)
        return;
    tracer->is_changed |= join_tree(e, &join, carried->type, carried->next);
    hoist_type(e, &join, carried->type, tracer->body.loop);
    const char *error = find_conflict(carried->type);
    if (error && carried->slot.kind != SLOT_ENTRY)
        refuse(e, "%s", error);
    if (!error && carried->initial->kind == TREE_UNDEFINED && carried->slot.kind == SLOT_ENTRY)
        error = format(e->compiler,
                       "%s has no value in the first iteration of this run-time loop; assign it before the loop",
                       join.name);
    if (error) {
        carried->unreadable = create_poison(e, error).poison;
        tracer->is_changed = true;
    }
}

// ---- Variables that may be the same tensor

typedef struct TensorLeaf {
    ValueTree *type;
    TensorImpl *start;            // its tensor at the start of the iteration, or NULL in the first trace
    TensorImplList initial, next; // the bases that it may have
} TensorLeaf;
typedef LIST(TensorLeaf) TensorLeafList;

static TensorLeafList list_tensor_leaves(LoopTracer *tracer) {
    Evaluator *e = tracer->evaluator;
    TensorLeafList tensors = {0};
    FOR_EACH (carried, tracer->slots) {
        if (carried->unreadable || carried->slot.kind == SLOT_STORAGE)
            continue;
        LeafList initial = list_leaves(e, carried->type, carried->initial),
                 next = list_leaves(e, carried->type, carried->next);
        for (int i = 0; i < next.count; i++) {
            if (next.items[i].type->kind != TREE_TENSOR)
                continue;
            add_sources(tracer, initial.items[i]);
            add_sources(tracer, next.items[i]);
            bool has_start = carried->leaves.count == next.count && carried->leaves.items[i].kind == VALUE_TENSOR;
            APPEND(e->compiler, tensors,
                   (TensorLeaf){next.items[i].type, has_start ? carried->leaves.items[i].tensor : NULL,
                                list_leaf_bases(e, initial.items[i]), .next = list_leaf_bases(e, next.items[i])});
        }
    }
    return tensors;
}

// A tensor at the start of an iteration stands for itself, and not for its sources.
static TensorImplList list_direct_bases(TensorLeafList tensors, TensorImplList bases) {
    FOR_EACH (tensor, tensors)
        if (bases.count && bases.items[0] == tensor.start)
            bases.count = 1;
    return bases;
}

static void update_aliases(LoopTracer *tracer) {
    Evaluator *e = tracer->evaluator;
    TensorLeafList tensors = list_tensor_leaves(tracer);
    count_steps(e, (int64_t)tensors.count * tensors.count);
    FOR_EACH (a, tensors) {
        bool is_written = a.start && a.start->version;
        tracer->is_changed |= is_written && !a.type->is_written; // the next trace reads its sources after the write
        a.type->is_written |= is_written;
        TensorImplList direct = list_direct_bases(tensors, a.next);
        FOR_EACH (b, tensors) {
            if (a.type == b.type || !(lists_intersect(a.initial, b.initial) || lists_intersect(direct, b.next)))
                continue;
            tracer->is_changed |= add_unique_tensor(e->compiler, &a.type->sources, tracer->shared_source);
            tracer->is_changed |= add_unique_tensor(e->compiler, &b.type->sources, tracer->shared_source);
        }
    }
}

// A list holds the tensors themselves, so a later iteration's write would change its items.
static void check_list_items(LoopTracer *tracer, TensorImplList sources) {
    bool is_written = false;
    FOR_EACH (carried, tracer->slots)
        is_written |= carried->slot.kind == SLOT_STORAGE && contains_tensor(sources, carried->slot.tensor);
    TensorLeafList tensors = list_tensor_leaves(tracer);
    FOR_EACH (tensor, tensors)
        is_written |= tensor.type->is_written && lists_intersect(sources, tensor.next);
    if (is_written)
        refuse(tracer->evaluator,
               "this run-time loop appends a tensor to a list, and writes to it in place; append a clone()");
}

// ---- The loop's results

// A leaf of a slot's value after the loop.
typedef struct FinalLeaf {
    Leaf initial, next;
    int variable;
} FinalLeaf;

typedef struct FinalSlot {
    const CarriedSlot *carried;
    ValueTree *type;
    LIST(FinalLeaf) leaves;
    int flag_variable; // whether any iteration assigned an unreadable slot; or -1 if each does
} FinalSlot;

static FinalSlot add_variables(LoopTracer *tracer, const CarriedSlot *carried) {
    Evaluator *e = tracer->evaluator;
    FinalSlot final = {carried, carried->type, .flag_variable = -1};
    LeafList initial = list_leaves(e, carried->type, carried->initial),
             next = list_leaves(e, carried->type, carried->next);
    for (int i = 0; i < next.count; i++) {
        TracedVariable variable = {carried->carried.items[i], convert_leaf(e, initial.items[i]),
                                   convert_leaf_in_loop(e, tracer->body.loop, next.items[i])};
        APPEND(e->compiler, final.leaves,
               (FinalLeaf){initial.items[i], next.items[i], tape_add_variable(&e->tape, tracer->body.loop, variable)});
    }
    return final;
}

// A variable that keeps its value in the iterations where `is_assigned` is false.
static int add_conditional_variable(LoopTracer *tracer, Leaf leaf, Node *is_assigned) {
    Evaluator *e = tracer->evaluator;
    TapeLoop *loop = tracer->body.loop;
    TracedVariable variable = {create_carried(e, loop, leaf.type), convert_leaf(e, (Leaf){leaf.type, NULL}),
                               convert_leaf_in_loop(e, tracer->body.loop, leaf)};
    if (is_assigned) {
        bool was_recording = e->tape.is_recording;
        tape_enter_loop(&e->tape, loop);
        e->tape.is_recording = true;
        Node *mask = traced_broadcast(&e->tape, untraced(is_assigned), &variable.next.node->shape).node;
        variable.next = traced_select(&e->tape, mask, variable.next, variable.carried);
        e->tape.is_recording = was_recording;
        tape_leave_loop(&e->tape, loop);
    }
    return tape_add_variable(&e->tape, loop, variable);
}

// No iteration reads the slot, so only its last assignment matters.
static FinalSlot add_unreadable_variables(LoopTracer *tracer, const CarriedSlot *carried) {
    Evaluator *e = tracer->evaluator;
    const ValueTree *next = carried->next;
    Join join = make_join(e, carried);
    FinalSlot final = {carried, .flag_variable = -1};
    Node *is_assigned = NULL;
    if (next->kind == TREE_OPTIONAL) {
        is_assigned =
            convert_leaf_in_loop(e, tracer->body.loop, (Leaf){next->children.items[1], next->children.items[1]}).node;
        ValueTree *flag = capture_value(e, bool_value(true), NULL);
        final.flag_variable = add_conditional_variable(tracer, (Leaf){flag, flag}, is_assigned);
        next = next->children.items[0];
    }
    final.type = create_type(e, next);
    hoist_type(e, &join, final.type, tracer->body.loop);
    LeafList leaves = list_leaves(e, final.type, next);
    FOR_EACH (leaf, leaves)
        APPEND(e->compiler, final.leaves,
               (FinalLeaf){{leaf.type, NULL}, leaf, add_conditional_variable(tracer, leaf, is_assigned)});
    return final;
}

static Size replace_by_last_index(const Atom *atom, void *context) {
    const Region *region = context;
    return atom->size == region->index ? size_plus(region->trip_count, -1) : NULL;
}

// A number that depends only on the index stays a size, as the target of a `for` does. Otherwise ABSENT.
static Value find_last_size(const Region *region, Leaf next) {
    if (!next.tree || next.tree->value.kind != VALUE_SIZE || next.type->kind != TREE_NUMBER ||
        next.type->dtype != DTYPE_I64 || !region->trip_count || region_may_exit_early(region))
        return ABSENT;
    Size last = size_substitute(next.tree->value.size, replace_by_last_index, (void *)region);
    return size_depends_on(last, region) ? ABSENT : size_value(last);
}

static Value create_final_leaf(LoopTracer *tracer, const FinalSlot *final, FinalLeaf leaf, Value has_run) {
    Evaluator *e = tracer->evaluator;
    bool is_from_body = final->carried->unreadable ? final->flag_variable < 0 : is_true(has_run);
    Value value = is_from_body ? find_last_size(tracer->body.loop->region, leaf.next) : ABSENT;
    if (value.kind)
        return value;
    value = create_leaf(e, leaf.next.type, traced_final(&e->tape, tracer->body.loop, leaf.variable));
    if (value.kind != VALUE_TENSOR || final->carried->slot.kind == SLOT_STORAGE)
        return value;
    TensorImplList sources = list_leaf_bases(e, leaf.next), initial = list_leaf_bases(e, leaf.initial);
    for (int i = 0; !is_from_body && i < initial.count; i++)
        add_unique_tensor(e->compiler, &sources, initial.items[i]);
    if (contains_tensor(leaf.next.type->sources, tracer->shared_source))
        add_unique_tensor(e->compiler, &sources, tracer->shared_source);
    set_merge_sources(e, value.tensor, sources, final->carried->unreadable ? NULL : tracer->shared_source);
    return value;
}

static void commit_slot(LoopTracer *tracer, const FinalSlot *final, Value has_run) {
    Evaluator *e = tracer->evaluator;
    const char *name = describe_slot(e, final->carried->slot);
    ValueList leaves = {0};
    FOR_EACH (leaf, final->leaves)
        APPEND(e->compiler, leaves, create_final_leaf(tracer, final, leaf, has_run));
    Value value = assemble_value(e, name, final->type, leaves);
    if (final->flag_variable >= 0)
        has_run = number_from_node(traced_final(&e->tape, tracer->body.loop, final->flag_variable).node);
    if (final->carried->unreadable && final->type->kind != TREE_UNDEFINED && !find_conflict(final->type))
        value = create_optional(
            e, format(e->compiler, "%s has no value of this type: no iteration of the loop assigned it", name), value,
            has_run);
    write_slot(e, final->carried->slot, value);
}

static void close_loop(LoopTracer *tracer) {
    Evaluator *e = tracer->evaluator;
    TapeLoop *loop = tracer->body.loop;
    FOR_EACH (growing, tracer->lists)
        check_list_items(tracer, growing->appended.sources);
    LIST(FinalSlot) finals = {0};
    FOR_EACH (carried, tracer->slots)
        APPEND(e->compiler, finals, (carried->unreadable ? add_unreadable_variables : add_variables)(tracer, carried));

    Node *condition = number_node(e, tracer->loop->condition, DTYPE_BOOL);
    if (condition != tracer->next_condition) {
        Traced carried = traced_carried(&e->tape, loop, DTYPE_BOOL, &condition->shape, false);
        tape_add_variable(&e->tape, loop,
                          (TracedVariable){carried, untraced(condition), untraced(tracer->next_condition)});
        condition = carried.node;
    }
    Value has_run = tracer->loop->condition;
    if (tracer->loop->trip_count)
        has_run = condition_and(e, has_run, condition_nonnegative(e, size_plus(tracer->loop->trip_count, -1)));
    tape_close_loop(&e->tape, loop, condition, is_true(has_run) ? NULL : number_node(e, has_run, DTYPE_BOOL));

    FOR_EACH (final, finals)
        commit_slot(tracer, &final, has_run);
    FOR_EACH (growing, tracer->lists)
        commit_appended(e, growing->appended, loop);
}

// ---- The fixed point

static bool reads_peelable_slot(const LoopTracer *tracer) {
    FOR_EACH (carried, tracer->slots)
        if (carried->unreadable && carried->unreadable == tracer->evaluator->read_poison)
            return carried->initial->kind != TREE_TENSOR && carried->initial->kind != TREE_CONFLICT;
    return false;
}

static void trace_once(LoopTracer *tracer, bool is_first) {
    Evaluator *e = tracer->evaluator;
    tracer->is_changed = false;
    tracer->body = begin_body(e, graph_begin_loop(e->graph, tracer->loop->trip_count));
    Span span = e->frame->origin.span;
    Failure failure = catch_failure(e, trace_body, tracer);
    set_current_span(e, span);
    end_body(e, &tracer->body);
    if (failure.outcome != OUTCOME_OK) {
        tracer->loop->needs_peeling = is_first ? !e->read_poison : reads_peelable_slot(tracer);
        resume_failure(e, (Failure){failure.outcome, .diagnostic = failure.diagnostic}); // no handler may catch it
    }
    FOR_EACH (growing, tracer->lists)
        start_summary(e, growing);
    FOR_EACH (carried, tracer->slots)
        update_type(tracer, carried);
    update_aliases(tracer);
}

static void trace_loop(Evaluator *e, void *argument) {
    LoopTracer *tracer = argument;
    round_for_user(e);
    tracer->shared_source = expect_elements(e, bool_value(false));
    set_merge_sources(e, tracer->shared_source, (TensorImplList){0}, tracer->shared_source);
    trace_once(tracer, true);
    for (int trace_count = 1; tracer->is_changed; trace_count++) {
        graph_discard_region(tracer->body.loop->region);
        if (trace_count == MAX_TRACES)
            refuse(e, "the types of this run-time loop's variables keep changing after %d iterations", MAX_TRACES);
        trace_once(tracer, false);
    }
    close_loop(tracer);
}

Failure try_run_loop(Evaluator *e, RuntimeLoop *loop) {
    LoopTracer tracer = {e, .loop = loop};
    Failure failure = catch_failure(e, trace_loop, &tracer);
    if (failure.outcome != OUTCOME_OK && tracer.body.loop)
        graph_discard_region(tracer.body.loop->region);
    return failure;
}
