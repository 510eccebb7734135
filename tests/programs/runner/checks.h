// The checks that directives ask for. Each reports what is wrong with fail().
#pragma once

#include "tests/programs/runner/directives.h"
#include "tests/programs/runner/trial.h"

// Makes every call that the function's own directives describe. `place` is kept saying which one is under way.
void check_function(const SubjectFunction *function, Directives directives, char *place, size_t place_size);
// `gradient` is the value of the word `result`.
void check_gradient(const Trial *trial, int parameter, int result, const Array *gradient);
void check_refusal(Compiler *c, const char *path, const char *cpu, FrontendOptions options, const Directive *error);
