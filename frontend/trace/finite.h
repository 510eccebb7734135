// The run-time checks of --check-finite, which find the first operation that produces a NaN or an infinity.
#pragma once

#include "frontend/trace/tensor.h"

// A tensor argument must have no NaN.
void check_argument_for_nan(Evaluator *e, TensorImpl *tensor, const char *name);
// They bracket an operation that the user's code calls. `frame` has its arguments bound.
void begin_finite_check(Evaluator *e, OperationCall *call, const Frame *frame);
void end_finite_check(Evaluator *e, const OperationCall *call, Value result);
