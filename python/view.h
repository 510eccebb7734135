// A view: the address and the shape of a NumPy array or a PyTorch tensor, found without a copy.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "exchange.h"

#include <stdbool.h>

// As tdsl._signature.Argument describes it.
typedef struct Argument {
    PyObject *name, *type; // for messages, as "x" and "f32[B, N]"
    enum { ARGUMENT_TENSOR, ARGUMENT_FLOAT, ARGUMENT_INT } kind;
    int dtype; // an index into the lists of tdsl._arrays
    const char *buffer_formats;
    int dlpack_code, element_bytes, rank, is_written;
    int owner;      // the Python parameter that it is, or is a field of
    PyObject *path; // from that: a tuple of indices and attribute names
    int is_cuda, accepts_subclass;
} Argument;

typedef struct View {
    PyObject *object;
    void *data;
    bool is_torch;
    const int64_t *shape; // or else `torch_shape`
    PyObject *torch_shape;
    Py_buffer buffer;
} View;

// What views need from tdsl._arrays, and the names of the attributes that they read.
typedef struct Arrays {
    PyObject *numpy_empty, *numpy_dtypes;
    PyObject *torch_tensor, *torch_parameter, *torch_empty, *torch_dtypes, *torch_cpu,
        *torch_cuda; // NULL until one is seen
    PyObject *is_grad_enabled, *forward_ad_globals, *increment_versions;
    const Exchange *torch_exchange; // NULL also if this PyTorch is too old to have it
    PyObject *data_ptr, *dtype, *is_contiguous, *is_cpu, *is_cuda, *is_neg, *is_conj, *shape, *requires_grad,
        *current_level, *empty_keywords;
} Arrays;

#pragma GCC visibility push(hidden)

// Each of these returns false or NULL with an exception set.
bool arrays_init(Arrays *arrays);
bool arrays_load_torch(Arrays *arrays);

// Imports PyTorch only for an object that looks like a tensor. If that fails, returns false with an exception set.
bool arrays_is_tensor(Arrays *arrays, PyObject *object);

// The view starts as zeros but for a reference to its object, and must be closed even if this fails.
bool view_open(Arrays *arrays, View *view, const Argument *argument);
void view_close(View *view);
Py_ssize_t view_get_size(const View *view, int axis);
// `shape` is a tuple of the view's rank.
bool view_check_shape(const View *view, const Argument *argument, PyObject *shape);
// A new array or tensor, and its address.
PyObject *view_allocate(Arrays *arrays, bool is_torch, const Argument *result, PyObject *shape, void **data);

#pragma GCC visibility pop
