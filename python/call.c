// tdsl._call.Function: calls one compiled function with Python's objects. It is in C only to be quick.
// A call that autograd tracks, or whose tensors the code can't take as they are, goes to tdsl._operator instead.
#include "state.h"
#include "view.h"

#include <stddef.h>

typedef struct Axis {
    int parameter, axis;
} Axis;

// As tdsl._signature.ListArgument describes it.
typedef struct ListArgument {
    PyObject *name, *path;
    int length, owner;
} ListArgument;

// A slot of the frame that a function's packed entry takes, or an i64 that one points to.
typedef union Slot {
    int64_t integer;
    double real;
    void *pointer;
} Slot;

// The fields from `name` on are those of tdsl._signature.Signature, which keeps the objects alive.
typedef struct Function {
    PyObject base;
    vectorcallfunc vectorcall;
    PyObject *attributes, *signature, *error;
    PyObject *operator; // a tdsl._operator.Operator, or NULL until one is needed
    Library *library;   // a strong reference, which keeps `entry` loaded
    State *state;       // a strong reference, or NULL if the function takes no state
    union {
        void *address;
        int (*stateless)(void *context, const Slot *frame);
        int (*stateful)(void *context, void *state, const Slot *frame);
    } entry;
    PyObject *name, *python_names, *shapes, *trim, *before_call;
    int dim_count, parameter_count, result_count, computed_count, list_count, needs_torch;
    int writes_state, is_kernel, is_cuda;
    Axis *axes;          // one for each dim
    Argument *arguments; // the parameters, and then the results
    ListArgument *lists;
} Function;

// One call. The arrays are on the stack.
typedef struct Call {
    const Function *function;
    View *views;                                                      // by parameter
    Slot *dims, *parameters, *results, *computed_pointers, *computed; // consecutive
    bool is_torch;
} Call;

static Arrays arrays;

// ---- Calling

static Py_ssize_t find_name(PyObject *names, PyObject *name) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(names); i++) {
        if (PyTuple_GET_ITEM(names, i) == name)
            return i;
    }
    return PySequence_Index(names, name); // a name that isn't interned
}

// Finds the object for each Python parameter.
static bool bind_arguments(const Function *function, PyObject *const *values, Py_ssize_t count, PyObject *keywords,
                           PyObject **objects) {
    Py_ssize_t expected = PyTuple_GET_SIZE(function->python_names);
    if (count > expected)
        return PyErr_Format(PyExc_TypeError, "%U() takes %zd arguments, but was given %zd", function->name, expected,
                            count);
    for (Py_ssize_t i = 0; i < expected; i++)
        objects[i] = i < count ? values[i] : NULL;
    for (Py_ssize_t i = 0; keywords && i < PyTuple_GET_SIZE(keywords); i++) {
        Py_ssize_t index = find_name(function->python_names, PyTuple_GET_ITEM(keywords, i));
        if (index < 0 || objects[index])
            return PyErr_Format(PyExc_TypeError, index < 0 ? "%U() has no parameter %R" : "%U() was given %R twice",
                                function->name, PyTuple_GET_ITEM(keywords, i));
        objects[index] = values[count + i];
    }
    for (Py_ssize_t i = 0; i < expected; i++) {
        if (!objects[i])
            return PyErr_Format(PyExc_TypeError, "%U() is missing the argument %R", function->name,
                                PyTuple_GET_ITEM(function->python_names, i));
    }
    return true;
}

// Follows `path`, a tuple of indices and attribute names. Returns a new reference.
static PyObject *get_field(PyObject *owner, PyObject *path) {
    PyObject *field = Py_NewRef(owner);
    for (Py_ssize_t i = 0; field && i < PyTuple_GET_SIZE(path); i++) {
        PyObject *key = PyTuple_GET_ITEM(path, i);
        Py_SETREF(field, PyLong_Check(key) ? PyObject_GetItem(field, key) : PyObject_GetAttr(field, key));
    }
    return field;
}

static bool check_list_length(const ListArgument *list, PyObject *const *objects) {
    PyObject *object = get_field(objects[list->owner], list->path);
    if (!object)
        return false;
    Py_ssize_t length = PyObject_Length(object);
    if (length < 0 && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Format(PyExc_TypeError, "%R must be a list of length %d, but is %s", list->name, list->length,
                     Py_TYPE(object)->tp_name);
    else if (length >= 0 && length != list->length)
        PyErr_Format(PyExc_ValueError, "%R must be a list of length %d, but has length %zd", list->name, list->length,
                     length);
    Py_DECREF(object);
    return length == list->length;
}

static bool read_number(PyObject *object, const Argument *argument, Slot *slot) {
    if (argument->kind == ARGUMENT_FLOAT)
        slot->real = PyFloat_AsDouble(object);
    else
        slot->integer = PyLong_AsLongLong(object);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_TypeError))
        PyErr_Format(PyExc_TypeError, "%R must be %U, but is %s", argument->name, argument->type,
                     Py_TYPE(object)->tp_name);
    return !PyErr_Occurred();
}

static bool read_parameter(Call *call, int i, PyObject *const *objects) {
    const Argument *argument = &call->function->arguments[i];
    View *view = &call->views[i];
    view->object = get_field(objects[argument->owner], argument->path);
    if (!view->object)
        return false;
    if (argument->kind != ARGUMENT_TENSOR)
        return read_number(view->object, argument, &call->parameters[i]);
    if (!view_open(&arrays, view, argument))
        return false;
    call->parameters[i].pointer = view->data;
    call->is_torch |= view->is_torch;
    return true;
}

static PyObject *create_integer_tuple(const Slot *slots, int count) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromLongLong(slots[i].integer);
        if (number)
            PyTuple_SET_ITEM(tuple, i, number);
        else
            Py_CLEAR(tuple);
    }
    return tuple;
}

// Returns a tuple of the run-time sizes, and then the `int` parameters.
static PyObject *read_sizes(Call *call) {
    const Function *function = call->function;
    Slot sizes[function->dim_count + function->parameter_count + 1];
    int count = 0;
    for (int i = 0; i < function->dim_count; i++) {
        call->dims[i].integer = view_get_size(&call->views[function->axes[i].parameter], function->axes[i].axis);
        sizes[count++] = call->dims[i];
    }
    for (int i = 0; i < function->parameter_count; i++) {
        if (function->arguments[i].kind == ARGUMENT_INT)
            sizes[count++] = call->parameters[i];
    }
    return create_integer_tuple(sizes, count);
}

// Takes a tuple of every argument's shape, and returns a tuple of new results.
static PyObject *prepare_results(Call *call, PyObject *shapes) {
    const Function *function = call->function;
    for (int i = 0; i < function->parameter_count; i++) {
        if (!view_check_shape(&call->views[i], &function->arguments[i], PyTuple_GET_ITEM(shapes, i)))
            return NULL;
    }
    PyObject *results = PyTuple_New(function->result_count);
    for (int i = 0; results && i < function->result_count; i++) {
        int index = function->parameter_count + i;
        PyObject *result = view_allocate(&arrays, call->is_torch, &function->arguments[index],
                                         PyTuple_GET_ITEM(shapes, index), &call->results[i].pointer);
        if (result)
            PyTuple_SET_ITEM(results, i, result);
        else
            Py_CLEAR(results);
    }
    return results;
}

// A null context is the calling thread's default one.
static bool call_entry(Call *call) {
    const Function *function = call->function;
    for (int i = 0; i < function->computed_count; i++)
        call->computed_pointers[i].pointer = &call->computed[i];
    if (!library_register_thread())
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    int status = function->state ? function->entry.stateful(NULL, function->state->handle, call->dims)
                                 : function->entry.stateless(NULL, call->dims);
    PyEval_RestoreThread(thread);
    return library_check_status(function->library, function->error, status);
}

// ---- Autograd. Only the test for whether it tracks a call is here, and the rest is in tdsl._autograd.

// Consumes `value`, and returns 1, 0, or -1 with an exception set.
static int consume_bool(PyObject *value) {
    int is_true = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return is_true;
}

// The call's tensors include any that is passed for a `float`. Returns 1, 0, or -1 with an exception set.
static int may_need_gradient(const Call *call) {
    bool has_tensor = false;
    int requires_grad = 0;
    for (int i = 0; !requires_grad && i < call->function->parameter_count; i++) {
        PyObject *object = call->views[i].object;
        bool is_float = call->function->arguments[i].kind == ARGUMENT_FLOAT;
        if (call->views[i].is_torch || (is_float && !PyFloat_Check(object) && arrays_is_tensor(&arrays, object))) {
            has_tensor = true;
            requires_grad = consume_bool(PyObject_GetAttr(object, arrays.requires_grad));
        }
    }
    if (requires_grad < 0 || PyErr_Occurred())
        return -1;
    if (!has_tensor)
        return 0;
    // A tensor has a tangent only inside forward_ad.dual_level(), outside of which the level is -1.
    PyObject *dual_level = PyDict_GetItemWithError(arrays.forward_ad_globals, arrays.current_level);
    if (!dual_level || PyLong_AsLong(dual_level) >= 0)
        return 1;
    return requires_grad ? consume_bool(PyObject_CallNoArgs(arrays.is_grad_enabled)) : 0;
}

static PyObject *get_operator(PyObject *self, void *unused) {
    (void)unused;
    Function *function = (Function *)self;
    if (!function->operator) {
        PyObject *module = PyImport_ImportModule("tdsl._dispatch");
        PyObject *created = module ? PyObject_CallMethod(module, "create_operator", "O", self) : NULL;
        Py_XDECREF(module);
        if (created && !function->operator) // another thread may have set it meanwhile
            function->operator= Py_NewRef(created);
        Py_XDECREF(created);
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(function->operator);
}

static PyObject *call_operator(const Function *function, PyObject *const *objects) {
    PyObject *operator= get_operator((PyObject *)function, NULL);
    PyObject *method = operator? PyObject_GetAttrString(operator, "call") : NULL;
    PyObject *value =
        method ? PyObject_Vectorcall(method, objects, PyTuple_GET_SIZE(function->python_names), NULL) : NULL;
    Py_XDECREF(method);
    Py_XDECREF(operator);
    return value;
}

// Without this, autograd would compute gradients from a saved tensor's new values.
static PyObject *increment_versions(const Call *call) {
    PyObject *written[call->function->parameter_count + 1];
    Py_ssize_t count = 0;
    for (int i = 0; i < call->function->parameter_count; i++) {
        if (call->function->arguments[i].is_written && call->views[i].is_torch)
            written[count++] = call->views[i].object;
    }
    if (call->function->writes_state && call->function->state->tensor)
        written[count++] = call->function->state->tensor;
    if (!count)
        Py_RETURN_NONE;
    PyObject *tensors = arrays_load_torch(&arrays) ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; tensors && i < count; i++)
        PyTuple_SET_ITEM(tensors, i, Py_NewRef(written[i]));
    PyObject *none = tensors ? PyObject_CallOneArg(arrays.increment_versions, tensors) : NULL;
    Py_XDECREF(tensors);
    return none;
}

static bool record_writes(const Call *call) {
    PyObject *none = increment_versions(call);
    Py_XDECREF(none);
    return none != NULL;
}

// ---- The whole call

static PyObject *pack_results(const Call *call, PyObject *sizes, PyObject *results) {
    const Function *function = call->function;
    if (function->result_count == 0)
        Py_RETURN_NONE;
    if (!function->computed_count)
        return Py_NewRef(function->result_count == 1 ? PyTuple_GET_ITEM(results, 0) : results);
    PyObject *computed_sizes = create_integer_tuple(call->computed, function->computed_count);
    return PyObject_CallFunction(function->trim, "OON", results, sizes, computed_sizes);
}

static PyObject *run_call(Call *call, PyObject *const *objects) {
    const Function *function = call->function;
    for (int i = 0; i < function->list_count; i++) {
        if (!check_list_length(&function->lists[i], objects))
            return NULL;
    }
    if (function->is_cuda && !function->is_kernel)
        return call_operator(function, objects);
    for (int i = 0; i < function->parameter_count; i++) {
        if (read_parameter(call, i, objects))
            continue;
        if (!call->views[i].is_torch || function->is_kernel)
            return NULL;
        PyErr_Clear(); // the operator's kernel raises the error again, unless a copy of the tensor avoids it
        return call_operator(function, objects);
    }
    int needs_gradient = function->is_kernel ? 0 : may_need_gradient(call);
    if (needs_gradient)
        return needs_gradient < 0 ? NULL : call_operator(function, objects);
    if (call->is_torch && !arrays_load_torch(&arrays))
        return NULL;
    if (function->before_call != Py_None && consume_bool(PyObject_CallNoArgs(function->before_call)) < 0)
        return NULL;
    PyObject *sizes = read_sizes(call);
    PyObject *shapes = sizes ? PyObject_CallOneArg(function->shapes, sizes) : NULL;
    PyObject *results = shapes ? prepare_results(call, shapes) : NULL;
    PyObject *value = results && call_entry(call) && record_writes(call) ? pack_results(call, sizes, results) : NULL;
    Py_XDECREF(results);
    Py_XDECREF(shapes);
    Py_XDECREF(sizes);
    return value;
}

static PyObject *function_call(PyObject *self, PyObject *const *values, size_t count, PyObject *keywords) {
    const Function *function = (Function *)self;
    PyObject *objects[PyTuple_GET_SIZE(function->python_names) + 1];
    View views[function->parameter_count + 1];
    Slot slots[function->dim_count + function->parameter_count + function->result_count + 2 * function->computed_count +
               1];
    memset(views, 0, sizeof views);
    Call call = {function, views, .dims = slots, .is_torch = function->needs_torch};
    call.parameters = call.dims + function->dim_count;
    call.results = call.parameters + function->parameter_count;
    call.computed_pointers = call.results + function->result_count;
    call.computed = call.computed_pointers + function->computed_count;

    PyObject *value = bind_arguments(function, values, PyVectorcall_NARGS(count), keywords, objects)
                          ? run_call(&call, objects)
                          : NULL;
    for (int i = 0; i < function->parameter_count; i++)
        view_close(&views[i]);
    return value;
}

// ---- The type

static bool read_tables(Function *function, PyObject *axes, PyObject *arguments, PyObject *lists) {
    function->axes = PyMem_Calloc(function->dim_count, sizeof(Axis));
    function->arguments = PyMem_Calloc(PyTuple_GET_SIZE(arguments), sizeof(Argument));
    function->lists = PyMem_Calloc(function->list_count, sizeof(ListArgument));
    if (!function->axes || !function->arguments || !function->lists)
        return PyErr_NoMemory();
    for (int i = 0; i < function->dim_count; i++) {
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(axes, i), "ii", &function->axes[i].parameter, &function->axes[i].axis))
            return false;
    }
    for (int i = 0; i < PyTuple_GET_SIZE(arguments); i++) {
        Argument *a = &function->arguments[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(arguments, i), "UUiisiiipiO!pp", &a->name, &a->type, &a->kind, &a->dtype,
                              &a->buffer_formats, &a->dlpack_code, &a->element_bytes, &a->rank, &a->is_written,
                              &a->owner, &PyTuple_Type, &a->path, &a->is_cuda, &a->accepts_subclass))
            return false;
    }
    for (int i = 0; i < function->list_count; i++) {
        ListArgument *list = &function->lists[i];
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(lists, i), "UiiO!", &list->name, &list->length, &list->owner,
                              &PyTuple_Type, &list->path))
            return false;
    }
    return true;
}

static bool function_init(Function *function, PyObject *signature) {
    PyObject *axes, *arguments, *lists, *grad_mode_writes, *result_shapes;
    function->vectorcall = function_call;
    function->signature = Py_NewRef(signature);
    if (!PyArg_ParseTuple(signature, "UO!O!O!iipOOO!OOpppO", &function->name, &PyTuple_Type, &function->python_names,
                          &PyTuple_Type, &axes, &PyTuple_Type, &arguments, &function->parameter_count,
                          &function->computed_count, &function->needs_torch, &function->shapes, &function->trim,
                          &PyTuple_Type, &lists, &grad_mode_writes, &result_shapes, &function->writes_state,
                          &function->is_kernel, &function->is_cuda, &function->before_call))
        return false;
    function->dim_count = (int)PyTuple_GET_SIZE(axes);
    function->result_count = (int)PyTuple_GET_SIZE(arguments) - function->parameter_count;
    function->list_count = (int)PyTuple_GET_SIZE(lists);
    return read_tables(function, axes, arguments, lists);
}

static PyObject *function_new(PyTypeObject *type, PyObject *values, PyObject *keywords) {
    (void)keywords;
    PyObject *signature, *library, *error, *state = NULL;
    const char *symbol;
    if (!PyArg_ParseTuple(values, "O!O!sO|O!", &PyTuple_Type, &signature, &library_type, &library, &symbol, &error,
                          &state_type, &state))
        return NULL;
    Function *function = (Function *)type->tp_alloc(type, 0);
    if (!function)
        return NULL;
    function->library = (Library *)Py_NewRef(library);
    function->state = (State *)Py_XNewRef(state);
    function->entry.address = library_find_symbol(function->library, symbol);
    function->error = Py_NewRef(error);
    if (!function->entry.address || !function_init(function, signature))
        Py_CLEAR(function);
    return (PyObject *)function;
}

static void function_dealloc(PyObject *self) {
    Function *function = (Function *)self;
    Py_XDECREF(function->operator);
    Py_XDECREF(function->attributes);
    Py_XDECREF(function->signature);
    Py_XDECREF(function->error);
    Py_XDECREF(function->state);
    Py_XDECREF(function->library);
    PyMem_Free(function->lists);
    PyMem_Free(function->axes);
    PyMem_Free(function->arguments);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *function_repr(PyObject *self) {
    return PyUnicode_FromFormat("<compiled function %U>", ((Function *)self)->name);
}

// torch.compile evaluates a descriptor that is written in C instead of tracing it, so it can register the operator.
static PyGetSetDef function_properties[] = {{"_operator", get_operator, NULL, NULL, NULL}, {0}};

static PyTypeObject function_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "tdsl._call.Function",
    .tp_basicsize = sizeof(Function),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = function_new,
    .tp_dealloc = function_dealloc,
    .tp_repr = function_repr,
    .tp_getset = function_properties,
    .tp_call = PyVectorcall_Call,
    .tp_vectorcall_offset = offsetof(Function, vectorcall),
    .tp_dictoffset = offsetof(Function, attributes),
};

// Writing to the type's dictionary leaves its slots as they are, so `__call__` adds no cost to a call.
static bool add_python_methods(void) {
    PyObject *module = PyImport_ImportModule("tdsl._dispatch");
    PyObject *methods = module ? PyObject_GetAttrString(module, "METHODS") : NULL;
    bool is_added = methods && PyDict_Update(function_type.tp_dict, methods) == 0;
    PyType_Modified(&function_type);
    Py_XDECREF(methods);
    Py_XDECREF(module);
    return is_added;
}

PyMODINIT_FUNC PyInit__call(void) {
    static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "tdsl._call", .m_size = -1};
    PyObject *module = arrays_init(&arrays) ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, &function_type) != 0 || PyModule_AddType(module, &library_type) != 0 ||
                   PyModule_AddType(module, &state_type) != 0 || !add_python_methods()))
        Py_CLEAR(module);
    return module;
}
