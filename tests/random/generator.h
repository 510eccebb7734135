// What the generator's operations work with. It follows each variable's type, so that every program is valid.
//
// C leaves the order of a call's arguments open, so no call has two that draw: a seed is one program with any compiler.
#pragma once

#include "ir/view.h"
#include "tests/random/program.h"

typedef struct Variable {
    const char *name;
    DType dtype;
    Shape shape;
    uint32_t leaves; // the parameters that gradients may flow to, by their places among the variables
    bool is_parameter;
} Variable;

typedef struct Generator {
    Compiler *compiler;
    SizePool *sizes;
    uint64_t random;
    RandomProgram program;
    Size extents[DIM_COUNT]; // each a constant or a symbol, whose hint is its largest value
    double budget;           // elements in a tensor, or terms in a product
    bool is_over_budget;     // the operation in hand has to be taken back
    bool has_gradients;
    bool has_control_flow;
    int region_depth;       // the number of loops and branches around the next statement
    const char *loop_index; // of the innermost of those loops, or NULL
    uint64_t repertoire;    // the operations that this program may use, one bit each
    DType main_dtype;
    LIST(Variable) variables;
} Generator;

static inline int draw(Generator *g, int low, int high) {
    return (int)random_between(&g->random, low, high);
}
static inline bool chance(Generator *g, int percent) {
    return draw(g, 0, 99) < percent;
}
#define ONE_OF(g, ...) ((const char *[]){__VA_ARGS__}[draw(g, 0, COUNT_OF(((const char *[]){__VA_ARGS__})) - 1)])

Size number(Generator *g, int64_t value);
Size some_extent(Generator *g);
Size shortened(Generator *g, Size size, int by);
void spend(Generator *g, const Shape *shape);

// `name = expression`, where each $ in the expression is the name of `x`. The variable's type is `type`'s.
Variable define(Generator *g, Variable type, Variable x, const char *expression, ...) PRINTF_LIKE(4);
// Adds a line to the last statement. Each $ is the name of `x`.
void add_line(Generator *g, Variable x, const char *line, ...) PRINTF_LIKE(3);
Variable new_parameter(Generator *g, DType dtype,
                       const Shape *shape);             // or a constant that stands in for one
const char *new_number(Generator *g, const char *type); // an `int` or `float` parameter
Size unknown_size(Generator *g, Size most);
Variable some_variable(Generator *g);
Variable converted(Generator *g, Variable x, DType dtype);
Variable as_float(Generator *g, Variable x);
Variable as_number(Generator *g, Variable x);
Variable partner(Generator *g, Variable x); // of x's dtype, and broadcastable to its shape
Variable reshaped(Variable x, const Shape *shape);
Variable retyped(Variable x, DType dtype);
Variable joined(Variable x, Variable y);

const char *axes_before(int axis); // ":, :, " for axis 2
// A subscript, such as `[:, 1:]`. It updates `shape`.
const char *some_subscript(Generator *g, Shape *shape);

typedef struct Operation {
    void (*add)(Generator *g, Variable x);
    int weight, least_rank;
} Operation;

void add_random_operations(Generator *g, int count);
// Adds a loop or a branch that starts from `x`.
void add_control_flow(Generator *g, Variable x);

// Each list ends with an empty entry.
extern const Operation view_operations[], arithmetic_operations[], indexing_operations[];
