// Creates, loads, saves and destroys a compiled library's state. The GIL is released during each of the first three.
#include "state.h"

#include <structmember.h>

static bool create_handle(State *state, const char *create_symbol, PyObject *address, Py_ssize_t byte_count) {
    int (*create_in)(void *context, void *memory, size_t bytes, void **state) =
        library_find_symbol(state->library, create_symbol);
    state->load_with_options = library_find_symbol(state->library, "tdsl_state_load_with_options");
    state->save = library_find_symbol(state->library, "tdsl_state_save");
    state->destroy = library_find_symbol(state->library, "tdsl_state_destroy");
    void *memory = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(address);
    if (PyErr_Occurred() || !library_register_thread())
        return false;
    PyThreadState *thread = PyEval_SaveThread();
    int status = create_in(NULL, memory, byte_count, &state->handle);
    PyEval_RestoreThread(thread);
    return library_check_status(state->library, state->error_type, status);
}

static PyObject *state_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *library, *owner, *address, *error_type;
    Py_ssize_t byte_count;
    const char *create_symbol;
    if (!PyArg_ParseTuple(arguments, "O!sOOnO", &library_type, &library, &create_symbol, &owner, &address, &byte_count,
                          &error_type))
        return NULL;
    State *state = (State *)type->tp_alloc(type, 0);
    if (!state)
        return NULL;
    state->library = (Library *)Py_NewRef(library);
    state->error_type = Py_NewRef(error_type);
    state->owner = Py_NewRef(owner);
    if (!create_handle(state, create_symbol, address, byte_count))
        Py_CLEAR(state);
    return (PyObject *)state;
}

static void state_dealloc(PyObject *self) {
    State *state = (State *)self;
    if (state->handle)
        state->destroy(state->handle);
    Py_XDECREF(state->tensor);
    Py_DECREF(state->owner);
    Py_DECREF(state->error_type);
    Py_DECREF(state->library);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *state_load(PyObject *self, PyObject *arguments) {
    const State *state = (State *)self;
    PyObject *path;
    const char *variable;
    int allows_partial;
    if (!library_register_thread() ||
        !PyArg_ParseTuple(arguments, "O&zp", PyUnicode_FSConverter, &path, &variable, &allows_partial))
        return NULL;
    const char *path_bytes = PyBytes_AS_STRING(path);
    PyThreadState *thread = PyEval_SaveThread();
    int status = state->load_with_options(NULL, state->handle, path_bytes, (LoadOptions){variable, allows_partial});
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    return library_check_status(state->library, state->error_type, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *state_save(PyObject *self, PyObject *argument) {
    const State *state = (State *)self;
    PyObject *path;
    if (!library_register_thread() || !PyUnicode_FSConverter(argument, (void *)&path))
        return NULL;
    const char *path_bytes = PyBytes_AS_STRING(path);
    PyThreadState *thread = PyEval_SaveThread();
    int status = state->save(NULL, state->handle, path_bytes);
    PyEval_RestoreThread(thread);
    Py_DECREF(path);
    return library_check_status(state->library, state->error_type, status) ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef state_methods[] = {
    {"load", state_load, METH_VARARGS, NULL},
    {"save", state_save, METH_O, NULL},
    {0},
};

static PyMemberDef state_members[] = {{"tensor", T_OBJECT, offsetof(State, tensor), 0, NULL}, {0}};

PyTypeObject state_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "tdsl._call.State",
    .tp_basicsize = sizeof(State),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = state_new,
    .tp_dealloc = state_dealloc,
    .tp_methods = state_methods,
    .tp_members = state_members,
};
