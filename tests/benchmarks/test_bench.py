import json

import pytest

from rac_benchmarks.bench import measure as bench
from rac_benchmarks.bench.cli import main
from rac_benchmarks.bench.energy import Sensor
from rac_benchmarks.bench.report import report_text
from rac_benchmarks.bench.trace import chrome_trace, trace
from rac_runtime import Classifier
from rac_runtime.execute.gpu.executor import SCHEDULES
from rac_runtime.format.bundle import Bundle
from tests.support import STORED, error_of, succeeds

FIGURES = '{"speed_up": 2, "ours": {}, "whole": {}, "quality": {}}'


@pytest.mark.parametrize("batch", [1, 48])
def test_the_report_holds_both_contenders_and_the_bundle_s_decisions(bundle, data, expected, tmp_path, batch):
    path = tmp_path / "out.json"
    text = succeeds(
        main, bundle, "--data", data / "test", "--batch", batch, "--threads", 1, "--json", path
    ).stdout
    report = json.loads(path.read_text())
    for speed in (report["ours"], report["whole"]):
        assert 0 < speed["p50_ms"] <= speed["p90_ms"] <= speed["p99_ms"]
        assert speed["images_per_second"] == pytest.approx(1000 * batch / speed["mean_ms"])
        assert f"{speed['mean_ms']:.3f}" in text
    assert report["speed_up"] == pytest.approx(report["whole"]["mean_ms"] / report["ours"]["mean_ms"])
    quality = report["quality"]
    assert quality["images"] == 1000
    assert quality["exit_shares"][1] == pytest.approx(100 * expected.exit.mean(), abs=0.11)
    assert quality["ours"]["no_decision"] == pytest.approx(100 * (~expected.decided).mean(), abs=0.11)
    assert quality["max_softmax"]["fnr"] == pytest.approx(quality["ours"]["fnr"], abs=0.3)
    assert quality["whole"]["accuracy"] > 60


def test_bad_input_gets_one_line(bundle, data, tmp_path):
    test = ["--data", data / "test"]
    assert "no file or folder" in error_of(main, bundle, "--data", tmp_path / "nowhere")
    assert "there are 5" in error_of(main, bundle, *test, "--limit", 5, "--batch", 8)
    assert "from 0 to 1" in error_of(main, bundle, *test, "--delta", 2)
    assert "a GPU's streams" in error_of(main, bundle, *test, "--trace", tmp_path / "trace.json")


@pytest.mark.no_gpu
@pytest.mark.parametrize(("device", "cause"), [("cuda", "no CUDA GPU"), ("jetson", "not a Jetson")])
def test_a_missing_device_keeps_the_earlier_figures(bundle, data, tmp_path, device, cause):
    (tmp_path / "out.json").write_text(FIGURES)
    assert cause in error_of(
        main, bundle, "--data", data / "test", "--device", device, "--json", tmp_path / "out.json"
    )
    assert (tmp_path / "out.json").read_text() == FIGURES


def test_the_headline_is_against_the_fastest_peer_and_accuracy_against_fp32(data, tmp_path):
    pytest.importorskip("openvino")
    stored, path = STORED / "version3" / "bundle", tmp_path / "out.json"
    text = succeeds(main, stored, "--data", data / "test", "--engine", "all", "--json", path).stdout
    report = json.loads(path.read_text())
    for side, field in (("ours", "engines"), ("whole", "peers")):
        assert {speed["engine"] for speed in report[field]} == {"onnx", "openvino"}
        assert report[side]["mean_ms"] == min(speed["mean_ms"] for speed in report[field])
    assert "Not measured on torch" in text and "Energy: " in text
    files = sorted((data / "test").rglob("*.png"))
    with Classifier(stored, whole="fp32") as original:
        right = original.classify(files).label == [original.classes.index(f.parent.name) for f in files]
    assert report["quality"]["whole"]["accuracy"] == pytest.approx(100 * right.mean(), abs=0.11)


def test_energy_is_the_sensor_s_joules_over_the_images_done(bundle, data, monkeypatch):
    watts = Sensor("a steady supply", lambda: [10.0], lambda a, b, seconds: a[0] * seconds)
    monkeypatch.setattr(bench, "find_sensor", lambda *_: watts)
    monkeypatch.setattr(bench, "_SUSTAINED_SECONDS", 0.3)
    monkeypatch.setattr(bench, "installed_cpu_engines", lambda: ["onnx"])
    report = bench.benchmark(bundle, data / "test", limit=64, batch=8, threads=1).report
    assert list(report.sustained) == ["ours", "whole"] and "Energy: a steady supply" in report_text(report)
    for side in report.sustained.values():
        assert side.millijoules_per_image * side.images_per_second >= 10_000


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_trace_holds_the_parts_that_ran_and_no_others(simulation, bundle, images, expected, schedule):
    with simulation.running():
        traces = trace(Bundle(bundle), images[:30], "simulated", schedule, {"delta": 0.6})
    assert [image.exit for image in traces] == expected.exit[:30].tolist()
    assert all(("segment3" in image.spans) == bool(image.exit) for image in traces)
    events = chrome_trace(traces)["traceEvents"]
    assert len(events) == 7 * 30 + 2 * expected.exit[:30].sum() and min(event["dur"] for event in events) > 0
    assert {event["tid"] for event in events} == {0, 1, 2}
