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

static __device__ const float t0s[] = {(0.5494667291641235f), (0.019056936725974083f), (0.10768625140190125f)};
extern "C" __global__ void fused(const float* t1s, const float* t2s, const float* t3s, const float* t4s, float* output) {
    const int row = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place / WARP * WARP >= 3) return;
    auto t0 = [&](int i0, int i1, int i2) -> float { return t0s[i0 * 3LL + i1 * 1LL + i2 * 1LL]; };
    auto t1 = [&](int i0, int i1) -> float { return t1s[i0 * 10LL + i1 * 1LL]; };
    auto t2 = [&](int i0, int i1) -> float { return t2s[i0 * 10LL + i1 * 1LL]; };
    auto t3 = [&](int i0, int i1) -> float { return t3s[i0 * 10LL + i1 * 1LL]; };
    auto t4 = [&](int i0) -> float { return t4s[i0 * 1LL]; };
    auto t5 = [&](int i0, int i1, int i2) -> float { return i1 < 1 ? t1(i0, i2) : i1 < 2 ? t2(i0, i2) : i1 < 3 ? t3(i0, i2) : 0; };
    float t6s[3];
    for (int j = 0; j < 3; ++j) t6s[j] = largest<WARP>(10, [&](int k) { return t5(row, (j / 1 % 3), k); }).place;
    auto t6 = [&](int i0, int i1) -> float { return t6s[i1 * 1LL]; };
    auto t7 = [&](int i0, int i1) -> float { return t6(i0, i1); };
    float t8s[3];
    for (int j = 0; j < 3; ++j) t8s[j] = largest<WARP>(10, [&](int k) { return t5(row, (j / 1 % 3), k); }).value;
    auto t8 = [&](int i0, int i1) -> float { return t8s[i1 * 1LL]; };
    float t9s[1];
    for (int j = 0; j < 1; ++j) t9s[j] = -largest<WARP>(3, [&](int k) { return -t8(row, k); }).value;
    auto t9 = [&](int i0) -> float { return t9s[0]; };
    float t10s[1];
    for (int j = 0; j < 1; ++j) t10s[j] = 1 / (1 + expf(-t9(row)));
    auto t10 = [&](int i0) -> float { return t10s[0]; };
    float t11s[1];
    for (int j = 0; j < 1; ++j) t11s[j] = t10(row) > t4(0);
    auto t11 = [&](int i0) -> float { return t11s[0]; };
    float t12s[1];
    for (int j = 0; j < 1; ++j) t12s[j] = largest<WARP>(3, [&](int k) { return t7(row, k); }).value;
    auto t12 = [&](int i0) -> float { return t12s[0]; };
    float t13s[1];
    for (int j = 0; j < 1; ++j) t13s[j] = -largest<WARP>(3, [&](int k) { return -t7(row, k); }).value;
    auto t13 = [&](int i0) -> float { return t13s[0]; };
    float t14s[1];
    for (int j = 0; j < 1; ++j) t14s[j] = t12(row) == t13(row);
    auto t14 = [&](int i0) -> float { return t14s[0]; };
    float t15s[1];
    for (int j = 0; j < 1; ++j) t15s[j] = t11(row);
    auto t15 = [&](int i0) -> float { return t15s[0]; };
    float t16s[1];
    for (int j = 0; j < 1; ++j) t16s[j] = t15(row) * (1.0f);
    auto t16 = [&](int i0) -> float { return t16s[0]; };
    float t17s[1];
    for (int j = 0; j < 1; ++j) t17s[j] = t16(row) + (0.0f);
    auto t17 = [&](int i0) -> float { return t17s[0]; };
    float t18s[1];
    for (int j = 0; j < 1; ++j) t18s[j] = t14(row) ? t17(row) : (2.0f);
    auto t18 = [&](int i0) -> float { return t18s[0]; };
    auto t19 = [&](int i0, int i1, int i2) -> float { return t5(i0, i1, i2) * t0(0, i1, 0); };
    auto t20 = [&](int i0, int i1) -> float { return total<1>(3, [&](int k) { return t19(i0, k, i1); }); };
    float t21s[1];
    for (int j = 0; j < 1; ++j) t21s[j] = largest<WARP>(10, [&](int k) { return t20(row, k); }).value;
    auto t21 = [&](int i0, int i1) -> float { return t21s[i1 * 1LL]; };
    auto t22 = [&](int i0, int i1) -> float { return t20(i0, i1) - t21(i0, 0); };
    auto t23 = [&](int i0, int i1) -> float { return expf(t22(i0, i1)); };
    float t24s[1];
    for (int j = 0; j < 1; ++j) t24s[j] = total<WARP>(10, [&](int k) { return t23(row, k); });
    auto t24 = [&](int i0, int i1) -> float { return t24s[i1 * 1LL]; };
    auto t25 = [&](int i0, int i1) -> float { return t23(i0, i1) / t24(i0, 0); };
    float t26s[1];
    for (int j = 0; j < 1; ++j) t26s[j] = largest<WARP>(10, [&](int k) { return t25(row, k); }).place;
    auto t26 = [&](int i0) -> float { return t26s[0]; };
    float t27s[1];
    for (int j = 0; j < 1; ++j) t27s[j] = largest<WARP>(10, [&](int k) { return t25(row, k); }).value;
    auto t27 = [&](int i0) -> float { return t27s[0]; };
    float t28s[1];
    for (int j = 0; j < 1; ++j) t28s[j] = t27(row) >= (0.0f);
    auto t28 = [&](int i0) -> float { return t28s[0]; };
    float t29s[1];
    for (int j = 0; j < 1; ++j) t29s[j] = t28(row) ? t18(row) : (2.0f);
    auto t29 = [&](int i0) -> float { return t29s[0]; };
    float t30s[1];
    for (int j = 0; j < 1; ++j) t30s[j] = t26(row);
    auto t30 = [&](int i0) -> float { return t30s[0]; };
    float t31s[1];
    for (int j = 0; j < 1; ++j) t31s[j] = t28(row) ? t27(row) : (0.0f);
    auto t31 = [&](int i0) -> float { return t31s[0]; };
    auto t32 = [&](int i0, int i1) -> float { return i1 < 1 ? t29(i0) : i1 < 2 ? t30(i0) : i1 < 3 ? t31(i0) : 0; };
    if (place < 3) output[row * 3LL + place] = t32(row, (place / 1 % 3));
}
