"""One trunk on one data set: its weights, splits, runs and bundles, each made once."""

import hashlib
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np
from msgspec.structs import asdict, replace

from rac_benchmarks.bench.samples import half_of, reporting_set
from rac_benchmarks.papers.published import DELTA
from rac_benchmarks.papers.setups import Setup, Training
from rac_calibration.auto import AutoPolicy
from rac_calibration.calibrate import calibrate_inputs
from rac_calibration.compound import CompoundPolicy
from rac_calibration.policy import Policy
from rac_calibration.prepare.inputs import Inputs, read_inputs
from rac_calibration.prepare.saved_steps import resumable
from rac_calibration.rac import RacPolicy
from rac_export.export import export
from rac_runtime import RacError
from rac_runtime.errors import log
from rac_runtime.format.bundle import pack_arrays
from rac_runtime.format.storage import to_json, write_file
from rac_runtime.labelled import splits_of
from rac_runtime.pixels.images import decode
from rac_training.options import given_pixels
from rac_training.train import Recipe, train_trunk


class Subject:
    def __init__(self, setup: Setup, data: Path, models: Path, work: Path, device: str) -> None:
        self.setup, self.data, self.work = setup, data, work / setup.name
        self._models, self._device, self._images = models, device, data / setup.data
        weights = (models / setup.trunk).read_bytes() if isinstance(setup.trunk, str) else b""
        settings = replace(setup, pairs=[], stand_in=None)  # labels change no figure
        digest = hashlib.sha256(version("rac-edge").encode() + weights).hexdigest()
        origin = to_json([settings, str(self._images.resolve()), digest])
        record = self.work / "origin.json"
        if record.exists() and record.read_bytes() != origin and set(self.work.iterdir()) != {record}:
            raise RacError(
                f"{self.work} holds work on other settings, weights or data, or by another release: "
                "choose another --work"
            )
        write_file(record, origin)

    @cached_property
    def inputs(self) -> Inputs:
        setup = self.setup
        model = str(self._models / setup.model) if ".py:" in setup.model else setup.model
        # Tiny-ImageNet's test images have no labels, so its validation split reports and must not calibrate.
        training = self._images if "test" in splits_of(self._images) else self._images / "train"
        weights = (
            self._models / setup.trunk if isinstance(setup.trunk, str) else self.work / "trunk.safetensors"
        )
        if isinstance(setup.trunk, Training) and not weights.exists():
            recipe = Recipe(model, given_pixels(setup.pixels), **asdict(setup.trunk))
            train_trunk(training, weights, recipe, self._device)
        val = self._half(0) if setup.saw_every_training_image else None
        return read_inputs(model=model, weights=weights, data=training, val=val, **setup.pixels)

    @property
    def test(self) -> Path:
        return self._half(1) if self.setup.saw_every_training_image else self._images

    def run(self, policy: str) -> Path:
        path = self.work / f"{policy}-run"
        if not path.exists():
            log.info("%s: calibrating %s", self.setup.name, policy)
            policies = self._trained_together(policy)
            with resumable(self.work / f"{next(iter(policies))}.resume") as workspace:
                for name, each in policies.items():
                    calibrate_inputs(self.inputs, each, workspace, self._device).save(
                        self.work / f"{name}-run"
                    )
        return path

    def bundle(self, policy: str) -> Path:
        path = self.work / f"{policy}-bundle"
        if not path.exists():
            export(self.run(policy), path)
        return path

    def _trained_together(self, policy: str) -> dict[str, Policy]:
        if policy == "auto":
            return {policy: AutoPolicy()}
        if policy == "rac":
            return {policy: RacPolicy(*self.setup.banks, DELTA)}
        return {"compound": CompoundPolicy(unguarded=True), "guarded": CompoundPolicy()}

    def _half(self, parity: int) -> Path:
        """As arrays, since a standard data set's images are not files."""
        path = self.work / f"{('even', 'odd')[parity]}.npz"
        if not path.exists():
            labelled = reporting_set(self._images)
            sources, labels = zip(*half_of(labelled, parity), strict=True)
            images = [np.asarray(decode(image)) if isinstance(image, Path) else image for image in sources]
            write_file(
                path, pack_arrays(images=images, labels=labels, classes=labelled.classes, prepared=False)
            )
        return path
