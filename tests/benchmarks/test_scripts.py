"""The scripts behind the stored results, which no type checker reads, on the small model."""

import pytest
import torch

import policies
from rac_calibration.run import Run
from reference import point_quality
from workloads import Folders, load_images


def test_a_model_that_saw_every_training_image_gets_half_of_each_test_class(data, tmp_path):
    (tmp_path / "cifar10").symlink_to(data)
    options, test, _ = Folders(tmp_path, tmp_path, tmp_path).workload("resnet56-cifar10")
    for folder in (data / "test").iterdir():
        names = sorted(path.name for path in folder.iterdir())
        for parity, half in enumerate([options[-1], test]):
            assert sorted(path.name for path in (half / folder.name).iterdir()) == names[parity::2]


def test_each_point_s_quality_on_the_validation_images_is_calibration_s(auto_folder, auto_bundle, data):
    figures = point_quality(auto_bundle, data / "test")
    for name, quality in Run.load(auto_folder).manifest.calibration.points.items():
        assert figures[name]["quality"].correct == pytest.approx(quality.correct, abs=0.3)
        assert figures[name]["quality"].ops == pytest.approx(quality.ops, abs=0.01)


def test_a_run_s_pool_is_searched_again_for_ablations_and_splits(auto_folder, data, monkeypatch):
    monkeypatch.setattr(policies, "_SPLITS", 2)
    run = Run.load(auto_folder)
    search = policies.CachedSearch(run, *map(torch.from_numpy, load_images(data / "test", run.manifest)))
    banks = search.ablations()["bank"]
    assert banks["parts"] and all(name.startswith("bank") for name in banks["parts"])
    assert banks["quality"].ops < 1
    assert search.splits(1000)["splits"] == 2
