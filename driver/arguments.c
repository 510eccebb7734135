// From NAME=VALUE on the command line to the slots of a call's frame.
#include "driver/call.h"
#include "driver/checkpoint.h"
#include "driver/literal.h"
#include "driver/safetensors.h"
#include "runtime/checkpoint.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct GivenValue {
    Binding value;
    bool is_literal; // a literal may be promoted to a higher category, such as 1 to a float
    bool is_present;
} GivenValue;

typedef struct ArgumentParser {
    Compiler *compiler;
    InProcessCall *call;
    const AbiSlot *slots;
    GivenValue *given; // by slot
    Matcher matcher;
    const Binding **matches; // by slot: its tensor in the last checkpoint that has one
    StringList checkpoint_paths;
} ArgumentParser;

void call_define(InProcessCall *call, Size symbol, int64_t value) {
    Compiler *c = call->compilation->compiler;
    MAP_PUT(c, &call->sizes, symbol, CLONE(c, value));
}

static int64_t get_symbol_value(const Atom *atom, void *call) {
    return *(const int64_t *)MAP_GET(&((const InProcessCall *)call)->sizes, atom->size);
}

int64_t call_evaluate(const InProcessCall *call, Size size) {
    return size_evaluate(size, get_symbol_value, (void *)call);
}

static void free_tensor(void *tensor) {
    tdsl_tensor_free(tensor);
}

// ---- Parsing the values

static int find_slot(const ArgumentParser *p, const char *name) {
    for (int i = 0; i < p->call->signature->first_state; i++)
        if (strcmp(p->slots[i].name, name) == 0)
            return i;
    return -1;
}

static void set_value(ArgumentParser *p, const char *name, Binding value, bool is_literal) {
    int slot = find_slot(p, name);
    if (slot < 0)
        fail(p->compiler, "there is no parameter or size '%s' in %s", name,
             format_python_signature(p->compiler, p->call->signature));
    p->given[slot] = (GivenValue){value, is_literal, true};
}

static Binding load_npy(Compiler *c, const char *path) {
    tdsl_tensor *tensor;
    if (tdsl_tensor_load(NULL, path, &tensor) != TDSL_OK)
        fail(c, "%s", tdsl_message(NULL));
    compiler_defer(c, free_tensor, tensor);
    return (Binding){
        .dtype = (DType)tensor->dtype, .rank = tensor->rank, .sizes = tensor->shape, .bytes = tensor->data};
}

static bool is_within_parameter(const char *name, const char *parameter) {
    size_t length = strlen(parameter);
    return strncmp(name, parameter, length) == 0 && (!name[length] || name[length] == '.');
}

static bool has_state_name(const ArgumentParser *p, Checkpoint checkpoint) {
    Map stored_names = {0};
    FOR_EACH (tensor, checkpoint.tensors)
        map_put(p->compiler, &stored_names, tensor.name, strlen(tensor.name), tensor.name);
    FOR_EACH (tensor, p->call->compilation->module->state)
        FOR_EACH (name, tensor.names)
            if (map_get(&stored_names, name, strlen(name)))
                return true;
    return false;
}

static bool matches_any_parameter(Compiler *c, Checkpoint checkpoint, StringList names) {
    Matcher matcher = {.compiler = c};
    int index = matcher_add_checkpoint(&matcher, checkpoint);
    return matcher_match_parameters(&matcher, index, names, NEW_ARRAY(c, const Binding *, names.count)) > 0;
}

// The state loads a checkpoint that matches none of `parameter_names`, or that has some of its tensors by their full
// names. Returns whether the parameters take the checkpoint.
static bool assign_checkpoint(ArgumentParser *p, const char *variable, Checkpoint checkpoint,
                              StringList parameter_names) {
    Compiler *c = p->compiler;
    bool is_for_parameters =
        variable ? parameter_names.count > 0 : matches_any_parameter(c, checkpoint, parameter_names);
    if (!is_for_parameters || (!variable && has_state_name(p, checkpoint)))
        APPEND(c, p->call->state_checkpoints, ((StateCheckpoint){checkpoint.path, variable}));
    return is_for_parameters;
}

// `parameter` is the name of a parameter, of a record inside one or of a variable of the state, or NULL for all.
static void load_checkpoint_values(ArgumentParser *p, const char *parameter, const char *path) {
    Compiler *c = p->compiler;
    Checkpoint checkpoint = checkpoint_load(c, path, 1, &p->call->compilation->outputs.inputs);
    APPEND(c, p->checkpoint_paths, path);
    StringList names = {0};
    int first = 0;
    for (int i = 0; i < p->call->signature->first_state; i++) {
        if (parameter && !is_within_parameter(p->slots[i].name, parameter))
            continue;
        first = names.count ? first : i;
        APPEND(c, names, p->slots[i].name);
    }
    if (p->call->signature->state_argument && !assign_checkpoint(p, parameter, checkpoint, names))
        return;
    // A parameter that is not a record takes a file's only tensor, whatever its name.
    if (parameter && checkpoint.tensors.count == 1 && (!names.count || find_slot(p, parameter) >= 0)) {
        set_value(p, parameter, checkpoint.tensors.items[0], false);
        return;
    }
    const Binding **matches = NEW_ARRAY(c, const Binding *, names.count);
    if (!matcher_match_parameters(&p->matcher, matcher_add_checkpoint(&p->matcher, checkpoint), names, matches) &&
        parameter)
        fail(c, "%s has no tensor for %s", path, parameter);
    for (int i = 0; i < names.count; i++) {
        if (!matches[i])
            continue;
        p->matches[first + i] = matches[i];
        p->given[first + i] = (GivenValue){.value = *matches[i], .is_present = true};
    }
}

static void parse_argument(ArgumentParser *p, const char *argument) {
    Compiler *c = p->compiler;
    size_t length = strcspn(argument, "=/");
    const char *name = argument[length] == '=' ? format(c, "%.*s", (int)length, argument) : NULL;
    const char *value = name ? argument + length + 1 : argument;
    if (tdsl_is_checkpoint_path(value) || !name) {
        load_checkpoint_values(p, name, value);
    } else if (get_file_format(value) == FORMAT_NPY) {
        set_value(p, name, load_npy(c, value), false);
        APPEND(c, p->call->compilation->outputs.inputs, value);
    } else {
        set_value(p, name, literal_parse(c, name, value), true);
    }
}

static void check_checkpoints(const ArgumentParser *p) {
    Compiler *c = p->compiler;
    StringList names = {0};
    bool *is_given = NEW_ARRAY(c, bool, p->call->signature->first_state);
    for (int i = 0; i < p->call->signature->first_state; i++) {
        APPEND(c, names, p->slots[i].name);
        is_given[i] = p->given[i].is_present;
    }
    if (!p->matcher.allows_partial)
        check_shards_complete(c, p->checkpoint_paths);
    matcher_check_records(&p->matcher, names, p->matches, is_given);
    matcher_check_unused(&p->matcher);
}

// ---- Binding the values to the signature

static const char *format_binding_type(Compiler *c, const Binding *value) {
    Text type = {.compiler = c};
    text_add(&type, "%s[%s", value->dtype == DTYPE_COUNT ? "?" : dtype_name(value->dtype), value->rank ? "" : "()");
    for (int axis = 0; axis < value->rank; axis++)
        text_add(&type, "%s%" PRId64, axis ? ", " : "", value->sizes[axis]);
    text_add(&type, "]");
    return text_string(&type);
}

static _Noreturn void fail_type_mismatch(const ArgumentParser *p, int slot, const char *detail) {
    Compiler *c = p->compiler;
    fail(c, "%s must be %s%s, but is %s", p->slots[slot].name, slot_format_type(c, &p->slots[slot]), detail,
         format_binding_type(c, &p->given[slot].value));
}

static _Noreturn void fail_missing_value(const ArgumentParser *p, int slot) {
    const char *name = p->slots[slot].name;
    fail(p->compiler, "%s needs a value for %s: %s; give it as %s=VALUE", p->call->signature->graph->name, name,
         slot_format_type(p->compiler, &p->slots[slot]), name);
}

static int get_dtype_category(DType dtype) {
    return dtype_is_complex(dtype) ? 3 : (dtype != DTYPE_BOOL) + dtype_is_float(dtype);
}

static void check_category_and_rank(const ArgumentParser *p, int slot) {
    const GivenValue *given = &p->given[slot];
    int from = get_dtype_category(given->value.dtype), to = get_dtype_category(p->slots[slot].dtype);
    bool is_convertible = from == to || (given->is_literal && (from < to || from == get_dtype_category(DTYPE_I64)));
    if (given->value.dtype == DTYPE_COUNT || !is_convertible || given->value.rank != p->slots[slot].shape.rank)
        fail_type_mismatch(p, slot, "");
}

static void convert_elements(const ArgumentParser *p, int slot, void *elements) {
    const Binding *value = &p->given[slot].value;
    DType dtype = p->slots[slot].dtype;
    int64_t count = binding_count_elements(value);
    if (value->dtype == dtype && count > 0) {
        memcpy(elements, value->bytes, count * dtype_bytes(dtype));
        return;
    }
    DType source = dtype_component(value->dtype);
    int stride = dtype_is_complex(dtype) && source == value->dtype ? 2 : 1; // the imaginary parts stay 0
    count *= dtype_is_complex(value->dtype) ? 2 : 1;
    dtype = dtype_component(dtype);
    for (int64_t i = 0; i < count; i++) {
        Scalar element = scalar_load(source, value->bytes, i), cast = scalar_apply(OP_CAST, dtype, source, &element);
        if (!dtype_is_float(dtype) && cast.i != element.i)
            fail(p->compiler, "%s holds %" PRId64 ", which doesn't fit %s", p->slots[slot].name, element.i,
                 dtype_name(dtype));
        scalar_store(dtype, elements, i * stride, cast);
    }
}

// A dim that isn't given is read from the first tensor that is given and has it.
static int64_t infer_dim(const ArgumentParser *p, int dim) {
    for (int slot = 0; slot < p->call->signature->first_state; slot++) {
        int axis = slot_find_axis(&p->slots[slot], p->slots[dim].size);
        if (axis >= 0 && p->given[slot].is_present)
            return p->given[slot].value.sizes[axis];
    }
    fail_missing_value(p, dim);
}

static void bind_scalar(const ArgumentParser *p, int slot) {
    int64_t *value = &p->call->frame[slot];
    if (p->given[slot].is_present)
        convert_elements(p, slot, value);
    else
        *value = infer_dim(p, slot);
    if (slot_is_size(&p->slots[slot]))
        call_define(p->call, p->slots[slot].size, *value);
}

// Floats are uniform in [0, 1) and bools are random. Integers stay 0, which is a valid index of any nonempty axis.
static void generate_values(tdsl_tensor *tensor, int seed) {
    DType dtype = dtype_component((DType)tensor->dtype);
    int64_t count = tensor->count * (dtype_is_complex((DType)tensor->dtype) ? 2 : 1);
    unsigned short state[3] = {(unsigned short)seed};
    for (int64_t i = 0; i < count && get_dtype_category(dtype) != get_dtype_category(DTYPE_I64); i++) {
        double uniform = erand48(state);
        scalar_store(dtype, tensor->data, i,
                     dtype == DTYPE_BOOL ? (Scalar){.i = uniform < 0.5} : (Scalar){.f = uniform});
    }
}

static void bind_tensor(const ArgumentParser *p, int index) {
    const AbiSlot *slot = &p->slots[index];
    const GivenValue *given = &p->given[index];
    int64_t sizes[MAX_RANK];
    bool has_valid_shape = true;
    for (int axis = 0; axis < slot->shape.rank; axis++)
        has_valid_shape &= (sizes[axis] = call_evaluate(p->call, slot->shape.sizes[axis])) >= 0;
    if (given->is_present && slot->shape.rank &&
        memcmp(sizes, given->value.sizes, slot->shape.rank * sizeof *sizes) != 0) {
        const char *expected = format_binding_type(
            p->compiler, &(Binding){.dtype = slot->dtype, .rank = slot->shape.rank, .sizes = sizes});
        bool is_symbolic = strcmp(expected, slot_format_type(p->compiler, slot)) != 0;
        fail_type_mismatch(p, index, is_symbolic ? format(p->compiler, ", here %s", expected) : "");
    }
    if (!has_valid_shape)
        return; // the compiled function rejects these sizes, and names the violated requirement
    tdsl_tensor **tensor = &p->call->tensors[index];
    if (tdsl_tensor_zeros(NULL, (tdsl_dtype)slot->dtype, slot->shape.rank, sizes, TDSL_CPU, tensor) != TDSL_OK)
        fail(p->compiler, "cannot make %s: %s", slot->name, tdsl_message(NULL));
    compiler_defer(p->compiler, free_tensor, *tensor);
    p->call->frame[index] = (intptr_t)(*tensor)->data;
    if (given->is_present)
        convert_elements(p, index, (*tensor)->data);
    else if (slot->role == ROLE_TENSOR)
        generate_values(*tensor, index);
}

void call_parse_arguments(InProcessCall *call, bool generates_inputs) {
    const Signature *signature = call->signature;
    Compiler *c = call->compilation->compiler;
    ArgumentParser p = {
        c,
        call,
        signature->slots.items,
        NEW_ARRAY(c, GivenValue, signature->slots.count),
        .matcher = {.compiler = c, .allows_partial = call->compilation->options->frontend.allows_partial_binding},
        .matches = NEW_ARRAY(c, const Binding *, signature->slots.count)};
    FOR_EACH (argument, call->compilation->options->values)
        parse_argument(&p, argument);
    check_checkpoints(&p);
    for (int slot = 0; slot < signature->first_state; slot++) {
        if (p.given[slot].is_present)
            check_category_and_rank(&p, slot);
        else if (p.slots[slot].role != ROLE_DIM && !(generates_inputs && p.slots[slot].role == ROLE_TENSOR))
            fail_missing_value(&p, slot);
    }
    for (int slot = 0; slot < signature->first_state; slot++)
        if (!slot_is_pointer(&p.slots[slot]))
            bind_scalar(&p, slot);
    for (int slot = signature->first_parameter; slot < signature->slots.count; slot++)
        if (slot_is_pointer(&p.slots[slot]) && !signature_is_state_slot(signature, slot))
            bind_tensor(&p, slot);
}
