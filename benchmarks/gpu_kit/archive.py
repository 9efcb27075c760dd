"""What a run of the kit leaves: a folder for each step in one archive, and the log that is made from it."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

ARCHIVE, LOG = "gpu-kit.zip", "gpu-kit.log"
FINDINGS, OUTPUT, ENDING = "findings.jsonl", "output.txt", "ending.json"
REHEARSAL = "rehearsal-"
"""Starts the name of every file that a rehearsal leaves, in the archive too."""
# In order, with each one's seconds. A step may also use what those before it left over.
STEPS = {"setup": 45, "decisions": 85, "speed": 160, "costs": 40, "trace": 30, "tests": 105, "sanitizer": 60}
Files = dict[str, bytes]


class Finding(NamedTuple):
    passed: bool | None
    """None where there is no target."""
    text: str

    def line(self, rehearsal: bool) -> str:
        outcome = {None: "", True: "ok", False: "FAILED"}[self.passed]
        return f"{'rehearsal  ' * rehearsal}{outcome:8}{self.text}"


def findings_in(files: Files) -> list[Finding]:
    """Ends with how the step's process ended."""
    return [Finding(*json.loads(line)) for line in (*files.get(FINDINGS, b"").splitlines(), files[ENDING])]


def read_archive(path: Path) -> dict[str, Files]:
    steps: dict[str, Files] = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            step, _, file = name.partition("/")
            steps.setdefault(step, {})[file] = archive.read(name)
    return steps


def write_results(folder: Path, steps: Mapping[str, Files], mark: str) -> None:
    draft = folder / f".{ARCHIVE}.partial"
    with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        for step, files in steps.items():
            for name, content in files.items():
                archive.writestr(f"{step}/{name}", content)
    draft.replace(folder / f"{mark}{ARCHIVE}")
    (folder / f"{mark}{LOG}").write_text("\n".join(_log(steps, mark)) + "\n", "utf-8")


def _log(steps: Mapping[str, Files], mark: str) -> Iterator[str]:
    if mark:
        yield "A REHEARSAL on the CPU and a simulated driver. No figure here says anything about a GPU.\n"
    ran = [mark + step for step in STEPS if mark + step in steps]
    for step in ran:
        yield from (f"== {step}", *(finding.line(bool(mark)) for finding in findings_in(steps[step])))
    for step in ran:
        if printed := steps[step][OUTPUT].decode(errors="replace").strip():
            yield f"\n== what {step} printed\n{printed}"
