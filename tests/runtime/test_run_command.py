import csv
import io
import json
import shutil

import pytest

from rac_runtime import Classifier
from rac_runtime.cli import main
from tests.support import error_of, invoke, rewrite, succeeds


def test_json_lines_match_the_classifier(bundle, data):
    files = [data / "test/bag/007.png", *sorted((data / "test/coat").iterdir())]
    output = succeeds(main, bundle, files[0], data / "test/coat", "--json", "--delta", 0.9).stdout
    with Classifier(bundle, thresholds={"delta": 0.9}) as classifier:
        rows = zip(files, *classifier.classify(files), strict=True)
    assert list(map(json.loads, output.splitlines())) == [
        {
            "file": str(file),
            "label": label,
            "class": classifier.classes[label],
            "decided": decided,
            "confidence": pytest.approx(confidence, abs=1e-5),
            "exit": stage,
        }
        for file, label, decided, confidence, stage in rows
    ]


def test_an_unreadable_photo_is_reported_and_the_rest_go_on(bundle, data, tmp_path):
    (tmp_path / "a.jpg").write_text("not a photo")
    shutil.copy(data / "test/bag/007.png", tmp_path / "b\t\x1b[2J\n.png")
    result = invoke(main, bundle, tmp_path)
    assert result.exit_code == 1
    (complaint,), (line,) = result.stderr.splitlines(), result.stdout.splitlines()
    assert "a.jpg" in complaint
    assert line.split("\t")[0].endswith(r"b\t\x1b[2J\n.png")


def test_bad_input_gets_one_line(bundle, tmp_path):
    assert "does not exist" in error_of(main, bundle, tmp_path / "nowhere")
    assert "no images in" in error_of(main, bundle, tmp_path)
    assert "not a rac-edge run or bundle" in error_of(main, tmp_path, tmp_path)
    assert "from 0 to 1" in error_of(main, bundle, tmp_path, "--delta", 90)


def test_names_stay_text_in_a_csv_reader_and_a_spreadsheet(bundle_copy, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ['"a.png', "=1+1.png", " @b.png", "-c.png", 'plain ".png']
    for name in names:
        shutil.copy(data / "test/bag/007.png", name)
    manifest = json.loads((bundle_copy / "manifest.json").read_text())
    manifest["classes"] = [f"={name}" for name in manifest["classes"]]
    rewrite(bundle_copy, "manifest.json", json.dumps(manifest).encode())
    rows = list(csv.reader(io.StringIO(succeeds(main, bundle_copy, "--", *names).stdout), delimiter="\t"))
    assert [row[0] for row in rows] == [*(f"./{name}" for name in names[:-1]), names[-1]]
    assert {row[2] for row in rows} == {f"'{manifest['classes'][int(rows[0][1])]}"}
