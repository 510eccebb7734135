// The intrinsics under modules/torch.func: batching of traced values and of their gradients.
#include "frontend/trace/vmap.h"

#include "frontend/autodiff/backward.h"
#include "frontend/autodiff/loop.h"
#include "ir/batch.h"

// One call of a vmapped function.
typedef struct Batch {
    Evaluator *evaluator;
    Batcher *batcher;
    Size index, extent;
    Value randomness;
    int first_order;                      // older tape entries are invariant
    bool is_active;                       // its function or its backward pass is being traced
    struct BackwardTrace *backward_trace; // the latest; valid only while it is active
    struct Batch *outer;
} Batch;

static bool is_varying(const Batch *batch, const Node *node) {
    return node && batcher_is_varying(batch->batcher, node);
}

void check_not_escaped(Evaluator *e, const TensorImpl *tensor) {
    for (const Batch *batch = tensor->base->batch; batch && !batch->is_active; batch = batch->outer)
        if (is_varying(batch, tensor->value.node))
            refuse(e, "this %s belongs to one example of a vmap that has returned; return it from the function",
                   type_string(e->compiler, tensor->dtype, tensor_shape(tensor)));
}

void check_batched_write(Evaluator *e, const TensorImpl *base) {
    for (const Batch *batch = e->batch; batch && batch != base->batch; batch = batch->outer)
        if (is_varying(batch, base->value.node))
            refuse(e,
                   "vmap cannot write per-example values to this %s, which all examples share; pass it as a "
                   "batched argument, or return the values",
                   type_string(e->compiler, base->dtype, tensor_shape(base)));
}

// A value of one example, to be stacked or summed over the batch.
typedef struct BatchOutput {
    Traced value; // a NULL node stands for none
    bool is_summed;
} BatchOutput;
typedef LIST(BatchOutput) BatchOutputList;

// Runs `trace`, which appends to `outputs`, with `batch` active. Its effects are batched even if it fails, because a
// `try` or a prefix (frontend/prefix.c) keeps them.
static void trace_example(Batch *batch, void (*trace)(Evaluator *e, void *argument), void *argument,
                          const BatchOutputList *outputs) {
    Evaluator *e = batch->evaluator;
    batcher_begin_trace(batch->batcher);
    batch->outer = e->batch;
    batch->is_active = true;
    e->batch = batch;
    Failure failure = catch_failure(e, trace, argument);
    e->batch = batch->outer;
    batch->is_active = false;
    NodeList results = {0};
    FOR_EACH (output, *outputs)
        if (output.value.node)
            APPEND(e->compiler, results, output.value.node);
    if (failure.outcome == OUTCOME_OK || failure.exception.kind || e->graph->is_prefix)
        batcher_end_trace(batch->batcher, results);
    if (failure.outcome != OUTCOME_OK)
        resume_failure(e, failure);
}

// ---- Gradients

// The tape entry of a whole batch.
typedef struct BatchedCall {
    Batch *batch;
    TapeEntry *entry;
    BatchOutputList outputs;
    Map varying_entries;    // see find_varying_entries()
    TapeEntryList boundary; // by operand: an entry for `x[t]`, or an invariant one
} BatchedCall;

// One backward pass through a BatchedCall.
typedef struct BackwardTrace {
    BatchedCall *call;
    TapeLoop *loop;          // the one in which it runs
    const Traced *gradients; // by output
    BatchOutputList operand_gradients;
    Map imported_entries; // by the order of the original
} BackwardTrace;

static bool selects_example(const Batch *batch, const TapeEntry *entry) {
    return entry->kind == TAPE_VIEW && entry->view->forward.rank > 0 && entry->view->forward.index[0] == batch->index;
}

// Returns a set, by order, of the entries whose gradient rules must be traced for each example.
static Map find_varying_entries(const Batch *batch, TapeEntryList ancestors) {
    Compiler *c = batch->evaluator->compiler;
    Map varying = {0};
    FOR_EACH (entry, ancestors) // a call can vary through a captured tensor or a random draw
        if (entry->kind == TAPE_RESULT && is_varying(batch, entry->result))
            MAP_PUT(c, &varying, entry->operands[0].grad_fn->order, entry);
    FOR_EACH (entry, ancestors) {
        bool varies = selects_example(batch, entry) || is_varying(batch, entry->result);
        for (int i = 0; !varies && i < entry->operand_count; i++) {
            Traced operand = entry->operands[i];
            varies = is_varying(batch, operand.node) || (operand.grad_fn && MAP_GET(&varying, operand.grad_fn->order));
        }
        if (varies)
            MAP_PUT(c, &varying, entry->order, entry);
    }
    return varying;
}

// The entries at which gradients leave the batch, on the way back from `roots`.
static TapeEntryList find_boundary(const BatchedCall *call, TapeEntryList roots) {
    Evaluator *e = call->batch->evaluator;
    Map visited = {0};
    TapeEntryList boundary = {0};
    while (roots.count) {
        TapeEntry *entry = roots.items[--roots.count];
        if (!entry || MAP_GET(&visited, entry->order))
            continue;
        MAP_PUT(e->compiler, &visited, entry->order, entry);
        if (selects_example(call->batch, entry) || !MAP_GET(&call->varying_entries, entry->order))
            APPEND(e->compiler, boundary, entry);
        else
            for (int i = 0; i < entry->operand_count; i++)
                APPEND(e->compiler, roots, entry->operands[i].grad_fn);
    }
    return boundary;
}

static Traced select_example(const Batch *batch, Traced batched) {
    View example = view_select(&batched.node->shape, 0, batch->index);
    return traced_view(&batch->evaluator->tape, batched, CLONE(batch->evaluator->compiler, example));
}

static void set_current_loop(Tape *tape, TapeLoop *loop) {
    tape->loop = loop;
    tape->graph->region = loop ? loop->region : NULL;
}

// Makes `entry` an output of the call, and returns the entry that selects its example in the backward pass.
static TapeEntry *import_as_output(BackwardTrace *trace, TapeEntry *entry) {
    BatchedCall *call = trace->call;
    Evaluator *e = call->batch->evaluator;
    TapeLoop *current = e->tape.loop;
    bool was_recording = e->tape.is_recording;
    e->tape.is_recording = true;
    set_current_loop(&e->tape, entry->loop);
    APPEND(e->compiler, call->outputs, (BatchOutput){{entry->result, entry}, false});
    Node *node = batch_node(call->batch->batcher, entry->result);
    Traced batched = traced_result(&e->tape, call->entry, call->entry->result_count++, node);
    set_current_loop(&e->tape, trace->loop);
    TapeEntry *imported = select_example(call->batch, batched).grad_fn;
    set_current_loop(&e->tape, current);
    e->tape.is_recording = was_recording;
    MAP_PUT(e->compiler, &trace->imported_entries, entry->order, imported);
    return imported;
}

// The backward pass of a vmap inside a run-time loop runs in a mirror of that loop. If it is recorded, the loop must
// pass it whole batches, since the loop's own gradient is traced outside the vmap.
static TapeEntry *import_example_entry(void *context, TapeEntry *entry) {
    const Evaluator *e = context;
    for (const Batch *batch = e->batch; batch; batch = batch->outer) {
        BackwardTrace *trace = batch->backward_trace;
        if (!trace || entry->loop != trace->call->entry->loop ||
            !(is_varying(batch, entry->result) || MAP_GET(&trace->call->varying_entries, entry->order)))
            continue;
        TapeEntry *imported = MAP_GET(&trace->imported_entries, entry->order);
        return imported ? imported : import_as_output(trace, entry);
    }
    return NULL;
}

static void trace_backward(Evaluator *e, void *argument) {
    BackwardTrace *trace = argument;
    const BatchedCall *call = trace->call;
    GradientList seeds = {0};
    for (int i = 0, count = call->outputs.count; i < count; i++) {
        BatchOutput output = call->outputs.items[i];
        if (!output.value.grad_fn || !trace->gradients[i].node)
            continue;
        Traced seed = output.is_summed ? trace->gradients[i] : select_example(call->batch, trace->gradients[i]);
        seed = traced_cast(&e->tape, seed, output.value.grad_fn->result->dtype);
        APPEND(e->compiler, seeds, (Gradient){output.value.grad_fn, seed, .storage_id = seeds.count});
    }
    const Traced *gradients = backpropagate_to_boundary(&e->tape, seeds, call->boundary);
    for (int i = 0; i < call->boundary.count; i++)
        APPEND(e->compiler, trace->operand_gradients,
               (BatchOutput){gradients[i], !selects_example(call->batch, call->boundary.items[i])});
}

static void batch_outputs(Batch *batch, BatchOutputList outputs, Traced *results);

static void differentiate_batch(void *context, const TapeEntry *entry, const Traced *of_results, Traced *of_operands) {
    BatchedCall *call = context;
    Evaluator *e = call->batch->evaluator;
    VERIFY(e->compiler, entry == call->entry);
    BackwardTrace trace = {call, e->tape.loop, .gradients = of_results};
    call->batch->backward_trace = &trace;
    e->tape.import_hook = import_example_entry;
    e->tape.import_context = e;
    trace_example(call->batch, trace_backward, &trace, &trace.operand_gradients);
    batch_outputs(call->batch, trace.operand_gradients, of_operands);
}

// Returns the tape entry of the whole batch, or NULL if no gradient flows through it.
static TapeEntry *record_batch(Batch *batch, BatchOutputList outputs) {
    Evaluator *e = batch->evaluator;
    TapeEntryList roots = {0};
    FOR_EACH (output, outputs)
        APPEND(e->compiler, roots, output.value.grad_fn);
    BatchedCall *call = NEW(e->compiler, BatchedCall);
    *call = (BatchedCall){batch, .outputs = outputs};
    call->varying_entries = find_varying_entries(batch, find_tape_ancestors(&e->tape, roots, batch->first_order));
    call->boundary = find_boundary(call, roots);
    LIST(Traced) operands = {0};
    FOR_EACH (entry, call->boundary)
        APPEND(e->compiler, operands,
               selects_example(batch, entry) ? entry->operands[0] : (Traced){entry->result, entry});
    return call->entry = tape_call(&e->tape, operands.items, operands.count, outputs.count, differentiate_batch, call);
}

static void batch_outputs(Batch *batch, BatchOutputList outputs, Traced *results) {
    TapeEntry *entry = record_batch(batch, outputs);
    for (int i = 0; i < outputs.count; i++) {
        if (!outputs.items[i].value.node)
            continue;
        Node *node = outputs.items[i].value.node;
        node = outputs.items[i].is_summed ? batch_sum(batch->batcher, node) : batch_node(batch->batcher, node);
        results[i] = traced_result(&batch->evaluator->tape, outputs.items[i].value.grad_fn ? entry : NULL, i, node);
    }
}

// ---- Intrinsics

typedef struct ForwardTrace {
    Value function;
    ValueList tensors;
    BatchOutputList outputs;
} ForwardTrace;

static void trace_forward(Evaluator *e, void *argument) {
    ForwardTrace *trace = argument;
    trace->tensors = iterate(e, CALL(e, trace->function, size_value(e->batch->index)));
    FOR_EACH (tensor, trace->tensors)
        APPEND(e->compiler, trace->outputs, (BatchOutput){tensor_read(e, expect_tensor(e, tensor)), false});
}

// Takes a function of the example's index that returns a list of tensors, the number of examples, and vmap's
// `randomness`. Returns those tensors with a leading batch axis. The index may be used only in `_pick(x, 0, index)`.
BUILTIN(vmap) {
    Size extent = expect_size(e, arguments[1], "a batch size");
    Symbol symbol = {.name = "example", .max = MAX(size_interval(extent).max - 1, 1)};
    symbol.upper = size_is_constant(extent) ? NULL : size_plus(extent, -1);
    Batch *batch = NEW(e->compiler, Batch);
    *batch = (Batch){e, .index = size_symbol(e->graph->sizes, symbol), .extent = extent, .randomness = arguments[2],
                     .first_order = e->tape.step_count};
    batch->batcher = batcher_new(e->graph, batch->index, extent, e->graph->nodes.count);

    ForwardTrace trace = {.function = arguments[0]};
    trace_example(batch, trace_forward, &trace, &trace.outputs);
    Traced *results = NEW_ARRAY(e->compiler, Traced, trace.tensors.count);
    batch_outputs(batch, trace.outputs, results);
    ValueList batched = {0};
    for (int i = 0; i < trace.tensors.count; i++) {
        TensorImpl *tensor = trace.tensors.items[i].tensor;
        bool is_captured = tensor->base->batch != batch && !is_varying(batch, trace.outputs.items[i].value.node);
        APPEND(e->compiler, batched,
               is_captured ? tensor_view(e, tensor,
                                         view_broadcast(e->graph->sizes, tensor_shape(tensor), &results[i].node->shape))
                           : tensor_value(e, results[i], tensor->dtype));
    }
    return sequence_value(e, VALUE_LIST, batched);
}

// Returns (index, extent, randomness) for each vmap in progress, innermost first.
BUILTIN(list_batches) {
    ValueList batches = {0};
    for (const Batch *batch = e->batch; batch; batch = batch->outer) {
        Value fields[] = {size_value(batch->index), size_value(batch->extent), batch->randomness};
        APPEND(e->compiler, batches,
               sequence_value(e, VALUE_TUPLE, copy_values(e->compiler, (ValueList){fields, 3, 3})));
    }
    return sequence_value(e, VALUE_TUPLE, batches);
}

// Whether the argument is a tensor that differs between the examples of a vmap in progress. With a second argument,
// only of the innermost one.
BUILTIN(is_batched) {
    for (const Batch *batch = e->batch; batch && arguments[0].kind == VALUE_TENSOR;
         batch = count == 1 ? batch->outer : NULL)
        if (is_varying(batch, tensor_read(e, arguments[0].tensor).node))
            return bool_value(true);
    return bool_value(false);
}

// Returns an int that each write to the tensor's storage changes.
BUILTIN(get_version) {
    return int_value(expect_elements(e, arguments[0])->base->version);
}

// Whether a gradient of the first tensor reaches the file's state, or a tape entry older than the second tensor's.
BUILTIN(has_outer_history) {
    TapeEntry *root = tensor_read(e, expect_elements(e, arguments[0])).grad_fn;
    int first_order = tensor_read(e, expect_elements(e, arguments[1])).grad_fn->order;
    TapeEntryList ancestors = find_tape_ancestors(&e->tape, (TapeEntryList){&root, 1, 1}, first_order);
    FOR_EACH (entry, ancestors) {
        const TensorImpl *owner = entry->grad_owner;
        if (entry->order < first_order || (owner && owner->heap_tensor))
            return bool_value(true);
    }
    return bool_value(false);
}

// Returns Tape.is_transposing, and then sets it if there is an argument.
BUILTIN(exchange_transposing) {
    Value previous = bool_value(e->tape.is_transposing);
    if (count)
        e->tape.is_transposing = evaluate_static_condition(e, arguments[0]);
    return previous;
}

const Builtin vmap_builtins[] = {
    {"_vmap", vmap, 3, 3, 0},
    {"_list_batches", list_batches, 0, 0, 0},
    {"_is_batched", is_batched, 1, 2, 0},
    {"_get_version", get_version, 1, 1, 0},
    {"_has_outer_history", has_outer_history, 2, 2, 0},
    {"_exchange_transposing", exchange_transposing, 0, 1, 0},
    {0},
};
