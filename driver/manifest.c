// The manifest: the functions' signatures as JSON.
#include "driver/json.h"
#include "driver/state.h"

json_t *size_to_json(Size size) {
    return size_is_constant(size) ? json_integer(size->constant) : json_string(size_string(size));
}

static json_t *tensor_to_json(const AbiSlot *slot) {
    json_t *shape = json_array();
    for (int axis = 0; axis < slot->shape.rank; axis++) {
        const char *computed = slot->computed_names[axis];
        json_array_append_new(shape, computed ? json_string(computed) : size_to_json(slot->shape.sizes[axis]));
    }
    return json_pack("{s:s, s:s, s:o}", "name", slot->name, "dtype", dtype_name(slot->dtype), "shape", shape);
}

static json_t *parameter_to_json(const AbiSlot *slot) {
    const char *kind = slot->role == ROLE_TENSOR ? "tensor" : slot->role == ROLE_FLOAT ? "float" : "int";
    json_t *parameter = tensor_to_json(slot);
    json_object_set_new(parameter, "written", json_boolean(slot->is_written));
    json_object_set_new(parameter, "kind", json_string(kind));
    return parameter;
}

static void add_computed_dims(json_t *computed_dims, const AbiSlot *result) {
    for (int axis = 0; axis < result->shape.rank; axis++)
        if (result->computed_names[axis])
            json_array_append_new(computed_dims, json_pack("{s:s, s:o}", "name", result->computed_names[axis], "max",
                                                           size_to_json(result->shape.sizes[axis])));
}

static json_t *build_list_lengths(const Graph *graph) {
    json_t *lengths = json_object();
    FOR_EACH (list, graph->list_parameters)
        json_object_set_new(lengths, list.name, json_integer(list.length));
    return lengths;
}

static json_t *build_grad_mode_writes(const Graph *graph) {
    json_t *names = json_array();
    for (int i = 0; i < graph->parameters.count - graph->state_count; i++)
        if (graph->parameters.items[i].is_written_in_grad_mode)
            json_array_append_new(names, json_string(graph->parameters.items[i].name));
    return names;
}

static bool draws_random_numbers(Graph *graph) {
    const int *use_counts = graph_count_uses(graph);
    FOR_EACH (node, graph->nodes)
        if (node->kind == NODE_RANDOM_STATE && use_counts[node->id])
            return true;
    return false;
}

static json_t *function_to_json(const Signature *signature) {
    json_t *dims = json_array(), *parameters = json_array(), *results = json_array();
    json_t *computed_dims = json_array();
    for (int i = 0; i < signature->slots.count; i++) {
        const AbiSlot *slot = &signature->slots.items[i];
        if (slot->role == ROLE_DIM) {
            json_array_append_new(dims, json_string(slot->name));
        } else if (slot->role == ROLE_RESULT) {
            json_array_append_new(results, tensor_to_json(slot));
            add_computed_dims(computed_dims, slot);
        } else if (slot->role != ROLE_COMPUTED_DIM && !signature_is_state_slot(signature, i)) {
            json_array_append_new(parameters, parameter_to_json(slot));
        }
    }
    return json_pack("{s:s, s:s, s:o, s:o, s:o, s:o, s:o, s:o, s:s?, s:s, s:s, s:s, s:s}",                       //
                     "name", signature->graph->name, "symbol", signature->symbol,                                //
                     "dims", dims, "parameters", parameters, "results", results, "computed_dims", computed_dims, //
                     "list_lengths", build_list_lengths(signature->graph),                                       //
                     "grad_mode_writes", build_grad_mode_writes(signature->graph),                               //
                     "docstring", signature->graph->docstring,                                                   //
                     "shapes_symbol", signature->shapes_symbol, "workspace_symbol", signature->workspace_symbol, //
                     "checked_symbol", signature->checked_symbol, "packed_symbol", signature->packed_symbol);
}

// Returns false if a name is not valid UTF-8.
static bool add_state_tensor(json_t *tensors, const StateTensor *tensor, const tdsl_state_field *field) {
    json_t *names = json_array(), *shape = json_array();
    bool is_valid = true;
    FOR_EACH (name, tensor->names)
        is_valid &= json_array_append_new(names, json_string(name)) == 0;
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        json_array_append_new(shape, size_to_json(tensor->shape.sizes[axis]));
    json_t *entry =
        json_pack("{s:o, s:s, s:o, s:I, s:b}", "names", names, "dtype", dtype_name(tensor->dtype), "shape", shape,
                  "offset", (json_int_t)field->data_offset, "module_member", tensor->is_module_member);
    return json_array_append_new(tensors, entry) == 0 && is_valid;
}

static bool add_state(json_t *manifest, const Compilation *compilation) {
    const StateInterface *state = compilation->state;
    json_t *tensors = json_array();
    json_t *entry = json_pack("{s:s, s:I, s:i, s:o}", "type", state->type_name, "bytes",
                              (json_int_t)state->memory_bytes, "alignment", TDSL_STATE_ALIGNMENT, "tensors", tensors);
    bool is_valid = json_object_set_new(manifest, "state", entry) == 0;
    for (int i = 0; is_valid && i < compilation->module->state.count; i++)
        is_valid = add_state_tensor(tensors, &compilation->module->state.items[i], &state->layout->fields[i]);
    for (int i = 0; i < STATE_FUNCTION_COUNT; i++)
        if (state_has_function(compilation, i))
            json_object_set_new(entry, format(compilation->compiler, "%s_symbol", STATE_FUNCTION_NAMES[i]),
                                json_string(state->symbols[i]));
    if (compilation->device_module)
        json_object_set_new(
            entry, "cuda",
            launches_to_json(state->initializer, compilation_get_plans(compilation, state->initializer)));
    return is_valid;
}

// Returns false if a name is not valid UTF-8.
static bool add_quantized_tensors(json_t *manifest, const Compilation *compilation) {
    json_t *names = json_array();
    const char *format_name = QUANTIZE_FORMAT_NAMES[compilation->options->quantize_format];
    bool is_valid = true;
    FOR_EACH (name, compilation->quantized_names)
        is_valid &= json_array_append_new(names, json_string(name)) == 0;
    json_t *entry = json_pack("{s:s, s:o}", "format", format_name, "tensors", names);
    return json_object_set_new(manifest, "quantized", entry) == 0 && is_valid;
}

Bytes generate_manifest(const Compilation *compilation) {
    Compiler *c = compilation->compiler;
    const char *device = compilation->options->frontend.device == DEVICE_CUDA ? "cuda" : "cpu";
    json_t *functions = json_array();
    json_t *manifest = json_defer_free(c, json_pack("{s:s, s:s?, s:o}", "device", device, "docstring",
                                                    compilation->module->docstring, "functions", functions));
    bool is_valid = manifest;
    for (int i = 0; is_valid && i < compilation->function_count; i++) {
        json_t *function = function_to_json(&compilation->signatures[i]);
        is_valid = json_array_append_new(functions, function) == 0;
        if (is_valid && draws_random_numbers(compilation->signatures[i].graph))
            json_object_set_new(function, "random", json_true());
        if (is_valid && compilation->signatures[i].state_argument)
            json_object_set_new(function, "state",
                                json_string(state_is_written(&compilation->signatures[i]) ? "written" : "read"));
        if (is_valid && compilation->device_module)
            is_valid = json_object_set_new(function, "cuda",
                                           launches_to_json(&compilation->signatures[i], compilation->plans[i])) == 0;
    }
    if (is_valid && compilation->quantized_names.count)
        is_valid = add_quantized_tensors(manifest, compilation);
    if (!is_valid || (compilation->state && !add_state(manifest, compilation)))
        fail(c, "cannot make the manifest: a name or a docstring is not valid UTF-8");
    Text text = json_serialize(c, manifest, JSON_INDENT(2));
    text_add(&text, "\n");
    return text_to_bytes(&text);
}

Function *build_manifest_function(const Compilation *compilation) {
    Bytes manifest = generate_manifest(compilation);
    Builder b = builder_new(compilation->compiler, "tdsl_manifest", NULL, TYPE_POINTER);
    b.function->is_exported = true;
    emit_return(&b, emit_data(&b, manifest.start, (int64_t)manifest.length + 1)); // with the terminating NUL
    return b.function;
}
