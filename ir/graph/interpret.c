// The reference interpreter. It is unoptimized, to be easy to verify: each node is computed in full by its definition.
#include "ir/interpret.h"

#include "ir/region.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct PendingCheck {
    const Check *check; // NULL stands for those of a nested region
    int last_needed_id;
} PendingCheck;

// What the function, or one iteration of a region, runs.
typedef struct RegionCode {
    NodeList nodes, results; // the latter are its NODE_FINALs and NODE_STACKs
    LIST(PendingCheck) checks;
} RegionCode;

struct Interpreter {
    Graph *graph;
    InterpreterArguments arguments;
    int node_count, slot_count;
    Array *values; // by slot
    int *uses;     // remaining uses by node id: in a graph without regions, a value is freed after its last use
    RegionCode *regions;
    bool *is_evaluated; // by node id, in the current iteration
    Interpretation failure;
    Map symbols;
    int64_t index[MAX_RANK]; // of the current element
};

// ---- Sizes and positions

static int64_t get_variable_value(const Atom *atom, void *context) {
    const Interpreter *in = context;
    if (atom->kind == ATOM_INDEX)
        return in->index[atom->position];
    const int64_t *value = MAP_GET(&in->symbols, atom->size);
    VERIFY(in->graph->compiler, value != NULL);
    return *value;
}

static int64_t evaluate_size(Interpreter *in, Size size) {
    return size_evaluate(size, get_variable_value, in);
}

static void define_symbol(Interpreter *in, Size symbol, int64_t value) {
    int64_t *defined = MAP_GET(&in->symbols, symbol);
    if (defined)
        *defined = value;
    else
        MAP_PUT(in->graph->compiler, &in->symbols, symbol, CLONE(in->graph->compiler, value));
}

static void advance_index(int64_t *index, const Array *array) {
    for (int p = array->rank - 1; p >= 0 && ++index[p] == array->sizes[p]; p--)
        index[p] = 0;
}

// Iterates `element` over the row-major offsets of `array`, and keeps the multi-index `in->index` in sync.
#define FOR_EACH_ELEMENT(element, in, array)                                                                           \
    for (int64_t element = (memset((in)->index, 0, sizeof(in)->index), 0); element < (array)->count;                   \
         element++, advance_index((in)->index, array))

// Returns the row-major offset of `index`, or -1 if it is out of range.
static int64_t linearize_index(const Array *array, const int64_t *index) {
    int64_t offset = 0;
    for (int p = 0; p < array->rank; p++) {
        if (index[p] < 0 || index[p] >= array->sizes[p])
            return -1;
        offset = offset * array->sizes[p] + index[p];
    }
    return offset;
}

static void *allocate_zeroed(Interpreter *in, int64_t count, size_t size) {
    void *memory = calloc(MAX(count, 1), size);
    if (!memory)
        fail(in->graph->compiler, "there is not enough memory to interpret a tensor of %" PRId64 " elements", count);
    return memory;
}

static Array new_array(Interpreter *in, const Shape *shape) {
    Array array = {.rank = shape->rank, .count = 1};
    for (int p = 0; p < shape->rank; p++) {
        array.sizes[p] = evaluate_size(in, shape->sizes[p]);
        VERIFY(in->graph->compiler, array.sizes[p] >= 0);
        VERIFY(in->graph->compiler, !__builtin_mul_overflow(array.count, array.sizes[p], &array.count));
    }
    array.elements = allocate_zeroed(in, array.count, sizeof(Scalar));
    return array;
}

// ---- Nodes

static void load_array(const Node *node, Array *out, const void *bytes) {
    for (int64_t element = 0; element < out->count; element++) {
        int64_t offset = element;
        if (node->panel_width) {
            int64_t columns = node->shape.sizes[1]->constant;
            offset = get_panel_offset(out->count / columns, node->panel_width, element / columns, element % columns);
        }
        out->elements[element] = scalar_load(node->dtype, bytes, offset);
    }
}

static void fill_array(Array *out, Scalar value) {
    for (int64_t element = 0; element < out->count; element++)
        out->elements[element] = value;
}

static Scalar apply_op(Op op, DType dtype, Scalar a, Scalar b) {
    return scalar_apply(op, dtype, dtype, (Scalar[]){a, b});
}

static void compute_pointwise(const Node *node, const Array *operands, Array *out) {
    DType operand_type = node->operands[node->operand_count - 1]->dtype;
    for (int64_t element = 0; element < out->count; element++) {
        Scalar values[3];
        for (int i = 0; i < node->operand_count; i++)
            values[i] = operands[i].elements[element];
        out->elements[element] = scalar_apply(node->op, node->dtype, operand_type, values);
    }
}

static bool are_conditions_true(Interpreter *in, const IndexMap *map) {
    FOR_EACH (condition, map->conditions)
        if (evaluate_size(in, condition) < 0)
            return false;
    return true;
}

// Returns the offset in `source` that `map` gives for the current element.
static int64_t get_mapped_offset(Interpreter *in, const IndexMap *map, const Array *source) {
    int64_t index[MAX_RANK];
    for (int p = 0; p < source->rank; p++)
        index[p] = evaluate_size(in, map->index[p]);
    int64_t offset = linearize_index(source, index);
    VERIFY(in->graph->compiler, offset >= 0);
    return offset;
}

// Returns the last axis whose extent is not 1, or -1.
static int find_row_axis(const Array *array) {
    int axis = array->rank - 1;
    while (axis >= 0 && array->sizes[axis] == 1)
        axis--;
    return axis;
}

// Whether each row of the view, along axis `last`, has a constant stride in its source.
static bool has_strided_rows(const IndexMap *map, int last) {
    if (last < 0 || map->conditions.count || !size_is_constant(map->domain.sizes[last]) ||
        map->domain.sizes[last]->constant < 2)
        return false;
    Size slope, rest;
    for (int d = 0; d < map->rank; d++)
        if (!size_split_linear(map->index[d], size_index(last, map->domain.sizes[last]), &slope, &rest))
            return false;
    return true;
}

// Folding transposes whole weights, for which an index for each element is too slow.
static void copy_strided_rows(Interpreter *in, const IndexMap *map, const Array *source, Array *out) {
    int last = find_row_axis(out);
    Array rows = *out;
    rows.sizes[last] = 1;
    rows.count /= out->sizes[last];
    FOR_EACH_ELEMENT (row, in, &rows) {
        int64_t start = get_mapped_offset(in, map, source);
        in->index[last] = 1;
        int64_t stride = get_mapped_offset(in, map, source) - start;
        in->index[last] = 0;
        for (int64_t i = 0; i < out->sizes[last]; i++)
            out->elements[row * out->sizes[last] + i] = source->elements[start + i * stride];
    }
}

static void compute_view(Interpreter *in, const Node *node, const Array *operands, Array *out) {
    if (has_strided_rows(node->map, find_row_axis(out))) {
        copy_strided_rows(in, node->map, operands, out);
        return;
    }
    FOR_EACH_ELEMENT (element, in, out)
        if (are_conditions_true(in, node->map))
            out->elements[element] = operands[0].elements[get_mapped_offset(in, node->map, &operands[0])];
}

static void compute_update(Interpreter *in, const Node *node, const Array *operands, Array *out) {
    const Array *base = &operands[0], *values = &operands[1];
    if (!node->accumulates)
        memcpy(out->elements, base->elements, out->count * sizeof(Scalar));
    FOR_EACH_ELEMENT (element, in, values)
        out->elements[get_mapped_offset(in, node->map, out)] = values->elements[element];
    for (int64_t element = 0; node->accumulates && element < out->count; element++)
        out->elements[element] = apply_op(OP_ADD, node->dtype, base->elements[element], out->elements[element]);
}

// Returns the offset in operands[0] that the index operands, which come last, give at `element`.
static int64_t get_indexed_offset(const Node *node, const Array *operands, int64_t element) {
    const Array *target = &operands[0];
    int64_t index[MAX_RANK];
    for (int p = 0; p < target->rank; p++)
        index[p] = operands[node->operand_count - target->rank + p].elements[element].i;
    return linearize_index(target, index);
}

static void compute_gather(const Node *node, const Array *operands, Array *out) {
    for (int64_t element = 0; element < out->count; element++) {
        int64_t offset = get_indexed_offset(node, operands, element);
        if (offset >= 0)
            out->elements[element] = operands[0].elements[offset];
    }
}

static void compute_scatter(const Node *node, const Array *operands, Array *out) {
    const Array *values = &operands[1];
    memcpy(out->elements, operands[0].elements, out->count * sizeof(Scalar));
    for (int64_t element = 0; element < values->count; element++) {
        int64_t offset = get_indexed_offset(node, operands, element);
        if (offset < 0)
            continue;
        Scalar x = values->elements[element];
        Op op = scatter_get_op(node);
        out->elements[offset] = op == OP_COUNT ? x : apply_op(op, node->dtype, out->elements[offset], x);
    }
}

static void compute_reduce(Interpreter *in, const Node *node, const Array *operands, Array *out) {
    const Array *source = &operands[0];
    fill_array(out, scalar_identity(node->op, node->dtype));
    FOR_EACH_ELEMENT (element, in, source) {
        int64_t offset = 0;
        for (int p = 0; p < source->rank; p++)
            if (!(node->axes & AXIS(p)))
                offset = offset * source->sizes[p] + in->index[p];
        out->elements[offset] = apply_op(node->op, node->dtype, out->elements[offset], source->elements[element]);
    }
}

static void compute_scan(Interpreter *in, const Node *node, const Array *operands, Array *out) {
    int axis = __builtin_ctz(node->axes);
    int64_t stride = 1;
    for (int p = axis + 1; p < out->rank; p++)
        stride *= out->sizes[p];
    FOR_EACH_ELEMENT (element, in, out) {
        Scalar previous = in->index[axis] ? out->elements[element - stride] : scalar_identity(node->op, node->dtype);
        out->elements[element] = apply_op(node->op, node->dtype, previous, operands[0].elements[element]);
    }
}

static int compare_positions(const void *a, const void *b, void *keys) {
    int64_t i = *(const int64_t *)a, j = *(const int64_t *)b;
    int64_t x = ((const Scalar *)keys)[i].i, y = ((const Scalar *)keys)[j].i;
    return x != y ? (x > y) - (x < y) : (i > j) - (i < j);
}

static void compute_sort(Interpreter *in, const Array *operands, Array *out) {
    const Array *keys = &operands[0];
    int64_t length = keys->sizes[keys->rank - 1], output_length = out->sizes[out->rank - 1];
    VERIFY(in->graph->compiler, output_length <= length);
    int64_t *positions = allocate_zeroed(in, length, sizeof *positions);
    for (int64_t row = 0; row * output_length < out->count; row++) {
        for (int64_t i = 0; i < length; i++)
            positions[i] = i;
        qsort_r(positions, length, sizeof *positions, compare_positions, keys->elements + row * length);
        for (int64_t i = 0; i < output_length; i++)
            out->elements[row * output_length + i].i = positions[i];
    }
    free(positions);
}

static void compute_node(Interpreter *in, const Node *node, const Array *operands, Array *out) {
    switch (node->kind) {
    case NODE_PARAMETER: load_array(node, out, in->arguments.parameters[node->parameter]); break;
    case NODE_RANDOM_STATE: load_array(node, out, (uint64_t[]){in->arguments.seed, in->arguments.offset}); break;
    case NODE_SPLAT: fill_array(out, node->splat); break;
    case NODE_LITERAL: load_array(node, out, node->bytes); break;
    case NODE_INDEX:
        FOR_EACH_ELEMENT (element, in, out)
            out->elements[element].i = evaluate_size(in, node->index);
        break;
    case NODE_POINTWISE: compute_pointwise(node, operands, out); break;
    case NODE_VIEW: compute_view(in, node, operands, out); break;
    case NODE_GATHER: compute_gather(node, operands, out); break;
    case NODE_SCATTER: compute_scatter(node, operands, out); break;
    case NODE_UPDATE: compute_update(in, node, operands, out); break;
    case NODE_REDUCE: compute_reduce(in, node, operands, out); break;
    case NODE_SCAN: compute_scan(in, node, operands, out); break;
    case NODE_SORT: compute_sort(in, operands, out); break;
    default: fail_bug(in->graph->compiler, "a node of kind %d has no value of its own", node->kind);
    }
}

Array interpret_node(Interpreter *in, const Node *node, const Array *operands) {
    Array out = new_array(in, &node->shape);
    compute_node(in, node, operands, &out);
    return out;
}

static void release_use(Interpreter *in, const Node *node) {
    if (!in->graph->region_count && --in->uses[node->id] == 0) {
        free(in->values[node->id].elements);
        in->values[node->id].elements = NULL;
    }
}

static const Array *run_node(Interpreter *in, const Node *node) {
    Array operands[MAX_OPERANDS], *out = &in->values[node->id];
    for (int i = 0; i < node->operand_count; i++)
        operands[i] = in->values[node->operands[i]->id];
    Array result = interpret_node(in, node, operands);
    free(out->elements); // of the previous iteration
    *out = result;
    bool is_rounded = node->kind == NODE_LITERAL || node->kind == NODE_VIEW;
    if (in->arguments.rounds_every_node && dtype_is_float(node->dtype) && !is_rounded)
        for (int64_t element = 0; element < out->count; element++)
            out->elements[element] = scalar_round(node->dtype, out->elements[element]);
    if (in->arguments.observe)
        in->arguments.observe(in, node, in->values, in->arguments.context);
    for (int i = 0; i < node->operand_count; i++)
        release_use(in, node->operands[i]);
    return out;
}

// ---- Graphs

static void free_values(void *interpreter) {
    const Interpreter *in = interpreter;
    for (int slot = 0; slot < in->slot_count; slot++)
        free(in->values[slot].elements);
}

static Interpreter *new_interpreter(Graph *graph, const InterpreterArguments *arguments, int *uses) {
    Compiler *c = graph->compiler;
    Interpreter *in = NEW(c, Interpreter);
    *in = (Interpreter){.graph = graph, .arguments = *arguments, .node_count = graph->nodes.count, .uses = uses};
    in->slot_count = (graph->region_count ? 2 : 1) * in->node_count;
    in->values = NEW_ARRAY(c, Array, in->slot_count);
    compiler_defer(c, free_values, in);
    return in;
}

static Interpretation make_error_result(Interpreter *in, const Message *message) {
    Compiler *c = in->graph->compiler;
    Message resolved = {.text = message->text, .pieces = message->pieces};
    FOR_EACH (value, message->values)
        APPEND(c, resolved.values, size_constant(value->pool, evaluate_size(in, value)));
    return (Interpretation){.error = message, .error_text = message_string(c, &resolved)};
}

static void define_arguments(Interpreter *in) {
    const Graph *graph = in->graph;
    for (int i = 0; i < graph->dims.count; i++)
        define_symbol(in, graph->dims.items[i], in->arguments.dims[i]);
    for (int i = 0; i < graph->parameters.count; i++)
        if (graph->parameters.items[i].kind == PARAMETER_INT)
            define_symbol(in, graph->parameters.items[i].symbol, *(const int64_t *)in->arguments.parameters[i]);
}

// The id of the last node that a check needs: its condition, or a computed size in its message.
static int get_last_needed_id(const Graph *graph, const Check *check) {
    SizeList symbols = {0};
    FOR_EACH (value, check->message.values)
        if (value->is_computed)
            size_collect_symbols(value, &symbols);
    int id = check->condition->id;
    FOR_EACH (symbol, symbols)
        FOR_EACH (computed, graph->computed_sizes)
            id = computed.symbol == symbol ? MAX(id, computed.value->id) : id;
    return id;
}

// ---- Regions

static void run_region(Interpreter *in, const Region *region);
static void evaluate_node(Interpreter *in, const Node *node);

static RegionCode *get_region_code(const Interpreter *in, const Region *region) {
    return &in->regions[region ? region->id + 1 : 0];
}

// Adds the check to its region, and a placeholder to each enclosing one, so that checks fail in the source's order.
static void add_pending_check(Interpreter *in, const Check *check) {
    Compiler *c = in->graph->compiler;
    APPEND(c, get_region_code(in, check->region)->checks, (PendingCheck){check, get_last_needed_id(in->graph, check)});
    for (const Region *region = check->region; region; region = region->parent)
        APPEND(c, get_region_code(in, region->parent)->checks, (PendingCheck){NULL, region->node->id});
}

static void index_regions(Interpreter *in) {
    const Graph *graph = in->graph;
    in->regions = NEW_ARRAY(graph->compiler, RegionCode, graph->region_count + 1);
    in->is_evaluated = NEW_ARRAY(graph->compiler, bool, in->node_count);
    FOR_EACH (node, graph->nodes) {
        if (!in->uses[node->id])
            continue;
        APPEND(graph->compiler, get_region_code(in, node->region)->nodes, node);
        if (node->kind == NODE_FINAL || node->kind == NODE_STACK)
            APPEND(graph->compiler, get_region_code(in, node->operands[0]->body)->results, node);
    }
    for (int i = 0; i < graph->checks.count; i++)
        add_pending_check(in, &graph->checks.items[i]);
}

static void reset_slot(Interpreter *in, int slot, Array value) {
    free(in->values[slot].elements);
    in->values[slot] = value;
    if (in->arguments.observe_copy)
        in->arguments.observe_copy(in->values, slot, NO_SLOT, 0, in->arguments.context);
}

static void copy_elements(Interpreter *in, int destination, int source, int64_t offset) {
    const Array *from = &in->values[source], *to = &in->values[destination];
    VERIFY(in->graph->compiler, offset + from->count <= to->count);
    memcpy(to->elements + offset, from->elements, from->count * sizeof(Scalar));
    if (in->arguments.observe_copy)
        in->arguments.observe_copy(in->values, destination, source, offset, in->arguments.context);
}

static void copy_slot(Interpreter *in, int destination, int source) {
    Array copy = in->values[source];
    copy.elements = allocate_zeroed(in, copy.count, sizeof(Scalar));
    reset_slot(in, destination, copy);
    copy_elements(in, destination, source, 0);
}

static void check_requirements(Interpreter *in, const Requirement *requirements, int count) {
    for (int i = 0; i < count && !in->failure.error; i++)
        if (evaluate_size(in, requirements[i].nonnegative) < 0)
            in->failure = make_error_result(in, &requirements[i].message);
}

// Assigns the initial or the next value of all the variables at once, since one may be another's next value.
static void assign_variables(Interpreter *in, const Node *loop, bool is_initial) {
    for (int i = 0; i < loop_count_variables(loop); i++) {
        LoopVariable variable = loop_get_variable(loop->operands, i);
        const Node *value = is_initial ? variable.initial : variable.next;
        evaluate_node(in, value);
        if (in->failure.error)
            return;
        copy_slot(in, in->node_count + variable.carried->id, value->id);
    }
    for (int i = 0; i < loop_count_variables(loop); i++) {
        int id = loop_get_variable(loop->operands, i).carried->id;
        copy_slot(in, id, in->node_count + id);
    }
}

static void run_iteration(Interpreter *in, const Node *loop, int64_t index) {
    const Region *region = loop->body;
    if (!region->is_branch)
        define_symbol(in, region->index, index);
    check_requirements(in, region->requirements.items, region->requirements.count);
    run_region(in, region);
    FOR_EACH (result, get_region_code(in, region)->results) {
        const Node *value = result->operands[1];
        evaluate_node(in, value);
        if (result->kind == NODE_STACK && !in->failure.error)
            copy_elements(in, result->id, value->id, index * in->values[value->id].count);
    }
    assign_variables(in, loop, false);
}

static void run_loop(Interpreter *in, const Node *loop) {
    const Region *region = loop->body;
    const Node *condition = loop->operands[0];
    NodeList results = get_region_code(in, region)->results;
    if (condition->region != region)
        evaluate_node(in, condition);
    assign_variables(in, loop, true);
    FOR_EACH (result, results)
        if (result->kind == NODE_STACK)
            reset_slot(in, result->id, new_array(in, &result->shape));
    int64_t trip_count = region->trip_count ? evaluate_size(in, region->trip_count) : INT64_MAX, count = 0;
    for (; !in->failure.error && count < trip_count && in->values[condition->id].elements->i; count++)
        run_iteration(in, loop, region->is_reversed ? trip_count - 1 - count : count);
    FOR_EACH (result, results)
        if (result->kind == NODE_FINAL && !in->failure.error)
            copy_slot(in, result->id, result->operands[1]->id);
    reset_slot(in, loop->id, new_array(in, &loop->shape));
    in->values[loop->id].elements->i = count;
}

// A node that a loop captures may come after the loop, if only a stack needs it. It is then evaluated on demand.
static void evaluate_node(Interpreter *in, const Node *node) {
    if (in->is_evaluated[node->id] || in->failure.error)
        return;
    if (node->kind == NODE_LOOP)
        run_loop(in, node);
    else
        for (int i = 0; i < (node_is_control_flow(node) ? MIN(node->operand_count, 1) : node->operand_count); i++)
            evaluate_node(in, node->operands[i]);
    if (in->failure.error)
        return;
    if (!node_is_control_flow(node))
        run_node(in, node);
    in->is_evaluated[node->id] = true;
    FOR_EACH (computed, in->graph->computed_sizes)
        if (computed.value == node)
            define_symbol(in, computed.symbol, in->values[node->id].elements->i);
}

// Runs the checks from `*position` on that need no node after `id`.
static void run_checks(Interpreter *in, const RegionCode *code, int *position, int id) {
    for (; *position < code->checks.count && code->checks.items[*position].last_needed_id <= id; ++*position) {
        const Check *check = code->checks.items[*position].check;
        if (check)
            evaluate_node(in, check->condition);
        if (check && !in->failure.error && !in->values[check->condition->id].elements->i)
            in->failure = make_error_result(in, &check->message);
    }
}

// A splat or an index is hoisted out of a branch, and its shape may be valid only where that is taken.
static bool has_negative_extent(Interpreter *in, const Node *node) {
    for (int p = 0; p < node->shape.rank && !in->failure.error; p++)
        if (evaluate_size(in, node->shape.sizes[p]) < 0)
            return true;
    return false;
}

// Each check runs as early as possible, since later nodes may be undefined if it fails.
static void run_region(Interpreter *in, const Region *region) {
    const RegionCode *code = get_region_code(in, region);
    FOR_EACH (node, code->nodes)
        in->is_evaluated[node->id] = false;
    int position = 0;
    FOR_EACH (node, code->nodes) {
        run_checks(in, code, &position, node->id - 1);
        if (node->operand_count || !has_negative_extent(in, node))
            evaluate_node(in, node);
    }
    run_checks(in, code, &position, in->node_count);
}

// ---- Entry points

Interpretation interpret(Graph *graph, const InterpreterArguments *arguments) {
    Interpreter *in = new_interpreter(graph, arguments, graph_count_uses(graph));
    define_arguments(in);
    index_regions(in);
    check_requirements(in, graph->requirements.items, graph->requirements.count);
    run_region(in, NULL);
    return in->failure.error ? in->failure : (Interpretation){.values = in->values};
}

static const void *encode_array(Compiler *c, DType dtype, const Array *array) {
    void *bytes = allocate(c, array->count, dtype_bytes(dtype));
    for (int64_t element = 0; element < array->count; element++)
        scalar_store(dtype, bytes, element, array->elements[element]);
    return bytes;
}

const void **interpret_constants(Graph *graph, NodeList nodes) {
    Compiler *c = graph->compiler;
    Interpreter *in =
        new_interpreter(graph, &(InterpreterArguments){.rounds_every_node = true}, graph_count_uses_by(graph, nodes));
    const void **bytes = NEW_ARRAY(c, const void *, nodes.count);
    int result_count = 0;
    FOR_EACH (node, graph->nodes) {
        if (!in->uses[node->id])
            continue;
        const Array *value = run_node(in, node);
        if (node == nodes.items[result_count]) {
            bytes[result_count++] = encode_array(c, node->dtype, value);
            release_use(in, node);
        }
    }
    VERIFY(c, result_count == nodes.count);
    return bytes;
}
