// The state's final form: which tensors it has, their order among each function's parameters, and its initializer.
#include "frontend/state/state.h"

#include "frontend/signature.h"

#include <string.h>

typedef LIST(StateVariable *) VariableList;

// A name's first part tells the matcher which module it is of, so each module's names must be consecutive.
void bind_state(Evaluator *e) {
    Compiler *c = e->compiler;
    const StringList names = e->heap->member_names;
    const Binding **matches = (const Binding **)NEW_ARRAY(c, const Binding *, names.count);
    bool *is_bound = NEW_ARRAY(c, bool, names.count);
    for (int i = 0; i < e->matcher.checkpoints.count && names.count; i++)
        matcher_match_parameters(&e->matcher, i, names, matches);
    for (int i = 0; i < names.count; i++)
        if (matches[i])
            e->heap->members.items[i]->binding = matches[i];
    for (int i = 0; i < names.count; i++)
        is_bound[i] = e->heap->members.items[i]->binding != NULL; // perhaps by another name
    matcher_check_records(&e->matcher, names, matches, is_bound);
}

// Marks the variables that the function reads or writes, and returns whether there are any.
static bool mark_used_variables(const Heap *heap, Graph *graph) {
    bool uses_state = false;
    bool *is_read = NEW_ARRAY(graph->compiler, bool, graph->parameters.count);
    const int *use_counts = graph_count_uses(graph);
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_PARAMETER && use_counts[node->id])
            is_read[node->parameter] = true;
    for (int i = 0; i < graph->parameters.count; i++) {
        StateVariable *variable = MAP_GET(&heap->variables, graph->parameters.items[i].name);
        if (variable && (is_read[i] || graph->parameters.items[i].update))
            uses_state = variable->is_used = true;
    }
    return (graph->prefix && mark_used_variables(heap, graph->prefix)) || uses_state;
}

// A module is in the state whole or not at all, so that its checkpoints load.
static void mark_whole_modules(Compiler *c, const Heap *heap) {
    for (int start = 0, end = 0; start < heap->members.count; start = end) {
        const char *module_name = first_part(c, heap->member_names.items[start]);
        bool is_used = false;
        for (; end < heap->members.count && strcmp(first_part(c, heap->member_names.items[end]), module_name) == 0;
             end++)
            is_used |= heap->members.items[end]->is_used;
        for (int i = start; i < end; i++)
            heap->members.items[i]->is_used |= is_used && !heap->members.items[i]->binding;
    }
}

// Adds it once, if it is used.
static void add_variable(Compiler *c, VariableList *variables, StateVariable *variable) {
    if (!variable || !variable->is_used)
        return;
    variable->is_used = false;
    variable->parameter = variables->count;
    APPEND(c, *variables, variable);
}

static VariableList list_variables(Compiler *c, const Heap *heap) {
    VariableList variables = {0};
    FOR_EACH (member, heap->members)
        add_variable(c, &variables, member);
    FOR_EACH (storage, heap->storages)
        add_variable(c, &variables, &storage->variable);
    FOR_EACH (tracked, heap->tensors) {
        add_variable(c, &variables, &tracked->grad);
        add_variable(c, &variables, &tracked->has_grad);
    }
    FOR_EACH (container, heap->containers)
        FOR_EACH (location, container->locations)
            add_variable(c, &variables, location.number);
    return variables;
}

static Node *renumber_parameter(const Node *old, Node *const *operands, void *new_indices) {
    return old->kind == NODE_PARAMETER ? graph_parameter(old->graph, ((const int *)new_indices)[old->parameter])
                                       : graph_rebuild(old, operands);
}

// Replaces the state parameters that the function was traced with by all of `variables`.
static void set_state_parameters(const Heap *heap, Graph *graph, VariableList variables) {
    Compiler *c = graph->compiler;
    const Parameter *old = graph->parameters.items;
    int old_count = graph->parameters.count, *new_indices = NEW_ARRAY(c, int, old_count);
    graph->parameters = (__typeof__(graph->parameters)){0};
    for (int i = 0; i < old_count; i++) {
        new_indices[i] = graph->parameters.count;
        if (!MAP_GET(&heap->variables, old[i].name))
            APPEND(c, graph->parameters, old[i]);
    }
    int first = graph->parameters.count;
    graph->state_count = variables.count;
    FOR_EACH (variable, variables)
        APPEND(c, graph->parameters, describe_variable(graph, variable));
    for (int i = 0; i < old_count; i++) {
        const StateVariable *variable = MAP_GET(&heap->variables, old[i].name);
        new_indices[i] = variable ? first + variable->parameter : new_indices[i];
        if (variable && old[i].update)
            graph->parameters.items[new_indices[i]].update = old[i].update;
    }
    graph_rewrite(graph, renumber_parameter, new_indices);
}

static void create_initializer(Evaluator *e, Graph *script, VariableList variables) {
    e->graph = e->module->initializer = script;
    script->name = "state_init";
    script->prints.count = 0;
    for (int i = 0; i < script->checks.count; i++)
        script->checks.items[i].print_count = 0;
    script->state_count = variables.count;
    FOR_EACH (variable, variables) {
        Parameter parameter = describe_variable(script, variable);
        parameter.update =
            variable->binding ? create_bound_literal(e, variable->binding, parameter) : variable->initial;
        APPEND(e->compiler, script->parameters, parameter);
    }
    graph_rewrite(script, NULL, NULL);
}

// Two paths may have one name, as the keys 0 and "0" do.
static void add_state_tensor(Evaluator *e, const StateVariable *variable, Map *taken_names) {
    DType dtype = dtype_complex_if(variable->is_complex, variable->initial->dtype);
    StateTensor tensor = {.dtype = dtype,
                          .shape = shape_drop_component_axis(dtype, &variable->initial->shape),
                          .is_module_member = variable->is_module_member};
    FOR_EACH (name, variable->names) {
        while (map_get(taken_names, name, strlen(name)))
            name = format(e->compiler, "%s_", name);
        map_put(e->compiler, taken_names, name, strlen(name), name);
        APPEND(e->compiler, tensor.names, name);
    }
    APPEND(e->compiler, e->module->state, tensor);
}

void lay_out_state(Evaluator *e, Graph *script) {
    Compiler *c = e->compiler;
    const Heap *heap = e->heap;
    bool *uses_state = NEW_ARRAY(c, bool, e->module->functions.count);
    for (int i = 0; i < e->module->functions.count; i++)
        uses_state[i] = mark_used_variables(heap, e->module->functions.items[i]);
    mark_whole_modules(c, heap);
    VariableList variables = list_variables(c, heap);
    for (int i = 0; i < e->module->functions.count; i++)
        for (Graph *graph = e->module->functions.items[i]; graph; graph = graph->prefix)
            set_state_parameters(heap, graph, uses_state[i] ? variables : (VariableList){0});
    Map taken_names = {0};
    FOR_EACH (variable, variables)
        add_state_tensor(e, variable, &taken_names);
    if (variables.count)
        create_initializer(e, script, variables);
}
