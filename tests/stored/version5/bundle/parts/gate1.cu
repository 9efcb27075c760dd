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

static __device__ const float t0s[] = {(0.6141849756240845f), (0.7530432939529419f)};
static __device__ const float t1s[] = {(1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f), (1.0f)};
extern "C" __global__ void fused(const float* t2s, const float* t3s, const float* t4s, const float* t5s, float* output) {
    const int row = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;
    if (place / WARP * WARP >= 3) return;
    auto t0 = [&](int i0, int i1, int i2) -> float { return t0s[i0 * 2LL + i1 * 1LL + i2 * 1LL]; };
    auto t1 = [&](int i0) -> float { return t1s[i0 * 1LL]; };
    auto t2 = [&](int i0, int i1) -> float { return t2s[i0 * 10LL + i1 * 1LL]; };
    auto t3 = [&](int i0, int i1) -> float { return t3s[i0 * 10LL + i1 * 1LL]; };
    auto t4 = [&](int i0) -> float { return t4s[i0 * 1LL]; };
    auto t5 = [&](int i0) -> float { return t5s[i0 * 1LL]; };
    auto t6 = [&](int i0, int i1, int i2) -> float { return i1 < 1 ? t2(i0, i2) : i1 < 2 ? t3(i0, i2) : 0; };
    auto t7 = [&](int i0, int i1, int i2) -> float { return t6(i0, i1, i2) * t0(0, i1, 0); };
    auto t8 = [&](int i0, int i1) -> float { return total<1>(2, [&](int k) { return t7(i0, k, i1); }); };
    float t9s[1];
    for (int j = 0; j < 1; ++j) t9s[j] = largest<WARP>(10, [&](int k) { return t8(row, k); }).value;
    auto t9 = [&](int i0, int i1) -> float { return t9s[i1 * 1LL]; };
    auto t10 = [&](int i0, int i1) -> float { return t8(i0, i1) - t9(i0, 0); };
    auto t11 = [&](int i0, int i1) -> float { return expf(t10(i0, i1)); };
    float t12s[1];
    for (int j = 0; j < 1; ++j) t12s[j] = total<WARP>(10, [&](int k) { return t11(row, k); });
    auto t12 = [&](int i0, int i1) -> float { return t12s[i1 * 1LL]; };
    auto t13 = [&](int i0, int i1) -> float { return t11(i0, i1) / t12(i0, 0); };
    float t14s[1];
    for (int j = 0; j < 1; ++j) t14s[j] = largest<WARP>(10, [&](int k) { return t8(row, k); }).value;
    auto t14 = [&](int i0, int i1) -> float { return t14s[i1 * 1LL]; };
    auto t15 = [&](int i0, int i1) -> float { return t8(i0, i1) - t14(i0, 0); };
    auto t16 = [&](int i0, int i1) -> float { return expf(t15(i0, i1)); };
    float t17s[1];
    for (int j = 0; j < 1; ++j) t17s[j] = total<WARP>(10, [&](int k) { return t16(row, k); });
    auto t17 = [&](int i0) -> float { return t17s[0]; };
    float t18s[1];
    for (int j = 0; j < 1; ++j) t18s[j] = logf(t17(row));
    auto t18 = [&](int i0) -> float { return t18s[0]; };
    float t19s[1];
    for (int j = 0; j < 1; ++j) t19s[j] = t14((0 + 1 * row), 0);
    auto t19 = [&](int i0, int i1) -> float { return t19s[i1 * 1LL]; };
    float t20s[1];
    for (int j = 0; j < 1; ++j) t20s[j] = t19(row, 0);
    auto t20 = [&](int i0) -> float { return t20s[0]; };
    float t21s[1];
    for (int j = 0; j < 1; ++j) t21s[j] = t18(row) + t20(row);
    auto t21 = [&](int i0) -> float { return t21s[0]; };
    float t22s[1];
    for (int j = 0; j < 1; ++j) t22s[j] = total<WARP>(10, [&](int k) { return t8(row, k); }) / 10;
    auto t22 = [&](int i0) -> float { return t22s[0]; };
    float t23s[1];
    for (int j = 0; j < 1; ++j) t23s[j] = t21(row) - t22(row);
    auto t23 = [&](int i0) -> float { return t23s[0]; };
    float t24s[1];
    for (int j = 0; j < 1; ++j) t24s[j] = t23(row) - (2.9272687435150146f);
    auto t24 = [&](int i0) -> float { return t24s[0]; };
    float t25s[1];
    for (int j = 0; j < 1; ++j) t25s[j] = 1 / (1 + expf(-t24(row)));
    auto t25 = [&](int i0) -> float { return t25s[0]; };
    float t26s[1];
    for (int j = 0; j < 1; ++j) t26s[j] = largest<WARP>(10, [&](int k) { return t13(row, k); }).place;
    auto t26 = [&](int i0) -> float { return t26s[0]; };
    auto t27 = [&](int i0, int i1) -> float { return t13(i0, i1) * t1(i1); };
    float t28s[1];
    for (int j = 0; j < 1; ++j) t28s[j] = total<WARP>(10, [&](int k) { return t27(row, k); });
    auto t28 = [&](int i0) -> float { return t28s[0]; };
    float t29s[1];
    for (int j = 0; j < 1; ++j) t29s[j] = t26((0 + 1 * row));
    auto t29 = [&](int i0) -> float { return t29s[0]; };
    float t30s[1];
    for (int j = 0; j < 1; ++j) t30s[j] = t29(row);
    auto t30 = [&](int i0, int i1) -> float { return t30s[i1 * 1LL]; };
    float t31s[1];
    for (int j = 0; j < 1; ++j) t31s[j] = t27(row, int(t30(row, 0)));
    auto t31 = [&](int i0, int i1) -> float { return t31s[i1 * 1LL]; };
    float t32s[1];
    for (int j = 0; j < 1; ++j) t32s[j] = t31((0 + 1 * row), 0);
    auto t32 = [&](int i0, int i1) -> float { return t32s[i1 * 1LL]; };
    float t33s[1];
    for (int j = 0; j < 1; ++j) t33s[j] = t32(row, 0);
    auto t33 = [&](int i0) -> float { return t33s[0]; };
    float t34s[1];
    for (int j = 0; j < 1; ++j) t34s[j] = t28(row) - t33(row);
    auto t34 = [&](int i0) -> float { return t34s[0]; };
    float t35s[1];
    for (int j = 0; j < 1; ++j) t35s[j] = larger(t34(row), (0.0f));
    auto t35 = [&](int i0) -> float { return t35s[0]; };
    float t36s[1];
    for (int j = 0; j < 1; ++j) t36s[j] = t26((0 + 1 * row));
    auto t36 = [&](int i0) -> float { return t36s[0]; };
    float t37s[1];
    for (int j = 0; j < 1; ++j) t37s[j] = t36(row);
    auto t37 = [&](int i0, int i1) -> float { return t37s[i1 * 1LL]; };
    float t38s[1];
    for (int j = 0; j < 1; ++j) t38s[j] = t13(row, int(t37(row, 0)));
    auto t38 = [&](int i0, int i1) -> float { return t38s[i1 * 1LL]; };
    float t39s[1];
    for (int j = 0; j < 1; ++j) t39s[j] = t38((0 + 1 * row), 0);
    auto t39 = [&](int i0, int i1) -> float { return t39s[i1 * 1LL]; };
    float t40s[1];
    for (int j = 0; j < 1; ++j) t40s[j] = t39(row, 0);
    auto t40 = [&](int i0) -> float { return t40s[0]; };
    float t41s[1];
    for (int j = 0; j < 1; ++j) t41s[j] = t25(row) * t40(row);
    auto t41 = [&](int i0) -> float { return t41s[0]; };
    float t42s[1];
    for (int j = 0; j < 1; ++j) t42s[j] = (1.0f) - t4(0);
    auto t42 = [&](int i0) -> float { return t42s[0]; };
    float t43s[1];
    for (int j = 0; j < 1; ++j) t43s[j] = t35(row) < t42(0);
    auto t43 = [&](int i0) -> float { return t43s[0]; };
    float t44s[1];
    for (int j = 0; j < 1; ++j) t44s[j] = t41(row) >= t5(0);
    auto t44 = [&](int i0) -> float { return t44s[0]; };
    float t45s[1];
    for (int j = 0; j < 1; ++j) t45s[j] = t44(row);
    auto t45 = [&](int i0) -> float { return t45s[0]; };
    float t46s[1];
    for (int j = 0; j < 1; ++j) t46s[j] = t45(row) * (-1.0f);
    auto t46 = [&](int i0) -> float { return t46s[0]; };
    float t47s[1];
    for (int j = 0; j < 1; ++j) t47s[j] = t46(row) + (2.0f);
    auto t47 = [&](int i0) -> float { return t47s[0]; };
    float t48s[1];
    for (int j = 0; j < 1; ++j) t48s[j] = t43(row);
    auto t48 = [&](int i0) -> float { return t48s[0]; };
    float t49s[1];
    for (int j = 0; j < 1; ++j) t49s[j] = t47(row) * t48(row);
    auto t49 = [&](int i0) -> float { return t49s[0]; };
    float t50s[1];
    for (int j = 0; j < 1; ++j) t50s[j] = t41(row) >= (0.0f);
    auto t50 = [&](int i0) -> float { return t50s[0]; };
    float t51s[1];
    for (int j = 0; j < 1; ++j) t51s[j] = t50(row) ? t49(row) : (2.0f);
    auto t51 = [&](int i0) -> float { return t51s[0]; };
    float t52s[1];
    for (int j = 0; j < 1; ++j) t52s[j] = t26(row);
    auto t52 = [&](int i0) -> float { return t52s[0]; };
    float t53s[1];
    for (int j = 0; j < 1; ++j) t53s[j] = t50(row) ? t41(row) : (0.0f);
    auto t53 = [&](int i0) -> float { return t53s[0]; };
    auto t54 = [&](int i0, int i1) -> float { return i1 < 1 ? t51(i0) : i1 < 2 ? t52(i0) : i1 < 3 ? t53(i0) : 0; };
    if (place < 3) output[row * 3LL + place] = t54(row, (place / 1 % 3));
}
