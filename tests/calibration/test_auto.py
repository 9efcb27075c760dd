import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from rac_benchmarks.bench.cli import main as bench
from rac_calibration.auto import AutoPolicy
from rac_calibration.auto.candidates import like_validation
from rac_calibration.auto.pool import Pool
from rac_calibration.calibrate import calibrate, retarget
from rac_calibration.cli import main
from rac_calibration.run import Run
from rac_calibration.targets import Guarantees
from rac_export.export import export
from rac_runtime import Classifier, Preprocessing, RacError
from rac_runtime.cli import main as run_command
from rac_runtime.costs import CostProfile
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.quality import measure
from rac_training.models.weights import load_weights, read_record
from tests.models import SmallNet
from tests.support import STORED, contents, error_of, labelled_files, succeeds


@pytest.fixture(scope="module")
def auto(auto_folder):
    return Run.load(auto_folder)


def test_the_default_policy_tries_every_kind_of_part_and_saves_work(auto):
    candidates = Pool.from_files(auto.files).candidates
    descriptions = " ".join(candidate.description for candidate in candidates)
    for words in (
        "pooled",
        "most relevant",
        "all maps",
        "tells apart",
        "distilled",
        "trunk's layers at 8 px",
    ):
        assert words in descriptions
    assert auto.manifest.calibration.policy == "auto"
    assert auto.comparison.ours.ops < 0.8
    assert auto.comparison.ours.accuracy > auto.comparison.whole.accuracy - 3


def test_each_point_gives_what_calibration_measured_and_switches_at_run_time(auto, auto_bundle):
    whole = auto.manifest.whole
    trunk_labels = auto.values(whole, auto.images)["verdict"][:, 1].numpy()
    with Classifier(auto_bundle) as classifier:
        assert list(classifier.points) == ["fast", "balanced", "careful"]
        assert classifier.thresholds == classifier.points["balanced"].thresholds
        for name, reported in auto.manifest.calibration.points.items():
            classifier.set_point(name.title())
            result = classifier.classify(auto.images)
            actual = measure(result, auto.labels, trunk_labels, auto.manifest.plan.exit_ops(whole))
            for figure in ("accuracy", "no_decision", "wrong", "early"):
                assert getattr(actual, figure) == pytest.approx(getattr(reported, figure), abs=0.21)
        with pytest.raises(RacError, match="fast, balanced, careful"):
            classifier.set_point("turbo")


def test_the_safest_thresholds_give_the_whole_model_s_labels(auto_bundle, images):
    with (
        Classifier(auto_bundle, point="fast", thresholds={"delta": 1, "overrule": 1}) as ours,
        Classifier(auto_bundle, whole=True) as whole,
    ):
        assert (ours.classify(images).label == whole.classify(images).label).all()


@pytest.mark.parametrize("parts", [["front"], ["bank"]])
def test_with_nothing_certified_the_default_runs_the_trunk_alone(auto, parts, tmp_path, monkeypatch):
    monkeypatch.setattr("rac_calibration.proof.points.drop_p", lambda *_: 1.0)
    run = retarget(auto, AutoPolicy(Guarantees(max_accuracy_drop=3), parts=parts))
    assert run.comparison.ours.ops == pytest.approx(1, abs=0.001)
    export(run, tmp_path / "bundle")
    ran, bind = [], OnnxRuntimeEngine.bind

    def noting(engine, *arguments):
        launch = bind(engine, *arguments)
        return lambda: ran.append(engine._part) or launch()

    monkeypatch.setattr(OnnxRuntimeEngine, "bind", noting)
    with Classifier(tmp_path / "bundle", point="fast") as classifier:
        assert (classifier.classify(run.images).exit == 0).mean() > 0.3
        classifier.set_point("balanced")
        ran.clear()
        result, one = classifier.classify(run.images[:64]), classifier.classify(run.images[0])
    assert sum(part.macs for part in ran) == pytest.approx(2 * run.trunk.macs, rel=0.001)
    assert result.same_decision(run.decide(run.images[:64])).all()
    assert one.same_decision(run.decide(run.images[:1])).all()
    assert not result.decided.all()


def test_confidence_is_the_chance_of_being_right_at_every_exit(auto):
    result = auto.decide(auto.images)
    for rows in (result.exit == result.exit.min(), result.exit == result.exit.max()):
        chance = 1 / rows.sum() ** 0.5  # two standard errors, since few images may reach the end
        right = (result.label == auto.labels)[rows].mean()
        assert result.confidence[rows].mean() == pytest.approx(right, abs=max(0.1, chance))


def test_the_commands_take_a_point(bundle, data):
    def exits(point):
        lines = succeeds(
            run_command, STORED / "version4" / "bundle", data / "test", "--json", "--point", point
        ).stdout.splitlines()
        return sum(json.loads(line)["exit"] for line in lines)

    assert exits("careful") > exits("fast")
    assert "this bundle has none" in error_of(run_command, bundle, data / "test", "--point", "fast")


def test_a_run_reproduces_its_plan_from_its_own_profile(auto_folder, tmp_path):
    succeeds(main, "--from", auto_folder, "-o", tmp_path / "again")
    assert contents(tmp_path / "again").keys() == contents(auto_folder).keys()
    assert Run.load(tmp_path / "again").manifest == Run.load(auto_folder).manifest


def test_a_latency_limit_bounds_the_slowest_path(auto_folder, tmp_path):
    unlimited = Run.load(auto_folder).manifest.calibration.expected_worst_latency
    limit = (1 + unlimited) / 2
    succeeds(main, "--from", auto_folder, "--max-latency", f"{limit}x", "-o", tmp_path / "run")
    assert Run.load(tmp_path / "run").manifest.calibration.expected_worst_latency <= limit < unlimited
    assert "at least 1" in error_of(main, "--from", auto_folder, "--max-latency", 0.9, "-o", tmp_path / "run")


def test_a_new_search_keeps_the_earlier_guarantees_unless_told_otherwise(auto_folder, tmp_path):
    run = tmp_path / "run"
    succeeds(main, "--from", auto_folder, "--max-error", "7,5%", "--protect-class", "Bag", "-o", run)
    output = succeeds(main, "--from", run, "--abstain", 4, "-o", run).stdout
    assert "at most 3 points under the model's; at most 4% of images" in output
    assert Run.load(run).manifest.calibration.guarantees.protect == ["Bag"]


def test_frames_that_are_easier_than_the_validation_images_are_not_used(auto):
    logits = Pool.from_files(auto.files).logits["trunk"]
    validation, frames = logits[:300], logits[300:]
    easy = frames[frames.softmax(1).amax(1) > 0.8]
    assert like_validation(torch.cat([validation, frames]), 300)
    assert not like_validation(torch.cat([validation, easy]), 300)


def test_a_device_s_profile_from_the_benchmark_guides_a_new_search(auto_folder, auto_bundle, data, tmp_path):
    profile = tmp_path / "device.json"
    succeeds(
        bench, auto_bundle, "--data", data / "test", "--limit", 64, "--batch", 8, "--cost-profile", profile
    )
    succeeds(main, "--from", auto_folder, "--cost-profile", profile, "-o", tmp_path / "run")
    assert "batch 8" in CostProfile.read(tmp_path / "run" / "cost-profile.json").target


def test_banks_alone_cut_the_trunk_and_export(auto, images, tmp_path):
    run = retarget(auto, AutoPolicy(Guarantees(max_accuracy_drop=10, protect=["Bag"]), parts=["bank"]))
    assert [part.name[:4] for part in run.manifest.plan.stages[0].parts] == ["segm", "bank", "gate"]
    export(run, tmp_path / "bundle")
    again = retarget(run, AutoPolicy(Guarantees(max_accuracy_drop=3)))
    assert again.decide(images).same_decision(auto.decide(images)).all()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--abstain", 5, "--max-error", 1], "not both"),
        (["--max-accuracy-drop", -1], "from 0"),
        (["--max-accuracy-drop", "nan"], "from 0"),
        (["--abstain", "some"], "not a percentage"),
        (["--protect-class", "hat"], "names none of the model's classes"),
        (["--parts", "wings"], "no kind of part"),
        (["--policy", "rac"], "--from is not an option of the rac policy"),
        (["--theta", 2], "is not an option of the"),
        (["--time-budget", 5], "drop --time-budget"),
        (["--time-budget", "soon"], "not a time"),
        (["--cost-profile", __file__], "not a cost profile"),
    ],
)
def test_bad_targets_name_their_cause_and_keep_the_run(auto_folder, tmp_path, options, cause):
    run = shutil.copytree(auto_folder, tmp_path / "run")
    assert cause in error_of(main, "--from", run, *options, "-o", run)
    assert contents(run) == contents(auto_folder)


def test_only_an_auto_run_is_searched_again(run_folder, tmp_path):
    assert "not rac" in error_of(main, "--from", run_folder, "-o", tmp_path / "run")


class Strided(SmallNet):
    def forward(self, x):
        return super().forward(torch.nn.functional.avg_pool2d(x, (6, 7)))


def test_large_oblong_photos_with_unlabelled_images_and_no_time_still_give_a_bundle(
    weights, data, tmp_path, caplog
):
    record, model = read_record(weights), Strided()
    load_weights(model, weights)

    def photos(split, step):
        files = labelled_files(data / split, record.classes)[::step]
        return [
            (np.asarray(Image.open(path).convert("RGB").resize((112, 96))), label) for path, label in files
        ]

    training, validation = photos("train", 10), photos("test", 5)
    run = calibrate(
        model,
        training,
        validation[::2] + training[:7] + validation[:2:2],
        unlabelled=[image for image, _ in validation[1::2]],
        classes=record.classes,
        preprocessing=Preprocessing(96, 112, record.preprocessing.mean, record.preprocessing.std),
        policy=AutoPolicy(time_budget=0.001),
    )
    assert "Left out 7 validation images that are training images too" in caplog.text
    assert "Left out 1 validation images that repeat others" in caplog.text
    assert (run.comparison.images, run.manifest.calibration.unlabelled_images) == (100, 100)
    assert run.comparison.ours.accuracy == run.comparison.whole.accuracy
    export(run, tmp_path / "bundle")
