#include "passes/graph/winograd/toom_cook.h"

#include <math.h>

// The points other than infinity: zero, then opposite pairs. With 1 and 2, the greatest error would be 5 times as
// large.
static double get_point(int point_count, int index) {
    static const double FEW_POINTS[MIN_POINTS - 1] = {0, 1, -1},
                                                MANY_POINTS[MAX_POINTS - 1] = {0, 0.75, -0.75, 1.5, -1.5};
    return (point_count == MIN_POINTS ? FEW_POINTS : MANY_POINTS)[index];
}

// Returns `sum + factor * term`. NULL stands for zero.
static Node *add_multiple(Node *sum, double factor, Node *term) {
    if (!term || factor == 0)
        return sum;
    if (sum && fabs(factor) == 1)
        return graph_binary(factor > 0 ? OP_ADD : OP_SUB, sum, term);
    Node *splat = graph_splat(term->graph, term->dtype, &term->shape, (Scalar){.f = factor});
    if (sum)
        return graph_pointwise(OP_FMA, term->dtype, (Node *[]){splat, term, sum});
    return factor == 1 ? term : graph_binary(OP_MUL, splat, term);
}

// The dot product with `factors`, as an even and an odd part, which the rows of two opposite points share.
static Node *build_dot_product(Node *const *terms, const double *factors, int count) {
    Node *parts[2] = {0};
    double scales[2] = {0};
    for (int i = count - 1; i >= 0; i--) {
        scales[i % 2] = scales[i % 2] != 0 ? scales[i % 2] : factors[i];
        if (factors[i] != 0)
            parts[i % 2] = add_multiple(parts[i % 2], factors[i] / scales[i % 2], terms[i]);
    }
    return add_multiple(add_multiple(NULL, scales[0], parts[0]), scales[1], parts[1]);
}

void evaluate_polynomial(Node *const *coefficients, int coefficient_count, Node **values, int point_count) {
    for (int i = 0; i < point_count - 1; i++) {
        Node *parts[2] = {0};
        for (int k = 0; k < coefficient_count; k++)
            parts[k % 2] = add_multiple(parts[k % 2], pow(get_point(point_count, i), k - k % 2), coefficients[k]);
        values[i] = add_multiple(parts[0], get_point(point_count, i), parts[1]);
    }
    values[point_count - 1] = coefficients[coefficient_count - 1];
}

void evaluate_transposed(Node *const *values, int point_count, Node **coefficients, int coefficient_count) {
    for (int k = 0; k < coefficient_count; k++) {
        Node *sum = k == 0 ? values[0] : k == coefficient_count - 1 ? values[point_count - 1] : NULL;
        for (int i = 1; i < point_count - 1; i += 2)
            sum = add_multiple(sum, pow(get_point(point_count, i), k),
                               add_multiple(values[i], k % 2 ? -1 : 1, values[i + 1]));
        coefficients[k] = sum;
    }
}

// Sets `polynomial` to the Lagrange polynomial that is 1 at the point `index`, and 0 at the others.
static void compute_lagrange_polynomial(int point_count, int index, double *polynomial) {
    double denominator = 1;
    polynomial[0] = 1;
    for (int j = 0; j < point_count - 1; j++) {
        if (j == index)
            continue;
        for (int k = point_count - 1; k >= 0; k--)
            polynomial[k] = (k > 0 ? polynomial[k - 1] : 0) - get_point(point_count, j) * polynomial[k];
        denominator *= index < point_count - 1 ? get_point(point_count, index) - get_point(point_count, j) : 1;
    }
    for (int k = 0; k < point_count; k++)
        polynomial[k] /= denominator;
}

void interpolate_transposed(Node *const *samples, int sample_count, Node **values, int point_count) {
    for (int i = 0; i < point_count; i++) {
        double polynomial[MAX_POINTS] = {0};
        compute_lagrange_polynomial(point_count, i, polynomial);
        values[i] = build_dot_product(samples, polynomial, sample_count);
    }
}
