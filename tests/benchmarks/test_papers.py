import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.io import savemat

from rac_benchmarks.bench import measure as bench
from rac_benchmarks.papers import measures, published, subject
from rac_benchmarks.papers.cli import main
from rac_benchmarks.papers.setups import as_published, read_setups
from rac_benchmarks.papers.tables import TABLES, markdown
from rac_benchmarks.stress import attack
from rac_calibration.graph.trunk import capture_trunk
from rac_runtime import Preprocessing
from rac_training.models.building import build_model
from tests.models import random_images
from tests.support import error_of, succeeds

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


def write_cifar10(data, folder):
    """The demo's images in CIFAR-10's binary layout."""
    pixels, random = Preprocessing(32, 32, (0.5,), (0.5,)), np.random.default_rng(0)
    names = sorted(path.name for path in (data / "test").iterdir())
    folder.mkdir(parents=True)
    (folder / "batches.meta.txt").write_text("\n".join(names))
    for split, count, files in (
        ("train", 50, [f"data_batch_{n + 1}" for n in range(5)]),
        ("test", 12, ["test_batch"]),
    ):
        rows = [
            np.append(label, pixels.prepare(path).transpose(2, 0, 1)).astype(np.uint8)
            for label, name in enumerate(names)
            for path in sorted((data / split / name).iterdir())[:count]
        ]
        for file, part in zip(files, np.array_split(random.permutation(rows), len(files)), strict=True):
            part.tofile(folder / f"{file}.bin")


def test_every_table_from_a_standard_layout_and_again_with_no_work(data, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "installed_cpu_engines", lambda: ["onnx"])
    monkeypatch.setattr(attack, "_MAX_STEPS", 12)
    monkeypatch.setattr(measures, "_SWEPT_LAYERS", [5, 6])
    write_cifar10(data, tmp_path / "data/cifar10")
    (tmp_path / "data/svhn").mkdir()
    savemat(tmp_path / "data/svhn/test_32x32.mat", {"X": np.full((32, 32, 3, 7), 90, np.uint8)})
    trunk = {"name": "small", "pairs": ["cifar10/vgg16"], "data": "cifar10", "model": "tests.models:SmallNet"}
    trunk |= {"size": 16, "trunk": {"epochs": 5, "batch": 32}, "stand_in": "tiny", "layers": [3, 5], "k": 8}
    (tmp_path / "trunks.json").write_text(json.dumps([trunk | {"saw_every_training_image": True}]))
    line = ["--data", tmp_path / "data", "--work", tmp_path / "work", "--trunks", tmp_path / "trunks.json"]

    text = succeeds(main, "all", *line, "--json", tmp_path / "out.json").stdout
    found = json.loads((tmp_path / "out.json").read_text())["cifar10/vgg16"]
    assert all(table.title in text for table in TABLES.values())
    assert "| stand-in: tiny | `rac` |" in text and "|  | not run |" in text and "| paper | 86.43 |" in text
    assert found["quality-rac"]["images"] == 60 and found["quality-rac"]["whole"]["accuracy"] > 40
    assert list(found["robustness-auto"]["foreign"]) == ["svhn"]
    swept = next(setting for setting in found["sweeps-rac"]["k"] if setting["k"] == 8)
    assert swept["quality"]["early"] == pytest.approx(found["quality-rac"]["ours"]["early"], abs=10)

    monkeypatch.setattr(subject, "read_inputs", None)
    shutil.rmtree(tmp_path / "work/small/rac-bundle")
    assert succeeds(main, "rac2", *line).stdout in text
    (tmp_path / "trunks.json").write_text(json.dumps([trunk]))
    assert "other settings" in error_of(main, "rac2", *line)


@pytest.mark.parametrize(
    "setup", [s for s in as_published(1) if s.pairs[0] in published.RAC_TRUNKS], ids=lambda s: s.name
)
def test_the_papers_layers_exist_in_the_built_in_trunks(setup):
    pixels = Preprocessing(setup.size, setup.size, (0.5,) * 3, (0.25,) * 3)
    images = random_images(2, preprocessing=pixels)
    trunk = capture_trunk(build_model(setup.model, 10, 2).eval(), pixels, 10, images)
    assert all(0.6 < trunk.layers[layer].cost < 0.98 for layer in setup.banks[0])


@pytest.mark.parametrize("paper", ["rac", "compound"])
def test_the_published_page_shows_the_stored_figures(paper):
    results = json.loads((BENCHMARKS / "results" / f"{paper}.json").read_text())
    page = (BENCHMARKS.parent / "docs/papers.md").read_text("utf-8")
    assert all(
        markdown(table.rows(results)) in page for name, table in TABLES.items() if name.startswith(paper)
    )
    assert results.keys() <= {
        pair for setup in read_setups(BENCHMARKS / "trunks.json") for pair in setup.pairs
    }


def test_bad_input_gets_one_line(tmp_path):
    line, trunks = ["rac1", "--data", tmp_path, "--work", tmp_path / "work"], tmp_path / "trunks.json"
    assert "both a trunk and its data" in error_of(main, *line)
    setup = {
        "name": "a",
        "pairs": ["svhn/vgg16"],
        "data": "svhn",
        "model": "vgg16",
        "size": 32,
        "trunk": "a.pt",
    }
    for content, cause in (
        ([setup], "none of the papers' rows"),
        ([setup | {"name": "../a"}], "not a list of"),
    ):
        trunks.write_text(json.dumps(content))
        assert cause in error_of(main, *line, "--trunks", trunks)
    assert not (tmp_path / "work").exists()
