// Building the graph of an exported function: making its parameters, calling it, and collecting what it leaves.
#include "frontend/signature.h"
#include "frontend/state/state.h"
#include "frontend/trace/finite.h"
#include "frontend/vjp.h"

#include <string.h>

enum { SIZE_HINT = 1024, INT_HINT = 64 };

const char *clean_docstring(Compiler *c, const char *docstring) {
    if (!docstring)
        return NULL;
    size_t margin = SIZE_MAX;
    for (const char *line = strchr(docstring, '\n'); line; line = strchr(line + 1, '\n')) {
        size_t indent = strspn(line + 1, " \t");
        if (line[1 + indent] && line[1 + indent] != '\n')
            margin = MIN(margin, indent);
    }
    Text text = {.compiler = c};
    for (const char *line = docstring + strspn(docstring, " \t\n"); line[strspn(line, " \t\n")];) {
        size_t length = strcspn(line, "\n");
        text_add(&text, "%s%.*s", text.length ? "\n" : "", (int)length, line);
        line += length + (line[length] != 0);
        line += MIN(margin, strspn(line, " \t"));
    }
    return text_string(&text);
}

void start_graph(Evaluator *e, const char *name, Span span) {
    e->graph = graph_new(e->compiler, name, span);
    e->tape = (Tape){.graph = e->graph, .is_recording = true};
    e->seed = NULL;
    e->draw_count = 0;
    e->write_log = NULL;
    e->batch = NULL;
    e->views.count = e->unrounded.count = 0;
}

static LeafParameterList flatten_parameters(Evaluator *e, const Closure *function) {
    LeafParameterList leaves = {0};
    FOR_EACH (parameter, function->parameters)
        flatten_type(e, (LeafParameter){parameter.name, parameter.type, ABSENT}, &leaves);
    return leaves;
}

void claim_options(Evaluator *e, const Closure *function) {
    LeafParameterList leaves = flatten_parameters(e, function);
    FOR_EACH (leaf, leaves)
        for (int axis = 0; leaf.type->kind == TYPE_TENSOR && axis < leaf.type->sizes.count; axis++) {
            const char *name = bare_size_name(leaf.type, axis);
            Override *override = name ? find_override(e, name) : NULL;
            if (override)
                override->is_used = true;
        }
}

// The parameters of the function being built.
typedef struct Interface {
    Evaluator *evaluator;
    const Closure *function;
    LeafParameterList leaves;
    Table sizes;  // run-time sizes and int parameters
    Map bindings; // by the leaf's name
    int next_leaf;
} Interface;

static void match_bindings(Interface *interface) {
    Evaluator *e = interface->evaluator;
    StringList names = {0};
    FOR_EACH (leaf, interface->leaves)
        APPEND(e->compiler, names, leaf.name);
    const Binding **matches = NEW_ARRAY(e->compiler, const Binding *, names.count);
    for (int i = 0; i < e->matcher.checkpoints.count; i++)
        matcher_match_parameters(&e->matcher, i, names, matches);
    matcher_check_records(&e->matcher, names, matches, NULL);
    for (int i = 0; i < names.count; i++)
        if (matches[i])
            map_put(e->compiler, &interface->bindings, names.items[i], strlen(names.items[i]), matches[i]);
}

static const Binding *find_binding(const Interface *interface, const char *name) {
    return map_get(&interface->bindings, name, strlen(name));
}

static void check_types(Evaluator *e, const Definition *definition, LeafParameterList leaves) {
    FOR_EACH (formal, definition->formals) {
        if (formal.kind >= FORMAL_REST)
            fail_at(e->compiler, formal.span, "an exported function cannot have a starred parameter; use a record");
        if (!formal.annotation)
            fail_at(e->compiler, formal.span, "'%s' needs a type such as f32[N], float or int, since %s() is exported",
                    formal.name, definition->name);
    }
    FOR_EACH (leaf, leaves) {
        const Annotation *type = leaf.type;
        for (int i = 0; type->kind == TYPE_OTHER && type->record && i < type->record->fields.count; i++) {
            Field field = type->record->fields.items[i]; // of a class that was meant as a record
            if (field.type->kind == TYPE_OTHER) {
                leaf.name = format(e->compiler, "%s.%s", leaf.name, field.name);
                type = field.type;
                i = -1;
            }
        }
        if (type->kind == TYPE_OTHER)
            fail_at(e->compiler, type->annotation->span,
                    "'%s' needs a type such as f32[N], f32[()], float, int, a "
                    "record or list[f32[N], 3], since %s() is exported",
                    leaf.name, definition->name);
        if (type->requires_grad && !dtype_is_float(dtype_component(type->dtype)))
            fail_at(e->compiler, type->annotation->span, "only a float tensor can have requires_grad, and '%s' is %s",
                    leaf.name, dtype_name(type->dtype));
    }
}

static Size new_symbol(Evaluator *e, const char *name, int64_t min, int64_t max, int64_t hint) {
    return size_symbol(e->graph->sizes, (Symbol){.name = name, .min = min, .max = max, .hint = hint});
}

static void fix_bound_sizes(Interface *interface, LeafParameter leaf) {
    Evaluator *e = interface->evaluator;
    const Binding *binding = find_binding(interface, leaf.name);
    for (int axis = 0; binding && axis < MIN(binding->rank, leaf.type->sizes.count); axis++) {
        const char *name = bare_size_name(leaf.type, axis);
        if (name && !table_find(&interface->sizes, name) && !find_override(e, name))
            table_set(e->compiler, &interface->sizes, name, int_value(binding->sizes[axis]));
    }
}

static void declare_size(Interface *interface, const char *name, Span span) {
    Evaluator *e = interface->evaluator;
    count_steps(e, interface->function->parameters.count);
    FOR_EACH (parameter, interface->function->parameters)
        if (strcmp(parameter.name, name) == 0)
            fail_at(e->compiler, span, "'%s' is a parameter, and only an int parameter can be a size", name);
    Value size = apply_override(e, name, ABSENT);
    if (size.kind && (size.kind != VALUE_INT || size.integer < 0))
        fail_at(e->compiler, span, "-D %s=%s: a size must be an int that isn't negative", name,
                find_override(e, name)->text);
    if (!size.kind) {
        size = size_value(new_symbol(e, name, 0, SIZE_LIMIT, SIZE_HINT));
        APPEND(e->compiler, e->graph->dims, size.size);
    }
    table_set(e->compiler, &interface->sizes, name, size);
}

static void declare_sizes(Interface *interface) {
    FOR_EACH (leaf, interface->leaves)
        if (leaf.type->kind == TYPE_TENSOR)
            fix_bound_sizes(interface, leaf);
    FOR_EACH (leaf, interface->leaves)
        for (int axis = 0; leaf.type->kind == TYPE_TENSOR && axis < leaf.type->sizes.count; axis++) {
            const char *name = bare_size_name(leaf.type, axis);
            if (name && !table_find(&interface->sizes, name))
                declare_size(interface, name, leaf.type->sizes.items[axis]->span);
        }
}

// Every function, and each name of a tied weight, gets the same copy, so that the object holds it once.
static const void *widen_to_f32(Evaluator *e, const Binding *binding, int64_t element_count) {
    int64_t key[] = {(intptr_t)binding->bytes, element_count, binding->dtype};
    void *widened = MAP_GET(&e->widened, key);
    if (widened)
        return widened;
    widened = allocate(e->compiler, element_count, sizeof(float));
    load_as_f32(binding->dtype, binding->bytes, 0, 1, element_count, widened);
    MAP_PUT(e->compiler, &e->widened, key, widened);
    return widened;
}

Node *create_bound_literal(Evaluator *e, const Binding *binding, Parameter parameter) {
    if (binding->dtype == DTYPE_COUNT)
        refuse(e, "the tensor bound to '%s' has a dtype that the language lacks", parameter.name);
    Shape shape = {0};
    for (int axis = 0; axis < binding->rank; axis++)
        shape_append(&shape, size_constant(e->graph->sizes, binding->sizes[axis]));
    DType dtype = dtype_complex_if(parameter.is_complex, parameter.dtype);
    Shape expected_shape = shape_drop_component_axis(dtype, &parameter.shape);
    bool is_number = !dtype_is_complex(binding->dtype) && parameter.kind != PARAMETER_TENSOR &&
                     dtype_is_float(binding->dtype) == dtype_is_float(parameter.dtype);
    bool widens = dtype == DTYPE_F32 && (binding->dtype == DTYPE_F16 || binding->dtype == DTYPE_BF16);
    if ((binding->dtype != dtype && !is_number && !widens) || !shape_equals(&shape, &expected_shape))
        refuse(e, "'%s' is %s, but the tensor bound to it is %s", parameter.name,
               type_string(e->compiler, dtype, &expected_shape), type_string(e->compiler, binding->dtype, &shape));
    const void *bytes =
        widens ? widen_to_f32(e, binding, shape_count_elements(e->graph->sizes, &shape)->constant) : binding->bytes;
    Node *literal =
        graph_literal(e->graph, widens ? DTYPE_F32 : dtype_component(binding->dtype), &parameter.shape, bytes);
    if (literal->kind == NODE_LITERAL && !literal->bound_name)
        literal->bound_name = parameter.name;
    return literal;
}

// The value of a leaf that is an int. They are made first, since sizes may mention them.
static Value make_int(Interface *interface, LeafParameter leaf) {
    Evaluator *e = interface->evaluator;
    const Binding *binding = find_binding(interface, leaf.name);
    if (binding)
        return number_from_node(
            create_bound_literal(e, binding, (Parameter){leaf.name, PARAMETER_INT, .dtype = DTYPE_I64}));
    return size_value(new_symbol(e, leaf.name, INT64_MIN, INT64_MAX, INT_HINT));
}

static Shape declared_shape(Interface *interface, LeafParameter leaf) {
    Evaluator *e = interface->evaluator;
    Shape shape = {0};
    for (int axis = 0; axis < leaf.type->sizes.count; axis++) {
        Size size = evaluate_size(e, leaf.type, axis, &interface->sizes);
        if (!size_is_nonnegative(size)) {
            Message message = {leaf.type->sizes.items[axis]->span,
                               .text = format(e->compiler, "dim %d of %s is {}, which is negative", axis, leaf.name)};
            APPEND(e->compiler, message.values, size);
            graph_require(e->graph, size, message);
        }
        shape_append(&shape, size);
    }
    shape = shape_add_component_axis(e->graph->sizes, leaf.type->dtype, &shape);
    check_capacity(e, leaf.type->dtype, &shape);
    return shape;
}

static Value make_parameter(Interface *interface, LeafParameter leaf) {
    Evaluator *e = interface->evaluator;
    const Binding *binding = find_binding(interface, leaf.name);
    if (leaf.type->kind == TYPE_INT) {
        if (!binding)
            APPEND(e->compiler, e->graph->parameters,
                   (Parameter){leaf.name, PARAMETER_INT, DTYPE_I64, .symbol = leaf.value.size});
        return leaf.value;
    }
    Parameter parameter = {leaf.name, PARAMETER_FLOAT, .dtype = DTYPE_F64};
    if (leaf.type->kind == TYPE_TENSOR)
        parameter =
            (Parameter){leaf.name, PARAMETER_TENSOR, dtype_component(leaf.type->dtype),
                        .shape = declared_shape(interface, leaf), .is_complex = dtype_is_complex(leaf.type->dtype)};
    if (!binding)
        APPEND(e->compiler, e->graph->parameters, parameter);
    Node *node = binding ? create_bound_literal(e, binding, parameter)
                         : graph_parameter(e->graph, e->graph->parameters.count - 1);
    if (leaf.type->kind == TYPE_FLOAT)
        return number_from_node(node);
    Value value = tensor_value(e, untraced(node), leaf.type->dtype);
    value.tensor->parameter = leaf.name;
    value.tensor->is_bound = binding;
    tensor_set_history(e, value.tensor, leaf.type->requires_grad);
    return value;
}

static void make_leaves(Interface *interface) {
    Evaluator *e = interface->evaluator;
    LeafParameter *first = interface->leaves.items;
    for (int i = 0; i < interface->leaves.count; i++) {
        set_current_span(e, first[i].type->annotation->span);
        if (first[i].type->kind == TYPE_INT) {
            first[i].value = make_int(interface, first[i]);
            table_set(e->compiler, &interface->sizes, first[i].name, first[i].value);
        }
    }
    declare_sizes(interface);
    for (int i = 0; i < interface->leaves.count; i++) {
        set_current_span(e, first[i].type->annotation->span);
        first[i].value = make_parameter(interface, first[i]);
    }
}

static void name_records(Evaluator *e, const Closure *function) {
    Table records = {0};
    FOR_EACH (parameter, function->parameters) {
        const Annotation *type = parameter.type;
        while (type->element)
            type = type->element;
        if (type->kind == TYPE_RECORD)
            table_set(e->compiler, &records, parameter.name, (Value){VALUE_CLASS, .object = type->record});
    }
    for (int i = 0; i < e->graph->parameters.count; i++) {
        Parameter *parameter = &e->graph->parameters.items[i];
        Value record = table_get(&records, first_part(e->compiler, parameter->name));
        parameter->record = record.kind ? record.object->name : NULL;
    }
}

static void add_list_parameters(Evaluator *e, const char *name, const Annotation *type) {
    if (type->kind == TYPE_RECORD) {
        FOR_EACH (field, type->record->fields)
            add_list_parameters(e, format(e->compiler, "%s.%s", name, field.name), field.type);
    } else if (type->kind == TYPE_LIST) {
        int length = list_length(e, type);
        APPEND(e->compiler, e->graph->list_parameters, (ListParameter){name, length});
        for (int i = 0; i < length; i++)
            if (get_item_type(type, i))
                add_list_parameters(e, format(e->compiler, "%s.%d", name, i), get_item_type(type, i));
    }
}

// Puts the next leaves back together as a value of the type.
static Value assemble(Interface *interface, const Annotation *type) {
    Evaluator *e = interface->evaluator;
    if (type->kind == TYPE_LIST) {
        ValueList items = {0};
        for (int i = 0, length = list_length(e, type); i < length; i++) {
            const Annotation *item_type = get_item_type(type, i);
            APPEND(e->compiler, items, item_type ? assemble(interface, item_type) : NONE);
        }
        return sequence_value(e, VALUE_TUPLE, items);
    }
    if (type->kind != TYPE_RECORD)
        return interface->leaves.items[interface->next_leaf++].value;
    if (object_get(type->record, "__new__").kind) { // a NamedTuple
        ValueList items = {0};
        FOR_EACH (field, type->record->fields)
            APPEND(e->compiler, items, assemble(interface, field.type));
        return call_with(e, (Value){VALUE_CLASS, .object = type->record}, items.items, items.count);
    }
    Object record = {.name = type->record->name, .parent = type->record, .is_frozen = true};
    FOR_EACH (field, type->record->fields)
        table_set(e->compiler, &record.attributes, field.name, assemble(interface, field.type));
    return object_value(e, VALUE_INSTANCE, record);
}

static Actuals make_arguments(Interface *interface) {
    Compiler *c = interface->evaluator->compiler;
    Actuals arguments = {0};
    for (int i = 0; i < interface->function->parameters.count; i++) {
        Field parameter = interface->function->parameters.items[i];
        if (interface->function->definition->formals.items[i].kind == FORMAL_PLAIN)
            APPEND(c, arguments.positional, assemble(interface, parameter.type));
        else
            APPEND(c, arguments.keywords, (Keyword){parameter.name, assemble(interface, parameter.type)});
    }
    return arguments;
}

static void flatten_results(Evaluator *e, Value result, ValueList *results) {
    enter_recursion(e);
    if (class_of(e, result) == e->classes[CLASS_COMPLEX])
        result = CALL(e, from_prelude(e, "_cast"), result, dtype_value(DTYPE_C128));
    if (is_number(result) || result.kind == VALUE_TENSOR) {
        APPEND(e->compiler, *results, result);
    } else if (is_sequence(result) || (result.kind == VALUE_INSTANCE && result.object->parent->fields.count)) {
        ValueList parts = iterate(e, result);
        FOR_EACH (part, parts)
            flatten_results(e, part, results);
    } else if (result.kind != VALUE_NONE) {
        refuse(e,
               "%s() is exported, so it can return only tensors, numbers and tuples of those, not %s; "
               "a name that starts with _ makes it a helper",
               e->graph->name, describe(e, result));
    }
    leave_recursion(e);
}

static void add_results(Evaluator *e, ValueList results) {
    FOR_EACH (result, results) {
        if (result.kind == VALUE_TENSOR && dtype_is_complex(result.tensor->dtype))
            APPEND(e->compiler, e->graph->complex_results, e->graph->results.count);
        APPEND(e->compiler, e->graph->results,
               is_number(result) ? number_node(e, result, number_dtype(result))
                                 : graph_cast(tensor_read(e, result.tensor).node, result.tensor->dtype));
    }
}

// An argument that the function writes may be an uninitialized buffer, so it is not checked. Only the end of the trace
// shows which those are, so the checks are then moved before all the others.
static void check_arguments_for_nan(Interface *interface) {
    Evaluator *e = interface->evaluator;
    __typeof__(e->graph->checks) later_checks = e->graph->checks;
    e->graph->checks = (__typeof__(later_checks)){0};
    FOR_EACH (leaf, interface->leaves) {
        set_current_span(e, leaf.type->annotation->span);
        if (leaf.value.kind == VALUE_TENSOR && tensor_read(e, leaf.value.tensor).node->kind == NODE_PARAMETER)
            check_argument_for_nan(e, leaf.value.tensor, leaf.name);
    }
    for (int i = 0; i < e->graph->checks.count; i++)
        e->graph->checks.items[i].print_count = 0;
    FOR_EACH (check, later_checks)
        APPEND(e->compiler, e->graph->checks, check);
}

static void add_updates(Interface *interface) {
    Evaluator *e = interface->evaluator;
    int position = 0;
    FOR_EACH (leaf, interface->leaves) {
        if (find_binding(interface, leaf.name))
            continue;
        while (e->graph->parameters.items[position].name != leaf.name) // an annotation may have read state
            position++;
        Node *value = leaf.type->kind == TYPE_TENSOR ? tensor_read(e, leaf.value.tensor).node : NULL;
        if (value && value != graph_parameter(e->graph, position)) {
            e->graph->parameters.items[position].update = value;
            e->graph->parameters.items[position].is_written_in_grad_mode = leaf.value.tensor->is_written_in_grad_mode;
        }
        position++;
    }
}

Graph *build_export(Evaluator *e, Export export) {
    const Definition *definition = export.function->definition;
    restore_heap(e);
    start_graph(e, export.primal ? format(e->compiler, "%s_backward", definition->name) : definition->name,
                definition->span);
    e->checks_finite = e->options->checks_finite;
    e->discards_prints = export.primal;
    e->graph->requirement_limit = export.requirement_limit;
    e->unrolls_fixed_loops = export.unrolls_fixed_loops;
    e->has_rolled_loops = false;
    e->graph->docstring = clean_docstring(e->compiler, definition->docstring);

    Frame frame = {.scope = export.function->closure, .origin.span = definition->span};
    enter_frame(e, &frame);
    Interface interface = {
        .evaluator = e, .function = export.function, .leaves = flatten_parameters(e, export.function)};
    check_types(e, definition, interface.leaves);
    match_bindings(&interface);
    make_leaves(&interface);
    name_records(e, export.function);
    FOR_EACH (parameter, export.function->parameters)
        add_list_parameters(e, parameter.name, parameter.type);
    Vjp vjp = export.primal ? vjp_begin(e, export.primal, interface.leaves) : (Vjp){0};
    Actuals arguments = make_arguments(&interface);
    begin_state(e);

    set_current_span(e, (Span){0}); // so that this call adds no note to a diagnostic
    Value result = call(e, export.decorated, arguments);
    set_current_span(e, definition->span);
    ValueList results = {0};
    flatten_results(e, result, &results);
    if (export.primal) {
        add_results(e, vjp_finish(&vjp, results));
    } else {
        add_results(e, results);
        add_updates(&interface);
        commit_state(e);
        if (e->checks_finite)
            check_arguments_for_nan(&interface);
    }
    leave_frame(e);
    return e->graph;
}
