"""A bundle is verified on made-up images, and holds none of its user's."""

import numpy as np
import pytest
import torch

from rac_calibration.run import Run
from rac_export.checks.made_up import made_up_images
from rac_export.checks.reference import Reference
from rac_export.checks.verifier import verify
from rac_export.cli import main as export
from rac_runtime import RacError
from rac_runtime.execute.scheduler import Scheduler
from rac_runtime.format.bundle import Bundle
from tests.support import STORED, succeeds


def closest(images, photos):
    """The least mean difference, in levels, between one of the images and one of the photos."""
    return min(np.abs(photos - image.astype(float)).mean((1, 2, 3)).min() for image in images)


def images_in(bundle):
    arrays = (array for path in bundle.glob("*.npz") for array in np.load(path).values())
    return np.concatenate([array for array in arrays if array.ndim == 4])


@pytest.mark.parametrize("name", ["bundle", "auto_bundle", "compound_bundle"])
def test_made_up_images_leave_at_every_stage(name, request, images, run):
    path = request.getfixturevalue(name)
    assert closest(images_in(path), np.concatenate([images, run.images])) > 5
    stored = Bundle(path)
    exits = {stage for _, result in Reference.read(stored).cases for stage in result.exit}
    assert exits == set(range(len(stored.manifest.plan.stages)))


@pytest.mark.parametrize("version", ["version1", "version3"])
def test_a_bundle_from_an_older_bundle_sheds_its_photos(version, data, tmp_path):
    old = STORED / version / "bundle"
    succeeds(export, old, "--val", data / "test", "-o", tmp_path / "new")
    assert closest(images_in(old), Run.load(STORED / version / "run").images) == 0
    assert closest(images_in(tmp_path / "new"), images_in(old)) > 5


def test_a_scheduler_that_loses_an_exit_is_caught(auto_bundle, monkeypatch):
    run = Scheduler.run
    monkeypatch.setattr(Scheduler, "run", lambda *given: (r := run(*given))._replace(exit=r.exit.clip(1)))
    with pytest.raises(RacError, match="disagrees with the reference"):
        verify(Bundle(auto_bundle), "onnx", on_gpu=False)


def test_made_up_images_stir_each_layer_about_as_photos_do(run):
    trunk = run.trunk
    layers = trunk.tapped(list(trunk.layers.values()), logits=True)
    real, made_up = (
        torch.stack([maps.square().mean().sqrt() for maps in layers(torch.tensor(images))])
        for images in (run.images[:64], made_up_images(run.images[:16], 48))
    )
    assert 0.5 < (made_up / real).min() <= (made_up / real).max() < 1.5
