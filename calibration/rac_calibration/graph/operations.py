"""A network as a flat list of ATen operations: plain data that can be cut, stored and run."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from rac_runtime.format.plan import Name, TensorSpec
from rac_training.models.weights import tensor_bytes

# The only strings that an operation may be given. A stored graph therefore cannot name a file.
_MODES = frozenset("same valid constant reflect replicate circular none tanh floor trunc".split())
_NAMED = {"inf": float("inf"), "-inf": float("-inf")} | {
    name: getattr(torch, name) for name in ("bool", "uint8", "int32", "int64", "float32")
}


class Ref(msgspec.Struct, frozen=True, tag="ref"):
    """An input, a constant, or an earlier node's value."""

    name: str


class Named(msgspec.Struct, frozen=True, tag="named"):
    """A value that JSON cannot spell."""

    name: str

    def __post_init__(self) -> None:
        if self.name not in _NAMED:
            raise ValueError(f"{self.name} is not supported")


class BatchSize(msgspec.Struct, frozen=True, tag="batch"):
    pass


Scalar = bool | int | float | str | Ref | Named | BatchSize | None
Argument = Scalar | list[Scalar]


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    name: Name
    op: str
    """An ATen operation and overload, such as `conv2d.default`."""
    args: list[Argument]
    kwargs: dict[str, Argument] = {}
    item: int | None = None
    """Which result to keep, for an operation with several."""

    def __post_init__(self) -> None:
        for scalar in self._scalars():
            if isinstance(scalar, str) and scalar not in _MODES:
                raise ValueError(f"{self.op} with the argument {scalar!r} is not supported")

    @property
    def kind(self) -> str:
        return self.op.partition(".")[0]

    @property
    def refs(self) -> list[str]:
        return list(dict.fromkeys(scalar.name for scalar in self._scalars() if isinstance(scalar, Ref)))

    def _scalars(self) -> Iterator[Scalar]:
        for argument in (*self.args, *self.kwargs.values()):
            yield from argument if isinstance(argument, list) else [argument]

    def evaluate(self, values: Mapping[str, Tensor], batch: int) -> Tensor:
        def resolve(argument: Argument) -> Any:
            if isinstance(argument, list):
                return [resolve(scalar) for scalar in argument]
            if isinstance(argument, Ref):
                return values[argument.name]
            if isinstance(argument, Named):
                return _NAMED[argument.name]
            return batch if isinstance(argument, BatchSize) else argument

        operation = getattr(getattr(torch.ops.aten, self.kind), self.op.partition(".")[2])
        options = {key: resolve(value) for key, value in self.kwargs.items()}
        if not self.refs:  # it makes a tensor from nothing, which belongs where the others are
            options["device"] = next(iter(values.values())).device if values else None
        result = operation(*map(resolve, self.args), **options)
        value: Tensor = result if self.item is None else result[self.item]
        return value


class Structure(msgspec.Struct, frozen=True):
    inputs: list[Name]
    nodes: list[Node]
    outputs: list[Name]
    specs: dict[str, TensorSpec]
    """The values that can pass between parts: uint8 or float32, with the batch first."""


class Graph(nn.Module):
    """Takes its inputs in order, the first with the batch, and returns a tuple."""

    def __init__(self, structure: Structure, constants: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.structure = structure
        last_use = {name: position for position, node in enumerate(structure.nodes) for name in node.refs}
        for name in last_use:
            if name in constants:
                self.register_buffer(name, constants[name])
        self._finished_after = [
            [name for name in node.refs if last_use[name] == position and name not in structure.outputs]
            for position, node in enumerate(structure.nodes)
        ]

    @property
    def nodes(self) -> list[Node]:
        return self.structure.nodes

    @property
    def constants(self) -> dict[str, Tensor]:
        return dict(self.named_buffers(remove_duplicate=False))

    @cached_property
    def macs(self) -> int:
        return sum(self.node_macs())

    @property
    def weights(self) -> int:
        return sum(constant.numel() for constant in self.buffers())

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = self.constants | dict(zip(self.structure.inputs, inputs, strict=True))
        for node, finished in zip(self.nodes, self._finished_after, strict=True):
            values[node.name] = node.evaluate(values, inputs[0].shape[0])
            for name in finished:
                del values[name]
        return tuple(values[name] for name in self.structure.outputs)

    def values(self, *inputs: Tensor) -> dict[str, Tensor]:
        """Every value by name, where `forward` keeps only the outputs."""
        values = self.constants | dict(zip(self.structure.inputs, inputs, strict=True))
        for node in self.nodes:
            values[node.name] = node.evaluate(values, inputs[0].shape[0])
        return values

    def section(self, start: int, stop: int, outputs: Sequence[str]) -> "Graph":
        """Nodes `start` to `stop`, taking as inputs whatever they read from before `start`."""
        nodes = self.nodes[start:stop]
        made = {node.name for node in nodes} | self.constants.keys()
        inputs = list(dict.fromkeys(name for node in nodes for name in node.refs if name not in made))
        specs = {name: spec for name, spec in self.structure.specs.items() if name in made or name in inputs}
        return Graph(Structure(inputs, nodes, list(outputs), specs), self.constants)

    @classmethod
    def joined(cls, sections: Sequence["Graph"]) -> "Graph":
        """Consecutive sections as the graph that they were cut from."""
        parts = [section.structure for section in sections]
        nodes = [node for part in parts for node in part.nodes]
        specs = {name: spec for part in parts for name, spec in part.specs.items()}
        constants = {name: value for section in sections for name, value in section.constants.items()}
        return cls(Structure(parts[0].inputs, nodes, parts[-1].outputs, specs), constants)

    def example_inputs(self, batch: int) -> tuple[Tensor, ...]:
        """Zeros. An input with no batch is a threshold."""
        specs = map(self.structure.specs.get, self.structure.inputs)
        return tuple(
            torch.zeros(batch, *spec.shape, dtype=getattr(torch, spec.dtype)) if spec else torch.zeros(1)
            for spec in specs
        )

    def node_macs(self) -> list[int]:
        """Multiply-accumulates per image, in convolutions and matrix products."""
        values = self.constants | dict(zip(self.structure.inputs, self.example_inputs(1), strict=True))
        macs, counted = [], 0
        with FlopCounterMode(display=False) as counter:
            for node in self.nodes:
                values[node.name] = node.evaluate(values, 1)
                macs.append(counter.get_total_flops() // 2 - counted)
                counted += macs[-1]
        return macs

    def to_files(self) -> dict[str, bytes]:
        """Contents by file suffix."""
        return {"json": msgspec.json.encode(self.structure), "safetensors": tensor_bytes(self.constants)}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "Graph":
        return cls(
            msgspec.json.decode(files["json"], type=Structure), safetensors.torch.load(files["safetensors"])
        )
