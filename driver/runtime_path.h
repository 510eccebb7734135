// Finding the runtime library for the target.
#pragma once

#include "driver/options.h"

// The path of the libtdsl.a that --runtime names, or else of the one that was built or installed with the compiler. If
// there is none, the error has the command that builds it.
const char *find_runtime_library(Compiler *c, const Options *options);
