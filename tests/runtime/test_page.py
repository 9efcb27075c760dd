from dataclasses import replace

import msgspec
import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st

from rac_runtime import Result
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.plan import TensorSpec
from rac_runtime.quality import compare
from rac_runtime.report.page import Findings, Latencies, TradeOff, render
from tests.support import STORED, cells

HOSTILE = '"><script>alert(1)</script><img src=x onerror=alert(2)>{{ 7 * 7 }}&amp;'


def findings(classes, count=200, accuracy=0.7, answered=0.8, seed=0):
    """Random decisions by a stored plan of two stages."""
    manifest, random = Bundle(STORED / "version1" / "bundle").manifest, np.random.default_rng(seed)
    tensors = manifest.plan.tensors | {"logits": TensorSpec((len(classes),))}
    plan = msgspec.structs.replace(manifest.plan, tensors=tensors)
    manifest = msgspec.structs.replace(manifest, classes=tuple(classes), plan=plan)
    labels = random.integers(len(classes), size=count)

    def result(answered, stages):
        guesses = np.where(random.random(count) < accuracy, labels, (labels + 1) % len(classes))
        decided, confidence = random.random(count) < answered, random.random(count, np.float32)
        return Result(guesses, decided, confidence, random.integers(stages, size=count))

    ours, whole = result(answered, 2), result(1, 1)
    comparison = compare(ours, whole, labels, plan.exit_ops(manifest.whole), 0)
    return Findings(
        manifest=manifest,
        setting="",
        timed=True,
        thresholds=plan.defaults,
        ours=ours,
        whole=whole,
        labels=labels,
        comparison=comparison,
        shown=TradeOff("default", 2.0, comparison.ours),
        others=[],
        curve=[],
        latencies=Latencies(random.random(count), np.ones(count), "ms"),
        evidence={"relevance_4": random.normal(size=(len(classes), 16))},
        picture=lambda row: (np.full((8, 8, 3), row % 256, np.uint8), f"{row}.png"),
    )


def parsed(found):
    return BeautifulSoup(render(found), "html.parser")


def test_users_text_stays_text_and_the_page_loads_nothing():
    found = findings([HOSTILE, "猫", "a\udcffb"])
    picture = np.zeros((8, 8, 3), np.uint8), HOSTILE
    page = parsed(replace(found, picture=lambda row: picture, setting=HOSTILE, notes=[HOSTILE]))
    assert not page.select("script, link, iframe, a, [onerror]")
    assert all(image["src"].startswith("data:image/png;base64,") for image in page.select("[src]"))
    assert {row[0] for row in cells(page, "#classes")} == {HOSTILE, "猫", "a\\udcffb"}
    assert page.select_one("figure bdi.about").text == page.pre.text == HOSTILE


def test_the_tables_and_samples_match_the_decisions():
    found = findings(["a", "b", "c"])
    page, ours, labels = parsed(found), found.ours, found.labels
    for name, images, _, after, _, _, declined in cells(page, "#classes"):
        own = labels == "abc".index(name)
        assert int(images) == own.sum()
        assert after == f"{100 * (ours.label == labels)[own].mean():.1f}%"
        assert declined == f"{100 * (~ours.decided)[own].mean():.1f}%"
    for label, (_, *counts) in enumerate(cells(page, "#confusion")):
        assert [int(c or 0) for c in counts] == np.bincount(
            found.whole.label[labels == label], None, 3
        ).tolist()
    assert len(page.select("tr.anchor")) == len(page.select("td.supporting")) == 1
    assert f"{100 * ours.exit.mean():.1f}%" in page.select(".arrow")[1].text
    first, last, declined, errors = (
        [int(file.text.removesuffix(".png")) for file in gallery.select("bdi.about")]
        for gallery in page.select(".gallery")
    )
    assert set(ours.exit[first]) == {0} and set(ours.exit[last]) == {1} and not ours.decided[declined].any()
    assert ours.confidence[errors[0]] == ours.confidence[ours.decided & (ours.label != labels)].max()


def test_many_classes_make_a_page_of_modest_size():
    content = render(findings([f"class {n}" for n in range(10_000)], count=20_000))
    assert len(content) < 3_000_000 and b"24 of 10000 classes" in content


@settings(max_examples=25)
@given(st.sampled_from([2, 30]), st.sampled_from([1, 2, 40]), *[st.sampled_from([0, 0.5, 1])] * 2)
def test_any_outcome_can_be_drawn(classes, count, accuracy, answered):
    page = parsed(findings(list(map(str, range(classes))), count, accuracy, answered))
    for line in page.select("polyline"):
        vertices = np.array([pair.split(",") for pair in line["points"].split()], float)
        assert ((vertices >= 0) & (vertices <= (440, 260))).all()
    assert len(page.select("svg")) == 3 and "nan" not in page.body.text.split()


@pytest.mark.parametrize("first", [150, 200])
def test_images_that_are_not_at_hand_are_not_shown(first):
    page = parsed(replace(findings(["a", "b"]), first_picture=first))
    rows = [int(file.text.removesuffix(".png")) for file in page.select("bdi.about")]
    assert min(rows, default=first) >= first and bool(rows) == (first < 200)
