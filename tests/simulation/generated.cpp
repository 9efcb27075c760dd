// Runs a generated kernel on the host, a warp at a time.

#include <pthread.h>

extern "C" float expf(float), logf(float);
static struct { unsigned x, y; } blockDim, blockIdx;
static thread_local struct { unsigned x; } threadIdx;
static pthread_barrier_t together;

template <class Value> static Value __shfl_xor_sync(unsigned, Value own, int gap) {
    static Value lanes[WARP];
    lanes[threadIdx.x % WARP] = own;
    pthread_barrier_wait(&together);
    Value other = lanes[threadIdx.x % WARP ^ gap];
    pthread_barrier_wait(&together);
    return other;
}

#define __global__
#define __device__
#include "kernel.cu"

struct Pointer {
    unsigned long long address;
    template <class Value> operator Value*() { return (Value*)address; }
};

static unsigned long long* a;

static void* lane(void* first) {
    for (threadIdx.x = (unsigned long)first; threadIdx.x < blockDim.x; threadIdx.x += WARP) fused(ARGUMENTS);
    return nullptr;
}

extern "C" void run_grid(unsigned columns, unsigned rows, unsigned threads, unsigned long long* arguments) {
    a = arguments, blockDim.x = threads;
    pthread_barrier_init(&together, nullptr, WARP);
    for (blockIdx.y = rows; blockIdx.y--;)
        for (blockIdx.x = columns; blockIdx.x--;) {
            pthread_t others[WARP];
            for (long i = 1; i < WARP; ++i) pthread_create(&others[i], nullptr, lane, (void*)i);
            lane(nullptr);
            for (int i = 1; i < WARP; ++i) pthread_join(others[i], nullptr);
        }
    pthread_barrier_destroy(&together);
}
