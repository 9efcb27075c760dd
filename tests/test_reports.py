"""The pages that rac-calibrate and rac-bench write."""

import json
import shutil

import pytest
from bs4 import BeautifulSoup

from rac_benchmarks.bench import measure as bench
from rac_benchmarks.bench.cli import main
from rac_calibration.cli import main as calibrate
from rac_calibration.run import Run
from tests.support import STORED, cells, rewrite, succeeds


def read(path):
    return BeautifulSoup(path.read_bytes(), "html.parser")


@pytest.mark.parametrize("folder", ["run_folder", "auto_folder", "compound_folder"])
def test_calibration_s_page_shows_its_own_figures(folder, request, work):
    folder = request.getfixturevalue(folder)
    run, page = Run.load(folder), read(folder / "report.html")
    assert page.select(".tiles b")[1].text == f"{run.comparison.ours.accuracy:.2f}%"
    assert {row[0] for row in cells(page, "#trade-off")} == set(run.manifest.plan.points or ["default"])
    assert [part.b.text for part in page.select(".part")] == [part.name for part in run.manifest.plan.parts]
    assert bool(page.select(".relevance img")) == (run.manifest.calibration.policy != "compound")
    assert str(work) not in str(page)


def test_a_sample_carries_its_own_file_s_name(auto_folder, data):
    from rac_runtime.report.page.pictures import thumbnail

    pixels = Run.load(auto_folder).manifest.preprocessing
    figures = read(auto_folder / "report.html").select("figure")
    for figure in figures:
        true_class, _, file = (name.text for name in figure.select("bdi"))
        assert figure.img["src"] == thumbnail(pixels.prepare(data / "test" / true_class / file))
    assert len(figures) >= 30


def test_a_run_outlives_its_page_and_a_new_search_gets_a_new_one(auto_folder, tmp_path):
    run = shutil.copytree(auto_folder, tmp_path / "run")
    (run / "report.html").rename(tmp_path / "sent.html")
    assert "report.html" not in Run.load(run).files
    (run / "report.html").write_text("changed")
    succeeds(calibrate, "--from", run, "--abstain", 0, "-o", run)
    page = read(tmp_path / "run" / "report.html")
    assert page.select(".tiles b")[2].text == "0.00%" and page.select(".relevance img")


def test_rac_bench_s_page_times_each_point(auto_bundle, data, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "installed_cpu_engines", lambda: ["onnx"])
    # The front beats this weak trunk, so calibration's three points are the same.
    bundle = shutil.copytree(auto_bundle, tmp_path / "bundle")
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["plan"]["points"]["careful"]["thresholds"]["delta"] = 0.95
    rewrite(bundle, "manifest.json", json.dumps(manifest).encode())
    files = ["--report", tmp_path / "page.html", "--json", tmp_path / "out.json"]
    succeeds(main, bundle, "--data", data / "test", "--limit", 300, "--point", "careful", *files)
    page, report = read(tmp_path / "page.html"), json.loads((tmp_path / "out.json").read_text())
    points = {name: rest for name, *rest in cells(page, "#trade-off")}
    assert points.keys() == {"fast", "balanced", "careful"} and points["fast"] != points["careful"]
    assert points["careful"][:2] == [
        f"{report['speed_up']:.2f}x",
        f"{report['quality']['ours']['accuracy']:.2f}%",
    ]
    assert cells(page, "#latency")[0][4] == f"{report['ours']['p99_ms']:.3f}"
    assert page.select(".relevance img")


def test_the_oldest_bundle_gets_a_page_too(data, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "installed_cpu_engines", lambda: ["onnx"])
    stored, path = STORED / "version1" / "bundle", tmp_path / "page.html"
    succeeds(main, stored, "--data", data / "test", "--limit", 20, "--delta", 0.99, "--report", path)
    assert {row[0] for row in cells(read(path), "#trade-off")} == {"default", "delta 0.3", "delta 0.99"}
    assert "no relevance matrix" in read(path).select_one("#relevance").text
