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

static __device__ const float t0s[] = {(0.0010000000474974513f), (0.5493760704994202f), (0.018513627350330353f), (0.10646472126245499f)};
extern "C" __global__ void fused(const float* t1s, const float* t2s, const float* t3s, const float* t4s, float* output) {
    const int row = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place / WARP * WARP >= 3) return;
    auto t0 = [&](int i0, int i1, int i2) -> float { return t0s[i0 * 4LL + i1 * 1LL + i2 * 1LL]; };
    auto t1 = [&](int i0, int i1) -> float { return t1s[i0 * 10LL + i1 * 1LL]; };
    auto t2 = [&](int i0, int i1) -> float { return t2s[i0 * 10LL + i1 * 1LL]; };
    auto t3 = [&](int i0, int i1) -> float { return t3s[i0 * 10LL + i1 * 1LL]; };
    auto t4 = [&](int i0, int i1) -> float { return t4s[i0 * 10LL + i1 * 1LL]; };
    float t5s[1];
    for (int j = 0; j < 1; ++j) t5s[j] = largest<WARP>(10, [&](int k) { return t1(row, k); }).place;
    auto t5 = [&](int i0) -> float { return t5s[0]; };
    float t6s[1];
    for (int j = 0; j < 1; ++j) t6s[j] = largest<WARP>(10, [&](int k) { return t4(row, k); }).place;
    auto t6 = [&](int i0) -> float { return t6s[0]; };
    float t7s[1];
    for (int j = 0; j < 1; ++j) t7s[j] = t5(row) == t6(row);
    auto t7 = [&](int i0) -> float { return t7s[0]; };
    auto t8 = [&](int i0, int i1, int i2) -> float { return i1 < 1 ? t1(i0, i2) : i1 < 2 ? t2(i0, i2) : i1 < 3 ? t3(i0, i2) : i1 < 4 ? t4(i0, i2) : 0; };
    auto t9 = [&](int i0, int i1, int i2) -> float { return t8(i0, i1, i2) * t0(0, i1, 0); };
    auto t10 = [&](int i0, int i1) -> float { return total<1>(4, [&](int k) { return t9(i0, k, i1); }); };
    float t11s[1];
    for (int j = 0; j < 1; ++j) t11s[j] = largest<WARP>(10, [&](int k) { return t10(row, k); }).value;
    auto t11 = [&](int i0, int i1) -> float { return t11s[i1 * 1LL]; };
    auto t12 = [&](int i0, int i1) -> float { return t10(i0, i1) - t11(i0, 0); };
    auto t13 = [&](int i0, int i1) -> float { return expf(t12(i0, i1)); };
    float t14s[1];
    for (int j = 0; j < 1; ++j) t14s[j] = total<WARP>(10, [&](int k) { return t13(row, k); });
    auto t14 = [&](int i0, int i1) -> float { return t14s[i1 * 1LL]; };
    auto t15 = [&](int i0, int i1) -> float { return t13(i0, i1) / t14(i0, 0); };
    float t16s[1];
    for (int j = 0; j < 1; ++j) t16s[j] = t7(row);
    auto t16 = [&](int i0) -> float { return t16s[0]; };
    float t17s[1];
    for (int j = 0; j < 1; ++j) t17s[j] = t16(row) * (-1.0f);
    auto t17 = [&](int i0) -> float { return t17s[0]; };
    float t18s[1];
    for (int j = 0; j < 1; ++j) t18s[j] = t17(row) + (2.0f);
    auto t18 = [&](int i0) -> float { return t18s[0]; };
    float t19s[1];
    for (int j = 0; j < 1; ++j) t19s[j] = t5((0 + 1 * row));
    auto t19 = [&](int i0) -> float { return t19s[0]; };
    float t20s[1];
    for (int j = 0; j < 1; ++j) t20s[j] = t19(row);
    auto t20 = [&](int i0, int i1) -> float { return t20s[i1 * 1LL]; };
    float t21s[1];
    for (int j = 0; j < 1; ++j) t21s[j] = t15(row, int(t20(row, 0)));
    auto t21 = [&](int i0, int i1) -> float { return t21s[i1 * 1LL]; };
    float t22s[1];
    for (int j = 0; j < 1; ++j) t22s[j] = t21((0 + 1 * row), 0);
    auto t22 = [&](int i0, int i1) -> float { return t22s[i1 * 1LL]; };
    float t23s[1];
    for (int j = 0; j < 1; ++j) t23s[j] = t22(row, 0);
    auto t23 = [&](int i0) -> float { return t23s[0]; };
    float t24s[1];
    for (int j = 0; j < 1; ++j) t24s[j] = t23(row) >= (0.0f);
    auto t24 = [&](int i0) -> float { return t24s[0]; };
    float t25s[1];
    for (int j = 0; j < 1; ++j) t25s[j] = t24(row) ? t18(row) : (2.0f);
    auto t25 = [&](int i0) -> float { return t25s[0]; };
    float t26s[1];
    for (int j = 0; j < 1; ++j) t26s[j] = t5(row);
    auto t26 = [&](int i0) -> float { return t26s[0]; };
    float t27s[1];
    for (int j = 0; j < 1; ++j) t27s[j] = t24(row) ? t23(row) : (0.0f);
    auto t27 = [&](int i0) -> float { return t27s[0]; };
    auto t28 = [&](int i0, int i1) -> float { return i1 < 1 ? t25(i0) : i1 < 2 ? t26(i0) : i1 < 3 ? t27(i0) : 0; };
    if (place < 3) output[row * 3LL + place] = t28(row, (place / 1 % 3));
}
