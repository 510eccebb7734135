// Random run-time loops and branches. Each updates a state with other random operations, and may have side outputs.
#include "tests/random/generator.h"

#include <string.h>

// A block that is being generated. Its statements become lines of the one that precedes them.
typedef struct Block {
    int first_statement, first_variable;
    bool was_over_budget;
} Block;

static Block begin_block(Generator *g) {
    Block block = {g->program.statements.count, g->variables.count, g->is_over_budget};
    g->is_over_budget = false; // or no operation in the block could succeed
    g->region_depth++;
    return block;
}

// The block's local variables become aliases of `state`, so that no later statement uses them.
static void end_block(Generator *g, Block block, Variable state) {
    Lines statements = g->program.statements;
    g->program.statements.count = block.first_statement;
    for (int i = block.first_statement; i < statements.count; i++) {
        Text text = {.compiler = g->compiler};
        for (const char *at = statements.items[i]; *at; at++)
            text_add(&text, "%c%s", *at, *at == '\n' ? "    " : "");
        LAST(g->program.statements) =
            format(g->compiler, "%s\n        %s", LAST(g->program.statements), text_string(&text));
    }
    for (int i = block.first_variable; i < g->variables.count; i++)
        if (!g->variables.items[i].is_parameter)
            g->variables.items[i] = state;
    g->is_over_budget |= block.was_over_budget;
    g->region_depth--;
}

static Size get_trip_count(const Generator *g) {
    return g->extents[0];
}

static Variable prepend_axis(Variable x, Size extent) {
    Shape shape = {1, {extent}};
    for (int p = 0; p < x.shape.rank; p++)
        shape_append(&shape, x.shape.sizes[p]);
    return reshaped(x, &shape);
}

// ---- State updates

static Variable multiply_by_square_matrix(Generator *g, Variable x) {
    if (!x.shape.rank)
        return x;
    Size width = x.shape.sizes[x.shape.rank - 1];
    Variable weight = new_parameter(g, x.dtype, &(Shape){2, {width, width}});
    spend(g, (Shape[]){prepend_axis(x, width).shape});
    return define(g, joined(x, weight), x, "$ @ %s%s / 16", weight.name, ONE_OF(g, "", ".T"));
}

// Rotates the components of a short last axis.
static Variable mix_components(Generator *g, Variable x) {
    Size width = x.shape.rank ? x.shape.sizes[x.shape.rank - 1] : NULL;
    if (!width || !size_is_constant(width) || width->constant > 4)
        return x;
    Text parts = {.compiler = g->compiler};
    for (int i = 1; i <= width->constant; i++)
        text_add(&parts, "$[..., %d]%s, ", i % (int)width->constant, ONE_OF(g, "", ".sin()", " * 0.5"));
    return define(g, x, x, "torch.stack([%s], -1)", text_string(&parts));
}

// Assigns `state` a bounded function of itself and of random operations on `input`, which has its type.
static void update_state(Generator *g, Variable *state, Variable input) {
    input = chance(g, 50) ? multiply_by_square_matrix(g, input) : input;
    input = chance(g, 60) ? mix_components(g, input) : input;
    input = define(g, input, input, "$ * 0.5");
    add_random_operations(g, draw(g, 0, 2));
    Variable last = converted(g, LAST(g->variables), state->dtype);
    const char *reduction = shape_equals(&last.shape, &state->shape) ? "" : ".sum() / 64";
    Variable term = define(g, joined(input, last), last, "%s + $.tanh()%s", input.name, reduction);
    *state = joined(*state, term);
    if (!g->has_gradients && state->shape.rank && chance(g, 25))
        add_line(g, *state, "$[:1] %s %s[-1:] / 2", ONE_OF(g, "=", "+="), term.name);
    else
        add_line(g, *state, "$ = %s", format(g->compiler, chance(g, 50) ? "%s.tanh()" : "%s.sin() * 0.5", term.name));
}

// ---- Branches

static const char *generate_condition(Generator *g, Variable state) {
    int kind = draw(g, 0, 4);
    if (kind == 0 && g->loop_index)
        return format(g->compiler, "%s %s", g->loop_index, ONE_OF(g, "% 2 == 0", "> 1", "== A - 1"));
    if (kind == 1)
        return format(g->compiler, "%s > 2", new_number(g, "int"));
    if (kind == 2)
        return format(g->compiler, "%s.sum() > 0.3", state.name);
    Shape shape = g->loop_index ? (Shape){1, {get_trip_count(g)}} : (Shape){0};
    const char *flags = new_parameter(g, DTYPE_BOOL, &shape).name;
    return g->loop_index ? format(g->compiler, "%s[%s]", flags, g->loop_index) : flags;
}

static void add_arm(Generator *g, Variable *state) {
    Block block = begin_block(g);
    Variable input = define(g, *state, *state, "$ + 0.25");
    if (chance(g, 10))
        add_line(g, input, "assert %s", new_parameter(g, DTYPE_BOOL, &(Shape){0}).name);
    update_state(g, state, input);
    end_block(g, block, *state);
}

static void add_branch(Generator *g, Variable x) {
    const char *condition = generate_condition(g, x);
    Variable state = define(g, x, x, "$ * 1");
    int state_index = g->variables.count - 1;
    add_line(g, state, "if %s:", condition);
    add_arm(g, &state);
    if (chance(g, 50)) {
        add_line(g, state, "else:");
        add_arm(g, &state);
    }
    g->variables.items[state_index] = state;
}

// ---- Loops

typedef enum { OUTPUT_NONE, OUTPUT_LIST, OUTPUT_ROWS, OUTPUT_SUM, OUTPUT_TOTAL } OutputKind;

static Variable define_output(Generator *g, OutputKind kind, Variable state, Variable sequence) {
    switch (kind) {
    case OUTPUT_ROWS: return define(g, sequence, sequence, "torch.%s_like($)", ONE_OF(g, "zeros", "ones"));
    case OUTPUT_SUM: return define(g, state, state, "$ * 0.5");
    case OUTPUT_TOTAL: return define(g, reshaped(state, &(Shape){0}), state, "$.sum()");
    default: return define(g, sequence, sequence, kind == OUTPUT_LIST ? "[]" : "$ * 2");
    }
}

static void write_output(Generator *g, OutputKind kind, Variable *output, Variable state) {
    if (kind == OUTPUT_NONE)
        return;
    Variable value = chance(g, 60) ? multiply_by_square_matrix(g, state) : state;
    value = define(g, value, value, "%s", ONE_OF(g, "$ * 1", "$ * $", "$.sin() + 1"));
    *output = joined(*output, value);
    if (kind == OUTPUT_LIST) {
        add_line(g, *output, "$.append(%s)", value.name);
    } else if (kind == OUTPUT_ROWS) {
        const char *prefix = ONE_OF(g, "", "A - 1 - ");
        add_line(g, *output, "$[%s%s] %s %s", prefix, g->loop_index, ONE_OF(g, "=", "+="), value.name);
    } else {
        add_line(g, *output, "$ = $ %s %s%s", ONE_OF(g, "+", "-"), value.name, kind == OUTPUT_TOTAL ? ".sum()" : "");
    }
}

static void add_loop(Generator *g, Variable x) {
    Variable sequence = new_parameter(g, x.dtype, (Shape[]){prepend_axis(x, get_trip_count(g)).shape});
    OutputKind kind = draw(g, OUTPUT_NONE, OUTPUT_TOTAL);
    int output_index = g->variables.count;
    Variable output = define_output(g, kind, x, sequence), state = define(g, x, x, "$.tanh()");
    g->variables.items[output_index] = state; // hides the output from the body's operations

    const char *outer_index = g->loop_index;
    g->loop_index = format(g->compiler, "t%d", output_index);
    const char *range = outer_index && chance(g, 30) ? format(g->compiler, "range(%s + 1)", outer_index)
                                                     : ONE_OF(g, "range(A)", "range(A)", "reversed(range(A))");
    bool is_whole = range[strlen(range) - 2] != '1';
    add_line(g, state, "for %s in %s:", g->loop_index, range);
    Block block = begin_block(g);
    Variable row = define(g, joined(x, sequence), sequence, "$[%s]", g->loop_index);
    bool has_exit = chance(g, 20);
    if (has_exit)
        add_line(g, state, "if %s: %s", generate_condition(g, state), ONE_OF(g, "break", "continue"));
    row = chance(g, 40) ? multiply_by_square_matrix(g, row) : row;
    update_state(g, &state, define(g, joined(state, row), state, "$ + %s.%s()", row.name, ONE_OF(g, "neg", "cos")));
    write_output(g, kind, &output, state);
    end_block(g, block, state);
    g->loop_index = outer_index;

    if (kind == OUTPUT_LIST) {
        add_line(g, output, "$ = torch.stack($)");
        output.shape.sizes[0] = is_whole && !has_exit ? get_trip_count(g) : unknown_size(g, get_trip_count(g));
    }
    g->variables.items[output_index] = output;
    g->variables.items[output_index + 1] = state;
    if (chance(g, 70))
        define(g, joined(output, state), output, "$ + %s.sum()", state.name);
}

void add_control_flow(Generator *g, Variable x) {
    double budget = g->budget;
    bool is_loop = chance(g, g->region_depth ? 35 : 80);
    x = converted(g, x, x.dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32);
    if (is_loop)
        g->budget /= size_estimate(get_trip_count(g)) / 2 + 1;
    spend(g, &x.shape);
    if (g->budget >= 64 && !g->is_over_budget && x.shape.rank < 4)
        (is_loop ? add_loop : add_branch)(g, x);
    g->budget = budget;
}
