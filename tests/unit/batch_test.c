// The batching transform, compared with interpreting the original nodes once for each value of the symbol.
#include "ir/batch.h"
#include "ir/interpret.h"
#include "tests/unit/fixture.h"

enum { EXTENT = 3, WIDTH = 4 };

static const double x_values[EXTENT][WIDTH] = {{1, -2, 3, 4}, {8, 7, -6, 5}, {0, 9, 2, -1}}, w_values[] = {2, 3, 5, 7};
static const int64_t index_values[EXTENT][WIDTH] = {{3, 0, 0, 1}, {2, 2, 1, 3}, {1, 3, 2, 0}};

typedef struct Fixture {
    Graph *graph;
    Batcher *batcher;
    Size t;
    Node *x, *w, *indices;
} Fixture;

static Node *add_parameter(Graph *graph, DType dtype, const Shape *shape) {
    APPEND(graph->compiler, graph->parameters, (Parameter){.name = "x", .dtype = dtype, .shape = *shape});
    return graph_parameter(graph, graph->parameters.count - 1);
}

// `t` is a dim, so that the interpreter can give it a value.
static Fixture create_fixture(void **state) {
    Graph *graph = graph_new(*state, "f", (Span){0});
    Size extent = size_constant(graph->sizes, EXTENT), width = size_constant(graph->sizes, WIDTH);
    Fixture fixture = {.graph = graph, .t = size_symbol(graph->sizes, (Symbol){.name = "t", .max = EXTENT - 1})};
    APPEND(graph->compiler, graph->dims, fixture.t);
    fixture.x = add_parameter(graph, DTYPE_F64, SHAPE(extent, width));
    fixture.w = add_parameter(graph, DTYPE_F64, SHAPE(width));
    fixture.indices = add_parameter(graph, DTYPE_I64, SHAPE(extent, width));
    fixture.batcher = batcher_new(graph, fixture.t, extent, 0);
    return fixture;
}

static Node *apply_view(Node *source, View view) {
    return graph_view(source, &view.forward);
}

static Node *select_row(const Fixture *fixture, Node *matrix) {
    return apply_view(matrix, view_select(&matrix->shape, 0, fixture->t));
}

static Array evaluate_node(const Fixture *fixture, Node *node, int64_t t) {
    fixture->graph->results = (NodeList){&node, 1, 1};
    graph_verify(fixture->graph);
    const void *parameters[] = {x_values, w_values, index_values};
    return interpret(fixture->graph, &(InterpreterArguments){.dims = &t, .parameters = parameters}).values[node->id];
}

static void assert_batches(const Fixture *fixture, Node *node) {
    node = graph_cast(node, DTYPE_F64);
    Node *batched = batch_node(fixture->batcher, node), *sum = batch_sum(fixture->batcher, node);
    assert_false(batcher_is_varying(fixture->batcher, batched) || batcher_is_varying(fixture->batcher, sum));
    Array actual = evaluate_node(fixture, batched, 0), remainder = evaluate_node(fixture, sum, 0);
    for (int t = 0; t < EXTENT; t++) {
        Array expected = evaluate_node(fixture, node, t);
        assert_int_equal(actual.count, EXTENT * expected.count);
        for (int i = 0; i < expected.count; i++) {
            assert_true(actual.elements[t * expected.count + i].f == expected.elements[i].f);
            remainder.elements[i].f -= expected.elements[i].f;
        }
    }
    for (int i = 0; i < remainder.count; i++)
        assert_true(remainder.elements[i].f == 0);
}

static void batches_each_node_kind(void **state) {
    Fixture f = create_fixture(state);
    Node *row = select_row(&f, f.x), *indices = select_row(&f, f.indices), *product = graph_binary(OP_MUL, row, f.w);
    Size width = row->shape.sizes[0];
    Size one = size_constant(f.graph->sizes, 1);
    View fixed_element = view_select(&row->shape, 0, one), varying_element = view_select(&row->shape, 0, f.t);
    Node *element = apply_view(row, fixed_element), *zeros = graph_splat(f.graph, DTYPE_F64, &row->shape, (Scalar){0});
    Node *nodes[] = {
        graph_update(f.w, element, &fixed_element, false),
        graph_update(f.w, element, &varying_element, false),
        graph_update(product, element, &varying_element, true),
        graph_update(zeros, element, &varying_element, false),
        f.w,
        product,
        graph_binary(OP_SUB, product, f.w),
        graph_index(f.graph, &row->shape, size_mul(f.t, size_index(0, width))),
        apply_view(product, view_pad(&row->shape, 0, f.t, width)),
        apply_view(product, view_pad(&row->shape, 0, one, width)),
        graph_gather(f.w, &row->shape, &indices),
        graph_gather(product, &row->shape, &indices),
        graph_scatter(f.w, row, &indices, false),
        graph_scatter(f.w, row, &indices, true),
        graph_reduce(OP_ADD, product, AXIS(0)),
        graph_reduce(OP_MAX, product, AXIS(0)),
        graph_scan(OP_ADD, product, 0),
        graph_sort(indices, size_constant(f.graph->sizes, 2)),
    };
    for (int i = 0; i < COUNT_OF(nodes); i++)
        assert_batches(&f, nodes[i]);
    assert_ptr_equal(batch_node(f.batcher, row), f.x);
}

static void batches_computed_offsets(void **state) {
    Fixture f = create_fixture(state);
    Size width = f.w->shape.sizes[0], two = size_constant(f.graph->sizes, 2);
    batcher_begin_trace(f.batcher);
    Node *first_index =
        apply_view(select_row(&f, f.indices), view_select(&f.w->shape, 0, size_constant(f.graph->sizes, 0)));
    Size offset = graph_computed_size(first_index, size_plus(width, -1));
    assert_batches(&f, apply_view(f.w, view_select(&f.w->shape, 0, offset)));
    assert_batches(&f, apply_view(select_row(&f, f.x), view_pad(&f.w->shape, 0, offset, width)));
    assert_batches(&f, graph_index(f.graph, &f.w->shape, size_div(size_sub(size_index(0, width), offset), two)));
    View element = view_select(&f.w->shape, 0, offset);
    assert_batches(&f, graph_update(f.w, graph_cast(first_index, DTYPE_F64), &element, false));
    batcher_end_trace(f.batcher, (NodeList){0});
    assert_int_equal(f.graph->computed_sizes.count, 0);
}

static void merges_sum_into_reduction(void **state) {
    Fixture f = create_fixture(state);
    Node *sum = batch_sum(f.batcher, graph_reduce(OP_ADD, select_row(&f, f.x), AXIS(0)));
    assert_ptr_equal(sum, graph_reduce(OP_ADD, f.x, AXIS(0) | AXIS(1)));
}

static void uses_bound_nodes(void **state) {
    Fixture f = create_fixture(state);
    batcher_bind(f.batcher, f.w, f.x);
    assert_ptr_equal(batch_node(f.batcher, graph_unary(OP_EXP, f.w)), graph_unary(OP_EXP, f.x));
}

static void finds_unbatchable_nodes(void **state) {
    Fixture f = create_fixture(state);
    Node *prefix = apply_view(f.w, view_slice(&f.w->shape, 0, size_constant(f.graph->sizes, 0), 1, f.t));
    assert_ptr_equal(batcher_find_unbatchable(f.batcher, graph_reduce(OP_ADD, prefix, AXIS(0))), prefix);
    Size count = graph_computed_size(graph_reduce(OP_MAX, select_row(&f, f.indices), AXIS(0)), f.w->shape.sizes[0]);
    assert_false(batcher_can_batch(f.batcher, graph_splat(f.graph, DTYPE_F32, SHAPE(count), (Scalar){0})));
    Node *carried = graph_unary(OP_NEG, f.w);
    batcher_bind(f.batcher, carried, NULL);
    assert_ptr_equal(batcher_find_unbatchable(f.batcher, graph_unary(OP_EXP, carried)), carried);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        COMPILER_TEST(batches_each_node_kind),    COMPILER_TEST(batches_computed_offsets),
        COMPILER_TEST(merges_sum_into_reduction), COMPILER_TEST(uses_bound_nodes),
        COMPILER_TEST(finds_unbatchable_nodes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
