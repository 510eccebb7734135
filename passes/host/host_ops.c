// Emits the function that runs a plan: it lays out the workspace, and then runs each host op.
#include "passes/host/host.h"
#include "passes/lower/region.h"

// Workspace slots of equal size are adjacent, so that the layout code grows only with the number of distinct sizes.
typedef struct SlotGroup {
    Size size;
    int count;
    Inst *offset, *stride;
} SlotGroup;

// The address of a double-buffered memory in the current iteration.
typedef struct SwappedAddress {
    Memory memory;
    Inst *address;
    const struct SwappedAddress *next;
} SwappedAddress;

typedef struct HostOpEmitter {
    Host *host;
    const LaunchPlan *plan;
    Map slot_groups;    // by size
    int *group_indices; // by workspace slot: its index within its group
    Inst **pointers;    // by ABI slot; NULL until loaded
    const HostHooks *hooks;
    PlanAddresses addresses;
    const SwappedAddress *swapped_addresses; // the innermost loop's first
    Launcher launcher;
    Function *plain_function; // of a guarded plan, until its first print
    bool is_timed;
} HostOpEmitter;

// Assigns each workspace slot its address. Returns the total size in bytes.
static Inst *emit_workspace_layout(HostOpEmitter *e) {
    Builder *b = &e->host->b;
    LIST(SlotGroup *) groups = {0};
    for (int i = 0; i < e->plan->slots.count; i++) {
        Size size = e->plan->slots.items[i];
        SlotGroup *group = MAP_GET(&e->slot_groups, size);
        if (!group) {
            APPEND(b->compiler, groups, group = CLONE(b->compiler, (SlotGroup){.size = size}));
            MAP_PUT(b->compiler, &e->slot_groups, size, group);
        }
        e->group_indices[i] = group->count++;
    }
    Inst *total = emit_i64(b, 0);
    FOR_EACH (group, groups) {
        host_guard_size(e->host, group->size, group->count);
        Inst *padded = emit_size(b, size_plus(group->size, SLOT_ALIGNMENT - 1));
        group->offset = total;
        group->stride = emit_binary(b, OP_AND, padded, emit_i64(b, -SLOT_ALIGNMENT));
        total = emit_binary(b, OP_ADD, total, emit_binary(b, OP_MUL, group->stride, emit_i64(b, group->count)));
    }
    return total;
}

static void add_scratch_size(Compiler *c, SizeList *sizes, Map *seen, const Launch *launch) {
    if (size_is(launch->scratch_bytes, 0) || MAP_GET(seen, launch->scratch_bytes))
        return;
    MAP_PUT(c, seen, launch->scratch_bytes, launch);
    APPEND(c, *sizes, launch->scratch_bytes);
}

SizeList get_scratch_sizes(const LaunchPlan *plan) {
    SizeList sizes = {0};
    Map seen = {0};
    HostOpList ops = host_ops_flatten(plan->graph->compiler, plan->ops);
    FOR_EACH (op, ops) {
        if (op.kind == HOST_LAUNCH)
            add_scratch_size(plan->graph->compiler, &sizes, &seen, op.launch);
        FOR_EACH (launch, op.message_launches)
            add_scratch_size(plan->graph->compiler, &sizes, &seen, launch);
    }
    return sizes;
}

static Inst *emit_max_scratch_bytes(HostOpEmitter *e) {
    Builder *b = &e->host->b;
    Inst *max_bytes = emit_i64(b, 0);
    SizeList sizes = get_scratch_sizes(e->plan);
    FOR_EACH (bytes, sizes) {
        host_guard_size(e->host, bytes, 1);
        max_bytes = emit_binary(b, OP_MAX, max_bytes, emit_size(b, bytes));
    }
    return max_bytes;
}

static Inst *get_slot_pointer(HostOpEmitter *e, int slot) {
    Host *host = e->host;
    if (host->signature->slots.items[slot].role == ROLE_FLOAT && !e->hooks->emit_fetch)
        return emit_slot_address(host, host->frame, emit_i64(&host->b, slot));
    if (!e->pointers[slot]) { // in the outermost block, so that it dominates all later uses
        Block *current = host->b.block;
        host->b.block = &host->b.function->body;
        e->pointers[slot] = load_slot(host, TYPE_POINTER, host->frame, slot);
        host->b.block = current;
    }
    return e->pointers[slot];
}

static Inst *emit_memory_address(HostOpEmitter *e, Memory memory) {
    Builder *b = &e->host->b;
    for (const SwappedAddress *swapped = e->swapped_addresses; swapped; swapped = swapped->next)
        if (memory_equals(swapped->memory, memory))
            return swapped->address;
    switch (memory.kind) {
    case MEMORY_PARAMETER: return get_slot_pointer(e, e->host->signature->first_parameter + memory.index);
    case MEMORY_RESULT: return get_slot_pointer(e, e->host->signature->first_result + memory.index);
    case MEMORY_CONSTANT: return e->hooks->emit_constant_address(e->host, e->plan, &e->addresses, memory);
    case MEMORY_FAULT: return e->addresses.fault;
    case MEMORY_RANDOM_STATE: return e->addresses.random_state;
    default: break;
    }
    const SlotGroup *group = MAP_GET(&e->slot_groups, e->plan->slots.items[memory.index]);
    Inst *base = emit_address(b, e->addresses.workspace, group->offset, 1);
    return emit_address(b, base, emit_binary(b, OP_MUL, group->stride, emit_i64(b, e->group_indices[memory.index])), 1);
}

// Returns a host address of `count` elements at `memory`, after copying them from the device if necessary.
static Inst *emit_readable_address(HostOpEmitter *e, Memory memory, DType dtype, Size count) {
    Inst *address = emit_memory_address(e, memory);
    return e->hooks->emit_fetch ? e->hooks->emit_fetch(e->host, address, size_times(count, dtype_bytes(dtype)))
                                : address;
}

static void emit_launch(HostOpEmitter *e, const Launch *launch) {
    Builder *b = &e->host->b;
    InstList arguments = {0};
    if (launch->shared_bytes)
        APPEND(b->compiler, arguments, emit_size(b, launch->shared_bytes));
    FOR_EACH (memory, launch->memories)
        APPEND(b->compiler, arguments, emit_memory_address(e, memory));
    FOR_EACH (size, launch->sizes)
        APPEND(b->compiler, arguments, emit_size(b, size));
    FOR_EACH (size, launch->runtime_arguments)
        APPEND(b->compiler, arguments, emit_size(b, size));
    launcher_add(&e->launcher, launch, arguments);
}

static void emit_print(HostOpEmitter *e, const HostOp *op) {
    Host *host = e->host;
    e->plain_function = NULL;
    Inst *text = host_emit_string(host, op->print->text);
    SizePool *sizes = e->plan->graph->sizes;
    if (op->print->kind == PRINT_TEXT) {
        if (e->hooks->emit_fetch) // synchronizes, so that nothing is printed after a run-time error
            e->hooks->emit_fetch(host, e->addresses.fault, size_constant(sizes, 0));
        CALL_RUNTIME(host, tdsl_print_text, TYPE_VOID, text);
        return;
    }
    const Node *value = op->print->value;
    Inst *dtype = emit_i64(&host->b, dtype_complex_if(op->print->is_complex, value->dtype)),
         *elements = emit_readable_address(e, op->memory, value->dtype, shape_count_elements(sizes, &value->shape));
    if (op->print->kind == PRINT_NUMBER) {
        CALL_RUNTIME(host, tdsl_print_number, TYPE_VOID, dtype, elements, text);
        return;
    }
    Inst *shape = host_emit_size_array(host, value->shape.sizes, value->shape.rank);
    CALL_RUNTIME(host, tdsl_print_tensor, TYPE_VOID, dtype,
                 emit_i64(&host->b, value->shape.rank - op->print->is_complex), shape, elements, text);
}

// Values loaded inside a branch don't dominate the code after it, so the branch has its own launcher.
static void emit_conditional_launches(const HostOpEmitter *e, LaunchList launches) {
    HostOpEmitter inner = *e;
    inner.launcher = (Launcher){.host = e->host, .plan = e->plan};
    FOR_EACH (launch, launches)
        emit_launch(&inner, launch);
}

// Fails the call, after its writes have been undone. In a guarded plan, a fast path may have caused the failure.
static void emit_failure(HostOpEmitter *e, tdsl_status status, const Message *message, Inst *const *node_addresses) {
    if (!e->plain_function) {
        host_emit_error(e->host, status, message, node_addresses);
        return;
    }
    if (e->is_timed)
        store_slot(e->host, e->host->frame, e->host->signature->slots.count, emit_i64(&e->host->b, 0));
    host_call_helper(e->host, e->plain_function);
    host_return(e->host);
}

static void emit_check(HostOpEmitter *e, const HostOp *op) {
    Builder *b = &e->host->b;
    Inst *condition = emit_load(b, TYPE_BOOL, emit_memory_address(e, op->memory), NULL);
    Inst *branch = begin_if(b, emit_unary(b, OP_NOT, condition));
    emit_conditional_launches(e, op->message_launches);
    InstList addresses = {0};
    FOR_EACH (memory, op->message_values)
        APPEND(b->compiler, addresses, emit_memory_address(e, memory));
    emit_failure(e, TDSL_ERROR_VALUE, op->message, addresses.items);
    end_if(b, branch);
}

static void emit_host_op(HostOpEmitter *e, const HostOp *op);

static Inst *emit_loop_condition(HostOpEmitter *e, const HostOp *op) {
    Inst *address = emit_readable_address(e, op->memory, DTYPE_BOOL, size_constant(e->plan->graph->sizes, 1));
    return emit_load(&e->host->b, TYPE_BOOL, address, NULL);
}

// host_check_int_overflow() has shown that the requirement's value doesn't wrap.
static void emit_requirement(HostOpEmitter *e, const HostOp *op, const Requirement *requirement) {
    Builder *b = &e->host->b;
    Inst *branch = begin_if(b, emit_binary(b, OP_LT, emit_size(b, requirement->nonnegative), emit_i64(b, 0)));
    emit_conditional_launches(e, op->message_launches);
    emit_failure(e, TDSL_ERROR_SIZE, &requirement->message, NULL);
    end_if(b, branch);
}

static void swap_addresses(HostOpEmitter *e, BufferSwap swap, Inst *is_swapped) {
    Builder *b = &e->host->b;
    Memory memories[] = {swap.variable, swap.spare};
    Inst *addresses[] = {emit_memory_address(e, swap.variable), emit_memory_address(e, swap.spare)};
    for (int i = 0; i < 2; i++) {
        Inst *address = emit_select(b, is_swapped, addresses[1 - i], addresses[i]);
        e->swapped_addresses = CLONE(b->compiler, ((SwappedAddress){memories[i], address, e->swapped_addresses}));
    }
}

static void emit_loop(HostOpEmitter *e, const HostOp *op) {
    Builder *b = &e->host->b;
    const Region *region = op->loop->region;
    Inst *trip_count = region->trip_count ? emit_size(b, region->trip_count) : emit_i64(b, SIZE_LIMIT);
    bool has_condition = op->loop->condition_parameter != NO_CONDITION;
    Inst *condition = has_condition ? emit_variable(b, emit_loop_condition(e, op)) : NULL;
    Inst *parity = op->swaps.count ? emit_variable(b, emit_int(b, TYPE_BOOL, false)) : NULL;
    Inst *loop = begin_region_loop(b, region, trip_count, condition);
    FOR_EACH (requirement, op->loop->body->requirements)
        emit_requirement(e, op, &requirement);
    HostOpEmitter inner = *e;
    inner.launcher = launcher_new(e->host, e->plan, op->body, false);
    Inst *is_odd = parity ? emit_get(b, parity) : NULL;
    FOR_EACH (swap, op->swaps)
        swap_addresses(&inner, swap, is_odd);
    FOR_EACH (body_op, op->body)
        emit_host_op(&inner, &body_op);
    launcher_flush(&inner.launcher);
    if (condition && !region->is_branch)
        emit_set(b, condition, emit_loop_condition(e, op));
    if (parity)
        emit_set(b, parity, emit_unary(b, OP_NOT, is_odd));
    end_loop(b, loop);
    FOR_EACH (swap, op->swaps) {
        Inst *branch = begin_if(b, emit_get(b, parity));
        emit_conditional_launches(e, (LaunchList){&swap.copy, 1, 1});
        end_if(b, branch);
    }
}

static void emit_host_op(HostOpEmitter *e, const HostOp *op) {
    Builder *b = &e->host->b;
    if (op->kind != HOST_DEFINE && op->kind != HOST_LAUNCH)
        launcher_flush(&e->launcher);
    switch (op->kind) {
    case HOST_DEFINE: bind_symbol(b, op->symbol, emit_size(b, op->size)); break;
    case HOST_LAUNCH: emit_launch(e, op->launch); break;
    case HOST_READ_SIZE: {
        Inst *address = emit_readable_address(e, op->memory, DTYPE_I64, size_constant(op->symbol->pool, 1));
        bind_symbol(b, op->symbol, emit_load(b, TYPE_I64, address, NULL));
        break;
    }
    case HOST_CHECK: emit_check(e, op); break;
    case HOST_PRINT: emit_print(e, op); break;
    case HOST_LOOP:
        launcher_begin_timing(&e->launcher);
        emit_loop(e, op);
        launcher_end_timing(&e->launcher);
        break;
    }
}

Function *build_plan_function(const Signature *signature, const LaunchPlan *plan, const char *name, bool is_timed,
                              Function *plain_function) {
    Host host = host_new_helper(signature, name, TYPE_VOID);
    HostOpEmitter e = {.host = &host,
                       .plan = plan,
                       .hooks = plan->backend->host,
                       .plain_function = plain_function,
                       .is_timed = is_timed};
    Builder *b = &host.b;
    e.group_indices = NEW_ARRAY(b->compiler, int, plan->slots.count);
    e.pointers = NEW_ARRAY(b->compiler, Inst *, signature->slots.count);
    host_bind_sizes(&host);
    FOR_EACH (definition, plan->definitions)
        emit_host_op(&e, &definition);
    Inst *workspace_bytes = emit_workspace_layout(&e), *scratch_bytes = emit_max_scratch_bytes(&e);
    host_check_guarded_sizes(&host);
    e.addresses = e.hooks->emit_prologue(&host, plan, workspace_bytes, scratch_bytes);

    e.launcher = launcher_new(&host, plan, plan->ops, is_timed);
    FOR_EACH (op, plan->ops)
        emit_host_op(&e, &op);
    launcher_flush(&e.launcher);
    // A prefix reports its own errors. So does a function that prints, in which an error may follow the last print.
    bool synchronizes = plan->graph->prints.count || plan->graph->is_prefix;
    if (e.hooks->emit_fetch && synchronizes && plan->ops.count && LAST(plan->ops).kind != HOST_PRINT)
        e.hooks->emit_fetch(&host, e.addresses.fault, size_constant(plan->graph->sizes, 0));
    for (int i = signature->first_result; i < signature->slots.count; i++)
        if (signature->slots.items[i].role == ROLE_COMPUTED_DIM)
            emit_store(b, get_slot_pointer(&e, i), emit_size(b, signature->slots.items[i].size), NULL);
    return b->function;
}
