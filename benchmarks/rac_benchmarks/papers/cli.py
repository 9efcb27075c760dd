"""rac-reproduce"""

from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec import Struct

from rac_benchmarks.papers.published import PAIRS
from rac_benchmarks.papers.setups import Setup, as_published, read_setups
from rac_benchmarks.papers.tables import TABLES, markdown
from rac_runtime import RacError
from rac_runtime.commands.base import FILE, PATH, choice, command
from rac_runtime.commands.outputs import OutputFile, json_of
from rac_runtime.errors import log
from rac_runtime.format.storage import check_place, to_json, write_file


class _Row(Struct):
    stand_in: str | None


def _is_figures(content: bytes) -> bool:
    return json_of(dict[str, _Row])(content) and msgspec.json.decode(content).keys() <= set(PAIRS)


@command
@click.argument("tables", type=choice(*TABLES, "all"), nargs=-1, required=True)
@click.option("--data", type=PATH, required=True, help="Holds a folder for each data set.")
@click.option("--work", type=PATH, required=True, help="Keeps trunks, runs, bundles and figures.")
@click.option("--only", type=choice(*PAIRS), multiple=True, help="Run only this row; repeatable.")
@click.option("--trunks", type=FILE, help="A JSON list of trunks to use, in place of training the papers'.")
@click.option("--models", type=PATH, help="Holds the files that it names.  [default: its folder]")
@click.option("--epochs", type=click.IntRange(1), default=100, help="For the papers' trunks.")
@click.option("--device", type=choice("cpu", "cuda"), default="cpu", help="On which trunks train.")
@click.option("--json", "json_path", type=OutputFile(_is_figures), help="Also write the figures here.")
def main(
    tables: tuple[str, ...],
    data: Path,
    work: Path,
    only: tuple[str, ...],
    trunks: Path | None,
    models: Path | None,
    epochs: int,
    device: str,
    json_path: Path | None,
) -> None:
    """Print tables of RAC or Compound CNNs beside our figures. Repeat the command to resume it."""
    from rac_benchmarks.papers.measures import figures
    from rac_benchmarks.papers.subject import Subject

    chosen = [TABLES[name] for name in (TABLES if "all" in tables else tables)]
    rows = {pair for table in chosen for pair in table.pairs if pair in (only or PAIRS)}
    results: dict[str, Any] = {}
    setups = read_setups(trunks) if trunks else as_published(epochs)
    for setup in setups:
        if rows.intersection(setup.pairs):
            _check_own(work / setup.name)
    for setup in setups:
        if not (pairs := [pair for pair in setup.pairs if pair in rows]):
            continue
        if not (data / setup.data).is_dir():
            log.warning("%s is not run, since there is no folder %s", pairs[0], data / setup.data)
            continue
        subject = Subject(setup, data, models or (trunks.parent if trunks else work), work, device)
        for pair in pairs:
            steps = (step for table in chosen if pair in table.pairs for step in table.steps)
            results[pair] = {"stand_in": setup.stand_in, **{step: figures(subject, step) for step in steps}}
    if not results:
        raise RacError("no row of these tables has both a trunk and its data")
    click.echo("\n".join(f"{table.title}\n\n{markdown(table.rows(results))}" for table in chosen))
    if json_path:
        write_file(json_path, to_json(results))


def _check_own(folder: Path) -> None:
    """A trunk's folder starts with a record of its settings, data and weights."""
    check_place(record := folder / "origin.json")
    is_ours = record.is_file() and json_of(tuple[Setup, str, str])(record.read_bytes())
    if folder.exists() and any(folder.glob("[!.]*")) and not is_ours:
        raise RacError(f"{folder} exists and rac-reproduce did not write it: choose another --work")
