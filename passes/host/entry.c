// The exported entry points. Each stores its arguments in a frame of slots, which the internal functions read.
#include "passes/host/host.h"

#include <string.h>

// A longer host function is mostly stores that run once per call, so it is not worth optimizing. Empirical.
enum { MAX_OPTIMIZED_INSTS = 600 };

typedef struct EntryPoint {
    const Signature *signature;
    LaunchPlanList plans;
    Function *size_check, *packed;
    Function *prefix;          // the packed entry of the graph's prefix, or NULL
    Function **plan_functions; // for each plan
} EntryPoint;

static void check_sizes(Host *host, const EntryPoint *entry) {
    host_return_if(host, emit_unary(&host->b, OP_NOT, host_call_helper(host, entry->size_check)));
}

// If a size requirement fails, the prefix runs the prints that precede it. An error in the prefix replaces the message.
static void check_sizes_with_prefix(Host *host, const EntryPoint *entry, Inst *context) {
    Builder *b = &host->b;
    Inst *branch = begin_if(b, emit_unary(b, OP_NOT, host_call_helper(host, entry->size_check)));
    Inst *status = CALL_RUNTIME(host, tdsl_end, TYPE_STATUS, host->call);
    Inst *prefix_status = emit_call(b, entry->prefix, 2, (Inst *[]){context, host->frame});
    Inst *has_run = emit_binary(b, OP_EQ, prefix_status, emit_int(b, TYPE_STATUS, TDSL_ERROR_VALUE));
    has_run = emit_binary(b, OP_OR, has_run, emit_binary(b, OP_EQ, prefix_status, emit_int(b, TYPE_STATUS, TDSL_OK)));
    emit_return(b, emit_select(b, has_run, status, prefix_status));
    end_if(b, branch);
}

// Fails the call unless the CPU supports the last plan's target. Returns the CPU's level.
static Inst *check_cpu(Host *host, const EntryPoint *entry) {
    Builder *b = &host->b;
    const Target *baseline = LAST(entry->plans)->target;
    Inst *level =
        entry->plans.items[0]->target->level ? emit_call_c(b, "tdsl_cpu_level", TYPE_I64, 0, NULL) : emit_i64(b, 0);
    Message unsupported = {
        .text = format(b->compiler, "this was compiled for %s, and the processor lacks that", baseline->name)};
    if (baseline->level)
        host_fail_if(host, emit_binary(b, OP_LT, level, emit_i64(b, baseline->level)), TDSL_ERROR_DEVICE, unsupported);
    if (baseline->required_features) {
        Inst *location = host_emit_source_location(host, host->signature->graph->span),
             *name = host_emit_string(host, baseline->tune_cpu);
        host_return_if(host, CALL_RUNTIME(host, tdsl_check_cpu_features, TYPE_STATUS, host->call, location, name,
                                          emit_i64(b, (int64_t)baseline->required_features)));
    }
    return level;
}

// Runs the first plan whose target the CPU supports and whose condition the sizes satisfy.
static void emit_dispatch(Host *host, const EntryPoint *entry) {
    Builder *b = &host->b;
    Inst *level = check_cpu(host, entry);
    InstList branches = {0};
    for (int i = 0; i + 1 < entry->plans.count; i++) {
        const LaunchPlan *plan = entry->plans.items[i];
        Inst *is_applicable = emit_binary(b, OP_LE, emit_i64(b, plan->target->level), level);
        if (plan->condition)
            is_applicable = emit_binary(b, OP_AND, is_applicable,
                                        emit_binary(b, OP_LE, emit_i64(b, 0), emit_size(b, plan->condition)));
        APPEND(b->compiler, branches, begin_if(b, is_applicable));
        host_call_helper(host, entry->plan_functions[i]);
        begin_else(b, LAST(branches));
    }
    host_call_helper(host, entry->plan_functions[entry->plans.count - 1]);
    while (branches.count)
        end_if(b, branches.items[--branches.count]);
}

static void check_buffers(Host *host) {
    const Signature *signature = host->signature;
    Builder *b = &host->b;
    Text names = {.compiler = b->compiler};
    InstList fields = {0};
    int written_count = 0;
    for (int is_written = 1; is_written >= 0; is_written--) {
        for (int i = 0; i < signature->slots.count; i++) {
            const AbiSlot *slot = &signature->slots.items[i];
            if (!slot_is_pointer(slot) || slot->is_written != is_written)
                continue;
            text_add_bytes(&names, slot->name, strlen(slot->name) + 1);
            APPEND(b->compiler, fields, load_slot(host, TYPE_POINTER, host->frame, i));
            APPEND(b->compiler, fields, emit_size(b, slot_bytes(signature, slot)));
            written_count += is_written;
        }
    }
    Inst *location = host_emit_source_location(host, signature->graph->span),
         *text = emit_data(b, text_string(&names), (int64_t)names.length);
    Inst *buffers = host_emit_array(host, fields.items, fields.count), *count = emit_i64(b, fields.count / 2);
    host_return_if(host, CALL_RUNTIME(host, tdsl_check_buffers, TYPE_STATUS, host->call, location, text, buffers, count,
                                      emit_i64(b, written_count)));
}

static Function *build_packed_entry(const EntryPoint *entry, const char *name) {
    Host host = host_new(entry->signature, name, TYPE_STATUS);
    host.b.function->is_exported = !entry->signature->graph->is_prefix;
    Inst *context = emit_parameter(&host.b, TYPE_POINTER);
    host.frame = emit_parameter(&host.b, TYPE_POINTER);
    host_begin_call(&host, context);
    if (entry->prefix)
        check_sizes_with_prefix(&host, entry, context);
    else
        check_sizes(&host, entry);
    host_bind_sizes(&host);
    check_buffers(&host);
    emit_dispatch(&host, entry);
    host_return(&host);
    return host.b.function;
}

static const char *format_plan_name(Compiler *c, const LaunchPlan *plan) {
    return plan->condition ? format(c, "%s.%s", plan->target->name, plan->variant_name) : plan->target->name;
}

// A prefix has the function's parameters and no results, so it reads the same frame.
static const Signature *create_prefix_signature(const Signature *signature) {
    Compiler *c = signature->graph->compiler;
    Signature *prefix = signatures_new(c, &(Namer){0}, "", &signature->graph->prefix, 1);
    prefix->symbol = format(c, "%s.prefix", signature->symbol);
    return prefix;
}

void entry_name_kernels(const Signature *signature, const LaunchPlan *plan) {
    Compiler *c = signature->graph->compiler;
    Map used_names = {0};
    FunctionList functions = collect_reachable_functions(c, plan->functions);
    FOR_EACH (function, functions) {
        const char *name = format(c, "%s.%s.%s", signature->symbol, format_plan_name(c, plan), function->name);
        bool is_used = map_get(&used_names, name, strlen(name));
        function->name = is_used ? format(c, "%s.%zu", name, used_names.count) : name;
        map_put(c, &used_names, function->name, strlen(function->name), function);
    }
}

void entry_name_prefix_kernels(const Signature *signature, const LaunchPlan *plan) {
    for (; plan->prefix; plan = plan->prefix) {
        signature = create_prefix_signature(signature);
        entry_name_kernels(signature, plan->prefix);
    }
}

static EntryPoint entry_new(const Signature *signature, LaunchPlanList plans, const char *name, bool is_timed) {
    Compiler *c = signature->graph->compiler;
    compiler_begin_pass(c, "entry");
    EntryPoint entry = {.signature = signature, .plans = plans};
    entry.size_check = build_size_check(signature, format(c, "%s.sizes", name));
    entry.plan_functions = (Function **)NEW_ARRAY(c, Function *, plans.count);
    for (int i = plans.count - 1; i >= 0; i--) {
        const LaunchPlan *plan = plans.items[i];
        entry.plan_functions[i] = build_plan_function(
            signature, plan, format(c, "%s.%s", name, format_plan_name(c, plan)), is_timed && !plan->is_plain,
            plan->is_guarded ? entry.plan_functions[plans.count - 1] : NULL);
    }
    if (LAST(plans)->prefix) {
        LaunchPlanList prefix_plans = {&LAST(plans)->prefix, 1, 1};
        entry.prefix =
            entry_new(create_prefix_signature(signature), prefix_plans, format(c, "%s.prefix", name), false).packed;
    }
    entry.packed = build_packed_entry(&entry, name);
    return entry;
}

// Returns `roots` and their transitive callees, and marks host functions over MAX_OPTIMIZED_INSTS as cold.
static FunctionList mark_cold_functions(Compiler *c, FunctionList roots) {
    FunctionList functions = collect_reachable_functions(c, roots);
    FOR_EACH (function, functions)
        if (!function->target && function->inst_count > MAX_OPTIMIZED_INSTS)
            function->is_cold = true;
    return functions;
}

Function *entry_build_packed(const Signature *signature, LaunchPlanList plans, const char *name, bool is_timed) {
    Function *packed = entry_new(signature, plans, name, is_timed).packed;
    mark_cold_functions(signature->graph->compiler, (FunctionList){&packed, 1, 1});
    return packed;
}

// ---- Exported functions

static Host begin_exported(const Signature *signature, const char *symbol, bool is_cold) {
    Host host = host_new(signature, symbol, TYPE_STATUS);
    host.b.function->is_exported = true;
    host.b.function->is_cold = is_cold;
    host.frame = emit_stack(&host.b, signature->slots.count * (int64_t)sizeof(int64_t));
    return host;
}

static Type get_slot_type(const AbiSlot *slot) {
    return slot_is_pointer(slot) ? TYPE_POINTER : (Type){slot->dtype, 1};
}

static void add_slot_parameter(Host *host, int index) {
    Type type = get_slot_type(&host->signature->slots.items[index]);
    store_slot(host, host->frame, index, emit_parameter(&host->b, type));
}

// Copies `count` slots from `source` to the frame, starting at its slot `first`.
static void copy_slots(Host *host, Inst *source, int first, int count) {
    Builder *b = &host->b;
    Inst *target = emit_slot_address(host, host->frame, emit_i64(b, first));
    Inst *i = begin_loop(b, emit_i64(b, 0), emit_i64(b, count), emit_i64(b, 1));
    emit_store(b, emit_slot_address(host, target, i), emit_load(b, TYPE_I64, emit_slot_address(host, source, i), NULL),
               NULL);
    end_loop(b, i);
}

// Copies the fields of a C struct whose pointers are narrower than a slot.
static void copy_fields(Host *host, Inst *record, EntryArgument argument) {
    Builder *b = &host->b;
    const AbiSlot *fields = &host->signature->slots.items[argument.first];
    const int *offsets = get_32_bit_field_offsets(b->compiler, fields, argument.count);
    for (int i = 0; i < argument.count; i++) {
        Inst *address = emit_address(b, record, emit_i64(b, offsets[i]), 1);
        store_slot(host, host->frame, argument.first + i, emit_load(b, get_slot_type(&fields[i]), address, NULL));
    }
}

static void add_record_parameter(Host *host, const Target *target, Inst *context, EntryArgument argument) {
    Builder *b = &host->b;
    Inst *record = emit_parameter(b, TYPE_POINTER);
    Inst *branch = begin_if(b, host_is_null(host, record));
    host_begin_call(host, context); // only to report the error through it
    Message message = {.text = format(b->compiler, "%s is null", argument.name)};
    host_fail_if(host, emit_int(b, TYPE_BOOL, true), TDSL_ERROR_BUFFER, message);
    end_if(b, branch);
    if (target->has_32_bit_pointers)
        copy_fields(host, record, argument);
    else
        copy_slots(host, record, argument.first, argument.count);
}

static void return_if_failed(Host *host, Inst *status) {
    Inst *branch = begin_if(&host->b, emit_cast(&host->b, status, DTYPE_BOOL));
    emit_return(&host->b, status);
    end_if(&host->b, branch);
}

// Ends the call, and returns if it has failed.
static void end_call(Host *host) {
    return_if_failed(host, CALL_RUNTIME(host, tdsl_end, TYPE_STATUS, host->call));
}

static void add_state_parameter(Host *host, Inst *context) {
    const Signature *signature = host->signature;
    Builder *b = &host->b;
    Inst *state = emit_parameter(b, TYPE_POINTER), *location = host_emit_source_location(host, signature->graph->span);
    Inst *slots = emit_slot_address(host, host->frame, emit_i64(b, signature->first_state));
    return_if_failed(host, CALL_RUNTIME(host, tdsl_state_get_addresses, TYPE_STATUS, context, location, state,
                                        emit_i64(b, (int64_t)signature->state_hash), slots));
}

// `tdsl_status (context, state, frame)`, where the caller's frame has no slots for the state's tensors.
static Function *build_packed_state_entry(const EntryPoint *entry) {
    const Signature *signature = entry->signature;
    Host host = begin_exported(signature, signature->packed_symbol, false);
    Inst *context = emit_parameter(&host.b, TYPE_POINTER);
    add_state_parameter(&host, context);
    Inst *frame = emit_parameter(&host.b, TYPE_POINTER);
    copy_slots(&host, frame, 0, signature->first_state);
    copy_slots(&host, emit_slot_address(&host, frame, emit_i64(&host.b, signature->first_state)),
               signature->first_result, signature->slots.count - signature->first_result);
    emit_return(&host.b, emit_call(&host.b, entry->packed, 2, (Inst *[]){context, host.frame}));
    return host.b.function;
}

static Function *build_typed_entry(const EntryPoint *entry, bool is_checked) {
    const Signature *signature = entry->signature;
    Host host = begin_exported(signature, is_checked ? signature->checked_symbol : signature->symbol, is_checked);
    Inst *context = emit_parameter(&host.b, TYPE_POINTER);
    if (signature->state_argument)
        add_state_parameter(&host, context);
    FOR_EACH (argument, signature->arguments) {
        if (argument.is_record)
            add_record_parameter(&host, LAST(entry->plans)->target, context, argument);
        else if (!is_checked || argument.first >= signature->first_parameter)
            add_slot_parameter(&host, argument.first);
    }
    if (is_checked) {
        host_begin_call(&host, context);
        host_unwrap_tensors(&host, entry->size_check, LAST(entry->plans)->backend->host);
        end_call(&host);
    }
    emit_return(&host.b, emit_call(&host.b, entry->packed, 2, (Inst *[]){context, host.frame}));
    return host.b.function;
}

static void add_size_parameters(Host *host) {
    for (int i = 0; i < host->signature->slots.count; i++)
        if (slot_is_size(&host->signature->slots.items[i]))
            add_slot_parameter(host, i);
}

static Function *build_shapes_query(const EntryPoint *entry) {
    const Signature *signature = entry->signature;
    Host host = begin_exported(signature, signature->shapes_symbol, true);
    Builder *b = &host.b;
    add_size_parameters(&host);
    host_begin_call(&host, emit_int(b, TYPE_POINTER, 0));
    check_sizes(&host, entry);
    host_bind_sizes(&host);
    FOR_EACH (slot, signature->slots) {
        if (slot.role != ROLE_RESULT)
            continue;
        Inst *shape = emit_parameter(b, TYPE_POINTER),
             *branch = begin_if(b, emit_unary(b, OP_NOT, host_is_null(&host, shape)));
        for (int axis = 0; axis < slot.shape.rank; axis++)
            store_slot(&host, shape, axis, emit_size(b, slot.shape.sizes[axis]));
        end_if(b, branch);
    }
    host_return(&host);
    return b->function;
}

static Function *build_workspace_query(const EntryPoint *entry) {
    Host host = begin_exported(entry->signature, entry->signature->workspace_symbol, true);
    Builder *b = &host.b;
    Inst *context = emit_parameter(b, TYPE_POINTER);
    add_size_parameters(&host);
    Inst *bytes_pointer = emit_parameter(b, TYPE_POINTER);
    host_begin_call(&host, context);
    host_fail_if(&host, host_is_null(&host, bytes_pointer), TDSL_ERROR_BUFFER, (Message){.text = "bytes is null"});
    check_sizes(&host, entry);
    MemoryBound bound = host_bound_memory(&host, entry->plans, check_cpu(&host, entry));
    Inst *max_bytes = emit_binary(b, OP_MAX, bound.workspace_bytes, bound.scratch_bytes);
    host_fail_if(&host, emit_binary(b, OP_EQ, max_bytes, emit_i64(b, SIZE_LIMIT)), TDSL_ERROR_SIZE,
                 (Message){.text = "the workspace for these sizes is too large"});
    end_call(&host);

    Inst *bytes =
        CALL_RUNTIME(&host, tdsl_workspace_bytes, TYPE_I64, context, bound.workspace_bytes, bound.scratch_bytes);
    host_begin_call(&host, context);
    Message message = {.text = "the workspace for this many threads is too large"};
    host_fail_if(&host, emit_binary(b, OP_LT, bytes, emit_i64(b, 0)), TDSL_ERROR_SIZE, message);
    emit_store(b, bytes_pointer, emit_bitcast(b, bytes, TYPE_SIZE_T.dtype), NULL);
    host_return(&host);
    return b->function;
}

FunctionList entry_build(const Signature *signature, LaunchPlanList plans) {
    Compiler *c = signature->graph->compiler;
    const char *name = format(c, signature->state_argument ? "%s.body" : "%s", signature->packed_symbol);
    EntryPoint entry = entry_new(signature, plans, name, false);
    entry.packed->is_exported = !signature->state_argument;
    FunctionList exported = {0};
    if (signature->state_argument)
        APPEND(c, exported, build_packed_state_entry(&entry));
    APPEND(c, exported, build_typed_entry(&entry, false));
    APPEND(c, exported, build_typed_entry(&entry, true));
    APPEND(c, exported, build_shapes_query(&entry));
    APPEND(c, exported, build_workspace_query(&entry));
    return mark_cold_functions(c, exported);
}
