"""Helpers that several test files share. They need no torch."""

import hashlib
import json
from pathlib import Path

from click.testing import CliRunner

from rac_runtime.labelled import read_labelled

STORED = Path(__file__).parent / "stored"


def invoke(command, *arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def succeeds(command, *arguments):
    result = invoke(command, *arguments)
    assert result.exit_code == 0, result.output
    return result


def error_of(command, *arguments):
    """The one line that a failing command ends with."""
    result = invoke(command, *arguments)
    assert result.exit_code != 0
    *before, last = result.stderr.splitlines()
    assert last.startswith("Error: ")
    assert not any(word in line for line in before for word in ("Error", "Usage", "Traceback"))
    return last


def labelled_files(path, classes=None):
    return read_labelled(path, ["train"]).samples(classes)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewrite(folder, name, content):
    """Changes a stored file and its checksum, to reach the checks behind the checksum."""
    (folder / name).write_bytes(content)
    index = json.loads((folder / "index.json").read_text())
    index["sha256"][name] = hashlib.sha256(content).hexdigest()
    (folder / "index.json").write_text(json.dumps(index))


def cells(page, section):
    """The text of a report's table, without its head."""
    rows = page.select(f"{section} table > tr")
    return [[cell.text.strip() for cell in row.select("th, td")] for row in rows]
