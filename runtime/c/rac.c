/* Passes each call of rac.h to rac_runtime.embedding, in the host's Python or in one of its own.
 * rac-build-c defines RAC_PYTHON, RAC_LIBPYTHON, RAC_SITE and RAC_ABI for rac-edge's environment.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "rac.h"

enum function { OPEN, CLOSE, CLASSIFY, SET_POINT, SWAP, CLASS_COUNT, CLASS_NAME, COUNTERS, DESCRIBE, FUNCTIONS };
static const char *const names[FUNCTIONS] = {
    "open", "close", "classify", "set_point", "swap", "class_count", "class_name", "counters", "describe"};
enum { MOST_ARGUMENTS = 4, LINE = 1024 };

static PyObject *functions[FUNCTIONS]; /* guarded by the GIL */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_key_t own_state;
static const char *start_failure;
static bool own_python;
static _Atomic bool shut_down; /* for good: our objects die with the Python that made them */
static _Thread_local char last_error[LINE], last_warning[LINE];

static rac_status fail(rac_status status, const char *prefix, const char *message) {
    snprintf(last_error, LINE, "%s%s", prefix, message);
    return status;
}

static void note_shutdown(void) { shut_down = true; }

static void forget_thread(void *state) {
    if (shut_down || !Py_IsInitialized()) return;
    int before;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before);
    PyEval_RestoreThread(state);
    PyThreadState_Clear(state);
    PyThreadState_DeleteCurrent();
}

/* Importing `signal` takes SIGINT, however Python was started. So it is imported here, and that is undone. */
static void keep_to_itself(void) {
    struct sigaction host_s;
    sigaction(SIGINT, NULL, &host_s);
    Py_XDECREF(PyImport_ImportModule("signal"));
    sigaction(SIGINT, &host_s, NULL);
    PySys_SetObject("stdout", Py_None);
    PySys_SetObject("stderr", Py_None);
    PyErr_Clear();
}

static void start(void) {
    if (pthread_key_create(&own_state, forget_thread)) start_failure = "there is no thread key left";
    if (start_failure || Py_IsInitialized()) return;
    if (access(RAC_PYTHON, X_OK)) {
        start_failure = RAC_PYTHON " is gone: run rac-build-c again";
        return;
    }
    /* Extension modules look for Python's symbols globally, and a plugin host may have loaded us locally. */
    dlopen(RAC_LIBPYTHON, RTLD_NOW | RTLD_GLOBAL);
    PyPreConfig encoding;
    PyPreConfig_InitIsolatedConfig(&encoding);
    encoding.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&encoding);
    PyConfig config;
    PyConfig_InitIsolatedConfig(&config); /* it leaves the host's locale, streams and signals alone */
    if (!PyStatus_Exception(status)) status = PyConfig_SetBytesString(&config, &config.executable, RAC_PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (PyStatus_Exception(status)) {
        start_failure = status.err_msg ? status.err_msg : "it asked to exit";
        return;
    }
    own_python = true;
    keep_to_itself();
    PyEval_SaveThread();
}

/* A Python of our own takes our packages first, wherever pip put them. A host's takes them last, if at all. */
static PyObject *import_embedding(void) {
    PyObject *module = own_python ? NULL : PyImport_ImportModule("rac_runtime.embedding");
    if (module || (!own_python && !PyErr_ExceptionMatches(PyExc_ImportError))) return module;
    PyErr_Clear();
    PyObject *folder = PyUnicode_DecodeFSDefault(RAC_SITE), *path = PySys_GetObject("path");
    if (folder && path && own_python && !PySequence_Contains(path, folder)) PyList_Insert(path, 0, folder);
    PyObject *site = PyErr_Occurred() ? NULL : PyImport_ImportModule("site");
    PyObject *added = site ? PyObject_CallMethod(site, "addsitedir", "O", folder) : NULL;
    module = added ? PyImport_ImportModule("rac_runtime.embedding") : NULL;
    Py_XDECREF(added);
    Py_XDECREF(site);
    Py_XDECREF(folder);
    return module;
}

static bool load_functions(void) {
    PyObject *module = import_embedding();
    PyObject *checked = module ? PyObject_CallMethod(module, "check_abi", "i", RAC_ABI) : NULL;
    for (int i = 0; checked && i < FUNCTIONS && !PyErr_Occurred(); ++i)
        if (!functions[i]) functions[i] = PyObject_GetAttrString(module, names[i]);
    if (checked) Py_AtExit(note_shutdown);
    Py_XDECREF(checked);
    Py_XDECREF(module);
    return !PyErr_Occurred();
}

static int raise_again(void *error) {
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

static rac_status take_exception(void) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    PyObject *text = functions[DESCRIBE] ? PyObject_CallOneArg(functions[DESCRIBE], error) : PyObject_Str(error);
    int status = RAC_NO_PYTHON;
    const char *message = NULL;
    if (text && !functions[DESCRIBE]) message = PyUnicode_AsUTF8(text);
    else if (!text || !PyArg_ParseTuple(text, "iy", &status, &message)) status = RAC_INTERNAL;
    fail(status, status == RAC_NO_PYTHON ? "rac-edge does not load: " : "", message ? message : "no memory is left");
    PyErr_Clear();
    /* A Python host's signal handler raised it, to stop the program. */
    if (!own_python && !PyErr_GivenExceptionMatches(type, PyExc_Exception) && !Py_AddPendingCall(raise_again, error))
        Py_INCREF(error);
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return (rac_status)status;
}

static rac_status call_holding_the_gil(enum function function, size_t count, const uint64_t *values) {
    if (!functions[DESCRIBE] && !load_functions()) return take_exception();
    PyObject *arguments[MOST_ARGUMENTS];
    size_t made = 0;
    while (made < count && (arguments[made] = PyLong_FromUnsignedLongLong(values[made]))) ++made;
    PyObject *result = made == count ? PyObject_Vectorcall(functions[function], arguments, count, NULL) : NULL;
    while (made) Py_DECREF(arguments[--made]);
    if (!result) return take_exception();
    if (PyBytes_Check(result)) snprintf(last_warning, LINE, "%s", PyBytes_AS_STRING(result));
    Py_DECREF(result);
    return RAC_OK;
}

static rac_status call_python(enum function function, size_t count, const uint64_t *values) {
    pthread_once(&once, start);
    if (start_failure) return fail(RAC_NO_PYTHON, "Python cannot start: ", start_failure);
    if (shut_down || !Py_IsInitialized()) return fail(RAC_NO_PYTHON, "", "the host has shut its Python down");
    if (!PyGILState_GetThisThreadState()) {
        /* A thread keeps its state until it ends, since making one takes longer than a small model does. */
        PyGILState_Ensure();
        pthread_setspecific(own_state, PyEval_SaveThread());
    }
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback); /* a host may call us while it handles its own */
    rac_status status = call_holding_the_gil(function, count, values);
    PyErr_Restore(type, error, traceback);
    PyGILState_Release(gil);
    return status;
}

/* A thread that was cancelled inside Python would keep its locks for ever. */
static rac_status call(enum function function, size_t count, const uint64_t *values) {
    int before;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &before);
    rac_status status = call_python(function, count, values);
    pthread_setcancelstate(before, &before);
    return status;
}

#define AT(pointer) ((uint64_t)(uintptr_t)(pointer))
#define CALL(function, ...) \
    call(function, sizeof((uint64_t[]){__VA_ARGS__}) / sizeof(uint64_t), (uint64_t[]){__VA_ARGS__})

rac_status rac_open(const char *bundle, const rac_options *options, rac_handle *handle) {
    if (handle) *handle = 0;
    return CALL(OPEN, AT(bundle), AT(options), AT(handle));
}

rac_status rac_close(rac_handle handle) { return CALL(CLOSE, handle); }

rac_status rac_classify(rac_handle handle, const rac_frame *frame, rac_result *result) {
    return rac_classify_batch(handle, frame, 1, result);
}

rac_status rac_classify_batch(rac_handle handle, const rac_frame *frames, size_t count, rac_result *results) {
    return CALL(CLASSIFY, handle, AT(frames), count, AT(results));
}

rac_status rac_set_point(rac_handle handle, const char *point) { return CALL(SET_POINT, handle, AT(point)); }

rac_status rac_swap(rac_handle handle, const char *bundle, const char *point) {
    return CALL(SWAP, handle, AT(bundle), AT(point));
}

rac_status rac_class_count(rac_handle handle, int32_t *count) { return CALL(CLASS_COUNT, handle, AT(count)); }

rac_status rac_class_name(rac_handle handle, int32_t label, const char **name) {
    return CALL(CLASS_NAME, handle, (uint64_t)label, AT(name));
}

rac_status rac_get_counters(rac_handle handle, rac_counters *counters, bool reset) {
    return CALL(COUNTERS, handle, AT(counters), reset);
}

const char *rac_last_error(void) { return last_error; }

const char *rac_last_warning(void) { return last_warning; }
