/* Starts Python inside a C program, and hands each call to bridge.py. build.py defines COVEY_PYTHON.
 *
 * cffi can embed Python too, but it knows no virtual environment, and returns 0 from a call when the start fails.
 */
#include <Python.h>

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#include "covey.h"

#define MESSAGE_BYTES 2048 /* bridge.py cuts its messages to fit. */

static _Thread_local char last_error[MESSAGE_BYTES];

static pthread_once_t start_once = PTHREAD_ONCE_INIT;
static char start_error[MESSAGE_BYTES];
static PyObject *bridge; /* NULL if the start failed. */
static atomic_int owner; /* The process that Python runs in. */
static atomic_bool is_exiting;

static covey_status fail(char *message, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(message, MESSAGE_BYTES, format, values);
    va_end(values);
    return COVEY_ERROR_PYTHON;
}

static covey_status fail_with_exception(char *message, const char *title) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    PyObject *text = PyUnicode_FromFormat("%s: %S", PyExceptionClass_Name(type), value);
    const char *bytes = text ? PyUnicode_AsUTF8(text) : NULL;
    covey_status status = fail(message, "%s: %s", title, bytes ? bytes : PyExceptionClass_Name(type));
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return status;
}

/* Writing to a dead rank raises SIGPIPE, which kills a C program. Threads that a call starts inherit the block. */
static sigset_t block_sigpipe(void) {
    sigset_t sigpipe, previous;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &sigpipe, &previous);
    return previous;
}

static void restore_sigpipe(sigset_t previous) {
    if (sigismember(&previous, SIGPIPE)) return;
    sigset_t sigpipe;
    sigemptyset(&sigpipe);
    sigaddset(&sigpipe, SIGPIPE);
    sigtimedwait(&sigpipe, NULL, &(struct timespec){0}); /* Drops one that is pending. */
    pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
}

/* Python is never finalized, which torch's threads would not survive. Exchanges must end before torch unloads. */
static void stop(void) {
    if (owner != getpid() || atomic_exchange(&is_exiting, true) || !bridge) return;
    if (!Py_IsInitialized()) return; /* The program has a Python of its own, and has ended it. */
    sigset_t mask = block_sigpipe();
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_XDECREF(PyObject_CallMethod(bridge, "stop", NULL));
    PyErr_Clear();
    PyGILState_Release(gil);
    restore_sigpipe(mask);
}

/* torch makes static objects as it runs, and exit destroys them before it calls an older atexit handler. Only the
 * exiting thread's own destructors come earlier still. C cannot declare one, but glibc has a call for it. */
extern int __cxa_thread_atexit_impl(void (*destructor)(void *), void *object, void *library) __attribute__((weak));

static void stop_as_destructor(void *unused) {
    (void)unused;
    stop();
}

__attribute__((constructor)) static void stop_with_the_main_thread(void) {
    bool is_main = syscall(SYS_gettid) == getpid();
    if (is_main && __cxa_thread_atexit_impl) __cxa_thread_atexit_impl(stop_as_destructor, NULL, &bridge);
}

/* As running COVEY_PYTHON would, so with its packages, but leave the program's locale, signals and stdio alone. */
static PyStatus start_python(void) {
    PyPreConfig early;
    PyPreConfig_InitPythonConfig(&early);
    early.configure_locale = 0;
    early.utf8_mode = 1;
    PyStatus status = Py_PreInitialize(&early);
    if (PyStatus_Exception(status)) return status;

    PyConfig config;
    PyConfig_InitPythonConfig(&config);
    config.install_signal_handlers = config.configure_c_stdio = 0;
    config.buffered_stdio = 0; /* Nothing would flush Python's streams at exit. */
    status = PyConfig_SetBytesString(&config, &config.program_name, COVEY_PYTHON);
    if (!PyStatus_Exception(status)) status = Py_InitializeFromConfig(&config);
    PyConfig_Clear(&config);
    if (!PyStatus_Exception(status)) PyEval_SaveThread();
    return status;
}

/* Python's `signal` module takes Ctrl-C from the program when it is first imported (torch imports it). */
static bool import_signal(void) {
    struct sigaction on_interrupt;
    sigaction(SIGINT, NULL, &on_interrupt);
    PyObject *module = PyImport_ImportModule("signal");
    sigaction(SIGINT, &on_interrupt, NULL);
    Py_XDECREF(module);
    return module != NULL;
}

static void import_bridge(void) {
    PyGILState_STATE gil = PyGILState_Ensure();
    bridge = import_signal() ? PyImport_ImportModule("covey.cluster.c.bridge") : NULL;
    if (!bridge) fail_with_exception(start_error, "cannot import covey in " COVEY_PYTHON);
    PyGILState_Release(gil);
}

static void start(void) {
    /* If we came through dlopen, extension modules must still see libpython, and dlclose must not unload it. */
    Dl_info self;
    if (dladdr(&bridge, &self)) dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL | RTLD_NODELETE);

    PyStatus status = Py_IsInitialized() ? PyStatus_Ok() : start_python();
    if (PyStatus_Exception(status)) {
        const char *reason = status.err_msg ? status.err_msg : "it exited";
        fail(start_error, "cannot start %s: %s. Check PYTHONHOME, or build the library again", COVEY_PYTHON, reason);
        return;
    }
    import_bridge();
    if (bridge) atexit(stop); /* For an exit on another thread. After the import, it precedes most of torch's. */
}

static covey_status call_bridge(const char *name, const void *arguments[]) {
    int status;
    const char *message;
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result =
        PyObject_CallMethod(bridge, "call", "isN", COVEY_INTERFACE_VERSION, name, PyLong_FromVoidPtr(arguments));
    if (!result || !PyArg_ParseTuple(result, "is", &status, &message)) {
        status = fail_with_exception(last_error, name);
    } else if (status != COVEY_OK) {
        snprintf(last_error, MESSAGE_BYTES, "%s: %s", name, message);
    }
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return status;
}

static covey_status call(const char *name, const void *arguments[]) {
    atomic_compare_exchange_strong(&owner, &(int){0}, getpid());
    if (owner != getpid()) return fail(last_error, "%s: this process was forked after its first call", name);
    if (is_exiting) return fail(last_error, "%s: the process is exiting", name);
    sigset_t mask = block_sigpipe();
    pthread_once(&start_once, start);
    covey_status status = bridge ? call_bridge(name, arguments) : fail(last_error, "%s: %s", name, start_error);
    restore_sigpipe(mask);
    return status;
}

/* It takes the address of each argument. bridge.py finds their types in the header. */
#define CALL(...) call(__func__, (const void *[]){__VA_ARGS__})

int covey_interface_version(void) { return COVEY_INTERFACE_VERSION; }

const char *covey_last_error(void) { return last_error; }

covey_status covey_communicator_create(int rank, int nranks, const char *host, int port, double timeout_seconds,
                                       covey_communicator *communicator) {
    return CALL(&rank, &nranks, &host, &port, &timeout_seconds, &communicator);
}

covey_status covey_communicator_rank(covey_communicator communicator, int *rank) { return CALL(&communicator, &rank); }

covey_status covey_communicator_nranks(covey_communicator communicator, int *nranks) {
    return CALL(&communicator, &nranks);
}

covey_status covey_communicator_destroy(covey_communicator *communicator) { return CALL(&communicator); }

covey_status covey_tensor_create(const char *name, void *data, size_t count, covey_dtype dtype, int device,
                                 covey_tensor *tensor) {
    return CALL(&name, &data, &count, &dtype, &device, &tensor);
}

covey_status covey_tensor_destroy(covey_tensor *tensor) { return CALL(&tensor); }

covey_status covey_bucket_create(const char *name, const covey_tensor *tensors, size_t count, covey_bucket *bucket) {
    return CALL(&name, &tensors, &count, &bucket);
}

covey_status covey_bucket_append_centralized_synchronous_op(covey_bucket bucket, bool hierarchical, bool average,
                                                            covey_compression compression) {
    return CALL(&bucket, &hierarchical, &average, &compression);
}

covey_status covey_bucket_destroy(covey_bucket *bucket) { return CALL(&bucket); }

covey_status covey_backend_create(covey_communicator communicator, covey_backend *backend) {
    return CALL(&communicator, &backend);
}

covey_status covey_backend_register_ordered_buckets(covey_backend backend, const covey_bucket *buckets, size_t count) {
    return CALL(&backend, &buckets, &count);
}

covey_status covey_backend_mark_communication_ready(covey_backend backend, covey_tensor tensor) {
    return CALL(&backend, &tensor);
}

covey_status covey_backend_wait_pending_comm_ops(covey_backend backend) { return CALL(&backend); }

covey_status covey_backend_destroy(covey_backend *backend) { return CALL(&backend); }
