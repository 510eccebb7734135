// Entropy on Windows. rand_s() reads the system's generator, and needs no library beyond the C runtime.
#define _CRT_RAND_S // NOLINT(bugprone-reserved-identifier): the C runtime's own switch
#include "runtime/platform.h"

#include <stdlib.h>

bool tdsl_get_entropy(uint64_t *value) {
    unsigned low, high;
    if (rand_s(&low) || rand_s(&high))
        return false;
    *value = (uint64_t)high << 32 | low;
    return true;
}
