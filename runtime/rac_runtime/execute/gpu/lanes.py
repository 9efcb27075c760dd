"""Which of a stage's parts may run side by side."""

from typing import NamedTuple

from rac_runtime.format.plan import Stage


class Slot(NamedTuple):
    lane: int
    """Which stream the part runs on. Lane 0 also carries the copies."""
    after: tuple[int, ...]
    """The parts on other lanes that it waits for, by position in the stage."""


def assign_lanes(stage: Stage) -> list[Slot]:
    """Puts parts that don't depend on each other on different streams.

    The gate runs on lane 0 and waits for every other lane, so one wait on lane 0 ends the stage.
    """
    slots: list[Slot] = []
    last_on_lane: dict[int, int] = {}
    for position, part in enumerate(stage.parts):
        if position == len(stage.parts) - 1:
            lane, needs = 0, sorted(last_on_lane.values())
        else:
            needs = [i for i in range(position) if set(stage.parts[i].outputs) & set(part.needs)]
            lane = next((slots[i].lane for i in needs if last_on_lane[slots[i].lane] == i), len(last_on_lane))
        slots.append(Slot(lane, tuple(i for i in needs if slots[i].lane != lane)))
        last_on_lane[lane] = position
    return slots
