"""Each policy's options in rac-calibrate. Needs no torch until a policy is built."""

from typing import TYPE_CHECKING, Any

import click

from rac_runtime import RacError
from rac_runtime.commands.base import PATH, choice, numbers
from rac_runtime.commands.quantities import minutes, multiple, percent
from rac_runtime.costs import CostProfile

if TYPE_CHECKING:
    from rac_calibration.auto import AutoPolicy
    from rac_calibration.policy import Policy

# Each doubts the numbers that would make a likely target if they were fractions.
_POINTS, _SMALL_SHARE, _LARGE_SHARE = (percent(doubtful_under=bound) for bound in (0.1, 0.5, 2))
_TIME_BUDGET = click.Option(
    ["--time-budget"], type=minutes, help="For training, in minutes.  [default: 25; 15 up to 5,000 images]"
)
_OPTIONS = {
    "auto": [
        click.Option(["--max-accuracy-drop"], type=_POINTS, help="In points.  [default: 0.5]"),
        click.Option(
            ["--abstain"],
            type=_SMALL_SHARE,
            help="No-decision budget, in percent.  [default: the model's error, 10 at most]",
        ),
        click.Option(
            ["--max-error"], type=_SMALL_SHARE, help="In percent of answers, in place of --abstain."
        ),
        click.Option(
            ["--protect-class", "protect"],
            multiple=True,
            help="A class whose recall must not fall; repeatable.",
        ),
        click.Option(
            ["--max-latency"], type=multiple, help="Of the slowest image, such as 1.2x the whole model's."
        ),
        click.Option(["--unlabelled"], type=PATH, help="Independent images like --val's, with no labels."),
        click.Option(["--cost-profile"], type=PATH, help="From rac-bench.  [default: this machine, batch 1]"),
        click.Option(["--parts"], help="The kinds to choose from.  [default: front,specialist,bank]"),
        click.Option(["--from", "source"], type=PATH, help="Search this run again, with no training."),
        _TIME_BUDGET,
    ],
    "rac": [
        click.Option(
            ["--layers"], type=numbers(int), help="Two or more validation layers.  [default: chosen]"
        ),
        click.Option(["-k", "--k"], type=click.IntRange(1), help="Maps per class.  [default: chosen]"),
        click.Option(
            ["--delta"], type=click.FloatRange(0, 1), help="Confidence threshold.  [default: chosen]"
        ),
        click.Option(["--max-fnr"], type=_SMALL_SHARE, help="Target, in percent.  [default: 10]"),
        click.Option(["--min-tnr"], type=_LARGE_SHARE, help="Target, in percent.  [default: 43]"),
        click.Option(
            ["--max-wrong"], type=_LARGE_SHARE, help="In percent of the whole model's.  [default: 67]"
        ),
    ],
    "compound": [
        click.Option(["--max-anchors"], type=click.IntRange(1), help="Weak classes to learn.  [default: 8]"),
        click.Option(
            ["--theta"], type=_SMALL_SHARE, help="The confusion that makes a class support.  [default: 1.2%]"
        ),
        click.Option(
            ["--unguarded"], is_flag=True, default=None, help="The published rule, which may lose accuracy."
        ),
        _TIME_BUDGET,
    ],
}


def add_policy_options(command: click.Command) -> None:
    names = choice(*_OPTIONS)
    command.params.append(
        click.Option(["--policy"], type=names, help="[default: auto, or that of the options]")
    )
    for option in dict.fromkeys(option for options in _OPTIONS.values() for option in options):
        owners = ", ".join(name for name, options in _OPTIONS.items() if option in options)
        option.help = f"({owners}) {option.help}"
        command.params.append(option)


def policy_named(policy: str | None, given: dict[str, Any]) -> str:
    """The policy that takes all the given options."""
    flags = {option.name: option.opts[-1] for options in _OPTIONS.values() for option in options}
    foreign = {
        name: [flags[key] for key in given if key not in {option.name for option in options}]
        for name, options in _OPTIONS.items()
        if policy in (None, name)
    }
    nearest = min(foreign, key=lambda name: len(foreign[name]))
    if foreign[nearest]:
        raise RacError(f"{foreign[nearest][0]} is not an option of the {nearest} policy")
    return nearest


def build_policy(name: str, given: dict[str, Any]) -> "Policy":
    if name == "auto":
        return auto_policy(given)
    if name == "compound":
        from rac_calibration.compound import CompoundPolicy

        return CompoundPolicy(**given)
    from rac_calibration.rac import RacPolicy
    from rac_calibration.search import Targets

    targets = Targets(**_only(given, "max_fnr", "min_tnr", "max_wrong"))
    return RacPolicy(**_only(given, "layers", "k", "delta"), targets=targets)


def auto_policy(given: dict[str, Any]) -> "AutoPolicy":
    from rac_calibration.auto import AutoPolicy
    from rac_calibration.targets import Guarantees

    settings = _only(given, "time_budget")
    if "cost_profile" in given:
        settings["costs"] = CostProfile.read(given["cost_profile"])
    if "parts" in given:
        settings["parts"] = [
            word.removesuffix("s") for word in given["parts"].lower().replace(",", " ").split()
        ]
    asked = Guarantees(**_only(given, "max_accuracy_drop", "abstain", "max_error", "protect", "max_latency"))
    return AutoPolicy(asked, **settings)


def _only(given: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: given[name] for name in names if name in given}
