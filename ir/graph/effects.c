// What a graph does besides computing nodes: computed sizes, requirements, checks and prints.
#include "ir/graph/internal.h"

#include <math.h>

enum { MAX_REQUIREMENTS = 4096 }; // bounds compile time: each proof may use all of them

static Region *mark_effect(Region *region) {
    if (region)
        region->has_effects = true;
    return region;
}

Size graph_computed_size(Node *value, Size upper) {
    Graph *graph = value->graph;
    Compiler *c = graph->compiler;
    VERIFY(c, value->dtype == DTYPE_I64 && value->shape.rank == 0);
    if (value->kind == NODE_SPLAT)
        return size_constant(graph->sizes, value->splat.i);
    value = graph_import(value);
    FOR_EACH (computed, graph->computed_sizes)
        if (computed.value == value && computed.region == value->region)
            return computed.symbol;
    Symbol symbol = {
        .name = format(c, "n%d", graph->computed_sizes.count),
        .max = SIZE_LIMIT - 1,
        .upper = upper,
        .hint = (int64_t)fmin(ceil(size_estimate(upper) / 2), (double)SIZE_LIMIT),
        .is_computed = true,
        .region = value->region,
    };
    APPEND(c, graph->computed_sizes,
           (ComputedSize){size_symbol(graph->sizes, symbol), value, mark_effect(value->region)});
    if (value->region)
        APPEND(c, value->region->symbols, LAST(graph->computed_sizes).symbol);
    return LAST(graph->computed_sizes).symbol;
}

const char *format_source_location(const Graph *graph, Span span) {
    if (!span_is_users(span))
        span = graph->span;
    return span.source ? format(graph->compiler, "%s:%d:%d", span.source->path, span_line(span), span_column(span))
                       : graph->name;
}

static Message copy_message(Graph *graph, Message message) {
    if (!span_is_users(message.span))
        message.span = graph_get_current_span(graph);
    message.values.items = duplicate(graph->compiler, message.values.items, message.values.count, sizeof(Size));
    message.values.capacity = message.values.count;
    message.pieces.items = duplicate(graph->compiler, message.pieces.items, message.pieces.count, sizeof(MessagePiece));
    message.pieces.capacity = message.pieces.count;
    return message;
}

static void import_message(Graph *graph, Message message) {
    FOR_EACH (value, message.values)
        graph_find_size_region(graph, value);
    for (int i = 0; i < message.pieces.count; i++)
        if (message.pieces.items[i].value)
            message.pieces.items[i].value = graph_import(message.pieces.items[i].value);
}

// Requirements are checked on entry, before any node is computed. Returns whether `message` referred to a node.
static bool replace_nodes_with_descriptions(Message *message) {
    bool has_nodes = false;
    for (int i = 0; i < message->pieces.count; i++) {
        MessagePiece *piece = &message->pieces.items[i];
        has_nodes |= piece->value != NULL;
        if (piece->value)
            *piece = (MessagePiece){PRINT_TEXT, piece->description, .size_count = piece->size_count};
    }
    return has_nodes;
}

// Whether `size` has a value at the start of `region`: of the call, or of each iteration.
static bool is_known_on_entry(Size size, const Region *region) {
    SizeList symbols = {0};
    if (size->is_computed)
        size_collect_symbols(size, &symbols);
    FOR_EACH (symbol, symbols) {
        const Region *owner = symbol->is_computed ? size_as_atom(symbol)->symbol.region : NULL;
        if (symbol->is_computed && (!region || (owner && owner->family == region->family && symbol != region->index)))
            return false;
    }
    return true;
}

// A requirement leaves the loops that it doesn't depend on, as the nodes that rely on it do.
static Region *find_requirement_region(Graph *graph, Size nonnegative) {
    return get_deeper_region(graph_find_size_region(graph, nonnegative), find_innermost_branch(graph->region));
}

// Replaces a message that can't be formatted in `region` by the text that a compile error would have.
static Message hoist_message(Graph *graph, Message message, const Region *region) {
    bool is_available = true;
    FOR_EACH (value, message.values)
        is_available &= region_contains(graph_find_size_region(graph, value), region);
    FOR_EACH (piece, message.pieces)
        is_available &= !piece.value || region_contains(piece.value->region, region);
    return is_available ? message : message_without_values(graph->compiler, &message);
}

static void add_check(Node *condition, Message message, Region *region, int print_count) {
    Graph *graph = condition->graph;
    message_add_callers(graph, &message);
    APPEND(graph->compiler, graph->checks, (Check){condition, message, print_count, mark_effect(region)});
}

static void add_requirement(Graph *graph, Requirement requirement, Region *region) {
    Compiler *c = graph->compiler;
    if ((region ? region->requirements.count : graph->requirements.count) == MAX_REQUIREMENTS)
        fail(c, "'%s' has more than the limit of %d conditions on sizes; assert the strongest ones first", graph->name,
             MAX_REQUIREMENTS);
    requirement.prints_nodes = replace_nodes_with_descriptions(&requirement.message);
    message_add_callers(graph, &requirement.message);
    if (!region) {
        APPEND(c, graph->requirements, requirement);
    } else {
        FOR_EACH (other, region->requirements)
            if (other.nonnegative == requirement.nonnegative)
                return;
        APPEND(c, mark_effect(region)->requirements, requirement);
        if (!region->is_branch) // its consequences for other sizes wouldn't hold after zero iterations
            return;
        APPEND(c, region->facts, requirement.nonnegative);
    }
    size_assume(requirement.nonnegative);
}

void graph_require(Graph *graph, Size nonnegative, Message message) {
    Compiler *c = graph->compiler;
    Size zero = size_constant(graph->sizes, 0);
    if (size_is_nonnegative(nonnegative))
        return;
    message = copy_message(graph, message);
    if (size_less(nonnegative, zero)) {
        if (origin_user_span(c->origin).source)
            fail(c, "%s", message_string(c, &message));
        fail_at(c, message.span, "%s", message_string(c, &message));
    }
    Region *region = find_requirement_region(graph, nonnegative);
    int print_count = graph->prints.count;
    for (const Region *loop = graph->region; loop != region; loop = loop->parent)
        print_count = loop->print_count;
    import_message(graph, message);
    message = hoist_message(graph, message, region);
    bool is_computed = !is_known_on_entry(nonnegative, region);
    FOR_EACH (value, message.values)
        is_computed |= !is_known_on_entry(value, region);
    bool ends_prefix = !is_computed && !region && graph->requirements.count + 1 == graph->requirement_limit;
    if (is_computed || ends_prefix) {
        // No size_assume() here, or a later proof would eliminate the check itself.
        Shape scalar = {0};
        add_check(graph_binary(OP_LE, graph_index(graph, &scalar, zero), graph_index(graph, &scalar, nonnegative)),
                  message, region, print_count);
    } else {
        add_requirement(graph, (Requirement){nonnegative, message, print_count, false}, region);
    }
    if (ends_prefix) {
        graph->is_prefix = true;
        graph->requirement_limit = 0;
        compiler_unwind(c, OUTCOME_BAD_INPUT);
    }
}

void graph_check(Node *condition, Message message) {
    Graph *graph = condition->graph;
    VERIFY(graph->compiler, condition->dtype == DTYPE_BOOL);
    if (condition->kind == NODE_SPLAT && condition->splat.i)
        return;
    Node *all_true = graph_import(graph_reduce(OP_MIN, condition, AXIS(condition->shape.rank) - 1));
    message = copy_message(graph, message);
    import_message(graph, message);
    add_check(all_true, message, graph->region, graph->prints.count);
}

void graph_add_print(Graph *graph, Print print) {
    print.value = print.value ? graph_import(print.value) : NULL;
    print.region = mark_effect(graph->region);
    APPEND(graph->compiler, graph->prints, print);
}
