// A libFuzzer target: any bytes are either refused as a .npy file, or give a tensor that prints.
#include "runtime/tdsl.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    int file = memfd_create("npy", 0);
    if (write(file, bytes, count) != (ssize_t)count)
        abort();
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    tdsl_tensor *tensor;
    tdsl_status status = tdsl_tensor_load(NULL, path, &tensor);
    close(file);
    if (status == TDSL_ERROR_FILE && !tensor)
        return 0;

    FILE *sink = fopen("/dev/null", "w");
    if (status || tdsl_tensor_print(NULL, tensor, sink))
        abort();
    fclose(sink);
    tdsl_tensor_free(tensor);
    return 0;
}
