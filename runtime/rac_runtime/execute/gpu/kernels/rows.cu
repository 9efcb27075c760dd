// Moves images between stages without the host. `make kernels` compiles this to rows.ptx.
// Every parameter is 64 bits wide, so that one launcher serves all kernels.

typedef unsigned long long u64;

// The rows that a stage now runs on, and where they begin in its queue. The host writes it as one word.
struct Step {
    unsigned short count, first;
};

// A block row (blockIdx.y) copies one tensor row. Buffers start on 256 bytes, so even rows are aligned.
static __device__ void copy_row(char* target, const char* source, u64 bytes) {
    u64 start = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
    if (bytes % sizeof(uint4) == 0) {
        for (u64 i = start; i < bytes / sizeof(uint4); i += stride) ((uint4*)target)[i] = ((const uint4*)source)[i];
    } else {
        for (u64 i = start; i < bytes; i += stride) target[i] = source[i];
    }
}

extern "C" __global__ void take_rows(char* rows, const char* queue, u64 bytes, u64 capacity, const Step* step) {
    unsigned row = blockIdx.y;
    if (row < step->count) copy_row(rows + row * bytes, queue + (step->first + row) % (unsigned)capacity * bytes, bytes);
}

// One thread, in row order: the host works out the same places from the verdicts.
extern "C" __global__ void place_survivors(
    int* __restrict__ places, unsigned* tail, const float* __restrict__ verdicts, u64 capacity, const Step* step) {
    unsigned next = *tail, count = step->count;
    for (unsigned row = 0; row < count; ++row) {
        bool goes_on = verdicts[3 * row] == 0;
        places[row] = goes_on ? (int)next : -1;
        if (goes_on && ++next == capacity) next = 0;
    }
    *tail = next;
}

extern "C" __global__ void put_rows(char* queue, const char* rows, u64 bytes, const int* places, const Step* step) {
    unsigned row = blockIdx.y;
    if (row < step->count && places[row] >= 0) copy_row(queue + places[row] * bytes, rows + row * bytes, bytes);
}

// Writes one image's verdict, and the stage that gave it, to pinned memory.
extern "C" __global__ void report(float* host, const float* verdict, u64 stage) {
    for (int i = 0; i < 3; ++i) host[i] = verdict[i];
    host[3] = (float)stage;
}

// The GPU's clock, in nanoseconds. Unlike an event, this works inside a conditional node.
extern "C" __global__ void stamp(u64* host) {
#ifdef __CUDA_ARCH__
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(*host));
#else
    *host = simulated_clock();
#endif
}
