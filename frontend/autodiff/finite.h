// The tests and the messages of --check-finite, which the forward and the backward pass share.
#pragma once

#include "ir/graph.h"

// Each returns a bool[()] about all the elements of the floating-point `node`.
Node *build_has_no_nan(Node *node);
Node *build_is_finite(Node *node);
// Adds a run-time error with `text` at the compiler's origin, unless `condition` is true.
void add_finite_check(Node *condition, const char *text);
