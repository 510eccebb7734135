// Queries on launch plans.
#include "ir/plan.h"

static void append_flattened(Compiler *c, HostOpList *flattened, HostOpList ops) {
    FOR_EACH (op, ops) {
        APPEND(c, *flattened, op);
        append_flattened(c, flattened, op.body);
    }
}

HostOpList host_ops_flatten(Compiler *c, HostOpList ops) {
    HostOpList flattened = {0};
    append_flattened(c, &flattened, ops);
    return flattened;
}
