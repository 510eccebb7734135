// Entropy on Linux.
#include "runtime/platform.h"

#include <unistd.h>

bool tdsl_get_entropy(uint64_t *value) {
    return getentropy(value, sizeof *value) == 0;
}
