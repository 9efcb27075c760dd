/* A host program for the C API. Usage: host MODE BUNDLE RAW_RGB_FILE SIDE [CALLS OPENS]. It prints what it finds. */
#define _GNU_SOURCE
#include <locale.h>
#include <pthread.h>
#include <rac.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(call) \
    if ((call) != RAC_OK) exit(printf("line %d: %s\n", __LINE__, rac_last_error()) > 0)

static const char *bundle;
static rac_handle classifier;
static rac_frame *frames;
static size_t count;
static const rac_options one_thread = {.threads = 1};

static void read_frames(const char *path, int side) {
    FILE *file = fopen(path, "rb");
    fseek(file, 0, SEEK_END);
    size_t size = 3 * (size_t)side * side;
    frames = calloc(count = ftell(file) / size, sizeof *frames);
    rewind(file);
    for (size_t i = 0; i < count; ++i) {
        void *pixels = malloc(size); /* each of its own, so that a sanitizer sees any overrun */
        frames[i] = (rac_frame){.data = pixels, .size = fread(pixels, 1, size, file), .width = side, .height = side};
    }
    fclose(file);
}

static void *one_by_one(void *unused) {
    rac_result *results = calloc(count, sizeof *results);
    for (size_t i = 0; i < count; ++i) CHECK(rac_classify(classifier, frames + i, results + i));
    (void)unused;
    return results;
}

static void print(rac_result *results) {
    for (size_t i = 0; i < count; ++i)
        printf("%d %d %.9g %d\n", results[i].label, results[i].decided, results[i].confidence, results[i].exit);
    free(results);
}

static void batch(void) {
    rac_result *results = calloc(count, sizeof *results);
    CHECK(rac_classify_batch(classifier, frames, count, results));
    print(results);
}

static void threads(void) {
    pthread_t workers[4];
    for (int i = 0; i < 4; ++i) pthread_create(workers + i, NULL, one_by_one, NULL);
    CHECK(rac_swap(classifier, bundle, NULL));
    for (int i = 0; i < 4; ++i) {
        void *results;
        pthread_join(workers[i], &results);
        print(results);
    }
}

static void *for_ever(void *unused) {
    for (rac_result result;; pthread_testcancel()) CHECK(rac_classify(classifier, frames, &result));
    return unused;
}

static void cancel(void) {
    pthread_t workers[4];
    for (int round = 0; round < 10; ++round) {
        for (int i = 0; i < 4; ++i) pthread_create(workers + i, NULL, for_ever, NULL);
        usleep(20000);
        for (int i = 0; i < 4; ++i) pthread_cancel(workers[i]);
        for (int i = 0; i < 4; ++i) pthread_join(workers[i], NULL);
    }
    puts("joined");
}

static void counters(void) {
    rac_counters c;
    int32_t classes;
    const char *name;
    CHECK(rac_set_point(classifier, "careful"));
    free(one_by_one(NULL));
    CHECK(rac_get_counters(classifier, &c, true));
    CHECK(rac_class_count(classifier, &classes));
    CHECK(rac_class_name(classifier, classes - 1, &name));
    printf("%s %lu %lu %lu %.9g %d", name, c.images, c.calls, c.no_decisions, c.calibrated_no_decision, c.exit_count);
    for (int i = 0; i < c.exit_count; ++i) printf(" %lu %.9g", c.exits[i], c.calibrated_exits[i]);
    printf(" %d", 0 < c.p50_ms && c.p50_ms <= c.p99_ms && c.p99_ms <= c.max_ms && c.mean_ms <= c.max_ms);
    CHECK(rac_get_counters(classifier, &c, false));
    printf(" %lu\n", c.images);
}

#define TRY(call) (status = (call), printf("%d %s\n", status, rac_last_error()))
#define TRY_FRAME(change) (frame = frames[0], frame.change, TRY(rac_classify(classifier, &frame, &result)))

static void errors(void) {
    rac_status status;
    rac_handle other;
    rac_frame frame;
    rac_result result;
    const char *name;
    TRY(rac_open("no\nwhere", NULL, &other));
    TRY(rac_open(NULL, NULL, &other));
    TRY(rac_open(bundle, NULL, NULL));
    TRY(rac_open(bundle, &(rac_options){.device = "\xff"}, &other));
    TRY(rac_open(bundle, &(rac_options){.max_batch = -1}, &other));
    TRY(rac_classify(classifier, NULL, &result));
    TRY(rac_classify(classifier, frames, NULL));
    TRY(rac_classify_batch(classifier, frames, SIZE_MAX, &result));
    TRY_FRAME(data = NULL);
    TRY_FRAME(width = 0);
    TRY_FRAME(height = -5);
    TRY_FRAME(width = INT32_MAX);
    TRY_FRAME(height = 999);
    TRY_FRAME(stride = 1);
    TRY_FRAME(stride = -999);
    TRY_FRAME(stride = INT32_MAX);
    TRY_FRAME(format = 99);
    TRY_FRAME(on_gpu = 1);
    TRY(rac_set_point(classifier, "turbo"));
    TRY(rac_set_point(classifier, NULL));
    TRY(rac_swap(classifier, "nowhere", NULL));
    TRY(rac_class_name(classifier, -1, &name));
    TRY(rac_class_name(classifier, 0, NULL));
    TRY(rac_class_count(classifier, NULL));
    TRY(rac_get_counters(classifier, NULL, false));
    TRY(rac_classify(0, frames, &result));
    CHECK(rac_classify_batch(classifier, frames, 0, &result));
    CHECK(rac_open(bundle, NULL, &other));
    CHECK(rac_close(other));
    TRY(rac_classify(other, frames, &result));
    TRY(rac_close(other));
}

static long resident_kb(void) {
    long pages = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    if (fscanf(file, "%*d %ld", &pages) != 1) exit(1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE) / 1024;
}

static void *open_use_close(void *unused) {
    rac_handle other;
    rac_result result;
    const char *name;
    CHECK(rac_open(bundle, &one_thread, &other));
    CHECK(rac_classify(other, frames, &result));
    CHECK(rac_class_name(other, result.label, &name));
    CHECK(rac_close(other));
    return unused;
}

/* Resident kilobytes after each tenth. Each open is on a thread of its own, which then ends. */
static void soak(size_t calls, size_t opens) {
    rac_result result;
    pthread_t worker;
    for (int tenth = 0; tenth < 10; ++tenth) {
        for (size_t i = 0; i < calls / 10; ++i) CHECK(rac_classify(classifier, frames + i % count, &result));
        for (size_t i = 0; i < opens / 10; ++i) pthread_create(&worker, NULL, open_use_close, NULL), pthread_join(worker, NULL);
        printf("%ld\n", resident_kb());
    }
}

int main(int words, char **word) {
    struct sigaction before[NSIG] = {0}, after;
    for (int number = 1; number < NSIG; ++number) sigaction(number, NULL, before + number);
    bundle = word[2];
    read_frames(word[3], atoi(word[4]));
    CHECK(rac_open(bundle, &one_thread, &classifier));
    if (!strcmp(word[1], "single")) print(one_by_one(NULL));
    if (!strcmp(word[1], "batch")) batch();
    if (!strcmp(word[1], "threads")) threads();
    if (!strcmp(word[1], "cancel")) cancel();
    if (!strcmp(word[1], "counters")) counters();
    if (!strcmp(word[1], "errors")) errors();
    if (!strcmp(word[1], "warning")) puts(rac_last_warning());
    if (!strcmp(word[1], "soak") && words == 7) soak(atol(word[5]), atol(word[6]));
    CHECK(rac_close(classifier));
    for (int number = 1; number < NSIG; ++number)
        if (!sigaction(number, NULL, &after) && after.sa_handler != before[number].sa_handler)
            return printf("signal %d has a new handler\n", number) > 0;
    while (count) free((void *)frames[--count].data);
    free(frames);
    return strcmp(setlocale(LC_ALL, NULL), "C") != 0;
}
