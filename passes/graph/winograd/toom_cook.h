// The transforms of Toom-Cook multiplication, as pointwise operations on a few nodes of one shape.
//
// A correlation y[p] = sum(x[p + t] * w[t]) is the transpose of a polynomial product. So it can be computed from the
// values of the polynomials `w` and `y` at 4 or 6 points, with one product at each:
//
//     y = evaluate_transposed(interpolate_transposed(x) * evaluate(w))
//
// The gradient of `w` is the same with `w` and `y` exchanged.
#pragma once

#include "ir/graph.h"

enum { MIN_POINTS = 4, MAX_POINTS = 6 }; // more would lose too much precision

// Reads `input_count` nodes, and builds `output_count`. One of the counts is the number of points.
typedef void Transform(Node *const *inputs, int input_count, Node **outputs, int output_count);
Transform evaluate_polynomial, evaluate_transposed, interpolate_transposed;
