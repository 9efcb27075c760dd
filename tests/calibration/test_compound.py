from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch

from rac_benchmarks.bench.cli import main as bench
from rac_calibration.cli import main
from rac_calibration.parts.gates import ArgmaxGate
from rac_calibration.run import Run
from rac_runtime import Classifier
from rac_runtime.confusion import Anchor, confusion_matrix, find_anchors
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.execute.cpu import CpuExecutor
from rac_runtime.execute.gpu.lanes import assign_lanes
from rac_runtime.execute.scheduler import Scheduler
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.verdicts import Action
from tests.support import succeeds

# ResNet-18 on CIFAR-10, as printed in Compound CNNs.
CONFUSION = np.array(
    [
        [948, 1, 14, 7, 3, 0, 2, 2, 17, 6],
        [3, 979, 0, 0, 1, 0, 1, 0, 0, 16],
        [13, 0, 931, 12, 16, 11, 13, 2, 2, 0],
        [6, 2, 12, 876, 16, 64, 15, 5, 3, 1],
        [6, 0, 14, 7, 954, 6, 5, 7, 0, 1],
        [5, 0, 12, 55, 13, 908, 0, 6, 0, 1],
        [5, 0, 12, 14, 4, 5, 959, 0, 0, 1],
        [3, 1, 8, 9, 15, 7, 0, 955, 0, 2],
        [15, 6, 2, 2, 0, 1, 1, 1, 961, 11],
        [7, 26, 2, 2, 0, 0, 0, 0, 6, 957],
    ]
)
BOY, GIRL, MAN, WOMAN = 11, 35, 46, 98


def outcomes(confusion):
    """Labels and guesses that have this matrix, and the number of classes."""
    return *np.divmod(np.repeat(np.arange(confusion.size), confusion.ravel()), 10), 10


def test_the_paper_s_confusion_matrix_gives_its_classes():
    assert (confusion_matrix(*outcomes(CONFUSION)) == CONFUSION).all()
    assert find_anchors(*outcomes(CONFUSION)) == [Anchor(3, (4, 5, 6)), Anchor(5, (3, 4))]
    assert find_anchors(*outcomes(7 * CONFUSION), most=1) == [Anchor(3, (4, 5, 6))]


def test_classes_that_are_absent_or_never_wrong_are_no_anchors():
    confusion = np.diag([0, 5, 5, 5, 5, 5, 5, 5, 5, 5])
    confusion[4, 2] = 1
    assert find_anchors(*outcomes(confusion)) == [Anchor(4, (2,))]


def route(*specialists):
    """Each specialist is (its classes, whether its filter fired, its probabilities with "other" last)."""
    gate = ArgmaxGate([classes for classes, _, _ in specialists], 10)
    fired = [torch.tensor([[0.2 if yes else -0.2]]) for _, yes, _ in specialists]
    action, label, confidence = gate(*fired, *(torch.tensor([p]).log() for *_, p in specialists))[0].tolist()
    return (label, pytest.approx(confidence, abs=1e-5)) if action == Action.ANSWER else Action(action)


def test_the_paper_s_first_example_takes_the_surer_specialist():
    boy, girl = ((BOY, GIRL), True, [0.642, 0.2, 0.158]), ((GIRL, BOY), True, [0.361, 0.32, 0.319])
    assert route(boy, girl) == (BOY, 0.642)


def test_the_paper_s_second_example_goes_to_the_trunk_because_other_wins():
    boy, girl = ((BOY, MAN), True, [0.1, 0.172, 0.728]), ((GIRL, BOY), True, [0.545, 0.3, 0.155])
    assert route(boy, girl, ((WOMAN, GIRL), True, [0.486, 0.4, 0.114])) == Action.GO_ON


def test_a_specialist_that_is_not_enabled_has_no_say():
    idle = ((BOY, MAN), False, [float("nan")] * 3)
    assert route(idle, ((GIRL, BOY), True, [0.3, 0.4, 0.3])) == (BOY, 0.4)
    assert route(idle, ((GIRL, BOY), False, [0.9, 0.05, 0.05])) == Action.GO_ON


@pytest.fixture(scope="module")
def compound(compound_folder):
    return Run.load(compound_folder)


@pytest.mark.parametrize("batch", [1, 7, 64])
def test_two_pairs_export_as_parts_and_decide_as_pytorch_does(compound, compound_bundle, images, batch):
    kinds = Counter(path.stem.rstrip("0123456789") for path in (compound_bundle / "parts").iterdir())
    assert (kinds["filter"], kinds["specialist"]) == (2, 2)
    for name, graph in compound.graphs.items():
        if name.startswith(("filter", "specialist")):
            assert [node.kind for node in graph.nodes].count("conv2d") == 2
    with Classifier(compound_bundle, max_batch=batch) as classifier:
        result = classifier.classify(images)
    assert result.same_decision(compound.decide(images)).mean() >= 0.999
    assert 0.05 < (result.exit == 0).mean() < 0.6


def test_a_specialist_runs_only_on_the_images_that_its_filter_passed(compound, compound_bundle, images):
    stored, seen = Bundle(compound_bundle), Counter()
    plan = stored.manifest.plan

    class Counting(OnnxRuntimeEngine):
        def bind(self, buffers, scratch):
            launch, rows = super().bind(buffers, scratch), buffers[self._part.outputs[0]].shape[0]
            return lambda: (seen.update({self._part.name: rows}), launch())

    with closing(CpuExecutor(stored, plan, Counting, 16, 1, True)) as executor:
        for name, threshold in plan.thresholds.items():
            executor.set_threshold(name, threshold.value)
        Scheduler(plan, executor, 16).run(images)
    values = compound.values(plan, images)
    for part in plan.stages[0].parts[2:4]:
        assert seen[part.name] == pytest.approx(int((values[part.enabled_by] > 0).sum()), abs=1)
        assert seen[part.name] == pytest.approx(len(images) * part.share, abs=2)
        assert 0 < part.share < 0.6


def test_each_pair_has_a_stream_of_its_own(compound):
    assert [slot.lane for slot in assign_lanes(compound.manifest.plan.stages[0])] == [0, 1, 0, 1, 0]


def test_the_guard_loses_no_accuracy_and_the_tables_are_printed(source, tmp_path):
    output = succeeds(
        main, *source, "--policy", "compound", "--time-budget", "37.5m", "-o", tmp_path / "run"
    ).stdout
    guarded = Run.load(tmp_path / "run").comparison
    assert guarded.ours.accuracy >= guarded.whole.accuracy
    assert guarded.ours.early > 0, "a guard that drops every pair shows nothing"
    assert all(word in output for word in ("II.", "III.", "IV.", "efficiency", "answered by specialists"))


def test_the_benchmark_gives_table_iv_its_times(compound_bundle, data):
    output = succeeds(bench, compound_bundle, "--data", data / "test", "--limit", 100).stdout
    assert np.isfinite(float(output.splitlines()[-1].split()[-1].rstrip("%")))
