/* One rank makes every mistake, and then still gets its result. The argument is a free port. */
#include "expect.h"

#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <sys/wait.h>
#include <unistd.h>

static covey_communicator communicator;
static covey_backend backend;
static covey_bucket bucket, other_bucket;
static covey_tensor tensor, pair[2], integers;
static float values[4] = {1, 2, 3, 4};
static int32_t numbers[2];

static void *fail_on_a_thread(void *unused) {
    EXPECT(!*covey_last_error());
    FAILS(HANDLE, "backend handle is null", wait_for(NULL));
    return unused;
}

static void messages_belong_to_threads(void) {
    pthread_t thread;
    for (int i = 0; i < 2; i++) { /* The first starts Python, and is gone before the next call. */
        EXPECT(!pthread_create(&thread, NULL, fail_on_a_thread, NULL) && !pthread_join(thread, NULL));
        EXPECT(i ? !!strstr(covey_last_error(), "`tensor` is null") : !*covey_last_error());
        FAILS(ARGUMENT, "covey_tensor_destroy: the pointer `tensor` is null", covey_tensor_destroy(NULL));
    }
}

static void bad_communicators(int port) {
    const char *host = "127.0.0.1";
    FAILS(ARGUMENT, "`communicator` is null", covey_communicator_create(0, 1, NULL, 0, 0, NULL));
    FAILS(ARGUMENT, "rank 2 is not in a world of 2", covey_communicator_create(2, 2, host, port, 0, &communicator));
    FAILS(ARGUMENT, "rank must be", covey_communicator_create(-2, 1, NULL, 0, 0, &communicator));
    FAILS(ARGUMENT, "nranks must be", covey_communicator_create(0, 0, NULL, 0, 0, &communicator));
    FAILS(ARGUMENT, "65535", covey_communicator_create(0, 2, host, 70000, 0, &communicator));
    FAILS(ARGUMENT, "timeout_seconds", covey_communicator_create(0, 1, NULL, 0, NAN, &communicator));
    FAILS(RANK, "rank 0 did not start", covey_communicator_create(1, 2, host, port, 0.1, &communicator));
    FAILS(RANK, "rank 1 did not start", covey_communicator_create(0, 2, host, port, 0.5, &communicator));
    FAILS(ARGUMENT, "MASTER_ADDR", covey_communicator_create(0, 2, NULL, 0, 0, &communicator));
    EXPECT(!communicator);
    OK(covey_communicator_create(0, 1, NULL, 0, 0, &communicator));
    FAILS(IN_USE, "already has", covey_communicator_create(0, 1, NULL, 0, 0, &communicator));
    FAILS(ARGUMENT, "`rank` is null", covey_communicator_rank(communicator, NULL));
    FAILS(ARGUMENT, "`nranks` is null", covey_communicator_nranks(communicator, NULL));
}

static void bad_tensors(void) {
    FAILS(ARGUMENT, "`name` is null", covey_tensor_create(NULL, values, 2, COVEY_FLOAT32, COVEY_CPU, &tensor));
    FAILS(ARGUMENT, "`data` is null", covey_tensor_create("t", NULL, 2, COVEY_FLOAT32, COVEY_CPU, &tensor));
    FAILS(ARGUMENT, "`tensor` is null", covey_tensor_create("t", values, 2, COVEY_FLOAT32, COVEY_CPU, NULL));
    FAILS(ARGUMENT, "0 values", covey_tensor_create("t", values, 0, COVEY_FLOAT32, COVEY_CPU, &tensor));
    FAILS(ARGUMENT, "cannot have", covey_tensor_create("t", values, SIZE_MAX, COVEY_FLOAT32, COVEY_CPU, &tensor));
    FAILS(ARGUMENT, "99 is no covey_dtype", covey_tensor_create("t", values, 2, 99, COVEY_CPU, &tensor));
    FAILS(ARGUMENT, "device 99", covey_tensor_create("t", values, 2, COVEY_FLOAT32, 99, &tensor));
    FAILS(ARGUMENT, "multiple of 4", covey_tensor_create("t", (char *)values + 1, 2, COVEY_FLOAT32, -1, &tensor));
    char name[9000] = {0}; /* Neither UTF-8 nor short. */
    memset(name, 0xff, sizeof name - 1);
    FAILS(ARGUMENT, "tensor \\xff", covey_tensor_create(name, values, 0, COVEY_FLOAT32, COVEY_CPU, &tensor));
    EXPECT(!tensor);
}

static void bad_handles(void) {
    int rank;
    OK(covey_tensor_create("old", values, 2, COVEY_FLOAT32, COVEY_CPU, &tensor));
    covey_tensor stale = tensor;
    FAILS(HANDLE, "that of tensor old", covey_communicator_rank((covey_communicator)tensor, &rank));
    FAILS(HANDLE, "never created", covey_communicator_rank((covey_communicator)&rank, &rank));
    OK(covey_tensor_destroy(&tensor));
    EXPECT(!tensor);
    FAILS(HANDLE, "is null", covey_tensor_destroy(&tensor));
    OK(covey_tensor_create("first", values, 2, COVEY_FLOAT32, COVEY_CPU, &pair[0]));
    OK(covey_tensor_create("second", values + 2, 2, COVEY_FLOAT32, COVEY_CPU, &pair[1]));
    OK(covey_tensor_create("integers", numbers, 2, COVEY_INT32, COVEY_CPU, &integers));
    FAILS(HANDLE, "was destroyed", covey_tensor_destroy(&stale));
    FAILS(HANDLE, "was destroyed", covey_bucket_create("b", &stale, 1, &bucket));
}

static void bad_buckets(void) {
    FAILS(ARGUMENT, "`tensors` is null", covey_bucket_create("b", NULL, 1, &bucket));
    FAILS(ARGUMENT, "`bucket` is null", covey_bucket_create("b", pair, 2, NULL));
    FAILS(ARGUMENT, "needs tensors", covey_bucket_create("b", pair, 0, &bucket));
    FAILS(ARGUMENT, "there cannot be", covey_bucket_create("b", pair, SIZE_MAX, &bucket));
    FAILS(ARGUMENT, "listed twice", covey_bucket_create("b", (covey_tensor[]){pair[0], pair[0]}, 2, &bucket));
    FAILS(ARGUMENT, "one dtype", covey_bucket_create("b", (covey_tensor[]){pair[0], integers}, 2, &bucket));
    OK(covey_bucket_create("floats", pair, 2, &bucket));
    FAILS(IN_USE, "by bucket floats", covey_bucket_create("b", pair, 1, &other_bucket));
    FAILS(ARGUMENT, "no covey_compression", append_op(bucket, false, true, 7));
    OK(covey_bucket_create("counts", &integers, 1, &other_bucket));
    FAILS(ARGUMENT, "not averaged", append_op(other_bucket, false, true, COVEY_UNCOMPRESSED));
    FAILS(ARGUMENT, "or compressed", append_op(other_bucket, false, false, COVEY_MIN_MAX_UINT8));
}

static void bad_rounds(void) {
    covey_backend other;
    FAILS(ARGUMENT, "`backend` is null", covey_backend_create(communicator, NULL));
    OK(covey_backend_create(communicator, &backend));
    OK(covey_backend_create(communicator, &other));
    FAILS(ORDER, "register its bucket", mark(backend, pair[0]));
    FAILS(ARGUMENT, "no operation", register_buckets(backend, &bucket, 1));
    OK(append_op(bucket, false, true, COVEY_UNCOMPRESSED));
    OK(register_buckets(backend, &bucket, 1));
    FAILS(IN_USE, "by the backend", register_buckets(other, &bucket, 1));
    FAILS(IN_USE, "by the backend", append_op(bucket, false, true, COVEY_UNCOMPRESSED));
    FAILS(ORDER, "register its bucket", mark(backend, integers));
    OK(covey_backend_destroy(&other));

    OK(mark(backend, pair[0]));
    values[0] = -1;
    FAILS(ORDER, "first was marked ready twice", mark(backend, pair[0]));
    FAILS(ORDER, "before waiting: second", wait_for(backend));
    FAILS(IN_USE, "in an exchange", register_buckets(backend, NULL, 0));
    FAILS(IN_USE, "in an exchange", covey_backend_destroy(&backend));
    FAILS(IN_USE, "by the backend", covey_bucket_destroy(&bucket));
    FAILS(IN_USE, "by bucket floats", covey_tensor_destroy(&pair[0]));
    FAILS(IN_USE, "by the backend", covey_communicator_destroy(&communicator));
    OK(mark(backend, pair[1]));
    OK(wait_for(backend));
    EXPECT(values[0] == 1 && values[3] == 4);
    OK(wait_for(backend));
}

static void the_process_is_still_ours(void) {
    struct sigaction action;
    sigset_t blocked;
    EXPECT(!sigaction(SIGINT, NULL, &action) && action.sa_handler == SIG_DFL);
    EXPECT(!sigaction(SIGPIPE, NULL, &action) && action.sa_handler == SIG_DFL);
    EXPECT(!pthread_sigmask(SIG_BLOCK, NULL, &blocked) && !sigismember(&blocked, SIGPIPE));
    EXPECT(!strcmp(setlocale(LC_ALL, NULL), "C"));
    int status;
    if (!fork()) {
        FAILS(PYTHON, "forked", wait_for(backend));
        exit(0);
    }
    EXPECT(wait(&status) > 0 && status == 0);
}

static void call_too_late(void) { puts(wait_for(NULL) == COVEY_ERROR_PYTHON ? covey_last_error() : "it ran"); }

int main(int count, char **words) {
    EXPECT(count == 2 && covey_interface_version() == COVEY_INTERFACE_VERSION);
    messages_belong_to_threads();
    bad_communicators(atoi(words[1]));
    bad_tensors();
    bad_handles();
    bad_buckets();
    bad_rounds();
    the_process_is_still_ours();
    OK(covey_backend_destroy(&backend));
    OK(covey_bucket_destroy(&bucket));
    OK(covey_tensor_destroy(&pair[0]));
    OK(covey_communicator_destroy(&communicator));
    atexit(call_too_late); /* The newest handler, so covey has stopped before any of torch's ran. */
    EXPECT(!backend && !bucket && !pair[0] && !communicator);
    return 0;
}
