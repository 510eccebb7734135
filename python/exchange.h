// The part of DLPack's C exchange API, version 1, that describes a tensor without running any Python.
#pragma once

#include <stdint.h>

enum { EXCHANGE_VERSION = 1, EXCHANGE_DEVICE_CPU = 1, EXCHANGE_DTYPE_COMPLEX = 5 };

typedef struct ExchangedTensor { // DLTensor
    char *data;
    int32_t device_type, device_id, rank;
    uint8_t dtype_code, dtype_bits;
    uint16_t dtype_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} ExchangedTensor;

typedef struct Exchange { // DLPackExchangeAPI
    uint32_t major_version, minor_version;
    void *previous_version, *allocate, *export_owned, *import_owned;
    int (*describe)(void *python_object, ExchangedTensor *tensor); // may be NULL
} Exchange;
