// Gives each tensor in the workspace a slot. Time is counted in kernel ids.
#include "passes/loops/loops.h"
#include "passes/memory/slots.h"

#include <limits.h>
#include <math.h>

// A slot must be large enough at all run-time sizes, so two sizes share one only if one provably covers the other.
static bool are_comparable(const Program *program, SlotList *slots, Size a, Size b) {
    Size key[] = {a, b};
    const bool *result = MAP_GET(&slots->comparisons, key);
    if (!result) {
        result = CLONE(program->compiler, (bool){size_is_at_most(a, b) || size_is_at_most(b, a)});
        MAP_PUT(program->compiler, &slots->comparisons, key, result);
    }
    return *result;
}

int allocate_slot(const Program *program, SlotList *slots, Size bytes, int now, int last_use) {
    double estimate = MAX(size_estimate(bytes), 1), min_waste = INFINITY;
    int best = -1, candidate_count = is_enabled(program->compiler, "reuse-slots") ? slots->count : 0;
    for (int s = 0; s < candidate_count && min_waste > 1; s++) {
        const Slot *slot = &slots->items[s];
        if (slot->busy_until >= now)
            continue;
        double waste = MAX(slot->estimated_bytes / estimate, estimate / slot->estimated_bytes);
        if (waste < min_waste && are_comparable(program, slots, bytes, slot->bytes)) {
            best = s;
            min_waste = waste;
        }
    }
    if (best < 0) {
        best = slots->count;
        APPEND(program->compiler, *slots, (Slot){.bytes = bytes});
    }
    Slot *slot = &slots->items[best];
    *slot = (Slot){size_max(slot->bytes, bytes), MAX(slot->estimated_bytes, estimate), last_use};
    return best;
}

// The versions of a tensor that is written in place share the slot of the first.
static Tensor *get_slot_owner(Tensor *tensor) {
    return tensor->storage ? tensor->storage : tensor;
}

// Returns, by the tensor id of a slot's owner, the id of the last kernel during which the slot is live.
static int *find_last_uses(const Program *program, KernelList kernels) {
    int *last_uses = NEW_ARRAY(program->compiler, int, program->tensors.count);
    FOR_EACH (kernel, kernels)
        FOR_EACH (operand, kernel->operands)
            last_uses[get_slot_owner(operand.tensor)->id] = kernel->id + kernel->merged_launch_count;
    for (int id = 0; id < program->hoisted_kernel_count; id++) // every iteration reads their outputs
        FOR_EACH (operand, kernels.items[id]->operands)
            last_uses[operand.tensor->id] = INT_MAX;
    FOR_EACH (pending, program->host_ops) {
        if (pending.tensor)
            last_uses[get_slot_owner(pending.tensor)->id] = INT_MAX;
        for (int i = 0; pending.message_program && i < pending.message_program->values.count; i++)
            last_uses[pending.message_program->values.items[i]->id] = LAST(pending.message_program->kernels)->id;
    }
    return last_uses;
}

// `has_slot` is by tensor id.
static void assign_slot(const Program *program, SlotList *slots, bool *has_slot, Tensor *tensor, int now,
                        int last_use) {
    if (tensor->memory.kind != MEMORY_WORKSPACE || has_slot[tensor->id])
        return;
    has_slot[tensor->id] = true;
    Size bytes = size_upper_bound(tensor_get_bytes(program, NULL, tensor));
    tensor->memory.index = allocate_slot(program, slots, bytes, now, last_use);
}

void allocate_workspace(Program *program) {
    KernelList kernels = program->kernels;
    kernels.capacity = kernels.count;
    FOR_EACH (kernel, program->message_kernels)
        APPEND(program->compiler, kernels, kernel);
    const int *last_uses = find_last_uses(program, kernels);
    bool *has_slot = NEW_ARRAY(program->compiler, bool, program->tensors.count);
    SlotList slots = {0};
    FOR_EACH (kernel, program->kernels) // such a slot has the variable's value at the start of every other iteration
        if (kernel->is_swap)
            assign_slot(program, &slots, has_slot, get_slot_owner(get_copied_tensor(kernel)), 0, INT_MAX);
    FOR_EACH (kernel, kernels) {
        // A message's kernels run at their check, when any slot of the other kernels may be in use.
        for (int i = 0; kernel->id == program->kernels.count && i < slots.count; i++)
            slots.items[i].busy_until = INT_MAX;
        FOR_EACH (operand, kernel->operands) {
            Tensor *tensor = get_slot_owner(operand.tensor);
            assign_slot(program, &slots, has_slot, tensor, kernel->id, last_uses[tensor->id]);
        }
    }
    FOR_EACH (tensor, program->tensors)
        if (tensor->memory.kind == MEMORY_WORKSPACE)
            tensor->memory = get_slot_owner(tensor)->memory;
    FOR_EACH (slot, slots)
        APPEND(program->graph->compiler, program->plan->slots, slot.bytes);
}
