// Random operations that pick or overwrite elements: gathers, scatters, masks, sorts and writes.
#include "tests/random/generator.h"

// Now and then the indices are left as they come, so that some calls fault.
static Variable some_indices(Generator *g, Variable x, int axis, const Shape *shape) {
    Variable raw = new_parameter(g, DTYPE_I64, shape);
    return chance(g, 4) ? define(g, raw, raw, "$.abs()")
                        : define(g, raw, raw, "$ %% max(%s.shape[%d], 1)", x.name, axis);
}

static Variable with_other_extent(Generator *g, Variable x, int axis) {
    x.shape.sizes[axis] = some_extent(g);
    return x;
}

static void gather(Generator *g, Variable x) {
    int axis = draw(g, 0, x.shape.rank - 1);
    Variable picked = with_other_extent(g, x, axis);
    if (chance(g, 50))
        define(g, picked, x, "$.gather(%d, %s)", axis, some_indices(g, x, axis, &picked.shape).name);
    else
        define(g, picked, x, "$.index_select(%d, %s)", axis,
               some_indices(g, x, axis, &(Shape){1, {picked.shape.sizes[axis]}}).name);
}

static void gather_points(Generator *g, Variable x) {
    Variable picked = with_other_extent(g, x, 1);
    Shape points = {1, {picked.shape.sizes[1]}};
    Variable rows = some_indices(g, x, 0, &points), columns = some_indices(g, x, 1, &points);
    picked.shape = shape_drop_axes(&picked.shape, AXIS(0));
    define(g, picked, x, "$[%s, %s]", rows.name, columns.name);
}

// The variable is the base or the values.
static void scatter(Generator *g, Variable x) {
    x = as_number(g, x);
    int axis = draw(g, 0, x.shape.rank - 1);
    Shape shape = with_other_extent(g, x, axis).shape;
    Variable other = new_parameter(g, x.dtype, &shape);
    bool is_base = chance(g, 50), is_by_rows = chance(g, 40);
    Variable base = is_base ? x : other, values = is_base ? other : x;
    Variable indices =
        some_indices(g, base, axis, is_by_rows ? &(Shape){1, {values.shape.sizes[axis]}} : &values.shape);
    define(g, joined(base, values), base, "$.%s(%d, %s, %s)",
           is_by_rows ? "index_add" : ONE_OF(g, "scatter", "scatter_add"), axis, indices.name, values.name);
}

static void select_by_mask(Generator *g, Variable x) {
    int rank = chance(g, 50) ? 1 : x.shape.rank;
    Shape masked = shape_drop_axes(&x.shape, ~(AXIS(rank) - 1));
    Variable mask = new_parameter(g, DTYPE_BOOL, &masked), picked = x;
    picked.shape.sizes[rank - 1] = unknown_size(g, shape_count_elements(g->sizes, &masked));
    picked.shape = shape_drop_axes(&picked.shape, AXIS(rank - 1) - 1);
    picked = define(g, picked, x, "$[%s]", mask.name);
    if (rank == x.shape.rank && chance(g, 30))
        define(g, x, x, "$.masked_scatter(%s, %s.flip(0))", mask.name, picked.name);
}

static void sort(Generator *g, Variable x) {
    x = as_number(g, x);
    int axis = draw(g, 0, x.shape.rank - 1), count = draw(g, 1, 4);
    bool gives_values = chance(g, 60);
    Variable type = gives_values ? x : retyped(x, DTYPE_I64);
    const char *field = gives_values ? "values" : "indices";
    if (chance(g, 60)) {
        define(g, type, x, "$.sort(dim=%d, descending=%s, stable=True).%s", axis, ONE_OF(g, "True", "False"), field);
        return;
    }
    type.shape.sizes[axis] = size_min(x.shape.sizes[axis], number(g, count));
    define(g, type, x, "$.topk(min(%d, $.shape[%d]), %d).%s", count, axis, axis, field);
}

// ---- Writes

// What is written often reads the same memory at another place, which an update in place must not disturb.
static void overwrite(Generator *g, Variable target) {
    Shape shape = target.shape;
    const char *part = some_subscript(g, &shape);
    spend(g, &shape);
    int axis = draw(g, 0, target.shape.rank - 1);
    switch (draw(g, 0, 5)) {
    case 0: add_line(g, target, "$%s = 1", part); break;
    case 1: add_line(g, target, "$%s += $%s.clone()", part, part); break;
    case 2: add_line(g, target, "$%s = ($ + $.flip(%d))%s", part, axis, part); break;
    case 3: add_line(g, target, "$%s += $.roll(1, %d)%s", part, axis, part); break;
    case 4: add_line(g, target, "$[1:] = $[:-1].clone()"); break;
    default: add_line(g, target, "$ += $.sum(%d, keepdim=True).to($.dtype)", axis);
    }
}

static void write_copy(Generator *g, Variable x) {
    Variable copy = define(g, x, x, "$.clone()");
    for (int left = draw(g, 1, 3); left > 0; left--)
        overwrite(g, copy);
}

// Only without gradients, since a tensor that backward() needs may not change.
static void write_parameter(Generator *g, Variable x) {
    if (g->has_gradients)
        return;
    Variable parameter = x.is_parameter ? x : new_parameter(g, x.dtype, &x.shape);
    define(g, parameter, parameter, "%s", ONE_OF(g, "$.clone()", "$ * $", "$[:]"));
    if (parameter.name == x.name || chance(g, 30))
        overwrite(g, parameter);
    if (parameter.name != x.name) {
        Shape shape = x.shape;
        const char *part = chance(g, 50) ? some_subscript(g, &shape) : "[:]";
        add_line(g, parameter, "$%s %s %s%s", part, ONE_OF(g, "=", "+=", "*="), x.name, part);
        spend(g, &shape);
    }
    if (chance(g, 50))
        define(g, parameter, parameter, "$ + $");
}

// Each parameter's new value needs the other's old one.
static void exchange(Generator *g, Variable x) {
    if (!x.is_parameter || g->has_gradients)
        return;
    Variable y = new_parameter(g, x.dtype, &x.shape), old = define(g, x, x, "$.clone()");
    add_line(g, x, "$[:] = %s%s", y.name, ONE_OF(g, "", ".flip(0)", ".roll(1, -1)"));
    add_line(g, y, "$[:] = %s%s", old.name, ONE_OF(g, "", ".flip(-1)", " * $"));
}

// As a cache of keys is written, at a place that the caller names.
static void write_at_position(Generator *g, Variable x) {
    Variable target = define(g, x, x, x.is_parameter && !g->has_gradients ? "$[:]" : "$.clone()");
    const char *k = new_number(g, "int"), *before = axes_before(draw(g, 0, x.shape.rank - 1));
    add_line(g, target, chance(g, 50) ? "$[%s%s] += $[%s0].clone()" : "$[%s%s:] += $[%s0, None].clone()", before, k,
             before);
}

static void write_at_indices(Generator *g, Variable x) {
    Variable values = with_other_extent(g, x, 0);
    Variable indices = some_indices(g, x, 0, &(Shape){1, {values.shape.sizes[0]}});
    values = new_parameter(g, x.dtype, &values.shape);
    Variable target = define(g, joined(x, values), x, x.is_parameter && !g->has_gradients ? "$[:]" : "$.clone()");
    add_line(g, target, "$[%s] %s %s", indices.name, ONE_OF(g, "=", "+="), values.name);
}

static void scatter_into(Generator *g, Variable target) {
    Variable indices = some_indices(g, target, 0, &(Shape){1, {number(g, draw(g, 1, 4))}});
    switch (draw(g, 0, 3)) {
    case 0: add_line(g, target, "$[%s] += $[0].clone()", indices.name); break;
    case 1: add_line(g, target, "$.index_add_(0, %s, $[%s].flip(0))", indices.name, indices.name); break;
    case 2: add_line(g, target, "$[$.shape[0] // 2:][%s // 2] = $[-1].clone()", indices.name); break;
    default: add_line(g, target, "$%s[%s] = 2", target.shape.rank > 1 ? "[..., -1]" : "[None][0]", indices.name);
    }
}

// An index that is in range unless the axis is empty.
static const char *draw_index(Generator *g, Variable x, int axis) {
    int index = draw(g, -1, 4);
    return index <= 0 ? format(g->compiler, "%d", index)
                      : format(g->compiler, "min(%d, %s.shape[%d] - 1)", index, x.name, axis);
}

static void write_part(Generator *g, Variable target, const char *position) {
    int axis = draw(g, 0, target.shape.rank - 1);
    const char *before = axes_before(axis), *to = draw_index(g, target, axis), *from = draw_index(g, target, axis);
    switch (draw(g, target.shape.rank > 1 ? -2 : 0, 5)) {
    case -2: add_line(g, target, "$.diagonal(%d, 0, -1).add_(1)", draw(g, -1, 1)); break;
    case -1:
        add_line(g, target, "$.transpose(0, -1)[%s1::3] += $.transpose(0, -1)[%s:1].clone()", before, before);
        break;
    case 0: add_line(g, target, "$[%s%s] = $[%s%s] + 1", before, to, before, from); break;
    case 1:
        add_line(g, target, "$[%s%s %% max($.shape[%d], 1)] -= $[%s%s].clone()", before, position, axis, before, from);
        break;
    case 2: add_line(g, target, "$[%s%s:][%s:2] += 1", before, position, before); break;
    case 3: add_line(g, target, "$[%s%s] = $[%s:3].amax(%d)", before, to, before, axis); break;
    case 4: add_line(g, target, "$[%s1::3] = $.flip(0)[%s1::3]", before, before); break;
    default: scatter_into(g, target);
    }
}

// The condition needs the last write, so a failure must undo the writes to a parameter. About one check in ten fails.
static void check_written(Generator *g, Variable target, Variable earlier) {
    Variable offset = new_parameter(g, DTYPE_I64, &(Shape){0});
    const char *message = chance(g, 50) ? "" : format(g->compiler, ", f'{%s[-1:]} {%s}'", target.name, earlier.name);
    add_line(g, target, "assert (($[:2] == 77).sum() + %s) %% 10 != 3%s", offset.name, message);
}

// Many small writes to one tensor, between checks and reads of earlier versions.
static void write_chain(Generator *g, Variable x) {
    x = as_number(g, x);
    bool is_in_place = x.is_parameter && !g->has_gradients;
    Variable target = define(g, x, x, is_in_place ? "$[:]" : "$.clone()"), earlier = target;
    const char *position = new_number(g, "int");
    for (int left = chance(g, 20) ? draw(g, 17, 20) : draw(g, 1, 5); left > 0; left--) {
        Shape shape = x.shape;
        if (chance(g, 20)) {
            const char *part = some_subscript(g, &shape);
            earlier = define(g, reshaped(x, &shape), target, "$%s.clone()", part);
        }
        write_part(g, target, position);
        if (left <= 3 && chance(g, 40))
            check_written(g, target, earlier);
    }
    define(g, x, target, "$ + %s.sum().to($.dtype)", earlier.name);
}

const Operation indexing_operations[] = {
    {gather, 6, 1},   {gather_points, 2, 2},     {scatter, 6, 1},         {select_by_mask, 3, 1},
    {sort, 2, 1},     {write_copy, 5, 1},        {write_parameter, 8, 1}, {write_at_indices, 3, 1},
    {exchange, 3, 1}, {write_at_position, 2, 1}, {write_chain, 8, 1},     {0},
};
