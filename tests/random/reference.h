// What compiled code may compute: the interpreter's values, each with a bound on how far rounding can move it.
//
// The bounds follow from the language's rules, node by node, so there is no tolerance to tune. Where rounding can
// change a comparison, the bound covers both outcomes. Where nothing can be said, it is infinite.
#pragma once

#include "ir/interpret.h"

typedef struct Reference {
    Interpretation run;
    Array *errors;      // by node id, in the `f` of each element. One with no elements is exact throughout
    bool is_borderline; // rounding could change a computed size, a loop's condition, or whether a check holds
} Reference;

Reference reference_run(Graph *graph, InterpreterArguments arguments);
double reference_error(const Reference *reference, const Node *root, int64_t element);
bool reference_allows(const Reference *reference, const Node *root, int64_t element, Scalar value);
