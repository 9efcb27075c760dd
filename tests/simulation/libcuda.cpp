// Stands where libcuda.so.1 would, so that the real cuda-bindings call the simulated driver.
// It also holds our kernels, compiled for the host from their own source.

struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
static unsigned long long ticks;
static unsigned long long simulated_clock() { return ticks += 1000; }
#define __global__
#define __device__
#include "branches.cu"
#include "frames.cu"
#include "rows.cu"

extern "C" {
void* (*find_function)(const char* name, int version);
void (*set_condition)(u64 handle, unsigned value);

void cudaGraphSetConditional(u64 handle, unsigned value) { set_condition(handle, value); }

int cuGetProcAddress_v2(const char* name, void** function, int version, u64, int* found) {
    *function = find_function(name, version);
    if (found) *found = !*function;
    return 0;
}

// Backwards, since a kernel may count on no order.
void run_grid(void (*kernel)(u64, u64, u64, u64, u64), unsigned columns, unsigned rows, unsigned threads, u64* a) {
    gridDim = {columns, rows};
    blockDim = {threads, 1};
    for (blockIdx.y = rows; blockIdx.y--;)
        for (blockIdx.x = columns; blockIdx.x--;)
            for (threadIdx.x = threads; threadIdx.x--;) kernel(a[0], a[1], a[2], a[3], a[4]);
}
}
