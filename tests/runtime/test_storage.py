import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rac_benchmarks.bench.machine import installed_cpu_engines
from rac_runtime import Classifier, RacError
from rac_runtime.commands.base import command
from rac_runtime.format import storage
from rac_runtime.format.bundle import Bundle
from rac_runtime.format.storage import FORMAT_VERSION, StoredFolder, writing_folder
from tests.support import STORED, contents, invoke, rewrite


def write(path, text, kind="bundle"):
    with writing_folder(path, kind) as draft:
        draft.write("parts/a", text)


def test_our_folder_is_replaced_and_nothing_is_left_beside_it(tmp_path):
    write(tmp_path / "out", b"old")
    write(tmp_path / "out", b"new")
    assert StoredFolder(tmp_path / "out", "bundle").read("parts/a") == b"new"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_failure_while_writing_keeps_the_old_folder(tmp_path):
    write(tmp_path / "out", b"old")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="full"), writing_folder(tmp_path / "out", "bundle") as draft:
        draft.write("parts/a", b"new")
        raise OSError("disk full")
    assert contents(tmp_path) == before


def test_an_interrupt_between_the_renames_puts_the_old_folder_back(tmp_path, monkeypatch):
    write(tmp_path / "out", b"old")
    before, rename = contents(tmp_path), Path.rename

    def interrupted(source, target):
        if source.parent != tmp_path:
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(storage, "_exchanged", lambda *_: False)  # as on a file system that cannot swap
    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write(tmp_path / "out", b"new")
    assert contents(tmp_path) == before


def test_folders_with_anything_else_in_them_are_never_replaced(tmp_path):
    write(tmp_path / "run", b"old", "run")
    write(tmp_path / "added", b"old")
    (tmp_path / "photos").mkdir()
    for path in ("added/parts/notes.txt", "photos/index.json", "file"):
        (tmp_path / path).write_text("{}")
    before = contents(tmp_path)
    for name in ("run", "added", "photos", "file"):
        with pytest.raises(RacError, match="choose another output"):
            write(tmp_path / name, b"new")
    assert contents(tmp_path) == before


def test_the_current_folder_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RacError, match="cannot be replaced"):
        write(Path(), b"new")


def test_a_terminated_command_leaves_no_draft(tmp_path):
    @command
    def terminated():
        with writing_folder(tmp_path / "out", "run") as draft:
            draft.write("a", b"half")
            signal.raise_signal(signal.SIGTERM)

    assert invoke(terminated).exit_code == 143
    assert not list(tmp_path.iterdir())


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index)
    (folder / "index.json").write_text(json.dumps(index))


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    rewrite(folder, "manifest.json", json.dumps(manifest).encode())


def link_outside(path):
    path.symlink_to(path.rename(path.parent.parent / "elsewhere"))


# An ONNX model whose one initializer has external_data with the location "weights".
EXTERNAL = b"\x3a\x19\x2a\x17\x6a\x13\n\x08location\x12\x07weights\x70\x01"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda b: (b / "index.json").unlink(), "no index.json"),
        (lambda b: (b / "index.json").write_text("{"), "index.json is damaged"),
        (lambda b: (b / "parts/whole.onnx").unlink(), "whole.onnx is missing"),
        (
            lambda b: (b / "parts/gate1_stage.cpu.onnx").write_bytes(b""),
            "cpu.onnx does not match its checksum",
        ),
        (lambda b: (b / "manifest.json").write_text("{}"), "manifest.json does not match its checksum"),
        (lambda b: edit_index(b, lambda i: i.update(version=FORMAT_VERSION + 1)), "upgrade rac-edge"),
        (lambda b: edit_index(b, lambda i: i["sha256"].update({"../x": ""})), "points outside"),
        (lambda b: os.truncate(b / "parts/whole.onnx", 900), "whole.onnx does not match its checksum"),
        (lambda b: link_outside(b / "parts"), "is a link that points outside"),
        (
            lambda b: rewrite(b, "parts/gate0_stage.cpu.onnx", EXTERNAL),
            "points outside the folder, for its weights",
        ),
        (lambda b: edit_manifest(b, lambda m: m["classes"].pop()), "scores for each class"),
        (lambda b: rewrite(b, "parts/gate0_stage.cpu.onnx", b"junk"), "cannot load part gate0"),
        (lambda b: edit_manifest(b, lambda m: m["plan"]["stages"].reverse()), "nothing before part"),
        (lambda b: edit_manifest(b, lambda m: m["plan"]["stages"][1]["parts"].pop()), "tensors listed"),
        (lambda b: edit_manifest(b, lambda m: m["preprocessing"].update(height=9)), "not the preprocessed"),
    ],
)
def test_a_damaged_bundle_is_refused_by_name(bundle_copy, damage, cause):
    damage(bundle_copy)
    with pytest.raises(RacError, match=cause):
        Classifier(bundle_copy)


def places(value):
    """Each container and key in a JSON value."""
    keys = value.keys() if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


ODD_VALUES = [
    None,
    -1,
    0,
    1,
    7,
    2**40,
    0.5,
    True,
    "",
    "images",
    "logits",
    "../x",
    "uint8",
    "int8",
    [],
    [1],
    {},
]


@pytest.mark.parametrize("engine", installed_cpu_engines())
@settings(max_examples=300)
@given(random=st.randoms(use_true_random=True))
def test_a_mutated_manifest_is_refused_or_gives_valid_answers(tmp_path_factory, engine, random):
    folder = tmp_path_factory.getbasetemp() / "mutated"
    shutil.copytree(STORED / "version4" / "bundle", folder, dirs_exist_ok=True)
    images, _ = Bundle(folder).reference()

    def mutate(manifest):
        container, key = random.choice(list(places(manifest)))
        if random.random() < 0.3:
            del container[key]
        else:
            container[key] = random.choice(ODD_VALUES)

    edit_manifest(folder, mutate)
    try:
        with Classifier(folder, engine=engine, point=random.choice([None, "fast"]), threads=1) as classifier:
            result = classifier.classify(images)
    except RacError as error:
        assert "\n" not in str(error)
    else:
        assert np.isin(result.label, range(len(classifier.classes))).all()
        assert ((result.confidence >= 0) & (result.confidence <= 1.001)).all()


def test_a_run_is_not_taken_for_a_bundle(run_folder):
    with pytest.raises(RacError, match="is a run, not a bundle"):
        Classifier(run_folder)
