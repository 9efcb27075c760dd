// What every generated kernel starts with. The threads of a warp share each reduction, and all get its result.

#ifdef __CUDA_ARCH__
#define WARP 32
#endif

template <int Lanes, class Value> static __device__ float total(int count, Value value) {
    float sum = 0;
    for (int i = threadIdx.x % Lanes; i < count; i += Lanes) sum += value(i);
    for (int gap = Lanes / 2; gap; gap /= 2) sum += __shfl_xor_sync(~0u, sum, gap);
    return sum;
}

struct Best {
    float value;
    int place;
};

// As in PyTorch, NaN beats every number, and the first of equals wins.
static __device__ Best better(Best a, Best b) {
    bool a_wins = a.value > b.value || (a.value != a.value && b.value == b.value);
    bool b_wins = b.value > a.value || (b.value != b.value && a.value == a.value);
    return a_wins || (!b_wins && a.place < b.place) ? a : b;
}

template <int Lanes, class Value> static __device__ Best largest(int count, Value value) {
    Best best = {value(0), 0};
    for (int i = threadIdx.x % Lanes; i < count; i += Lanes) best = better(best, {value(i), i});
    for (int gap = Lanes / 2; gap; gap /= 2)
        best = better(best, {__shfl_xor_sync(~0u, best.value, gap), __shfl_xor_sync(~0u, best.place, gap)});
    return best;
}

static __device__ float larger(float a, float b) { return better({a, 0}, {b, 1}).value; }
