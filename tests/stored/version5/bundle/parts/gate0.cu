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

static __device__ const float t0s[] = {(1.3445603847503662f)};
static __device__ const float t1s[] = {(1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f)};
extern "C" __global__ void fused(const float* t2s, const float* t3s, const float* t4s, float* output) {
    const int row = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place / WARP * WARP >= 3) return;
    auto t0 = [&](int i0, int i1, int i2) -> float { return t0s[i0 * 1LL + i1 * 1LL + i2 * 1LL]; };
    auto t1 = [&](int i0) -> float { return t1s[i0 * 1LL]; };
    auto t2 = [&](int i0, int i1) -> float { return t2s[i0 * 10LL + i1 * 1LL]; };
    auto t3 = [&](int i0) -> float { return t3s[i0 * 1LL]; };
    auto t4 = [&](int i0) -> float { return t4s[i0 * 1LL]; };
    auto t5 = [&](int i0, int i1, int i2) -> float { return i1 < 1 ? t2(i0, i2) : 0; };
    auto t6 = [&](int i0, int i1, int i2) -> float { return t5(i0, 0, i2) * t0(0, 0, 0); };
    auto t7 = [&](int i0, int i1) -> float { return total<1>(1, [&](int k) { return t6(i0, 0, i1); }); };
    float t8s[1];
    for (int j = 0; j < 1; ++j) t8s[j] = largest<WARP>(10, [&](int k) { return t7(row, k); }).value;
    auto t8 = [&](int i0, int i1) -> float { return t8s[i1 * 1LL]; };
    auto t9 = [&](int i0, int i1) -> float { return t7(i0, i1) - t8(i0, 0); };
    auto t10 = [&](int i0, int i1) -> float { return expf(t9(i0, i1)); };
    float t11s[1];
    for (int j = 0; j < 1; ++j) t11s[j] = total<WARP>(10, [&](int k) { return t10(row, k); });
    auto t11 = [&](int i0, int i1) -> float { return t11s[i1 * 1LL]; };
    auto t12 = [&](int i0, int i1) -> float { return t10(i0, i1) / t11(i0, 0); };
    float t13s[1];
    for (int j = 0; j < 1; ++j) t13s[j] = largest<WARP>(10, [&](int k) { return t7(row, k); }).value;
    auto t13 = [&](int i0, int i1) -> float { return t13s[i1 * 1LL]; };
    auto t14 = [&](int i0, int i1) -> float { return t7(i0, i1) - t13(i0, 0); };
    auto t15 = [&](int i0, int i1) -> float { return expf(t14(i0, i1)); };
    float t16s[1];
    for (int j = 0; j < 1; ++j) t16s[j] = total<WARP>(10, [&](int k) { return t15(row, k); });
    auto t16 = [&](int i0) -> float { return t16s[0]; };
    float t17s[1];
    for (int j = 0; j < 1; ++j) t17s[j] = logf(t16(row));
    auto t17 = [&](int i0) -> float { return t17s[0]; };
    float t18s[1];
    for (int j = 0; j < 1; ++j) t18s[j] = t13((0 + 1 * row), 0);
    auto t18 = [&](int i0, int i1) -> float { return t18s[i1 * 1LL]; };
    float t19s[1];
    for (int j = 0; j < 1; ++j) t19s[j] = t18(row, 0);
    auto t19 = [&](int i0) -> float { return t19s[0]; };
    float t20s[1];
    for (int j = 0; j < 1; ++j) t20s[j] = t17(row) + t19(row);
    auto t20 = [&](int i0) -> float { return t20s[0]; };
    float t21s[1];
    for (int j = 0; j < 1; ++j) t21s[j] = total<WARP>(10, [&](int k) { return t7(row, k); }) / 10;
    auto t21 = [&](int i0) -> float { return t21s[0]; };
    float t22s[1];
    for (int j = 0; j < 1; ++j) t22s[j] = t20(row) - t21(row);
    auto t22 = [&](int i0) -> float { return t22s[0]; };
    float t23s[1];
    for (int j = 0; j < 1; ++j) t23s[j] = t22(row) - (3.273963212966919f);
    auto t23 = [&](int i0) -> float { return t23s[0]; };
    float t24s[1];
    for (int j = 0; j < 1; ++j) t24s[j] = 1 / (1 + expf(-t23(row)));
    auto t24 = [&](int i0) -> float { return t24s[0]; };
    float t25s[1];
    for (int j = 0; j < 1; ++j) t25s[j] = largest<WARP>(10, [&](int k) { return t12(row, k); }).place;
    auto t25 = [&](int i0) -> float { return t25s[0]; };
    auto t26 = [&](int i0, int i1) -> float { return t12(i0, i1) * t1(i1); };
    float t27s[1];
    for (int j = 0; j < 1; ++j) t27s[j] = total<WARP>(10, [&](int k) { return t26(row, k); });
    auto t27 = [&](int i0) -> float { return t27s[0]; };
    float t28s[1];
    for (int j = 0; j < 1; ++j) t28s[j] = t25((0 + 1 * row));
    auto t28 = [&](int i0) -> float { return t28s[0]; };
    float t29s[1];
    for (int j = 0; j < 1; ++j) t29s[j] = t28(row);
    auto t29 = [&](int i0, int i1) -> float { return t29s[i1 * 1LL]; };
    float t30s[1];
    for (int j = 0; j < 1; ++j) t30s[j] = t26(row, int(t29(row, 0)));
    auto t30 = [&](int i0, int i1) -> float { return t30s[i1 * 1LL]; };
    float t31s[1];
    for (int j = 0; j < 1; ++j) t31s[j] = t30((0 + 1 * row), 0);
    auto t31 = [&](int i0, int i1) -> float { return t31s[i1 * 1LL]; };
    float t32s[1];
    for (int j = 0; j < 1; ++j) t32s[j] = t31(row, 0);
    auto t32 = [&](int i0) -> float { return t32s[0]; };
    float t33s[1];
    for (int j = 0; j < 1; ++j) t33s[j] = t27(row) - t32(row);
    auto t33 = [&](int i0) -> float { return t33s[0]; };
    float t34s[1];
    for (int j = 0; j < 1; ++j) t34s[j] = larger(t33(row), (0.0f));
    auto t34 = [&](int i0) -> float { return t34s[0]; };
    float t35s[1];
    for (int j = 0; j < 1; ++j) t35s[j] = t25((0 + 1 * row));
    auto t35 = [&](int i0) -> float { return t35s[0]; };
    float t36s[1];
    for (int j = 0; j < 1; ++j) t36s[j] = t35(row);
    auto t36 = [&](int i0, int i1) -> float { return t36s[i1 * 1LL]; };
    float t37s[1];
    for (int j = 0; j < 1; ++j) t37s[j] = t12(row, int(t36(row, 0)));
    auto t37 = [&](int i0, int i1) -> float { return t37s[i1 * 1LL]; };
    float t38s[1];
    for (int j = 0; j < 1; ++j) t38s[j] = t37((0 + 1 * row), 0);
    auto t38 = [&](int i0, int i1) -> float { return t38s[i1 * 1LL]; };
    float t39s[1];
    for (int j = 0; j < 1; ++j) t39s[j] = t38(row, 0);
    auto t39 = [&](int i0) -> float { return t39s[0]; };
    float t40s[1];
    for (int j = 0; j < 1; ++j) t40s[j] = t24(row) * t39(row);
    auto t40 = [&](int i0) -> float { return t40s[0]; };
    float t41s[1];
    for (int j = 0; j < 1; ++j) t41s[j] = t40(row) >= t4(0);
    auto t41 = [&](int i0) -> float { return t41s[0]; };
    float t42s[1];
    for (int j = 0; j < 1; ++j) t42s[j] = t41(row);
    auto t42 = [&](int i0) -> float { return t42s[0]; };
    float t43s[1];
    for (int j = 0; j < 1; ++j) t43s[j] = t42(row) * (-1.0f);
    auto t43 = [&](int i0) -> float { return t43s[0]; };
    float t44s[1];
    for (int j = 0; j < 1; ++j) t44s[j] = t43(row) + (2.0f);
    auto t44 = [&](int i0) -> float { return t44s[0]; };
    float t45s[1];
    for (int j = 0; j < 1; ++j) t45s[j] = (1.0f) - t3(0);
    auto t45 = [&](int i0) -> float { return t45s[0]; };
    float t46s[1];
    for (int j = 0; j < 1; ++j) t46s[j] = t34(row) < t45(0);
    auto t46 = [&](int i0) -> float { return t46s[0]; };
    float t47s[1];
    for (int j = 0; j < 1; ++j) t47s[j] = t46(row);
    auto t47 = [&](int i0) -> float { return t47s[0]; };
    float t48s[1];
    for (int j = 0; j < 1; ++j) t48s[j] = t44(row) * t47(row);
    auto t48 = [&](int i0) -> float { return t48s[0]; };
    float t49s[1];
    for (int j = 0; j < 1; ++j) t49s[j] = t40(row) >= (0.0f);
    auto t49 = [&](int i0) -> float { return t49s[0]; };
    float t50s[1];
    for (int j = 0; j < 1; ++j) t50s[j] = t49(row) ? t48(row) : (2.0f);
    auto t50 = [&](int i0) -> float { return t50s[0]; };
    float t51s[1];
    for (int j = 0; j < 1; ++j) t51s[j] = t25(row);
    auto t51 = [&](int i0) -> float { return t51s[0]; };
    float t52s[1];
    for (int j = 0; j < 1; ++j) t52s[j] = t49(row) ? t40(row) : (0.0f);
    auto t52 = [&](int i0) -> float { return t52s[0]; };
    auto t53 = [&](int i0, int i1) -> float { return i1 < 1 ? t50(i0) : i1 < 2 ? t51(i0) : i1 < 3 ? t52(i0) : 0; };
    if (place < 3) output[row * 3LL + place] = t53(row, (place / 1 % 3));
}
