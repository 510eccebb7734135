// Calls a function that was compiled for CUDA. Building and running this needs no CUDA header or library.
#include "nn.h"

#include <stdlib.h>

static void check(tdsl_status status) {
    if (status == TDSL_OK)
        return;
    fprintf(stderr, "%s\n", tdsl_message(NULL));
    exit(1);
}

int main(void) {
    float values[] = {0, 0, 0, 2, 4, 6};
    const int64_t shape[] = {2, 3};
    tdsl_tensor *host, *x, *result;
    check(tdsl_tensor_borrow(NULL, TDSL_F32, 2, shape, TDSL_CPU, values, &host));
    check(tdsl_tensor_empty(NULL, TDSL_F32, 2, shape, TDSL_CUDA, &x));
    check(tdsl_tensor_empty(NULL, TDSL_F32, 2, shape, TDSL_CUDA, &result));

    check(tdsl_tensor_copy(NULL, x, host));
    check(nn_softmax(NULL, shape[0], shape[1], x->data, 2.0, result->data));
    check(tdsl_tensor_copy(NULL, host, result)); // waits, and reports any fault
    check(tdsl_tensor_print(NULL, host, stdout));

    tdsl_tensor_free(result);
    tdsl_tensor_free(x);
    tdsl_tensor_free(host);
    return 0;
}
