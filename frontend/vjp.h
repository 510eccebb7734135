// The backward pass of an exported function, for --backward: its vector-Jacobian product as a function of its own.
//
// It takes the function's parameters and then a gradient for each differentiable output, runs the function again, and
// returns the gradients of the requested parameters. It writes nothing and prints nothing.
#pragma once

#include "frontend/signature.h"

typedef struct Vjp {
    Evaluator *evaluator;
    Table inputs;      // the tensor parameters, by name
    ValueList written; // the tensors that the function writes outside no_grad
} Vjp;

// Call it before the function runs. It may replace the values of `leaves`.
Vjp vjp_begin(Evaluator *e, const Graph *primal, LeafParameterList leaves);
// Adds the gradient parameters, and returns the gradients of the last derivative in the options.
ValueList vjp_finish(Vjp *vjp, ValueList results);
