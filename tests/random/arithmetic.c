// Random operations that compute: pointwise ones, reductions, scans, products and gradients.
#include "tests/random/generator.h"

// ---- Pointwise

static void unary(Generator *g, Variable x) {
    if (x.dtype == DTYPE_BOOL)
        define(g, x, x, "~$");
    else if (!dtype_is_float(x.dtype))
        define(g, x, x, "%s",
               ONE_OF(g, "-$", "~$", "$.abs()", "$ * 3 + 1", "$ // 3", "$ % 5", "$ << 2", "$ >> 1", "$ * $",
                      "$.clamp(1, 6)", "$.sign()"));
    else
        define(g, x, x, "%s",
               ONE_OF(g, "-$", "$.abs()", "$.relu()", "$ * 2 + 1", "$ / 3", "$ * $", "$.clamp(-1, 0.5)", "$.tanh()",
                      "$.sigmoid()", "$.sin()", "$.cos()", "$.erf()", "$.atan()", "F.gelu($)", "F.silu($)",
                      "(-$ * $).exp()", "($ * $ + 1).log()", "($ * $ + 1).rsqrt()", "$.floor() + $", "$.round()",
                      "F.leaky_relu($, 0.25)", "F.dropout($, 0.5)"));
}

static void binary(Generator *g, Variable x) {
    Variable y = partner(g, x), both = joined(x, y);
    if (x.dtype == DTYPE_BOOL)
        define(g, both, x, "$ %s %s", ONE_OF(g, "&", "|", "^"), y.name);
    else if (chance(g, 15))
        define(g, both, x, "torch.%s(%s, $)", ONE_OF(g, "maximum", "minimum"), y.name);
    else if (chance(g, 75))
        define(g, both, x, "%s %s $", y.name, ONE_OF(g, "+", "-", "*"));
    else if (dtype_is_float(x.dtype))
        define(g, both, x, "$ / (%s.abs() + 1)", y.name);
    else
        define(g, both, x, "$ %s (%s | 1)", ONE_OF(g, "//", "%", "&", "^"), y.name);
}

static void compare(Generator *g, Variable x) {
    Variable y = partner(g, x);
    Variable mask = define(g, retyped(x, DTYPE_BOOL), x, "$ %s %s", ONE_OF(g, "<", "<=", ">", "==", "!="), y.name);
    if (chance(g, 70)) {
        y = partner(g, x);
        define(g, joined(x, y), x, "torch.where(%s, $, %s)", mask.name, y.name);
    }
}

static void scale(Generator *g, Variable x) {
    x = as_float(g, x);
    define(g, x, x, "$ * %s + $.numel() %% 5", new_number(g, "float"));
}

static void cast(Generator *g, Variable x) {
    converted(g, x, draw(g, 0, DTYPE_REAL_COUNT - 1));
}

// ---- Reductions and scans

static const char *some_axes(Generator *g, Variable x, Axes *axes) {
    *axes = chance(g, 65) ? AXIS(draw(g, 0, x.shape.rank - 1)) : (Axes)draw(g, 1, (int)AXIS(x.shape.rank) - 1);
    Text text = {.compiler = g->compiler};
    FOR_EACH_BIT (axis, *axes)
        text_add(&text, "%d,", (int)axis);
    return format(g->compiler, "(%s)", text_string(&text));
}

static Variable reduced(Generator *g, Variable x, Axes axes, bool keeps) {
    FOR_EACH_BIT (axis, axes)
        x.shape.sizes[axis] = number(g, 1);
    x.shape = shape_drop_axes(&x.shape, keeps ? 0 : axes);
    return x;
}

static Variable summed(Variable x) {
    return dtype_is_float(x.dtype) ? x : retyped(x, DTYPE_I64);
}

// The result is often used beside its source again, as a normalization's is.
static void reduce(Generator *g, Variable x) {
    Axes axes;
    const char *dims = some_axes(g, x, &axes);
    bool keeps = chance(g, 55), is_sum = chance(g, 60);
    const char *name = dtype_is_float(x.dtype) && chance(g, 20) ? "mean" : "sum";
    if (!is_sum)
        name = x.dtype == DTYPE_BOOL ? ONE_OF(g, "any", "all") : ONE_OF(g, "amax", "amin");
    Variable type = reduced(g, is_sum ? summed(x) : x, axes, keeps);
    Variable y = define(g, type, x, "$.%s(%s, keepdim=%s)", name, dims, keeps ? "True" : "False");
    if (keeps && chance(g, 70))
        define(g, reshaped(y, &x.shape), x, "$ %s %s", x.dtype == DTYPE_BOOL ? "*" : ONE_OF(g, "-", "*"), y.name);
}

static void reduce_one_axis(Generator *g, Variable x) {
    x = as_number(g, x);
    int axis = draw(g, 0, x.shape.rank - 1), kind = draw(g, 0, 3);
    Variable type = reduced(g, x, AXIS(axis), false);
    if (kind == 0)
        define(g, retyped(type, DTYPE_I64), x, "$.%s(%d)", ONE_OF(g, "argmax", "argmin"), axis);
    else if (kind == 1)
        define(g, type, x, "$.%s(%d).values", ONE_OF(g, "max", "min"), axis);
    else if (!dtype_is_float(x.dtype))
        define(g, summed(type), x, "($ | 1).prod(%d)", axis);
    else if (kind == 2)
        define(g, type, x, "(1 + $.sin() / 256).prod(%d)", axis);
    else
        define(g, retyped(type, DTYPE_BOOL), x, "$.masked_fill($ > 2, math.nan).%s(%d).isnan()",
               ONE_OF(g, "amax", "amin", "sum"), axis);
}

static void normalize(Generator *g, Variable x) {
    x = as_float(g, x);
    int axis = draw(g, 0, x.shape.rank - 1);
    if (chance(g, 60))
        define(g, x, x, "$.%s(%d)", ONE_OF(g, "softmax", "log_softmax"), axis);
    else
        define(g, x, x, "F.%s($, $.shape[%d:], eps=0.1)", ONE_OF(g, "layer_norm", "rms_norm"), axis);
}

static void scan(Generator *g, Variable x) {
    int axis = draw(g, 0, x.shape.rank - 1);
    if (chance(g, 85) || x.dtype == DTYPE_BOOL)
        define(g, summed(x), x, "$.cumsum(%d)", axis);
    else
        define(g, summed(x), x, "(%s).cumprod(%d)", dtype_is_float(x.dtype) ? "1 + $.sin() / 256" : "$ | 1", axis);
}

// ---- Products

static void spend_on_product(Generator *g, Variable x, Size columns) {
    shape_append(&x.shape, columns);
    spend(g, &x.shape);
}

static void matmul(Generator *g, Variable x) {
    x = chance(g, 85) ? as_float(g, x) : as_number(g, x);
    int rank = x.shape.rank;
    Size inner = x.shape.sizes[rank - 1], columns = some_extent(g);
    bool is_transposed = chance(g, 40);
    Shape shape = rank > 2 && chance(g, 50) ? shape_drop_axes(&x.shape, AXIS(rank - 1) | AXIS(rank - 2)) : (Shape){0};
    shape_append(&shape, is_transposed ? columns : inner);
    shape_append(&shape, is_transposed ? inner : columns);
    Variable w = new_parameter(g, x.dtype, &shape), product = joined(x, w);
    product.shape.sizes[rank - 1] = columns;
    spend_on_product(g, x, columns);
    define(g, product, x, "$ @ %s%s", w.name, is_transposed ? ".mT" : "");
}

static void gram(Generator *g, Variable x) {
    x = as_float(g, x);
    int rank = x.shape.rank, kept = draw(g, 1, 2);
    Variable y = partner(g, x), product = joined(x, y);
    product.shape.sizes[rank - 1] = product.shape.sizes[rank - 2] = x.shape.sizes[rank - kept];
    spend_on_product(g, x, x.shape.sizes[rank - kept]);
    define(g, product, x, kept == 1 ? "$.mT @ ($ + %s)" : "$ @ ($ * %s).mT", y.name);
}

static void attend(Generator *g, Variable x) {
    x = as_float(g, x);
    Shape shape = x.shape;
    if (chance(g, 40))
        shape.sizes[shape.rank - 2] = some_extent(g);
    Variable keys = new_parameter(g, x.dtype, &shape), values = new_parameter(g, x.dtype, &shape);
    spend_on_product(g, x, shape.sizes[shape.rank - 2]);
    define(g, joined(x, joined(keys, values)), x, "F.scaled_dot_product_attention($, %s, %s, is_causal=%s, scale=0.25)",
           keys.name, values.name, ONE_OF(g, "True", "False"));
}

// Of the last one or two axes, with the axis before them as the channels.
static void convolve(Generator *g, Variable x) {
    x = as_float(g, x);
    int spatial = x.shape.rank > 3 ? 2 : x.shape.rank == 3 ? draw(g, 1, 2) : 1, channel = x.shape.rank - spatial - 1;
    int width = draw(g, 1, 3), stride = draw(g, 1, 2), padding = draw(g, 0, 1);
    Shape filter = {2, {some_extent(g), x.shape.sizes[channel]}};
    Variable result = x;
    for (int p = channel + 1; p < x.shape.rank; p++) {
        shape_append(&filter, number(g, width));
        Size room = shortened(g, size_plus(x.shape.sizes[p], 2 * padding), width - 1);
        result.shape.sizes[p] = size_ceil_div(room, number(g, stride));
    }
    spend_on_product(g, result, size_times(filter.sizes[0], spatial == 2 ? width * width : width));
    result.shape.sizes[channel] = filter.sizes[0];
    Variable w = new_parameter(g, x.dtype, &filter);
    g->is_over_budget |= channel > 1;
    define(g, joined(result, w), x, "F.conv%dd($, %s, stride=%d, padding=%d)", spatial, w.name, stride, padding);
}

// ---- Gradients

// The leaf's own square keeps the result connected to it, so that it can be differentiated again.
static void differentiate(Generator *g, Variable x) {
    if (!x.leaves || g->region_depth)
        return;
    Variable leaf = g->variables.items[__builtin_ctz(x.leaves)];
    define(g, joined(leaf, x), x, "torch.autograd.grad($.square().sum() + %s.square().sum(), %s, create_graph=True)[0]",
           leaf.name, leaf.name);
}

const Operation arithmetic_operations[] = {
    {unary, 14, 0},          {binary, 16, 0},   {compare, 5, 0},       {cast, 5, 0},    {reduce, 16, 1},
    {reduce_one_axis, 4, 1}, {normalize, 5, 1}, {scan, 4, 1},          {matmul, 16, 1}, {gram, 4, 2},
    {attend, 4, 2},          {convolve, 4, 2},  {differentiate, 4, 0}, {scale, 1, 0},   {0},
};
