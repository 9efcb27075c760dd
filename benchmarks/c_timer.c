/* Times rac_classify on a thread that Python did not start, for c_api.py. */
#include <pthread.h>
#include <rac.h>
#include <time.h>

struct job {
    rac_handle classifier;
    rac_frame frame;
    size_t count, apart;
    double *seconds;
    rac_status status;
};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void *run(void *argument) {
    struct job *job = argument;
    rac_result result;
    for (size_t i = 0; i < job->count && job->status == RAC_OK; ++i) {
        double began = now();
        job->status = rac_classify(job->classifier, &job->frame, &result);
        job->seconds[i] = now() - began;
        job->frame.data = (const char *)job->frame.data + job->apart;
    }
    return NULL;
}

int time_calls(size_t classifier, size_t data, size_t count, size_t apart, size_t width, size_t height, size_t format, size_t seconds) {
    rac_frame frame = {.data = (void *)data, .width = width, .height = height, .format = format};
    struct job job = {classifier, frame, count, apart, (double *)seconds, RAC_OK};
    pthread_t thread;
    pthread_create(&thread, NULL, run, &job);
    pthread_join(thread, NULL);
    return job.status;
}
