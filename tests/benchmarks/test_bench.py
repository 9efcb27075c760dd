import json

import pytest

from rac_benchmarks.cli import main
from tests.support import error_of, succeeds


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
    assert "no folder" in error_of(main, bundle, "--data", tmp_path / "nowhere")
    assert "there are 5" in error_of(main, bundle, *test, "--limit", 5, "--batch", 8)
    assert "from 0 to 1" in error_of(main, bundle, *test, "--delta", 2)


@pytest.mark.no_gpu
@pytest.mark.parametrize(("device", "cause"), [("cuda", "no CUDA GPU"), ("jetson", "not a Jetson")])
def test_a_missing_device_keeps_the_earlier_figures(bundle, data, tmp_path, device, cause):
    (tmp_path / "out.json").write_text("earlier")
    assert cause in error_of(
        main, bundle, "--data", data / "test", "--device", device, "--json", tmp_path / "out.json"
    )
    assert (tmp_path / "out.json").read_text() == "earlier"
