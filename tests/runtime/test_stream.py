import itertools
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rac_runtime import Classifier, Frame, RacError
from rac_runtime.execute.scheduler import next_stage


@pytest.fixture(scope="module")
def classifier(bundle):
    with Classifier(bundle, threads=2, max_batch=4) as opened:
        yield opened


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "rac-reader"]


@given(st.lists(st.one_of(st.none(), st.integers(0, 199)), max_size=80))
def test_decisions_keep_their_order_around_unreadable_images(classifier, images, expected, picks):
    errors, sources = [], ("nowhere.png" if pick is None else images[pick] for pick in picks)
    decisions = list(classifier.stream(sources, lambda position, _: errors.append(position), ahead=9))
    assert errors == [position for position, pick in enumerate(picks) if pick is None]
    assert [(d.position, d.label, d.decided, d.exit) for d in decisions] == [
        (position, expected.label[pick], expected.decided[pick], expected.exit[pick])
        for position, pick in enumerate(picks)
        if pick is not None
    ]


def test_large_photos_are_decoded_side_by_side_and_stay_in_order(classifier, images, tmp_path):
    paths = [tmp_path / f"{number}.bmp" for number in range(30)]
    for number, path in enumerate(paths):
        Image.fromarray(images[number]).resize((800, 800) if number % 3 else (16, 16)).save(path)
    assert [d.label for d in classifier.stream(paths)] == classifier.classify(paths).label.tolist()


def test_a_camera_may_rewrite_one_file(classifier, images, tmp_path):
    photos, path = (
        [Image.fromarray(image).resize((400, 400)) for image in images[:20]],
        tmp_path / "frame.bmp",
    )
    frames = (photo.save(path) or path for photo in photos)
    assert [d.label for d in classifier.stream(frames)] == classifier.classify(photos).label.tolist()


def test_a_camera_gets_each_answer_before_its_next_frame(classifier, images, expected):
    answered = threading.Semaphore(0)

    def camera(buffer):
        for image in images[:10]:
            buffer[:] = image
            yield buffer
            assert answered.acquire(timeout=30)

    for decision in classifier.stream(camera(images[0].copy())):
        assert decision.label == expected.label[decision.position]
        answered.release()


@pytest.mark.parametrize(("ahead", "most"), [(None, 5), (20, 41), (10**9, 129)])
def test_an_endless_source_is_read_only_a_little_ahead_and_let_go(classifier, images, ahead, most):
    taken = itertools.count()
    decisions = classifier.stream((images[0] for _ in taken), ahead=ahead)
    assert len(list(itertools.islice(decisions, 100))) == 100
    decisions.close()
    assert not readers() and next(taken) <= 100 + most


def test_errors_come_after_the_decisions_before_them(classifier, images):
    def failing():
        yield from images[:5]
        raise OSError("the camera is gone")

    for source, error in ((failing(), OSError), ([*images[:5], "nowhere.png", images[5]], RacError)):
        decisions = classifier.stream(source)
        assert [d.position for d in itertools.islice(decisions, 5)] == [0, 1, 2, 3, 4]
        with pytest.raises(error):
            next(decisions)
    for single in ("photo.png", images[0]):
        with pytest.raises(RacError, match="iterable"):
            classifier.stream(single)


def test_each_item_must_be_one_image_on_the_host(classifier, images):
    for item, format, cause in (
        (images[:2], None, "height, width, 3"),
        (images[:2], "bgr", "one image, not 2"),
        (Frame(1, 16, 16, on_gpu=True), None, "on a GPU"),
    ):
        with pytest.raises(RacError, match=cause):
            next(classifier.stream([item], format=format))


@given(st.integers(0, 1000), st.integers(1, 3), st.integers(1, 9), st.integers(0, 200), st.floats(0, 1))
def test_queues_stay_within_their_rings_and_only_last_steps_run_short(seed, depth, batch, count, going_on):
    random, waiting, running, steps = np.random.default_rng(seed), [count, 0, 0, 0], [], [[], [], [], []]
    while running or any(waiting):
        stage = next_stage(waiting, [step[0] for step in running], batch) if len(running) < depth else None
        if stage is None:
            stage, survivors = running.pop(0)
            waiting[min(stage + 1, 3)] += survivors
        else:
            steps[stage].append(min(batch, waiting[stage]))
            waiting[stage] -= steps[stage][-1]
            running.append((stage, random.binomial(steps[stage][-1], going_on) * (stage < 3)))
        for later in (1, 2, 3):
            assert waiting[later] + sum(n for s, n in running if s == later - 1) < (depth + 1) * batch
    assert sum(steps[0]) == count and all(set(sizes[:-1]) <= {batch} for sizes in steps)
