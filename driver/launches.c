// The part of the manifest that tells another host how to launch a function's kernels.
#include "driver/json.h"
#include "driver/program.h"
#include "runtime/cuda_abi.h"

static json_t *memory_to_json(const Signature *signature, const LaunchPlan *plan, Memory memory) {
    const AbiSlot *slots = signature->slots.items;
    switch (memory.kind) {
    case MEMORY_PARAMETER:
        if (signature_is_state_slot(signature, signature->first_parameter + memory.index))
            return json_pack("{s:i}", "state", signature->first_parameter + memory.index - signature->first_state);
        return json_pack("{s:s}", memory_is_number(plan->graph, memory) ? "float" : "tensor",
                         slots[signature->first_parameter + memory.index].name);
    case MEMORY_RESULT: return json_pack("{s:s}", "tensor", slots[signature->first_result + memory.index].name);
    case MEMORY_CONSTANT:
        return json_pack("{s:I}", "constants", (json_int_t)device_constant_offset(plan->module, memory));
    case MEMORY_RANDOM_STATE: return json_pack("{s:i}", "random", 2 * (int)sizeof(int64_t));
    case MEMORY_FAULT: return json_pack("{s:i}", "fault", (int)sizeof(tdsl_cuda_fault));
    default: return json_pack("{s:i}", "workspace", memory.index);
    }
}

static json_t *tensor_map_to_json(const TensorMap *map) {
    json_t *extents = json_array(), *box = json_array();
    for (int d = 0; d < map->rank; d++) {
        json_array_append_new(extents, size_to_json(map->extents[d]));
        json_array_append_new(box, json_integer(map->box[d]));
    }
    return json_pack("{s:i, s:o, s:o}", "argument", map->argument, "extents", extents, "box", box);
}

// Returns NULL if the launch is the same on sm_90a as on other architectures.
static json_t *tma_launch_to_json(const Launch *launch) {
    if (!launch->tensor_maps.count)
        return NULL;
    json_t *maps = json_array();
    FOR_EACH (map, launch->tensor_maps)
        json_array_append_new(maps, tensor_map_to_json(&map));
    return json_pack("{s:i, s:i, s:o}", "block", TDSL_CUDA_TMA_THREADS, "shared_bytes", TDSL_CUDA_TMA_SHARED_BYTES,
                     "tensor_maps", maps);
}

static json_t *launch_to_json(const Signature *signature, const LaunchPlan *plan, const Launch *launch) {
    json_t *arguments = json_array();
    FOR_EACH (memory, launch->memories)
        json_array_append_new(arguments, memory_to_json(signature, plan, memory));
    FOR_EACH (size, launch->sizes)
        json_array_append_new(arguments, json_pack("{s:o}", "size", size_to_json(size)));
    return json_pack("{s:s, s:o, s:i, s:o, s:o, s:o*}", "launch", device_kernel(plan->module, launch)->name, "grid",
                     size_to_json(launch->task_count), "block", launch->function->thread_count, "shared_bytes",
                     size_to_json(launch->shared_bytes), "arguments", arguments, "sm_90a", tma_launch_to_json(launch));
}

static void add_host_op(json_t *ops, const Signature *signature, const LaunchPlan *plan, const HostOp *op);

static json_t *requirements_to_json(const Graph *graph) {
    json_t *requirements = json_array();
    FOR_EACH (requirement, graph->requirements)
        json_array_append_new(requirements, size_to_json(requirement.nonnegative));
    return requirements;
}

static json_t *loop_to_json(const Signature *signature, const LaunchPlan *plan, const HostOp *op) {
    const Region *region = op->loop->region;
    json_t *steps = json_array();
    FOR_EACH (step, op->body)
        add_host_op(steps, signature, plan, &step);
    bool has_condition = op->loop->condition_parameter != NO_CONDITION;
    return json_pack("{s:s?, s:o?, s:b, s:o?, s:o, s:o}", "loop", region->is_branch ? NULL : size_string(region->index),
                     "trip_count", region->trip_count ? size_to_json(region->trip_count) : NULL, "reversed",
                     region->is_reversed && !region->is_branch, "while",
                     has_condition ? memory_to_json(signature, plan, op->memory) : NULL, "requirements",
                     requirements_to_json(op->loop->body), "steps", steps);
}

static void add_host_op(json_t *ops, const Signature *signature, const LaunchPlan *plan, const HostOp *op) {
    if (op->kind == HOST_DEFINE)
        json_array_append_new(
            ops, json_pack("{s:s, s:o}", "define", size_string(op->symbol), "value", size_to_json(op->size)));
    else if (op->kind == HOST_LAUNCH)
        json_array_append_new(ops, launch_to_json(signature, plan, op->launch));
    else if (op->kind == HOST_LOOP)
        json_array_append_new(ops, loop_to_json(signature, plan, op));
    else if (op->kind == HOST_READ_SIZE)
        json_array_append_new(ops, json_pack("{s:s, s:o}", "read", size_string(op->symbol), "from",
                                             memory_to_json(signature, plan, op->memory)));
}

static json_t *plan_to_json(const Signature *signature, const LaunchPlan *plan) {
    json_t *definitions = json_array(), *workspace = json_array(), *ops = json_array();
    FOR_EACH (definition, plan->definitions)
        add_host_op(definitions, signature, plan, &definition);
    FOR_EACH (slot, plan->slots)
        json_array_append_new(workspace, size_to_json(slot));
    FOR_EACH (op, plan->ops)
        add_host_op(ops, signature, plan, &op);
    return json_pack("{s:o, s:o, s:o, s:o}", "condition",
                     plan->condition ? size_to_json(plan->condition) : json_integer(0), "definitions", definitions,
                     "workspace", workspace, "steps", ops);
}

static bool waits_for_device(LaunchPlanList plans) {
    FOR_EACH (plan, plans) {
        HostOpList ops = host_ops_flatten(plan->graph->compiler, plan->ops);
        FOR_EACH (op, ops)
            if (op.kind == HOST_READ_SIZE || op.kind == HOST_PRINT ||
                (op.kind == HOST_LOOP && op.loop->condition_parameter != NO_CONDITION))
                return true;
    }
    return false;
}

json_t *launches_to_json(const Signature *signature, LaunchPlanList plans) {
    const Graph *graph = signature->graph;
    json_t *requirements = requirements_to_json(graph), *computed = json_object(), *plan_array = json_array();
    FOR_EACH (slot, signature->slots)
        if (slot.role == ROLE_COMPUTED_DIM)
            json_object_set_new(computed, slot.name, size_to_json(slot.size));
    FOR_EACH (plan, plans)
        json_array_append_new(plan_array, plan_to_json(signature, plan));
    const DeviceModule *module = LAST(plans)->module;
    const char *constants = module->constants.length ? format(graph->compiler, "%s_constants", module->prefix) : NULL;
    return json_pack("{s:b, s:b, s:s?, s:o, s:o, s:o}", "waits", waits_for_device(plans), "may_fault",
                     graph->checks.count || graph->effectful_loops.count, "constants", constants, "requirements",
                     requirements, "computed_dims", computed, "plans", plan_array);
}
