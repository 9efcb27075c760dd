/* The C API of rac-edge. `rac-build-c` builds the library, and docs/embedding.md is the manual.
 *
 * Every function may be called from any thread. None prints, exits, or installs a signal handler.
 * Text is UTF-8. Zero every struct before you fill it in: zero is each field's default.
 */
#ifndef RAC_H
#define RAC_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* An open classifier. 0 is none, and a closed handle never becomes valid again. */
typedef uint64_t rac_handle;

typedef enum rac_status {
    RAC_OK = 0,
    RAC_BAD_ARGUMENT = 1, /* a null pointer, an impossible frame, an unknown name */
    RAC_BAD_HANDLE = 2,   /* closed, or never opened */
    RAC_FAILED = 3,       /* a missing or damaged bundle, engine or device */
    RAC_NO_PYTHON = 4,    /* Python or rac-edge could not be started */
    RAC_INTERNAL = 5      /* anything else, such as a lack of memory */
} rac_status;

typedef enum rac_format {
    RAC_RGB = 0,
    RAC_BGR = 1,
    RAC_RGBA = 2,
    RAC_BGRA = 3,
    RAC_GREY = 4,
    RAC_NV12 = 5,       /* BT.601, luma from 16 to 235 */
    RAC_NV12_BT709 = 6, /* BT.709, likewise */
    RAC_NV12_FULL = 7,  /* BT.601, luma from 0 to 255, as in JPEG */
    RAC_PREPARED = 256  /* RGB that you have cropped and resized to the model's input; all others are cropped */
} rac_format;

typedef struct rac_options {
    const char *device; /* "cpu", "cuda" or "jetson"; by default "cpu" */
    const char *engine; /* by default the bundle's */
    const char *point;  /* "fast", "balanced" or "careful" */
    int32_t threads;    /* by default one per core */
    int32_t max_batch;  /* by default 64; longer batches run in pieces */
} rac_options;

/* Eight-bit pixels of any size. They are only read, and only during the call. */
typedef struct rac_frame {
    const void *data;
    size_t size; /* the bytes at `data`; if given, a frame that would overrun them is refused */
    int32_t width;
    int32_t height;
    int32_t stride;        /* bytes from one row to the next; by default there is no padding */
    int32_t format;        /* a rac_format */
    const void *chroma;    /* NV12's second plane; by default it follows the first */
    int32_t chroma_stride; /* by default `stride` */
    int32_t on_gpu;        /* not 0 if the pointers are CUDA's */
    void *stream;          /* the cudaStream_t that writes the frame; by default the default stream */
} rac_frame;

typedef struct rac_result {
    int32_t label;    /* the best guess, always a valid class */
    int32_t exit;     /* the stage that ended the frame, from 0 */
    float confidence; /* the estimated probability that the label is right */
    bool decided;     /* false means no decision */
} rac_result;

#define RAC_MAX_EXITS 32

/* Calibrated shares are from 0 to 1, or NaN where the bundle has none for the operating point. */
typedef struct rac_counters {
    uint64_t images;
    uint64_t no_decisions;
    uint64_t calls;
    double calibrated_no_decision;
    double mean_ms, p50_ms, p99_ms, max_ms; /* of a call */
    int32_t exit_count;
    uint64_t exits[RAC_MAX_EXITS];
    double calibrated_exits[RAC_MAX_EXITS];
} rac_counters;

/* `options` may be null. On failure `*handle` is not a valid handle. */
rac_status rac_open(const char *bundle, const rac_options *options, rac_handle *handle);

/* Releases the engines and buffers. It waits for a batch that is running on another thread. */
rac_status rac_close(rac_handle handle);

/* On failure the results are left as they were. */
rac_status rac_classify(rac_handle handle, const rac_frame *frame, rac_result *result);
rac_status rac_classify_batch(rac_handle handle, const rac_frame *frames, size_t count, rac_result *results);

/* Takes effect from the next frame. */
rac_status rac_set_point(rac_handle handle, const char *point);

/* Goes over to another bundle while other threads classify. A null `point` keeps the one last named. */
rac_status rac_swap(rac_handle handle, const char *bundle, const char *point);

rac_status rac_class_count(rac_handle handle, int32_t *count);

/* The name stays valid until the handle is closed. */
rac_status rac_class_name(rac_handle handle, int32_t label, const char **name);

rac_status rac_get_counters(rac_handle handle, rac_counters *counters, bool reset);

/* One line on this thread's last failure, or "". It is valid until this thread's next call. */
const char *rac_last_error(void);

/* Likewise, what this thread's last successful rac_open or rac_swap warned of. */
const char *rac_last_warning(void);

#ifdef __cplusplus
}
#endif

#endif
