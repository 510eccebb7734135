// Reading and making NumPy arrays, through the buffer protocol, and PyTorch tensors, through DLPack.
#include "view.h"

// Calls a function of tdsl._arrays, where everything that needn't be quick is written.
static PyObject *call_helper(const char *name, const char *format, ...) {
    PyObject *module = PyImport_ImportModule("tdsl._arrays");
    PyObject *function = module ? PyObject_GetAttrString(module, name) : NULL;
    va_list list;
    va_start(list, format);
    PyObject *arguments = function ? Py_VaBuildValue(format, list) : NULL;
    va_end(list);
    PyObject *result = arguments ? PyObject_CallObject(function, arguments) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(function);
    Py_XDECREF(module);
    return result;
}

// The helpers' tuples are kept for good, and their items with them.
bool arrays_init(Arrays *arrays) {
    PyObject *symbols = call_helper("get_numpy_symbols", "()");
    return symbols && PyArg_ParseTuple(symbols, "OOOOOOOOOOOOO", &arrays->numpy_empty, &arrays->numpy_dtypes,
                                       &arrays->data_ptr, &arrays->dtype, &arrays->is_contiguous, &arrays->is_cpu,
                                       &arrays->is_cuda, &arrays->is_neg, &arrays->is_conj, &arrays->shape,
                                       &arrays->requires_grad, &arrays->current_level, &arrays->empty_keywords);
}

bool arrays_load_torch(Arrays *arrays) {
    if (arrays->torch_tensor)
        return true;
    PyObject *symbols = call_helper("get_torch_symbols", "()"), *capsule;
    if (!symbols ||
        !PyArg_ParseTuple(symbols, "OOOOOOOOOO", &arrays->torch_tensor, &arrays->torch_parameter, &arrays->torch_empty,
                          &arrays->torch_dtypes, &arrays->torch_cpu, &arrays->torch_cuda, &arrays->is_grad_enabled,
                          &arrays->forward_ad_globals, &arrays->increment_versions, &capsule))
        return false;
    static const char name[] = "dlpack_exchange_api";
    const Exchange *exchange = PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
    if (exchange && exchange->major_version == EXCHANGE_VERSION && exchange->describe)
        arrays->torch_exchange = exchange;
    return true;
}

bool arrays_is_tensor(Arrays *arrays, PyObject *object) {
    return (arrays->torch_tensor || PyObject_HasAttr(object, arrays->data_ptr)) && arrays_load_torch(arrays) &&
           PyObject_TypeCheck(object, (PyTypeObject *)arrays->torch_tensor);
}

// Raises an exception that says what is wrong with the object. `shape` is the one that it should have, or None.
static bool raise_argument_error(PyObject *object, const Argument *argument, PyObject *shape) {
    PyErr_Clear();
    Py_XDECREF(call_helper("raise_argument_error", "(OOOiiiOi)", object, argument->name, argument->type,
                           argument->dtype, argument->rank, argument->is_written, shape, argument->is_cuda));
    return false;
}

static bool is_complex(const Argument *argument) {
    return argument->dlpack_code == EXCHANGE_DTYPE_COMPLEX;
}

static bool open_buffer(View *view, const Argument *argument) {
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (argument->is_written ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(view->object, &view->buffer, flags) != 0)
        return false;
    const char *format = view->buffer.format + strspn(view->buffer.format, "@=<");
    view->data = view->buffer.buf;
    view->shape = view->buffer.shape;
    bool has_pairs = *format == 'Z';
    format += has_pairs;
    return has_pairs == is_complex(argument) && strlen(format) == 1 && strchr(argument->buffer_formats, *format) &&
           view->buffer.itemsize == argument->element_bytes && view->buffer.ndim == argument->rank &&
           (!view->buffer.len || (uintptr_t)view->data % (argument->element_bytes / (has_pairs ? 2 : 1)) == 0);
}

// Takes the reference.
static bool consume_and_compare(PyObject *value, PyObject *expected) {
    Py_XDECREF(value);
    return value == expected;
}

static bool is_contiguous(const ExchangedTensor *tensor) {
    bool is_empty = false, has_gaps = false;
    uint64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; stride *= tensor->shape[axis--]) {
        is_empty |= tensor->shape[axis] == 0;
        has_gaps |= tensor->shape[axis] != 1 && (uint64_t)tensor->strides[axis] != stride;
    }
    return is_empty || !has_gaps;
}

static bool read_through_exchange(const Exchange *exchange, View *view, const Argument *argument) {
    ExchangedTensor tensor;
    if (exchange->describe(view->object, &tensor) != 0)
        return false;
    view->data = tensor.data ? tensor.data + tensor.byte_offset : NULL;
    view->shape = tensor.shape;
    return tensor.device_type == EXCHANGE_DEVICE_CPU && tensor.dtype_code == argument->dlpack_code &&
           tensor.dtype_bits == 8 * argument->element_bytes && tensor.dtype_lanes == 1 &&
           tensor.rank == argument->rank && is_contiguous(&tensor);
}

static bool read_address(const Arrays *arrays, View *view) {
    PyObject *address = PyObject_CallMethodNoArgs(view->object, arrays->data_ptr);
    view->data = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return !PyErr_Occurred();
}

// This takes several times as long.
static bool read_through_attributes(const Arrays *arrays, View *view, const Argument *argument) {
    if (!consume_and_compare(PyObject_GetAttr(view->object, arrays->dtype),
                             PyTuple_GET_ITEM(arrays->torch_dtypes, argument->dtype)) ||
        !consume_and_compare(PyObject_GetAttr(view->object, argument->is_cuda ? arrays->is_cuda : arrays->is_cpu),
                             Py_True) ||
        !consume_and_compare(PyObject_CallMethodNoArgs(view->object, arrays->is_contiguous), Py_True))
        return false;
    view->torch_shape = PyObject_GetAttr(view->object, arrays->shape);
    return view->torch_shape && PyTuple_Check(view->torch_shape) &&
           PyTuple_GET_SIZE(view->torch_shape) == argument->rank && read_address(arrays, view);
}

static bool read_tensor(const Arrays *arrays, View *view, const Argument *argument) {
    return arrays->torch_exchange && !argument->is_cuda ? read_through_exchange(arrays->torch_exchange, view, argument)
                                                        : read_through_attributes(arrays, view, argument);
}

static bool open_tensor(const Arrays *arrays, View *view, const Argument *argument) {
    PyObject *object = view->object, *type = (PyObject *)Py_TYPE(object);
    view->is_torch = true;
    if (type != arrays->torch_tensor && type != arrays->torch_parameter && !argument->accepts_subclass)
        return PyErr_Format(PyExc_TypeError, "%R is a subclass of Tensor", argument->name);
    return (consume_and_compare(PyObject_CallMethodNoArgs(object, arrays->is_neg), Py_False) &&
            (!is_complex(argument) ||
             consume_and_compare(PyObject_CallMethodNoArgs(object, arrays->is_conj), Py_False)) &&
            read_tensor(arrays, view, argument)) ||
           raise_argument_error(object, argument, Py_None);
}

bool view_open(Arrays *arrays, View *view, const Argument *argument) {
    if (PyObject_CheckBuffer(view->object))
        return open_buffer(view, argument) || raise_argument_error(view->object, argument, Py_None);
    return arrays_is_tensor(arrays, view->object) ? open_tensor(arrays, view, argument)
                                                  : raise_argument_error(view->object, argument, Py_None);
}

void view_close(View *view) {
    PyBuffer_Release(&view->buffer);
    Py_XDECREF(view->torch_shape);
    Py_XDECREF(view->object);
}

Py_ssize_t view_get_size(const View *view, int axis) {
    return view->torch_shape ? PyLong_AsSsize_t(PyTuple_GET_ITEM(view->torch_shape, axis)) : view->shape[axis];
}

bool view_check_shape(const View *view, const Argument *argument, PyObject *shape) {
    for (int axis = 0; axis < argument->rank; axis++) {
        if (view_get_size(view, axis) != PyLong_AsSsize_t(PyTuple_GET_ITEM(shape, axis)) || PyErr_Occurred())
            return raise_argument_error(view->object, argument, shape);
    }
    return true;
}

static PyObject *allocate_array(Arrays *arrays, const Argument *result, PyObject *shape, void **data) {
    PyObject *arguments[] = {shape, PyTuple_GET_ITEM(arrays->numpy_dtypes, result->dtype)};
    PyObject *array = PyObject_Vectorcall(arrays->numpy_empty, arguments, 2, NULL);
    Py_buffer buffer;
    if (!array || PyObject_GetBuffer(array, &buffer, PyBUF_WRITABLE) != 0) {
        Py_XDECREF(array);
        return NULL;
    }
    *data = buffer.buf;
    PyBuffer_Release(&buffer);
    return array;
}

// torch.empty(2, 3) takes two thirds of the time of torch.empty((2, 3)).
static PyObject *allocate_tensor(Arrays *arrays, const Argument *result, PyObject *shape, void **data) {
    int count = result->rank ? result->rank : 1;
    PyObject *arguments[count + 2];
    for (int i = 0; i < count; i++)
        arguments[i] = result->rank ? PyTuple_GET_ITEM(shape, i) : shape;
    arguments[count] = PyTuple_GET_ITEM(arrays->torch_dtypes, result->dtype);
    arguments[count + 1] = result->is_cuda ? arrays->torch_cuda : arrays->torch_cpu;
    View view = {.object = PyObject_Vectorcall(arrays->torch_empty, arguments, count, arrays->empty_keywords)};
    if (!view.object)
        return NULL;
    PyObject *tensor = read_tensor(arrays, &view, result) || raise_argument_error(view.object, result, Py_None)
                           ? Py_NewRef(view.object)
                           : NULL;
    *data = view.data;
    view_close(&view);
    return tensor;
}

PyObject *view_allocate(Arrays *arrays, bool is_torch, const Argument *result, PyObject *shape, void **data) {
    return is_torch ? allocate_tensor(arrays, result, shape, data) : allocate_array(arrays, result, shape, data);
}
