/* covey's bucket engine for C and C++. `python -m covey.cluster.c FOLDER` builds the library.
 *
 * Any thread may call any function. A collective function returns once all ranks have called it, in the same order.
 * A function that fails leaves its outputs as they were. A destroy function sets the handle to NULL.
 */
#ifndef COVEY_H
#define COVEY_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* It grows with every change to these declarations. */
#define COVEY_INTERFACE_VERSION 1

typedef enum {
    COVEY_OK = 0,
    COVEY_ERROR_ARGUMENT = -1, /* A null pointer, or a value that is out of range. */
    COVEY_ERROR_HANDLE = -2,   /* A handle is null, destroyed, or of another kind. */
    COVEY_ERROR_IN_USE = -3,   /* By another object, another thread, or an exchange. */
    COVEY_ERROR_ORDER = -4,    /* The call came too early, or twice. */
    COVEY_ERROR_MISMATCH = -5, /* The ranks disagree. Nothing was exchanged. */
    COVEY_ERROR_RANK = -6,     /* A rank is absent, dead or stuck. */
    COVEY_ERROR_PYTHON = -7,   /* Python or covey cannot run in this process. */
    COVEY_ERROR_OTHER = -8     /* Such as a lack of memory, or a port that is taken. */
} covey_status;

typedef enum {
    COVEY_FLOAT32 = 0,
    COVEY_FLOAT64 = 1,
    COVEY_FLOAT16 = 2,
    COVEY_BFLOAT16 = 3,
    COVEY_UINT8 = 4,
    COVEY_INT32 = 5,
    COVEY_INT64 = 6
} covey_dtype;

typedef enum { COVEY_UNCOMPRESSED = 0, COVEY_MIN_MAX_UINT8 = 1 } covey_compression;

enum { COVEY_CPU = -1, COVEY_FROM_LAUNCHER = -1 };

typedef struct covey_communicator_handle *covey_communicator;
typedef struct covey_tensor_handle *covey_tensor;
typedef struct covey_bucket_handle *covey_bucket;
typedef struct covey_backend_handle *covey_backend;

/* The COVEY_INTERFACE_VERSION with which the library was built. */
int covey_interface_version(void);

/* Why this thread's latest failed call failed, or "". It is UTF-8, and stays until the thread's next failure. */
const char *covey_last_error(void);

/* Collective. Meet the other ranks at host:port, where rank 0 listens. A process has one communicator at a time.
 *
 * Under a launcher, pass COVEY_FROM_LAUNCHER as rank and nranks, and NULL as host; port is then ignored.
 * timeout_seconds bounds every wait for another rank, now and later. 0 means COVEY_TIMEOUT, or else 300. */
covey_status covey_communicator_create(int rank, int nranks, const char *host, int port, double timeout_seconds,
                                       covey_communicator *communicator);
covey_status covey_communicator_rank(covey_communicator communicator, int *rank);
covey_status covey_communicator_nranks(covey_communicator communicator, int *nranks);
covey_status covey_communicator_destroy(covey_communicator *communicator);

/* Over `count` values at `data`, which stay yours. device is COVEY_CPU, or the number of a CUDA device. */
covey_status covey_tensor_create(const char *name, void *data, size_t count, covey_dtype dtype, int device,
                                 covey_tensor *tensor);
covey_status covey_tensor_destroy(covey_tensor *tensor);

/* Tensors of one dtype and device that travel together. A tensor is in one bucket at most. */
covey_status covey_bucket_create(const char *name, const covey_tensor *tensors, size_t count, covey_bucket *bucket);
/* Give all ranks the mean, or else the sum. With `hierarchical`, only each node's sum crosses between nodes. */
covey_status covey_bucket_append_centralized_synchronous_op(covey_bucket bucket, bool hierarchical, bool average,
                                                            covey_compression compression);
covey_status covey_bucket_destroy(covey_bucket *bucket);

/* Collective. A backend runs buckets in the background, on connections of its own. */
covey_status covey_backend_create(covey_communicator communicator, covey_backend *backend);
/* Collective. They replace its earlier buckets, and will start in this order. All ranks must have the same. */
covey_status covey_backend_register_ordered_buckets(covey_backend backend, const covey_bucket *buckets, size_t count);
/* Copy the tensor's values in. A bucket starts once its tensors are ready and all earlier buckets have started. */
covey_status covey_backend_mark_communication_ready(covey_backend backend, covey_tensor tensor);
/* Once every tensor has been marked, wait for the exchange and copy the results out. If it fails, none are. */
covey_status covey_backend_wait_pending_comm_ops(covey_backend backend);
covey_status covey_backend_destroy(covey_backend *backend);

#ifdef __cplusplus
}
#endif

#endif
