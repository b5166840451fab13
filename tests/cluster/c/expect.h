/* What the C tests share. Each exits with 1 at the first surprise, and names its line. */
#define _POSIX_C_SOURCE 200809L

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <covey.h>

#define EXPECT(condition)                                                                                \
    do {                                                                                                 \
        if (!(condition)) {                                                                              \
            fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, covey_last_error()); \
            exit(1);                                                                                     \
        }                                                                                                \
    } while (0)
#define OK(call) EXPECT((call) == COVEY_OK)
#define FAILS(kind, words, call) EXPECT((call) == COVEY_ERROR_##kind && strstr(covey_last_error(), words))

#define append_op covey_bucket_append_centralized_synchronous_op
#define register_buckets covey_backend_register_ordered_buckets
#define mark covey_backend_mark_communication_ready
#define wait_for covey_backend_wait_pending_comm_ops
