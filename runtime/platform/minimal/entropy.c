// Entropy, which of the platforms without threads only WASI has.
#include "runtime/platform.h"

#include <errno.h>
#ifdef __wasi__
#include <unistd.h>
#endif

bool tdsl_get_entropy(uint64_t *value) {
#ifdef __wasi__
    return getentropy(value, sizeof *value) == 0;
#else
    (void)value;
    errno = ENOSYS;
    return false;
#endif
}
