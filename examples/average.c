/* Average two arrays across ranks, from C.
 *
 * cc examples/average.c $(python -m covey.cluster.c build) -o build/average
 * covey run --nproc_per_node 2 --no_python build/average
 */
#include <stdio.h>
#include <stdlib.h>

#include <covey.h>

static void check(covey_status status) {
    if (status != COVEY_OK) {
        fprintf(stderr, "%s\n", covey_last_error());
        exit(EXIT_FAILURE);
    }
}

int main(void) {
    covey_communicator communicator;
    int rank, nranks;
    check(covey_communicator_create(COVEY_FROM_LAUNCHER, COVEY_FROM_LAUNCHER, NULL, 0, 0, &communicator));
    check(covey_communicator_rank(communicator, &rank));
    check(covey_communicator_nranks(communicator, &nranks));

    float weight[3], bias[1];
    covey_tensor tensors[2];
    check(covey_tensor_create("weight", weight, 3, COVEY_FLOAT32, COVEY_CPU, &tensors[0]));
    check(covey_tensor_create("bias", bias, 1, COVEY_FLOAT32, COVEY_CPU, &tensors[1]));

    covey_bucket bucket;
    check(covey_bucket_create("layer", tensors, 2, &bucket));
    check(covey_bucket_append_centralized_synchronous_op(bucket, /* hierarchical */ false, /* average */ true,
                                                         COVEY_UNCOMPRESSED));

    covey_backend backend;
    check(covey_backend_create(communicator, &backend));
    check(covey_backend_register_ordered_buckets(backend, &bucket, 1));

    for (int step = 1; step <= 2; step++) {
        for (int i = 0; i < 3; i++) weight[i] = (float)(step * rank + i);
        check(covey_backend_mark_communication_ready(backend, tensors[0]));
        bias[0] = (float)(10 * step + rank);
        check(covey_backend_mark_communication_ready(backend, tensors[1]));
        /* The bucket is travelling now, so other work could go here. */
        check(covey_backend_wait_pending_comm_ops(backend));
        printf("rank %d of %d, step %d: weight %g %g %g, bias %g\n", rank, nranks, step, weight[0], weight[1],
               weight[2], bias[0]);
    }

    check(covey_backend_destroy(&backend));
    check(covey_bucket_destroy(&bucket));
    check(covey_tensor_destroy(&tensors[0]));
    check(covey_tensor_destroy(&tensors[1]));
    check(covey_communicator_destroy(&communicator));
    return EXIT_SUCCESS;
}
