// A thread for each camera, all on one classifier. Here a camera is a file of raw BGR frames, as from
// `ffmpeg -i video.mp4 -f rawvideo -pix_fmt bgr24 camera.bgr`.
//
//   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
//   build/cameras BUNDLE WIDTH HEIGHT CAMERA.bgr...
#include <rac.h>

#include <fstream>
#include <future>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

static void check(rac_status status) {
    if (status != RAC_OK) throw std::runtime_error(rac_last_error());
}

class Classifier {
public:
    explicit Classifier(const char *bundle) { check(rac_open(bundle, nullptr, &handle_)); }
    Classifier(const Classifier &) = delete;
    Classifier &operator=(const Classifier &) = delete;
    ~Classifier() { rac_close(handle_); }

    std::string answer(const rac_frame &frame) const {
        rac_result result;
        const char *name = "no decision";
        check(rac_classify(handle_, &frame, &result));
        if (result.decided) check(rac_class_name(handle_, result.label, &name));
        return name;
    }

    rac_counters counters() const {
        rac_counters counters;
        check(rac_get_counters(handle_, &counters, false));
        return counters;
    }

private:
    rac_handle handle_ = 0;
};

static std::vector<std::string> watch(const Classifier &classifier, const char *camera, int width, int height) {
    std::ifstream file(camera, std::ios::binary);
    if (!file) throw std::runtime_error(std::string("cannot open ") + camera);
    std::vector<char> pixels(size_t{3} * width * height);
    rac_frame frame{};
    frame.data = pixels.data();
    frame.size = pixels.size();
    frame.width = width;
    frame.height = height;
    frame.format = RAC_BGR;
    std::vector<std::string> answers;
    while (file.read(pixels.data(), pixels.size())) answers.push_back(classifier.answer(frame));
    return answers;
}

int main(int count, char **words) try {
    if (count < 5) throw std::runtime_error("give BUNDLE WIDTH HEIGHT CAMERA.bgr...");
    const Classifier classifier(words[1]);
    const int width = std::stoi(words[2]), height = std::stoi(words[3]);
    std::vector<std::future<std::vector<std::string>>> cameras;
    for (int i = 4; i < count; ++i)
        cameras.push_back(std::async(std::launch::async, watch, std::cref(classifier), words[i], width, height));
    for (size_t camera = 0; camera < cameras.size(); ++camera)
        for (const std::string &answer : cameras[camera].get()) std::cout << camera << '\t' << answer << '\n';

    const rac_counters counters = classifier.counters();
    std::cerr << counters.images << " frames, " << counters.no_decisions << " with no decision, where calibration expects "
              << counters.calibrated_no_decision * counters.images << "; p99 " << counters.p99_ms << " ms\n";
} catch (const std::exception &error) {
    std::cerr << "Error: " << error.what() << '\n';
    return 1;
}
