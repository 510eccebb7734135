// Tensors written on the command line, as Python writes nested lists.
#pragma once

#include "frontend/frontend.h"

// A bool tensor if every element is True or False, i64 if each is an integer, and otherwise f64.
Binding literal_parse(Compiler *c, const char *name, const char *text);
