/* What takes two ranks. The arguments are this one's number, and a free port. */
#include "expect.h"

#include <pthread.h>
#include <sched.h>
#include <stdint.h>

static int rank;
static covey_communicator communicator;

typedef struct {
    covey_tensor tensor;
    covey_bucket bucket;
} Item;

static Item item(void *data, size_t count, covey_dtype dtype, bool average, covey_compression compression) {
    Item made;
    OK(covey_tensor_create("t", data, count, dtype, COVEY_CPU, &made.tensor));
    OK(covey_bucket_create("b", &made.tensor, 1, &made.bucket));
    OK(append_op(made.bucket, false, average, compression));
    return made;
}

static covey_backend backend_of(const Item *items, int count) {
    covey_backend backend;
    covey_bucket buckets[8];
    for (int i = 0; i < count; i++) buckets[i] = items[i].bucket;
    OK(covey_backend_create(communicator, &backend));
    OK(register_buckets(backend, buckets, count));
    return backend;
}

static void every_dtype_in_any_order(void) {
    float f32 = rank ? 2 : 1;
    double f64 = rank ? 1 + 0x1p-40 : 1;
    uint16_t f16 = rank ? 0x4200 : 0x3c00, bf16 = rank ? 0x4040 : 0x3f80; /* 3 and 1 */
    uint8_t u8 = 100 + rank;
    int32_t i32 = rank ? -70000 : 1;
    int64_t i64 = (INT64_C(1) << 60) + rank;
    Item items[] = {
        item(&f32, 1, COVEY_FLOAT32, false, COVEY_UNCOMPRESSED),
        item(&f64, 1, COVEY_FLOAT64, true, COVEY_UNCOMPRESSED),
        item(&f16, 1, COVEY_FLOAT16, true, COVEY_UNCOMPRESSED),
        item(&bf16, 1, COVEY_BFLOAT16, true, COVEY_UNCOMPRESSED),
        item(&u8, 1, COVEY_UINT8, false, COVEY_UNCOMPRESSED),
        item(&i32, 1, COVEY_INT32, false, COVEY_UNCOMPRESSED),
        item(&i64, 1, COVEY_INT64, false, COVEY_UNCOMPRESSED),
    };
    covey_backend backend = backend_of(items, 7);
    for (int i = 0; i < 7; i++) OK(mark(backend, items[rank ? i : 6 - i].tensor));
    OK(wait_for(backend));
    EXPECT(f32 == 3 && f64 == 1 + 0x1p-41 && f16 == 0x4000 && bf16 == 0x4000);
    EXPECT(u8 == 201 && i32 == -69999 && i64 == (INT64_C(1) << 61) + 1);
    OK(covey_backend_destroy(&backend));
}

static void compressed(void) {
    float values[1001], worst = 0;
    for (int i = 0; i < 1001; i++) values[i] = i + 100 * rank;
    Item one = item(values, 1001, COVEY_FLOAT32, true, COVEY_MIN_MAX_UINT8);
    covey_backend backend = backend_of(&one, 1);
    OK(mark(backend, one.tensor));
    OK(wait_for(backend));
    for (int i = 0; i < 1001; i++) {
        float error = values[i] > i + 50 ? values[i] - (i + 50) : (i + 50) - values[i];
        worst = error > worst ? error : worst;
    }
    EXPECT(worst > 0.1 && worst < 1100.0 / 255); /* Two roundings, each by half a step at most. */
    OK(covey_backend_destroy(&backend));
}

static void unlike_buckets_are_refused(void) {
    float values[3] = {rank, rank, rank};
    Item good = item(values, 1, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED);
    Item longer = item(values, 2 + rank, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED);
    Item summed = item(values, 2, COVEY_FLOAT32, rank, COVEY_UNCOMPRESSED);
    covey_backend backend = backend_of(&good, 1);
    FAILS(MISMATCH, "rank 1 has bucket b (t[3]", register_buckets(backend, &longer.bucket, 1));
    FAILS(MISMATCH, "'average': False", register_buckets(backend, &summed.bucket, 1));
    FAILS(MISMATCH, "rank 0 has nothing more", register_buckets(backend, &good.bucket, rank));
    for (int again = 0; again < 2; again++) {
        values[0] = rank;
        OK(mark(backend, good.tensor));
        OK(wait_for(backend));
        EXPECT(values[0] == 0.5 && values[1] == rank);
        OK(register_buckets(backend, &good.bucket, 1));
    }
    OK(covey_backend_destroy(&backend));
}

static void *wait_on_a_thread(void *backend) {
    OK(wait_for(backend));
    return NULL;
}

/* Rank 0's thread waits for the slow bucket, which rank 1 marks only after an exchange with rank 0's main thread. */
static void a_waiting_thread_holds_only_its_backend(void) {
    float values[2] = {rank, 2 * rank};
    Item slow = item(values, 1, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED);
    Item quick = item(values + 1, 1, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED);
    covey_backend slow_backend = backend_of(&slow, 1), quick_backend = backend_of(&quick, 1);
    pthread_t thread;
    if (rank == 0) {
        OK(mark(slow_backend, slow.tensor));
        EXPECT(!pthread_create(&thread, NULL, wait_on_a_thread, slow_backend));
        while (mark(slow_backend, slow.tensor) == COVEY_ERROR_ORDER) sched_yield();
        FAILS(IN_USE, "another thread", covey_backend_destroy(&slow_backend));
    }
    OK(mark(quick_backend, quick.tensor));
    OK(wait_for(quick_backend));
    if (rank == 0) {
        EXPECT(!pthread_join(thread, NULL));
    } else {
        OK(mark(slow_backend, slow.tensor));
        OK(wait_for(slow_backend));
    }
    EXPECT(values[0] == 0.5 && values[1] == 1);
    OK(covey_backend_destroy(&slow_backend));
    OK(covey_backend_destroy(&quick_backend));
}

static void rank_1_exits_in_an_exchange(void) {
    float values[2] = {7, 7};
    Item items[] = {item(values, 1, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED),
                    item(values + 1, 1, COVEY_FLOAT32, true, COVEY_UNCOMPRESSED)};
    covey_backend backends[] = {backend_of(&items[0], 1), backend_of(&items[1], 1)};
    OK(mark(backends[rank], items[rank].tensor));
    if (rank == 1) exit(0);
    FAILS(RANK, "lost rank 1", wait_for(backends[0]));
    EXPECT(values[0] == 7);
    FAILS(RANK, "lost rank 1", mark(backends[0], items[0].tensor));
    OK(covey_backend_destroy(&backends[0]));
    OK(covey_backend_destroy(&backends[1]));
}

int main(int count, char **words) {
    EXPECT(count == 3);
    rank = atoi(words[1]);
    void (*tests[])(void) = {every_dtype_in_any_order, compressed, unlike_buckets_are_refused,
                             a_waiting_thread_holds_only_its_backend, rank_1_exits_in_an_exchange};
    for (size_t i = 0; i < sizeof tests / sizeof *tests; i++) {
        OK(covey_communicator_create(rank, 2, "127.0.0.1", atoi(words[2]), 60, &communicator));
        tests[i]();
        OK(covey_communicator_destroy(&communicator));
    }
    return 0;
}
