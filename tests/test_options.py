"""What the commands' options share: numbers, outputs, tables and the version."""

import json
import re
import shutil
from importlib.metadata import entry_points, version

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rac_benchmarks.bench import measure as benchmarks
from rac_benchmarks.bench.cli import main as bench
from rac_benchmarks.bench.trace import ImageTrace, Span, chrome_trace
from rac_benchmarks.demo import main as demo
from rac_benchmarks.papers.cli import main as reproduce
from rac_benchmarks.stress.cli import main as stress
from rac_calibration.cli import main as calibrate
from rac_export.cli import main as export
from rac_runtime import RacError
from rac_runtime.build_c import main as build_c
from rac_runtime.commands.base import PATH, command
from rac_runtime.commands.quantities import megabytes
from rac_runtime.commands.table_options import table_options
from rac_runtime.labelled import Table
from rac_training.cli import main as train
from tests.support import STORED, contents, error_of, succeeds

BUNDLE = STORED / "version3" / "bundle"


def parsed(main, flag, text):
    (option,) = (option for option in main.params if flag in option.opts)
    return option.type.convert(text, option, click.Context(main))


@pytest.mark.parametrize("name", [e.name for e in entry_points(group="console_scripts") if "rac_" in e.value])
def test_every_command_gives_its_version(name):
    main = entry_points(group="console_scripts")[name].load()
    assert succeeds(main, "--version").stdout == f"rac-edge {version('rac-edge')}\n"


@pytest.mark.parametrize(
    ("main", "flag", "text", "value"),
    [
        (calibrate, "--expect-accuracy", "91,5", 91.5),
        (calibrate, "--expect-accuracy", "0.85%", 0.85),
        (calibrate, "--max-accuracy-drop", "0.25", 0.25),
        (calibrate, "--max-accuracy-drop", "0,125", 0.125),
        (calibrate, "--max-error", "0.5", 0.5),
        (calibrate, "--abstain", "0", 0),
        (calibrate, "--max-latency", "12x", 12),
        (calibrate, "--time-budget", "1,5h", 90),
        (calibrate, "--time-budget", "90 Secs", 1.5),
        (calibrate, "--time-budget", "10 minutes", 10),
        (calibrate, "--time-budget", "2hrs", 120),
        (calibrate, "--layers", "[7, 8]", (7, 8)),
        (calibrate, "--size", "224,160", (224, 160)),
        (export, "--workspace", "1,024", 1024),
        (export, "--workspace", "1,5 GiB", 1536),
        (train, "--val-fraction", "20%", 0.2),
        (train, "--learning-rate", "0,001", 0.001),
    ],
)
def test_numbers_as_people_type_them(main, flag, text, value):
    assert parsed(main, flag, text) == value


@pytest.mark.parametrize(
    ("main", "flag", "text", "advice"),
    [
        (calibrate, "--expect-accuracy", "0.85", "write 85% or 0.85%"),
        (calibrate, "--expect-accuracy", "1", "write 100% or 1%"),
        (calibrate, "--expect-accuracy", "915", "from 0 to 100"),
        (calibrate, "--expect-accuracy", "nan", "from 0 to 100"),
        (calibrate, "--max-accuracy-drop", "0.005", "write 0.5% or 0.005%"),
        (calibrate, "--abstain", "0.05", "write 5% or"),
        (calibrate, "--max-error", "0,01", "write 1% or"),
        (calibrate, "--max-fnr", "0.1", "write 10% or"),
        (calibrate, "--min-tnr", "0.43", "write 43% or"),
        (calibrate, "--max-wrong", "0.67", "write 67% or"),
        (calibrate, "--theta", "0.012", "write 1.2% or"),
        (calibrate, "--max-latency", "120", "write 120x"),
        (calibrate, "--time-budget", "1,800s", "write 1800 or 1.8"),
        (calibrate, "--time-budget", "10ms", "not a time"),
        (calibrate, "--time-budget", "-5", "not a time"),
        (calibrate, "--layers", "7.5,8", "not a list of ints"),
        (calibrate, "--size", "1,280", "write 1280"),
        (calibrate, "--size", "3x224x224", "neither SIDE nor"),
        (export, "--workspace", "1.000", "whole megabytes"),
        (export, "--workspace", "0", "not a size"),
        (export, "--workspace", "infG", "not a size"),
        (export, "--workspace", "1.024", "whole megabytes"),
        (export, "--workspace", "1,024G", "write 1024 or 1.024"),
        (train, "--val-fraction", "20", "up to 0.5, or 50%"),
        (train, "--val-fraction", "nan", "not a fraction"),
        (train, "--learning-rate", "inf", "not a number above 0"),
    ],
)
def test_a_number_with_two_readings_is_refused(main, flag, text, advice):
    with pytest.raises(click.BadParameter, match=advice):
        parsed(main, flag, text)


def test_calibrate_takes_no_fraction_for_an_expected_accuracy():
    from rac_calibration.calibrate import calibrate

    with pytest.raises(RacError, match="is in percent"):
        calibrate(None, [], [], expected_accuracy=0.85)


@given(st.integers(1, 1 << 20))
def test_grouped_digits_never_change_a_size(size):
    assert megabytes(f"{size:,}") == megabytes(f"{size} MB") == size


def test_a_new_search_keeps_the_kinds_of_part_unless_told_otherwise(auto_folder, tmp_path):
    def kinds(source, *options):
        printed = succeeds(calibrate, "--from", source, *options, "-o", tmp_path / "run").stdout
        assert "hold some of your photos" in printed.splitlines()[0]
        record = json.loads((tmp_path / "run/manifest.json").read_text())["calibration"]
        return {re.match("[a-z]+", name)[0] for name in record["parts"]}

    assert kinds(auto_folder, "--parts", "front", "--max-accuracy-drop", 10) == {"front"}
    assert kinds(tmp_path / "run", "--abstain", 4) == {"front"}
    assert "bank" in kinds(tmp_path / "run", "--parts", "front,specialist,bank")


def file_options(data):
    """The data is missing or idle, since an output is checked before any work."""
    for flag in ("--json", "--report", "--cost-profile", "--trace"):
        yield bench, BUNDLE, "--data", data, flag
    yield stress, BUNDLE, "--data", data, "--json"
    yield reproduce, "rac1", "--data", data, "--work", data, "--json"


@pytest.mark.parametrize(
    "content",
    [
        "a.png,cat",
        "{}",
        '{"ours": 1}',
        '{"a": {"stand_in": null}}',
        '{"traceEvents": [{"args": {}}]}',
        "<title>",
    ],
)
def test_no_option_replaces_a_file_that_it_did_not_write(tmp_path, content):
    (tmp_path / "mine").write_text(content)
    (tmp_path / "link").symlink_to("mine")
    for line in file_options(tmp_path / "mine"):
        for name in ("mine", "link"):
            assert "did not write it" in error_of(*line, tmp_path / name)
    assert (tmp_path / "mine").read_text() == content


def test_no_output_lands_in_a_run_or_bundle_or_where_it_cannot_be_written(tmp_path):
    stored = shutil.copytree(STORED / "version3", tmp_path / "stored")
    (tmp_path / "link").symlink_to(stored / "bundle")
    (tmp_path / "file").touch()
    before = contents(stored)
    lines = [
        *file_options(tmp_path / "absent"),
        (train, "--model", "vgg16", "--data", tmp_path, "-o"),
        (calibrate, "--from", stored / "run", "-o"),
        (export, stored / "run", "-o"),
        (reproduce, "rac1", "--data", tmp_path, "--work"),
        (build_c, "-o"),
        (demo, "-o"),
    ]
    for line in lines:
        assert "inside the run" in error_of(*line, stored / "run/new/out.safetensors")
        assert "inside the bundle" in error_of(*line, tmp_path / "link/out.safetensors")
        assert "cannot be written" in error_of(*line, tmp_path / "file/out.safetensors")
    assert contents(stored) == before


def test_two_options_cannot_share_a_file(tmp_path):
    outputs = ["--json", tmp_path / "out", "--report", tmp_path / "a/../out"]
    assert "would both write" in error_of(bench, BUNDLE, "--data", tmp_path, *outputs)


def test_rac_reproduce_keeps_out_of_other_folders(tmp_path):
    (tmp_path / "cifar10-vgg16").mkdir()
    (tmp_path / "cifar10-vgg16/origin.json").write_text("[1, 2, 3]")
    assert "did not write it" in error_of(reproduce, "rac1", "--data", tmp_path, "--work", tmp_path)


def test_rac_reproduce_may_replace_its_published_figures():
    published = STORED.parents[1] / "benchmarks/results/rac.json"
    assert parsed(reproduce, "--json", published) == published


def test_each_option_replaces_its_own_file_and_no_other_s(bundle, data, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "installed_cpu_engines", lambda: ["onnx"])
    flags = ["--json", "--report", "--cost-profile"]
    (tmp_path / "--json").touch()
    outputs = [word for flag in flags for word in (flag, tmp_path / flag)]
    printed = succeeds(bench, bundle, "--data", data / "test", "--limit", 20, *outputs).stdout
    assert printed.endswith("holds some of your photos\n")
    trace = chrome_trace([ImageTrace(0, {"part": Span(0, 1, 2)})])
    (tmp_path / "--trace").write_text(json.dumps(trace))
    for written in tmp_path.iterdir():
        for flag in [*flags, "--trace"]:
            if flag == written.name:
                assert parsed(bench, flag, written) == written
            else:
                assert "did not write it" in error_of(bench, bundle, "--data", data, flag, written)


def test_table_options_travel_with_the_paths_of_tables(tmp_path):
    seen = []

    @command
    @click.option("--data", type=PATH)
    @click.option("--val", type=PATH)
    @table_options("data", "val")
    def main(data, val):
        seen.extend([data, val])

    first, second = tmp_path / "a.csv", tmp_path / "b.TSV"
    folders = ["--image-folder", tmp_path / "a", "--val-image-folder", tmp_path / "b"]
    succeeds(main, "--data", first, "--val", second, "--label-column", "dx", *folders)
    succeeds(main, "--data", tmp_path, "--val", second, "--split-column", "none")
    assert seen == [
        Table(first, label_column=("dx",), image_folder=tmp_path / "a"),
        Table(second, label_column=("dx",), image_folder=tmp_path / "b"),
        tmp_path,
        Table(second, split_column="none"),
    ]
    assert "is for labels in a table" in error_of(main, "--data", tmp_path, "--image-column", "id")


def test_a_command_reads_a_table_as_its_options_say(data, tmp_path, monkeypatch):
    monkeypatch.setattr(benchmarks, "installed_cpu_engines", lambda: ["onnx"])
    rows = [f"{name}/{number:03},{name},indoors" for name in ("bag", "coat") for number in range(4)]
    (tmp_path / "t.csv").write_text("\n".join(["id,kind,place", *rows]))
    line = [BUNDLE, "--data", tmp_path / "t.csv", "--image-folder", data / "test"]
    assert "give --label-column" in error_of(bench, *line)
    assert succeeds(bench, *line, "--label-column", "kind").stdout.startswith("8 images")
