"""The papers' tables, with our rows under theirs."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from rac_benchmarks.papers import published
from rac_benchmarks.papers.published import COMPOUND, RAC_DECISIONS, RAC_ROBUSTNESS, RAC_TRUNKS, SWEPT_PAIR

Row = list[object]
Results = Mapping[str, Any]
"""By data set and trunk, then by step."""
_NAMES = {
    "rac": "`rac`",
    "auto": "`auto`",
    "compound": "`compound`, published",
    "guarded": "`compound`, guarded",
}
_ATTACKS = ("zero knowledge", "full knowledge")
_COMPOUNDS = ("compound", "guarded")


class Table(NamedTuple):
    title: str
    pairs: Collection[str]
    steps: Sequence[str]
    """What must be measured for it."""
    rows: Callable[[Results], Iterable[Row]]


def markdown(table: Iterable[Row]) -> str:
    head, *rows = table
    rule: Row = ["---"] * len(head)
    return "".join("| " + " | ".join(map(str, row)) + " |\n" for row in (head, rule, *rows))


def _cells(*values: float | None, spec: str = ".2f") -> list[str]:
    return ["" if value is None else format(value, spec) for value in values]


def _side_by_side(
    head: str, papers: Mapping[str, Any], theirs: Callable[[Any], Row], ours: Callable[[Any], Iterable[Row]]
) -> Callable[[Results], Iterator[Row]]:
    def rows(results: Results) -> Iterator[Row]:
        columns: Row = ["data, trunk", "", *head.split("|")]
        yield columns
        for pair, paper in papers.items():
            data, trunk = pair.split("/")
            name, found = f"**{published.DATA_SETS[data]}, {published.TRUNKS[trunk]}**", results.get(pair)
            lines: list[Row] = list(ours(found)) if found else [["not run"]]
            stand_in = f"stand-in: {found['stand_in']}" if found and found["stand_in"] else ""
            labels = [name, stand_in] + [""] * len(lines)
            for label, line in zip(labels, [["paper", *theirs(paper)], *lines], strict=False):
                yield [label, *line, *[""] * (len(columns) - 1 - len(line))]

    return rows


def _our_trunk(found: Any) -> Iterator[Row]:
    q = found["quality-rac"]
    millions = _cells(q["parameters"] / 1e6, q["added_parameters"] / 1e6)
    layers = ", ".join(map(str, q["settings"]["layers"]))
    yield [
        "ours",
        *_cells(100 - q["whole"]["accuracy"]),
        millions[0],
        layers,
        millions[1],
        q["settings"]["k"],
    ]


def _our_decisions(found: Any) -> Iterator[Row]:
    for policy in ("rac", "auto"):
        q = found[f"quality-{policy}"]
        for name, side in ((_NAMES[policy], q["ours"]), ("max-softmax", q["max_softmax"])):
            yield [name, *_cells(*(side[field] for field in published.RacDecisions._fields))]


def _our_robustness(found: Any) -> Iterator[Row]:
    for policy in ("rac", "auto"):
        report = found[f"robustness-{policy}"]
        foreign = report["foreign"]
        for name, side in ((_NAMES[policy], "ours"), ("max-softmax", "max_softmax")):
            row: Row = [name]
            for attack in (report["attacks"].get(kind) for kind in _ATTACKS):
                rates = attack and attack["outcome"] and attack["outcome"][side]
                detected = f"{rates['no_decision']:.1f} ({rates['wrong']:.1f})" if rates else "not run"
                row += [detected, f"{attack['mean_l2']:.2f} ({attack['fooled']:.1f})" if attack else ""]
            for key in published.FOREIGN:
                stands_in = key == "lsun" and "scenes" in foreign
                outcome = foreign.get("scenes" if stands_in else key)
                row.append(
                    f"{outcome[side]['no_decision']:.2f}{', scenes' * stands_in}" if outcome else "not run"
                )
            yield row


def _sweeps(*names: str) -> Callable[[Results], Iterator[Row]]:
    def rows(results: Results) -> Iterator[Row]:
        found = results.get(SWEPT_PAIR)
        note = " (not run)" if not found else f" (stand-in: {found['stand_in']})" if found["stand_in"] else ""
        yield [f"layers{note}", "k", "delta", "FNR", "TNR", "early", "OPS"]
        for setting in (s for name in names for s in found["sweeps-rac"][name]) if found else ():
            figures = _cells(*(setting["quality"][field] for field in ("fnr", "tnr", "early", "ops")))
            yield [", ".join(map(str, setting["layers"])), setting["k"], setting["delta"], *figures]

    return rows


def _our_weak_classes(found: Any) -> Iterator[Row]:
    yield ["ours", found["quality-compound"]["weak_classes"], found["quality-compound"]["convolutions"]]


def _our_selected_classes(found: Any) -> Iterator[Row]:
    for policy in _COMPOUNDS:
        q = found[f"quality-{policy}"]
        before, gained, room = q["selected"]
        shares = (100 * a / b if b else None for a, b in ((gained, before), (room, before), (gained, room)))
        yield [_NAMES[policy], len(q["settings"]["pairs"]), *_cells(*shares)]


def _our_accuracy(found: Any) -> Iterator[Row]:
    yield ["whole model, max-softmax", "", "", *_cells(found["quality-auto"]["whole"]["accuracy"])]
    for policy in (*_COMPOUNDS, "auto"):
        q = found[f"quality-{policy}"]
        ours, room = q["ours"], 100 * q["selected"][2] / q["images"] if "selected" in q else None
        gain = ours["accuracy"] - q["whole"]["accuracy"]
        yield [_NAMES[policy], f"{gain:+.2f}", *_cells(room, ours["accuracy"], ours["early"])]


def _our_time(found: Any) -> Iterator[Row]:
    for policy in (*_COMPOUNDS, "auto"):
        ours, whole = (found[f"speed-{policy}"][side]["mean_ms"] for side in ("ours", "whole"))
        more_ops = found[f"quality-{policy}"]["ours"]["ops"] - 1
        # Milliseconds an image are seconds for 1,000, and each test set has 10,000.
        yield [
            _NAMES[policy],
            f"{10 * ours:.2f}",
            *_cells(100 * (ours / whole - 1), 100 * more_ops, spec="+.1f"),
        ]


def _steps(measure: str, *policies: str) -> list[str]:
    return [f"{measure}-{policy}" for policy in policies]


TABLES = {
    "rac1": Table(
        "RAC, table 1: trunks and banks",
        RAC_TRUNKS,
        _steps("quality", "rac"),
        _side_by_side(
            "trunk's error|M parameters|layers|M added|k",
            RAC_TRUNKS,
            lambda p: [p.error, p.million_parameters, ", ".join(map(str, p.layers)), p.million_added],
            _our_trunk,
        ),
    ),
    "rac2": Table(
        "RAC, table 2: decisions",
        RAC_DECISIONS,
        _steps("quality", "rac", "auto"),
        _side_by_side(
            "correct|no decision|wrong|FNR|TNR|early|OPS",
            RAC_DECISIONS,
            lambda p: [*_cells(*p)],
            _our_decisions,
        ),
    ),
    "rac3": Table(
        "RAC, table 3: adversarial and foreign images",
        RAC_ROBUSTNESS,
        _steps("robustness", "rac", "auto"),
        _side_by_side(
            "zero knowledge: TNR (wrong)|L2 (fooled)|full knowledge: TNR (wrong)|L2 (fooled)|"
            + "|".join(published.FOREIGN.values()),
            RAC_ROBUSTNESS,
            lambda p: [*_cells(*p[:4], *p.foreign_tnrs)],
            _our_robustness,
        ),
    ),
    "rac-figure2": Table("RAC, figure 2: layers", [SWEPT_PAIR], ["sweeps-rac"], _sweeps("layers")),
    "rac-figure3": Table("RAC, figure 3: k and delta", [SWEPT_PAIR], ["sweeps-rac"], _sweeps("k", "delta")),
    "compound1": Table(
        "Compound CNNs, table I: weak classes",
        COMPOUND,
        _steps("quality", "compound"),
        _side_by_side(
            "classes up to the 20th percentile|convolutions",
            COMPOUND,
            lambda p: [p.weak_classes, p.convolutions],
            _our_weak_classes,
        ),
    ),
    "compound2": Table(
        "Compound CNNs, table II: the selected classes",
        COMPOUND,
        _steps("quality", *_COMPOUNDS),
        _side_by_side(
            "anchors|gain %|max possible gain %|efficiency %",
            COMPOUND,
            lambda p: [p.selected, *_cells(p.selected_gain, p.selected_room, p.efficiency)],
            _our_selected_classes,
        ),
    ),
    "compound3": Table(
        "Compound CNNs, table III: all classes",
        COMPOUND,
        _steps("quality", *_COMPOUNDS, "auto"),
        _side_by_side(
            "gain|max possible gain|accuracy|early",
            COMPOUND,
            lambda p: [f"{p.gain:+.2f}", *_cells(p.room, p.accuracy)],
            _our_accuracy,
        ),
    ),
    "compound4": Table(
        "Compound CNNs, table IV: time",
        COMPOUND,
        [*_steps("quality", *_COMPOUNDS, "auto"), *_steps("speed", *_COMPOUNDS, "auto")],
        _side_by_side(
            "seconds|time increase %|OPS increase %",
            COMPOUND,
            lambda p: [f"{p.seconds:.2f}", f"{p.time_increase:+.1f}"],
            _our_time,
        ),
    ),
}
