"""Counters, swapping bundles and releasing them."""

import gc
import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rac_runtime import Classifier, RacError, Result
from rac_runtime.engines.onnxruntime import OnnxRuntimeEngine
from rac_runtime.format.bundle import Bundle
from tests.support import STORED, rewrite

AUTO, RECHECKED = STORED / "version4" / "bundle", STORED / "version3" / "bundle"


def test_counters_count_every_way_in_and_reset(bundle, images):
    with Classifier(bundle) as classifier:
        results = [classifier.classify(images[:300]), classifier.classify(list(images[300:400]))]
        results += map(classifier.classify, images[400:500])
        decisions = list(classifier.stream(images[500:]))
        counters = classifier.counters(reset=True)
        assert classifier.counters().images == classifier.counters().calls == 0
    exits = np.concatenate([Result.join(results).exit, [decision.exit for decision in decisions]])
    assert (counters.images, counters.exits) == (1000, tuple(np.bincount(exits)))
    assert counters.no_decisions == (~Result.join(results).decided).sum() + sum(
        not d.decided for d in decisions
    )
    assert counters.calls > 102
    assert 0 < counters.p50_ms <= counters.p99_ms <= counters.max_ms


def test_a_drifting_camera_shows_beside_the_calibrated_shares(images):
    with Classifier(AUTO, point="fast") as classifier:
        classifier.classify(images)
        steady = classifier.counters(reset=True)
        classifier.classify(images // 8)
        dark = classifier.counters()
    assert dark.calibrated == steady.calibrated
    assert steady.shares.exits == pytest.approx(steady.calibrated.exits, abs=0.1)
    assert steady.shares.no_decision == pytest.approx(steady.calibrated.no_decision, abs=0.05)
    assert dark.shares.no_decision > dark.calibrated.no_decision + 0.2


def test_calibrated_shares_follow_the_points_in_use(images):
    shares = Bundle(AUTO).manifest.calibration.exit_shares
    with Classifier(AUTO) as classifier:
        for point, count in (("fast", 30), ("careful", 10)):
            classifier.set_point(point)
            classifier.classify(images[:count])
        mixed = (3 * np.array(shares["fast"]) + shares["careful"]) / 400
        assert classifier.counters().calibrated.exits == pytest.approx(tuple(mixed))
        classifier.set_threshold("delta", 0.123)
        classifier.classify(images[0])
        assert classifier.counters().calibrated is None


@pytest.fixture
def engines(monkeypatch):
    """Those that are loaded. With the collector off, only counting references can free one."""
    alive, load = weakref.WeakSet(), OnnxRuntimeEngine.__init__
    monkeypatch.setattr(
        OnnxRuntimeEngine, "__init__", lambda *given: load(*given) or alive.add(given[0]._session)
    )
    gc.disable()
    yield alive
    gc.enable()


def test_engines_are_released_by_a_swap_a_close_or_the_last_reference(engines, images):
    classifier = Classifier(AUTO)
    classifier.classify(images[:9])
    first = len(engines)
    classifier.swap(AUTO)
    assert len(engines) == first > 0
    classifier.close()
    assert not engines
    with pytest.raises(RacError, match="closed"):
        classifier.swap(AUTO)
    Classifier(AUTO).classify(images[:9])
    assert not engines


def test_no_frame_is_lost_while_bundles_are_swapped(bundle, images):
    def alone(path):
        with Classifier(path, threads=1) as classifier:
            return classifier.classify(images).confidence

    with Classifier(bundle, threads=1) as classifier, ThreadPoolExecutor(4) as pool:
        streamed = pool.submit(lambda: [decision.confidence for decision in classifier.stream(iter(images))])
        called = [
            pool.submit(lambda: [classifier.classify(x).confidence[0] for x in images]) for _ in range(3)
        ]
        for path in (AUTO, bundle, AUTO):
            classifier.swap(path)
        seen = np.array([work.result() for work in (streamed, *called)])
        assert classifier.counters().images == seen.size == 4000
        np.testing.assert_array_equal(classifier.classify(images).confidence, alone(AUTO))
    assert (np.isclose(seen, alone(bundle), atol=1e-4) | np.isclose(seen, alone(AUTO), atol=1e-4)).all()


def changed(folder, **changes):
    manifest = json.loads((shutil.copytree(AUTO, folder) / "manifest.json").read_text())
    rewrite(folder, "manifest.json", json.dumps(manifest | changes).encode())
    return folder


def test_frames_resized_for_the_old_bundle_finish_on_it(images, tmp_path):
    large = images[:50].repeat(3, 1).repeat(3, 2)
    zoomed = changed(
        tmp_path / "zoomed", preprocessing={"height": 16, "width": 16, "mean": [0], "std": [1], "crop": 0.5}
    )
    with Classifier(AUTO) as classifier:
        before = classifier.classify(large).confidence

        def camera():
            yield from large[:20]
            classifier.swap(zoomed)
            yield from large[20:]

        seen = [decision.confidence for decision in classifier.stream(camera(), ahead=64)]
        np.testing.assert_allclose(
            seen, [*before[:20], *classifier.classify(large[20:]).confidence], atol=1e-4
        )


def test_a_swap_keeps_the_point_and_a_failed_one_the_bundle(bundle, images, tmp_path):
    with Classifier(AUTO) as classifier:
        classifier.set_point("careful")
        before, renamed = (
            classifier.classify(images),
            changed(tmp_path / "renamed", classes=classifier.classes[::-1]),
        )
        for path, cause in (
            (tmp_path, "no index.json"),
            (bundle, "no operating point"),
            (renamed, "other classes"),
        ):
            with pytest.raises(RacError, match=cause):
                classifier.swap(path)
        np.testing.assert_array_equal(classifier.classify(images), before)
        classifier.swap(RECHECKED)
        assert (classifier.precision, classifier.thresholds) == (
            "int8",
            classifier.points["careful"].thresholds,
        )


def test_closing_under_other_threads_gives_them_an_error_and_no_crash(images):
    def until_closed():
        with pytest.raises(RacError, match="closed"):
            while True:
                classifier.classify(images[:9])

    with ThreadPoolExecutor(4) as pool, Classifier(AUTO) as classifier:
        workers = [pool.submit(until_closed) for _ in range(4)]
        while classifier.counters().calls < 20 and not any(worker.done() for worker in workers):
            pass
    assert [worker.result() for worker in workers] == [None] * 4


def test_a_point_that_is_set_while_a_swap_loads_is_kept(monkeypatch):
    with Classifier(AUTO, point="fast") as classifier:
        monkeypatch.setattr(
            "rac_runtime.execute.session.Session.warm_up", lambda _: classifier.set_point("careful")
        )
        classifier.swap(AUTO)
        assert classifier.thresholds == classifier.points["careful"].thresholds


LEAVES_A_THREAD_RUNNING = """
import contextlib, sys, threading, numpy
from rac_runtime import Classifier, RacError
classifier = Classifier(sys.argv[1])
def work():
    with contextlib.suppress(RacError):
        while True:
            classifier.classify(numpy.zeros((64, 16, 16, 3), numpy.uint8))
threading.Thread(target=work, daemon=True).start()
while not classifier.counters().calls:
    pass
"""


def test_a_program_may_end_while_a_daemon_thread_classifies():
    result = subprocess.run([sys.executable, "-c", LEAVES_A_THREAD_RUNNING, AUTO], capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
