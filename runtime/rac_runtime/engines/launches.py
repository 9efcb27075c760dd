"""Binds each part once per batch size, so that a call only launches."""

from collections.abc import Mapping

from rac_runtime.engines.base import Buffer, Engine, Launch
from rac_runtime.plan import Plan


class Launches(dict[tuple[int, int], list[Launch]]):
    """Maps (stage, batch size) to one launch for each of the stage's parts."""

    def __init__(self, plan: Plan, engines: Mapping[str, Engine], addresses: Mapping[str, int]) -> None:
        self._plan, self._engines, self._addresses = plan, engines, addresses

    def __missing__(self, key: tuple[int, int]) -> list[Launch]:
        stage, batch = key
        self[key] = [
            self._engines[part.name].bind(
                {
                    name: Buffer(self._addresses[name], *self._plan.layout(name, batch))
                    for name in part.inputs + part.outputs
                }
            )
            for part in self._plan.stages[stage].parts
        ]
        return self[key]
