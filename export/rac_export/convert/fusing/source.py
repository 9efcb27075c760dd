"""A small graph as the source of one CUDA kernel, so that a gate stays written once, as tensor code.

Each tensor becomes a C++ function from an index to a float. A thread writes one value of one image's output.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rac_calibration.graph.operations import Graph, Named, Node, Ref
from rac_runtime.engines.fused import KERNEL

Index = list[str]
_FORMULAS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "rsub": "{1} - {0}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "exp": "expf({0})",
    "log": "logf({0})",
    "sigmoid": "1 / (1 + expf(-{0}))",
    "clamp_min": "larger({0}, {1})",
    "minimum": "-larger(-{0}, -{1})",
    "eq": "{0} == {1}",
    "ge": "{0} >= {1}",
    "gt": "{0} > {1}",
    "lt": "{0} < {1}",
    "__and__": "{0} && {1}",
    "where": "{0} ? {1} : {2}",
    "_to_copy": "{0}",
}
_OVER = "<{lanes}>({count}, [&](int k) {{ return {sign}{value}; }})"
_REDUCTIONS = {
    "sum": f"total{_OVER}",
    "mean": f"total{_OVER} / {{count}}",
    "amax": f"largest{_OVER}.value",
    "amin": f"-largest{_OVER}.value",
    "argmax": f"largest{_OVER}.place",
}
_ALONG_ONE_AXIS = frozenset("softmax stack cat select slice unsqueeze flip gather index_select".split())


def can_fuse(node: Node) -> bool:
    if node.kwargs != ({"dtype": Named("float32")} if node.kind == "_to_copy" else {}):
        return False
    if node.kind in _REDUCTIONS or node.kind in _ALONG_ONE_AXIS:
        axes = node.args[1] if len(node.args) > 1 else None
        return isinstance(axes, int) or (isinstance(axes, list) and len(axes) == 1)
    # An argument that the formula lacks, such as a factor for one of the terms, must not be lost.
    return node.kind == "permute" or f"{{{len(node.args) - 1}}}" in _FORMULAS.get(node.kind, "")


def kernel_source(graph: Graph) -> str:
    """For a graph with one output, whose images do not mix. The kernel takes the inputs, then the output."""
    nodes = [step for node in graph.nodes for step in _spelt_out(node)]
    return _Writer(Graph(replace(graph.structure, nodes=nodes), graph.constants)).source()


def _spelt_out(node: Node) -> list[Node]:
    if node.kind != "softmax":
        return [node]
    values, axis = node.args[0], _axis(node)
    top, shifted, powers, total = (f"{node.name}_{step}" for step in ("top", "shifted", "powers", "total"))
    return [
        Node(top, "amax.default", [values, [axis], True]),
        Node(shifted, "sub.Tensor", [values, Ref(top)]),
        Node(powers, "exp.default", [Ref(shifted)]),
        Node(total, "sum.dim_IntList", [Ref(powers), [axis], True]),
        Node(node.name, "div.Tensor", [Ref(powers), Ref(total)]),
    ]


class _Writer:
    def __init__(self, graph: Graph) -> None:
        self._graph, values = graph, graph.values(*graph.example_inputs(2))
        self._shapes = {name: tuple(value.shape) for name, value in values.items()}
        self._names = {name: f"t{number}" for number, name in enumerate(values)}

    def source(self) -> str:
        structure, lines = (
            self._graph.structure,
            [Path(__file__).with_name("reductions.cu").read_text("utf-8")],
        )
        for name, constant in self._graph.constants.items():
            numbers = ", ".join(map(_literal, constant.flatten().tolist()))
            lines.append(f"static __device__ const float {self._names[name]}s[] = {{{numbers}}};")
        pixels = {name for name, spec in structure.specs.items() if spec.dtype == "uint8"}
        parameters = [
            f"const {'unsigned char' if name in pixels else 'float'}* {self._names[name]}s"
            for name in structure.inputs
        ]
        lines.append(f'extern "C" __global__ void {KERNEL}({", ".join(parameters)}, float* output) {{')
        return "\n".join([*lines, *(f"    {line}" for line in self._body()), "}\n"])

    def _body(self) -> Iterator[str]:
        graph, (output,) = self._graph, self._graph.structure.outputs
        row_shape = self._shapes[output][1:]
        size = math.prod(row_shape)
        yield "const int row = blockIdx.y, place = blockIdx.x * blockDim.x + threadIdx.x;"
        yield f"if (place / WARP * WARP >= {size}) return;"
        for name in (*graph.constants, *graph.structure.inputs):
            shape = self._shapes[name]
            yield self._function(name, f"{self._names[name]}s[{_offset(_index(shape), shape)}]")
        for node in graph.nodes:
            yield from self._define(node)
        value = self._at(Ref(output), ["row", *_unravelled("place", row_shape)])
        yield f"if (place < {size}) output[row * {size}LL + place] = {value};"

    def _define(self, node: Node) -> Iterator[str]:
        """An image's single values, and reductions over its classes, are worked out once and kept."""
        name, shape = self._names[node.name], self._shapes[node.name]
        size, rank = math.prod(shape[1:]), len(self._shapes[node.refs[0]])
        shared = node.kind in _REDUCTIONS and rank <= 3 and _axis(node) % rank == rank - 1
        if shared or (size == 1 and shape):
            value = self._value(node, ["row", *_unravelled("j", shape[1:])], "WARP" if shared else "1")
            yield f"float {name}s[{size}];"
            yield f"for (int j = 0; j < {size}; ++j) {name}s[j] = {value};"
            yield self._function(node.name, f"{name}s[{_offset(_index(shape)[1:], shape[1:])}]")
        else:
            yield self._function(node.name, self._value(node, _index(shape), "1"))

    def _function(self, name: str, value: str) -> str:
        parameters = ", ".join(f"int {i}" for i in _index(self._shapes[name]))
        return f"auto {self._names[name]} = [&]({parameters}) -> float {{ return {value}; }};"

    def _at(self, argument: Any, index: Index) -> str:
        """Broadcast, as PyTorch would."""
        if not isinstance(argument, Ref):
            return _literal(float(argument.name if isinstance(argument, Named) else argument))
        shape = self._shapes[argument.name]
        own = zip(index[len(index) - len(shape) :], shape, strict=True)
        return f"{self._names[argument.name]}({', '.join(i if size > 1 else '0' for i, size in own)})"

    def _value(self, node: Node, index: Index, lanes: str) -> str:
        kind, (source, *rest) = node.kind, list[Any](node.args)
        if kind in _FORMULAS:
            return _FORMULAS[kind].format(*(self._at(argument, index) for argument in node.args))
        if kind == "permute":
            places = [axis % len(index) for axis in rest[0]]
            return self._at(source, [index[places.index(axis)] for axis in range(len(index))])
        shape = self._shapes[node.refs[0]]
        axis = _axis(node) % max(len(shape), len(index))
        before, here, after = index[:axis], index[axis:][:1], index[axis + 1 :]
        if len(index) < len(shape):  # the operation drops this axis
            after = here + after

        def read(*places: str, source: Ref = source) -> str:
            return self._at(source, [*before, *places, *after])

        if kind in _REDUCTIONS:
            sign = "-" * (kind == "amin")
            return _REDUCTIONS[kind].format(lanes=lanes, count=shape[axis], sign=sign, value=read("k"))
        if kind == "select":
            return read(str(rest[1] % shape[axis]))
        if kind == "unsqueeze":
            return read()
        (place,) = here
        if kind == "slice":
            start, _, step = slice(*[*rest[1:], None, None, None][:3]).indices(shape[axis])
            return read(f"({start} + {step} * {place})")
        if kind == "flip":
            return read(f"({shape[axis] - 1} - {place})")
        if kind in ("gather", "index_select"):
            return read(f"int({self._at(rest[1], index if kind == 'gather' else here)})")
        choices, start = [], 0
        for piece in source:
            within = [f"({place} - {start})"] * (kind == "cat")
            start += self._shapes[piece.name][axis] if within else 1
            choices.append(f"{place} < {start} ? {read(*within, source=piece)}")
        return " : ".join([*choices, "0"])


def _axis(node: Node) -> int:
    axes: Any = node.args[1]
    return int(axes[0] if isinstance(axes, list) else axes)


def _index(shape: tuple[int, ...]) -> Index:
    return [f"i{axis}" for axis in range(len(shape))]


def _offset(index: Index, shape: tuple[int, ...]) -> str:
    return " + ".join(f"{i} * {math.prod(shape[axis + 1 :])}LL" for axis, i in enumerate(index)) or "0"


def _unravelled(offset: str, shape: tuple[int, ...]) -> Index:
    return [f"({offset} / {math.prod(shape[axis + 1 :])} % {size})" for axis, size in enumerate(shape)]


def _literal(number: float) -> str:
    if math.isfinite(number):
        return f"({float(number)!r}f)"
    return f"({0 if math.isnan(number) else math.copysign(1, number):.1f}f / 0.0f)"
