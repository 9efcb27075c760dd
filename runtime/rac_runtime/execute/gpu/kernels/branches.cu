// Sets a graph's conditions. Apart from rows.cu, since only drivers with conditional nodes can load it.

typedef unsigned long long u64;

// The driver supplies this when it loads the module.
extern "C" __device__ void cudaGraphSetConditional(u64 handle, unsigned value);

extern "C" __global__ void if_going_on(u64 handle, const float* verdict) {
    cudaGraphSetConditional(handle, verdict[0] == 0);
}

extern "C" __global__ void if_any_enabled(u64 handle, const float* switches, u64 count) {
    bool enabled = false;
    for (u64 row = 0; row < count; ++row) enabled |= switches[row] > 0;
    cudaGraphSetConditional(handle, enabled);
}
