/* Classifies binary PPM files of any size.
 *
 *   cc classify.c $(pkg-config --cflags --libs rac) -o classify
 *   ./classify BUNDLE PHOTO.ppm...
 */
#include <rac.h>
#include <stdio.h>
#include <stdlib.h>

static void check(rac_status status) {
    if (status != RAC_OK) {
        fprintf(stderr, "Error: %s\n", rac_last_error());
        exit(1);
    }
}

/* Your camera would fill in the frame. */
static rac_frame read_ppm(const char *path) {
    rac_frame frame = {.format = RAC_RGB};
    FILE *file = fopen(path, "rb");
    if (file && fscanf(file, "P6 %5d %5d 255", &frame.width, &frame.height) == 2 && fgetc(file) != EOF) {
        size_t size = 3 * (size_t)abs(frame.width) * (size_t)abs(frame.height);
        void *pixels = malloc(size);
        if (pixels && (frame.size = fread(pixels, 1, size, file))) frame.data = pixels;
    }
    if (!frame.data) {
        fprintf(stderr, "Error: cannot read %s as a PPM file\n", path);
        exit(1);
    }
    fclose(file);
    return frame;
}

int main(int count, char **words) {
    if (count < 3) {
        fprintf(stderr, "Usage: %s BUNDLE PHOTO.ppm...\n", words[0]);
        return 2;
    }
    rac_handle classifier;
    check(rac_open(words[1], &(rac_options){.threads = 1}, &classifier));
    for (int i = 2; i < count; ++i) {
        rac_frame frame = read_ppm(words[i]);
        rac_result result;
        const char *name = "no decision";
        check(rac_classify(classifier, &frame, &result));
        if (result.decided) check(rac_class_name(classifier, result.label, &name));
        printf("%s\t%s\t%.4f\n", words[i], name, result.confidence);
        free((void *)frame.data);
    }
    check(rac_close(classifier));
    return 0;
}
