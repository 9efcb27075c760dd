// Crops, resizes and converts frames as `prepare_one` does on the host, which the tests compare it with.

typedef unsigned long long u64;

struct Source {
    const unsigned char *first, *chroma;
    int stride, chroma_stride, width, height, step, channels[3];
    float left, top, right, bottom;
    float black, gain, red_by_v, green_by_u, green_by_v, blue_by_u;
};

// The source pixels under one target pixel, along one axis. The filter widens as the image shrinks.
struct Window {
    int begin, end;
    float centre, squeeze;
};

static __device__ Window window(float from, float to, int size, int index, int count, bool cubic) {
    float scale = (to - from) / count, wide = scale > 1 ? scale : 1;
    float centre = from + (index + 0.5f) * scale, reach = (cubic ? 2 : 1) * wide;
    int begin = (int)(centre - reach + 0.5f), end = (int)(centre + reach + 0.5f);
    return {begin < 0 ? 0 : begin, end > size ? size : end, centre, 1 / wide};
}

static __device__ float weight(Window window, int position, bool cubic) {
    float x = (position + 0.5f - window.centre) * window.squeeze;
    x = x < 0 ? -x : x;
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? ((2.5f - 0.5f * x) * x - 4) * x + 2 : 0;
}

static __device__ float level(float value) { return (float)(int)(value < 0 ? 0 : value > 255 ? 255 : value + 0.5f); }

static __device__ void sample(
    float* mixed, const unsigned char* plane, u64 stride, int step, const int* channels, Window across, Window down, bool cubic) {
    float sum[3] = {0, 0, 0}, total = 0;
    for (int y = down.begin; y < down.end; ++y) {
        float row_weight = weight(down, y, cubic);
        for (int x = across.begin; x < across.end; ++x) {
            float w = row_weight * weight(across, x, cubic);
            for (int c = 0; c < 3; ++c) sum[c] += w * plane[y * stride + x * step + channels[c]];
            total += w;
        }
    }
    for (int c = 0; c < 3; ++c) mixed[c] = level(sum[c] / total);
}

// A thread makes one pixel, and a block row (blockIdx.y) one image.
extern "C" __global__ void resize_frames(unsigned char* images, const Source* sources, u64 width, u64 height, u64 cubic) {
    unsigned pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= width * height) return;
    Source s = sources[blockIdx.y];
    int column = pixel % (unsigned)width, row = pixel / (unsigned)width;
    float rgb[3];
    sample(rgb, s.first, s.stride, s.step, s.channels, window(s.left, s.right, s.width, column, width, cubic),
           window(s.top, s.bottom, s.height, row, height, cubic), cubic);
    if (s.chroma) {
        const int pair[3] = {0, 1, 1};
        float uv[3], luma = (rgb[0] - s.black) * s.gain;
        sample(uv, s.chroma, s.chroma_stride, 2, pair, window(s.left / 2, s.right / 2, s.width / 2, column, width, cubic),
               window(s.top / 2, s.bottom / 2, s.height / 2, row, height, cubic), cubic);
        float u = uv[0] - 128, v = uv[1] - 128;
        rgb[0] = level(luma + s.red_by_v * v);
        rgb[1] = level(luma + s.green_by_u * u + s.green_by_v * v);
        rgb[2] = level(luma + s.blue_by_u * u);
    }
    for (int c = 0; c < 3; ++c) images[(blockIdx.y * width * height + pixel) * 3 + c] = (unsigned char)rgb[c];
}
