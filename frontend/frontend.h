// From a .tdsl file to a graph for each exported function.
#pragma once

#include "frontend/checkpoint.h"
#include "ir/graph.h"

// The built-in sources, parsed. It never changes, so it can serve any compiler for as long as its own lasts.
typedef struct Library Library;
const Library *frontend_parse_library(Compiler *c);

typedef enum { DEVICE_CPU, DEVICE_CUDA } Device;

// The argument of --backward.
typedef struct BackwardRequest {
    const char *function;         // NULL if there is no request
    LIST(StringList) derivatives; // for each order: the parameters to differentiate with respect to
} BackwardRequest;

typedef struct FrontendOptions {
    Device device;
    StringList entries;     // none means every exported function
    StringList definitions; // NAME=VALUE
    StringList include_directories;
    LIST(Checkpoint) checkpoints; // to bind
    bool allows_partial_binding;
    BackwardRequest backward; // the module then has only that function, with the state of all its entries
    bool checks_finite;       // calls fail at the first NaN or infinity
    bool records_call_sites;  // in the spans of nodes
    bool reports_each_error;  // tracing continues after a function fails, and the diagnostic has all their errors
    const Library *library;   // to save time over many compilations; NULL to parse it afresh
} FrontendOptions;

// One tensor of what the exported functions keep between calls.
typedef struct StateTensor {
    StringList names; // as "net.blocks.0.weight"; a tied weight has several
    DType dtype;
    Shape shape;           // constant
    bool is_module_member; // an nn.Module's state_dict() has it
} StateTensor;

typedef struct Module {
    const char *docstring;
    LIST(Graph *) functions;
    LIST(Graph *) primal_functions; // with --backward: what `functions` would have been without it
    LIST(StateTensor) state;
    Graph *initializer; // NULL if there is no state
    StringList files;   // every source that was read, the first being the module's own
} Module;

Module *frontend_load(Compiler *c, const char *path, const FrontendOptions *options);
