// Builds a program by applying random operations to random variables.
#include "tests/random/generator.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    MOST_AXES = 5,
    MOST_LITERAL = 5000,
    MOST_VARIABLES = 32,
    MOST_RESULTS = 6,
    MAX_REGION_DEPTH = 3,
    MAX_ATTEMPTS = 8
};

// ---- Sizes

// Both sides of the widths of vectors, of register blocks and of tiles.
static int64_t edgy_size(Generator *g, int64_t most) {
    static const int64_t widths[] = {2,  3,  4,  4,  6,  8,   8,   12,  16,   16,   24,   32,
                                     32, 48, 64, 64, 96, 128, 256, 512, 1024, 4096, 32768};
    int count = 0;
    while (count < COUNT_OF(widths) && widths[count] <= most)
        count++;
    if (!count || chance(g, 20))
        return random_between(&g->random, MIN(1, most), most);
    int64_t width = widths[draw(g, chance(g, 50) ? MAX(count - 4, 0) : 0, count - 1)];
    width += draw(g, -1, 1);
    return MIN(width, most);
}

// Most programs are small, and some are large enough for several tiles, partial sums and threads.
static void choose_sizes(Generator *g) {
    static const int64_t ranges[][DIM_COUNT] = {
        {9, 9, 17, 33}, {5, 17, 33, 70}, {3, 9, 33, 130}, {4, 65, 130, 260}, {3, 17, 100, 4100}, {2, 3, 9, 70000},
    };
    bool is_large = chance(g, 25);
    const int64_t *most = ranges[draw(g, 0, 2) + (is_large ? 3 : 0)];
    int static_percent = draw(g, 0, 2) * 45;
    g->budget = is_large ? 600000 : 30000;
    for (int d = 0; d < DIM_COUNT; d++) {
        int64_t size = g->program.dims[0][d] = edgy_size(g, most[d]);
        Symbol symbol = {.name = format(g->compiler, "%c", 'A' + d), .max = SIZE_LIMIT, .hint = size};
        bool is_trip_count = d == 0 && g->has_control_flow;
        g->extents[d] = chance(g, static_percent) && !is_trip_count ? number(g, size) : size_symbol(g->sizes, symbol);
        g->program.dims[1][d] = edgy_size(g, MIN(size, 300));
        for (int call = 2; call < CALL_COUNT; call++)
            g->program.dims[call][d] = call > 2 && chance(g, 40) ? chance(g, 60) : edgy_size(g, MIN(size, 40));
    }
}

Size number(Generator *g, int64_t value) {
    return size_constant(g->sizes, value);
}

Size some_extent(Generator *g) {
    return chance(g, 12) ? number(g, draw(g, 1, 4)) : g->extents[draw(g, 0, DIM_COUNT - 1)];
}

Size unknown_size(Generator *g, Size most) {
    return size_symbol(g->sizes, (Symbol){"n", .max = SIZE_LIMIT, .hint = (int64_t)size_estimate(most)});
}

Size shortened(Generator *g, Size size, int by) {
    return size_max(size_plus(size, -by), number(g, 0));
}

// An axis that is always empty would only get a program refused.
void spend(Generator *g, const Shape *shape) {
    double elements = 1;
    for (int p = 0; p < shape->rank; p++)
        elements *= size_estimate(shape->sizes[p]);
    g->is_over_budget |= elements < 1 || elements > g->budget;
}

// ---- Variables

static const char *expand(Generator *g, Variable x, const char *pattern, va_list arguments) {
    char line[1024];
    vsnprintf(line, sizeof line, pattern, arguments);
    Text text = {.compiler = g->compiler};
    for (const char *at = line; *at; at++)
        text_add(&text, "%.*s", *at == '$' ? (int)strlen(x.name) : 1, *at == '$' ? x.name : at);
    return text_string(&text);
}

static Variable add_variable(Generator *g, Variable variable) {
    variable.name = format(g->compiler, "%c%d", variable.is_parameter ? 'p' : 'v', g->variables.count);
    spend(g, &variable.shape);
    g->is_over_budget |= variable.shape.rank > MOST_AXES;
    APPEND(g->compiler, g->variables, variable);
    return variable;
}

Variable define(Generator *g, Variable type, Variable x, const char *expression, ...) {
    type.is_parameter = false;
    Variable variable = add_variable(g, type);
    va_list arguments;
    va_start(arguments, expression);
    APPEND(g->compiler, g->program.statements,
           format(g->compiler, "%s = %s", variable.name, expand(g, x, expression, arguments)));
    va_end(arguments);
    return variable;
}

void add_line(Generator *g, Variable x, const char *line, ...) {
    va_list arguments;
    va_start(arguments, line);
    const char **statement = &LAST(g->program.statements);
    *statement = format(g->compiler, "%s\n    %s", *statement, expand(g, x, line, arguments));
    va_end(arguments);
}

static const char *dtype_text(DType dtype) {
    return dtype == DTYPE_BOOL ? "torch.bool" : dtype_name(dtype);
}

static bool is_plain(const Generator *g, Size size) {
    for (int d = 0; d < DIM_COUNT; d++)
        if (size == g->extents[d])
            return true;
    return size_is_constant(size);
}

// Any other size is that of an axis of some variable.
static const char *size_text(Generator *g, Size size) {
    FOR_EACH (variable, g->variables)
        for (int p = 0; p < variable.shape.rank; p++)
            if (variable.shape.sizes[p] == size)
                return format(g->compiler, "%s.shape[%d]", variable.name, p);
    VERIFY(g->compiler, is_plain(g, size));
    g->is_over_budget |= !size_is_constant(size);
    return size_string(size);
}

static Variable computed_stand_in(Generator *g, Variable type) {
    Text sizes = {.compiler = g->compiler}, product = {.compiler = g->compiler};
    for (int p = 0; p < type.shape.rank; p++) {
        text_add(&sizes, "%s%s", p ? ", " : "", size_text(g, type.shape.sizes[p]));
        text_add(&product, "%s%s", p ? " * " : "", size_text(g, type.shape.sizes[p]));
    }
    return define(g, type, type, "(torch.arange(%s) * %d %% 19 - 9).to(%s).view(%s)", text_string(&product),
                  draw(g, 2, 17), dtype_text(type.dtype), text_string(&sizes));
}

// As a bound weight is, it is folded and packed when compiling.
static Variable literal(Generator *g, Variable type, int64_t count) {
    const char *text = type_string(g->compiler, type.dtype, &type.shape);
    return define(g, type, type, "torch.tensor([i * i %% 23 - 11 for i in range(%" PRId64 ")]).to(%s).view(%s)", count,
                  dtype_text(type.dtype), strchr(text, '['));
}

Variable new_parameter(Generator *g, DType dtype, const Shape *shape) {
    Variable variable = {.dtype = dtype, .shape = *shape};
    for (int p = 0; p < shape->rank; p++)
        if (!is_plain(g, shape->sizes[p]))
            return computed_stand_in(g, variable);
    Size elements = shape_count_elements(g->sizes, shape);
    if (g->variables.count && shape->rank && size_is_constant(elements) && elements->constant <= MOST_LITERAL &&
        chance(g, 25))
        return literal(g, variable, elements->constant);
    variable.is_parameter = true;
    const char *type = type_string(g->compiler, dtype, shape);
    if (g->has_gradients && dtype_is_float(dtype) && g->variables.count < MOST_VARIABLES && chance(g, 75)) {
        variable.leaves = UINT32_C(1) << g->variables.count;
        type = shape->rank ? format(g->compiler, "%.*s, requires_grad]", (int)strlen(type) - 1, type)
                           : format(g->compiler, "%s[requires_grad]", dtype_name(dtype));
    }
    variable = add_variable(g, variable);
    APPEND(g->compiler, g->program.parameters, format(g->compiler, "%s: %s", variable.name, type));
    return variable;
}

const char *new_number(Generator *g, const char *type) {
    const char *name = format(g->compiler, "k%d", g->program.parameters.count);
    APPEND(g->compiler, g->program.parameters, format(g->compiler, "%s: %s", name, type));
    return name;
}

Variable some_variable(Generator *g) {
    int last = g->variables.count - 1;
    return g->variables.items[chance(g, 60) ? last : draw(g, 0, last)];
}

Variable reshaped(Variable x, const Shape *shape) {
    x.shape = *shape;
    return x;
}

Variable retyped(Variable x, DType dtype) {
    x.dtype = dtype;
    x.leaves = dtype_is_float(dtype) ? x.leaves : 0;
    return x;
}

Variable joined(Variable x, Variable y) {
    x.leaves |= y.leaves;
    return x;
}

Variable converted(Generator *g, Variable x, DType dtype) {
    return x.dtype == dtype ? x : define(g, retyped(x, dtype), x, "$.to(%s)", dtype_text(dtype));
}

Variable as_float(Generator *g, Variable x) {
    return dtype_is_float(x.dtype) ? x : converted(g, x, dtype_is_float(g->main_dtype) ? g->main_dtype : DTYPE_F32);
}

Variable as_number(Generator *g, Variable x) {
    return x.dtype == DTYPE_BOOL ? converted(g, x, g->main_dtype) : x;
}

static bool broadcasts_to(const Shape *from, const Shape *to) {
    for (int p = 1; p <= from->rank; p++)
        if (p > to->rank ||
            (from->sizes[from->rank - p] != to->sizes[to->rank - p] && !size_is(from->sizes[from->rank - p], 1)))
            return false;
    return true;
}

Variable partner(Generator *g, Variable x) {
    for (int tries = chance(g, 70) ? 6 : 0; tries > 0; tries--) {
        Variable y = g->variables.items[draw(g, 0, g->variables.count - 1)];
        if (y.name != x.name && broadcasts_to(&y.shape, &x.shape))
            return converted(g, y, x.dtype);
    }
    Shape shape = {0};
    for (int p = chance(g, 60) ? 0 : draw(g, 0, x.shape.rank); p < x.shape.rank; p++)
        shape_append(&shape, chance(g, 25) ? number(g, 1) : x.shape.sizes[p]);
    return new_parameter(g, x.dtype, &shape);
}

// ---- Programs

// Each program draws on a few kinds of operation, so that those meet one another in every way.
static const Operation *some_operation(Generator *g) {
    const Operation *const families[] = {view_operations, arithmetic_operations, indexing_operations};
    const Operation *chosen = NULL;
    int total = 0, position = 0;
    for (int family = 0; family < COUNT_OF(families); family++)
        for (const Operation *operation = families[family]; operation->add; operation++, position++) {
            bool is_allowed = g->repertoire >> position & 1;
            total += is_allowed ? operation->weight : 0;
            if (is_allowed && draw(g, 1, total) <= operation->weight)
                chosen = operation;
        }
    return chosen;
}

static void add_first_parameter(Generator *g, Variable unused) {
    (void)unused;
    Shape shape = {0};
    for (int rank = (int[]){1, 2, 2, 2, 2, 3, 3, 4}[draw(g, 0, 7)]; rank > 0; rank--)
        shape_append(&shape, some_extent(g));
    new_parameter(g, g->main_dtype, &shape);
}

// Whatever an operation added is taken back if it went over the budget.
static bool try_operation(Generator *g, void (*add)(Generator *, Variable), Variable x) {
    Generator before = *g;
    add(g, x);
    if (!g->is_over_budget && g->variables.count > before.variables.count)
        return true;
    before.random = g->random;
    *g = before;
    return false;
}

void add_random_operations(Generator *g, int count) {
    static const Operation control_flow = {add_control_flow, 0, 0};
    // A body has a smaller budget, which every operation may exceed.
    for (int attempt = 0; count > 0 && (!g->has_control_flow || attempt < MAX_ATTEMPTS); attempt++) {
        Variable x = some_variable(g);
        bool is_control_flow = g->has_control_flow && g->region_depth < MAX_REGION_DEPTH && chance(g, 25);
        const Operation *operation = is_control_flow ? &control_flow : some_operation(g);
        if (operation && x.shape.rank >= operation->least_rank && try_operation(g, operation->add, x))
            count--;
        else
            g->repertoire |= UINT64_C(1) << draw(g, 0, 63);
    }
}

static bool is_mentioned(const RandomProgram *program, const char *name) {
    size_t length = strlen(name);
    FOR_EACH (statement, program->statements) {
        if (strncmp(statement, name, length) == 0 && statement[length] == ' ')
            continue;
        for (const char *at = statement; (at = strstr(at, name)); at += length)
            if (at[length] < '0' || at[length] > '9')
                return true;
    }
    return false;
}

// A training step's ending: the gradients are returned, or applied to the parameters.
static void add_backward(Generator *g, Variable x) {
    Variable loss =
        define(g, reshaped(x, &(Shape){0}), x, "%s", ONE_OF(g, "$.square().sum()", "$.sin().sum()", "$.sum()"));
    bool updates = chance(g, 40);
    Text leaves = {.compiler = g->compiler};
    FOR_EACH_BIT (place, x.leaves)
        text_add(&leaves, "%s, ", g->variables.items[place].name);
    add_line(g, loss, "gradients = torch.autograd.grad($ + sum([p.sum() for p in (%s)]), (%s))", text_string(&leaves),
             text_string(&leaves));
    int position = 0;
    FOR_EACH_BIT (place, x.leaves) {
        Variable leaf = g->variables.items[place];
        Variable gradient = define(g, leaf, leaf, "gradients[%d]", position++);
        if (updates)
            add_line(g, leaf, "$.detach().sub_(0.5 * %s)", gradient.name);
    }
}

// Mostly what nothing else uses, so that the rest is free to fuse.
static void choose_results(Generator *g) {
    for (int i = g->variables.count - 1; i >= 0 && g->program.results.count < MOST_RESULTS; i--) {
        Variable variable = g->variables.items[i];
        if (is_mentioned(&g->program, variable.name) && i < g->variables.count - 1 ? chance(g, 6) : true)
            APPEND(g->compiler, g->program.results, variable.name);
    }
}

RandomProgram program_generate(Compiler *c, uint64_t seed) {
    Generator g = {.compiler = c, .sizes = size_pool_new(c), .random = seed, .program.seed = seed};
    g.has_control_flow = seed >= FIRST_CONTROL_FLOW_SEED;
    choose_sizes(&g);
    g.main_dtype = chance(&g, 65) ? DTYPE_F32 : draw(&g, DTYPE_U8, DTYPE_F64);
    g.has_gradients = dtype_is_float(g.main_dtype) && chance(&g, g.has_control_flow ? 60 : 35);
    g.repertoire = UINT64_MAX;
    for (int halvings = draw(&g, 0, 3); halvings > 0; halvings--)
        g.repertoire &= random_next(&g.random);
    while (!try_operation(&g, add_first_parameter, (Variable){0}))
        continue;
    for (int attempt = 0;
         g.has_control_flow && attempt < MAX_ATTEMPTS && !try_operation(&g, add_control_flow, some_variable(&g));)
        attempt++;
    add_random_operations(&g, g.has_control_flow ? draw(&g, 0, 2) : draw(&g, 2, g.has_gradients ? 6 : 10));
    for (int i = g.variables.count - 1; i >= 0; i--)
        if (g.variables.items[i].leaves) {
            add_backward(&g, g.variables.items[i]);
            break;
        }
    choose_results(&g);
    return g.program;
}

static void write_list(Text *out, Lines lines, const char *separator) {
    for (int i = 0; i < lines.count; i++)
        text_add(out, "%s%s", i ? separator : "", lines.items[i]);
}

void program_write(Text *out, const RandomProgram *program) {
    Text parameters = {.compiler = out->compiler};
    write_list(&parameters, program->parameters, ", ");
    for (int call = 0; call < CALL_COUNT; call++) {
        text_add(out, "#: dims");
        for (int d = 0; d < DIM_COUNT; d++)
            if (strchr(text_string(&parameters), 'A' + d))
                text_add(out, " %c=%" PRId64, 'A' + d, program->dims[call][d]);
        text_add(out, "\n");
    }
    text_add(out, "def program%" PRIu64 "(%s):\n", program->seed, text_string(&parameters));
    FOR_EACH (statement, program->statements)
        text_add(out, "    %s\n", statement);
    text_add(out, "    return ");
    write_list(out, program->results, ", ");
    text_add(out, "\n");
}
