// Loads and unloads compiled libraries. dlclose() joins a library's worker threads and frees its workspaces.
#include "library.h"

#include <dlfcn.h>

static Library *loaded_libraries; // protected by the GIL
static _Thread_local bool has_thread_guard;

// ---- Thread exit
//
// The runtime releases a default context in a pthread key's destructor, which runs without the GIL and after
// Thread.join() has returned, so dlclose() could unmap its code. Each calling thread therefore stores a guard in its
// Python thread state. The guard's destructor releases the contexts earlier, with the GIL, which dlclose() also holds.

static void release_default_contexts(PyObject *guard) {
    (void)guard;
    has_thread_guard = false;
    for (const Library *library = loaded_libraries; library; library = library->next)
        library->release_default_context();
}

bool library_register_thread(void) {
    if (has_thread_guard)
        return true;
    PyObject *thread_dict = PyThreadState_GetDict();
    if (!thread_dict)
        return PyErr_NoMemory();
    PyObject *guard = PyCapsule_New(&loaded_libraries, NULL, release_default_contexts);
    has_thread_guard = guard && PyDict_SetItemString(thread_dict, "tdsl.thread_guard", guard) == 0;
    Py_XDECREF(guard);
    return has_thread_guard;
}

// ---- The type

bool library_check_status(const Library *library, PyObject *error_type, int status) {
    if (status == 0)
        return true;
    const char *text = library->message(NULL);
    PyObject *message = PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "replace");
    PyObject *error = message ? PyObject_CallFunction(error_type, "Ni", message, status) : NULL;
    if (error)
        PyErr_SetObject(error_type, error);
    Py_XDECREF(error);
    return false;
}

void *library_find_symbol(const Library *library, const char *symbol) {
    void *address = dlsym(library->handle, symbol);
    if (!address)
        PyErr_Format(PyExc_OSError, "the library does not export '%s': rebuild it with this version's tdslc", symbol);
    return address;
}

static bool open_library(Library *library, const char *path) {
    library->handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library->handle)
        return PyErr_Format(PyExc_OSError, "%s", dlerror());
    library->manifest = library_find_symbol(library, "tdsl_manifest");
    library->message = library_find_symbol(library, "tdsl_message");
    library->set_random_state = library_find_symbol(library, "tdsl_set_random_state");
    library->release_default_context = library_find_symbol(library, "tdsl_release_default_context");
    if (PyErr_Occurred())
        return false;
    library->next = loaded_libraries;
    loaded_libraries = library;
    return true;
}

static PyObject *library_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    (void)keywords;
    PyObject *path;
    if (!PyArg_ParseTuple(arguments, "O&", PyUnicode_FSConverter, &path))
        return NULL;
    Library *library = (Library *)type->tp_alloc(type, 0);
    if (library && !open_library(library, PyBytes_AS_STRING(path)))
        Py_CLEAR(library);
    Py_DECREF(path);
    return (PyObject *)library;
}

// No call is in progress, because each Function holds a reference to its library.
static void library_dealloc(PyObject *self) {
    Library *library = (Library *)self, **link = &loaded_libraries;
    while (*link && *link != library)
        link = &(*link)->next;
    if (*link)
        *link = library->next;
    if (library->handle)
        dlclose(library->handle);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *library_get_manifest(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyUnicode_FromString(((Library *)self)->manifest());
}

static PyObject *library_set_random_state(PyObject *self, PyObject *arguments) {
    PyObject *seed, *offset;
    if (!PyArg_ParseTuple(arguments, "OO", &seed, &offset))
        return NULL;
    RandomState state = {PyLong_AsUnsignedLongLongMask(seed), PyLong_AsUnsignedLongLongMask(offset)};
    if (PyErr_Occurred() || !library_register_thread())
        return NULL;
    ((Library *)self)->set_random_state(NULL, state);
    Py_RETURN_NONE;
}

// Returns signed integers, which an i64 tensor can hold.
static PyObject *library_get_last_random_state(PyObject *self, PyObject *unused) {
    (void)unused;
    int (*get_state)(void *context, RandomState *state) =
        library_find_symbol((Library *)self, "tdsl_get_last_random_state");
    RandomState state = {0};
    if (!get_state || !library_register_thread())
        return NULL;
    get_state(NULL, &state);
    return Py_BuildValue("LL", (long long)state.seed, (long long)state.offset);
}

static PyObject *library_set_stream(PyObject *self, PyObject *address) {
    void *stream = PyLong_AsVoidPtr(address);
    int (*set_stream)(void *context, void *stream) =
        PyErr_Occurred() ? NULL : library_find_symbol((Library *)self, "tdsl_set_stream");
    if (!set_stream || !library_register_thread())
        return NULL;
    return library_check_status((Library *)self, PyExc_RuntimeError, set_stream(NULL, stream)) ? Py_NewRef(Py_None)
                                                                                               : NULL;
}

static PyObject *library_synchronize(PyObject *self, PyObject *error_type) {
    int (*synchronize)(void *context) = library_find_symbol((Library *)self, "tdsl_synchronize");
    if (!synchronize || !library_register_thread())
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int status = synchronize(NULL);
    PyEval_RestoreThread(thread);
    return library_check_status((Library *)self, error_type, status) ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef library_methods[] = {
    {"get_manifest", library_get_manifest, METH_NOARGS, NULL},
    {"set_random_state", library_set_random_state, METH_VARARGS, NULL},
    {"get_last_random_state", library_get_last_random_state, METH_NOARGS, NULL},
    {"set_stream", library_set_stream, METH_O, NULL},
    {"synchronize", library_synchronize, METH_O, NULL},
    {0},
};

PyTypeObject library_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "tdsl._call.Library",
    .tp_basicsize = sizeof(Library),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = library_new,
    .tp_dealloc = library_dealloc,
    .tp_methods = library_methods,
};
