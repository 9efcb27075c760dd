"""From an nn.Module to a Graph, through torch.export."""

import inspect
import logging
import math
import operator
import re
import sysconfig
import traceback
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, fx, nn

from rac_calibration.graph.adaptive_pools import with_fixed_windows
from rac_calibration.graph.operations import BatchSize, Graph, Named, Node, Ref, Structure
from rac_runtime import RacError
from rac_runtime.errors import require, summary
from rac_runtime.format.plan import TensorSpec
from rac_training.models.scores import Scores

BATCH_NORM = "_native_batch_norm_legit_no_training"
OPSET = 18  # TensorRT 10.3 reads up to 20
_KNOWN_TO_EXPORT = frozenset(
    f"{BATCH_NORM} _to_copy adaptive_avg_pool2d add avg_pool2d cat conv2d gelu hardsigmoid hardswish "
    "hardtanh layer_norm linear max_pool2d mean mul pad permute relu relu6 reshape sigmoid silu slice".split()
)
_COPIES = ("clone", "alias", "detach", "lift_fresh_copy")
_RESHAPES = ("view", "_unsafe_view", "reshape", "squeeze")  # squeeze() would also drop a batch of one
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking")
_NESTED = {
    "cond": "torch.cond branches on the data; compute both sides, and choose with torch.where",
    "wrap_with_set_grad_enabled": "it switches autograd inside forward",
    "wrap_with_autocast": "it switches autocast inside forward",
}


@contextmanager
def quiet_tracing() -> Iterator[None]:
    """torch's tracers warn about their own internals, and print whole graphs when they fail."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def trace(
    module: nn.Module, examples: Sequence[Tensor], batched: Collection[int]
) -> torch.export.ExportedProgram:
    """The inputs at the positions in `batched` get a dynamic batch."""
    shapes: Any = torch.export.ShapesCollection()
    for position in batched:
        shapes[examples[position]] = {0: torch.export.Dim.DYNAMIC}
    with quiet_tracing(), torch.no_grad():
        return torch.export.export(module.eval(), tuple(examples), dynamic_shapes=shapes)


def capture(module: nn.Module, inputs: dict[str, TensorSpec | None], outputs: Sequence[str]) -> Graph:
    """`inputs` names the arguments of `forward`, with None for a threshold."""
    specs = {name: spec for name, spec in inputs.items() if spec}
    examples = Graph(Structure(list(inputs), [], [], specs), {}).example_inputs(2)
    try:
        program = trace(module, examples, [i for i, spec in enumerate(inputs.values()) if spec])
        with quiet_tracing():
            # With no decompositions, this only rewrites in-place operations.
            functional = program.run_decompositions({}).module()
    except Exception as error:  # the user's code may raise anything
        culprit = _culprit(traceback.extract_tb(error.__traceback__))
        raise RacError(
            f"torch.export cannot capture the model with a variable batch{culprit}: {summary(error)}"
        ) from error
    return fold_batch_norms(_Converter(functional, list(inputs), outputs).graph(specs))


def _culprit(stack: Sequence[traceback.FrameSummary]) -> str:
    """The innermost line that is the model's own."""
    others = (Path(torch.__file__).parent, Path(sysconfig.get_path("stdlib")) / "contextlib.py")
    for frame in takewhile(lambda frame: frame.filename != inspect.getfile(Scores), reversed(stack)):
        path = Path(frame.filename)
        generated = frame.filename.startswith("<eval_with_key>")
        if (
            frame.line
            and frame.filename != __file__
            and not generated
            and not any(map(path.is_relative_to, others))
        ):
            return f", at `{frame.line}` ({path.name}, line {frame.lineno})"
    return ""


def _stack_of(node: fx.Node) -> list[traceback.FrameSummary]:
    frames = re.findall(r'File "(.+)", line (\d+), in (.+)\n(.*)', node.meta.get("stack_trace") or "")
    return [traceback.FrameSummary(file, int(number), name, line=line) for file, number, name, line in frames]


def onnx_program(graph: Graph, subject: str) -> torch.onnx.ONNXProgram:
    require("onnxscript")
    structure = graph.structure
    batched = [i for i, tensor in enumerate(structure.inputs) if tensor in structure.specs]
    try:
        with quiet_tracing():
            program = torch.onnx.export(
                trace(with_fixed_windows(graph), graph.example_inputs(2), batched),
                input_names=structure.inputs,
                output_names=structure.outputs,
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise RacError(f"{subject} cannot be written as ONNX: {summary(cause)}") from error
    assert program is not None
    return program


def check_exportable(graph: Graph) -> None:
    """So that an operation with no ONNX form is refused before the training, and not after it."""
    if {node.kind for node in graph.nodes} - _KNOWN_TO_EXPORT:
        onnx_program(graph, "the model")


class _Converter:
    """Leaves tensor operations alone: constants are folded, and copies and checks dropped."""

    def __init__(self, module: fx.GraphModule, inputs: list[str], outputs: Sequence[str]) -> None:
        self._inputs, self._outputs = inputs, list(outputs)
        self._nodes: list[Node] = []
        self._constants: dict[str, Tensor] = {}
        self._specs: dict[str, TensorSpec] = {}
        placeholders = module.graph.find_nodes(op="placeholder")
        self._batch = placeholders[0].meta["val"].shape[0]
        self._names = dict(zip(placeholders, inputs, strict=True))
        results = map(self._original, module.graph.output_node().all_input_nodes)
        self._names |= dict(zip(results, outputs, strict=True))
        for node in module.graph.nodes:
            try:
                self._take(node, module)
            except ValueError as error:
                raise RacError(f"the model cannot be captured{_culprit(_stack_of(node))}: {error}") from error

    def graph(self, input_specs: dict[str, TensorSpec]) -> Graph:
        needed, nodes = set(self._outputs), []
        for node in reversed(self._nodes):
            if node.name in needed:
                nodes.append(node)
                needed.update(node.refs)
        specs = input_specs | {name: spec for name, spec in self._specs.items() if name in needed}
        return Graph(Structure(self._inputs, nodes[::-1], self._outputs, specs), self._constants)

    def _take(self, node: fx.Node, module: fx.GraphModule) -> None:
        if node.op == "get_attr":
            if isinstance(tensor := operator.attrgetter(str(node.target))(module), Tensor):
                self._constants[self._name(node)] = tensor.detach()
        elif isinstance(node.target, torch._ops.HigherOrderOperator):
            raise ValueError(_NESTED.get(kind := node.target.name(), f"it has control flow ({kind})"))
        elif node.op == "call_function" and isinstance(node.meta.get("val"), Tensor):
            self._convert(node)

    def _convert(self, traced: fx.Node) -> None:
        if self._original(traced) is not traced:
            return
        name, value = self._name(traced), traced.meta["val"]
        source: Any
        source, item = traced.args if traced.target is operator.getitem else (traced, None)
        namespace, _, op = str(source.target).partition(".")
        if namespace != "aten":
            raise ValueError(f"{source.target} is not one of PyTorch's own operations")
        args = list(source.args)
        sizes = [size if isinstance(size, int) else -1 for size in value.shape]
        if op.partition(".")[0] in _RESHAPES and sizes.count(-1) <= 1:
            op, args = "reshape.default", [args[0], sizes]  # so that no part has to compute its batch size
        kwargs = {key: self._argument(v, op) for key, v in source.kwargs.items() if key not in _PLACEMENT}
        node = Node(name, op, [self._argument(v, op) for v in args], kwargs, item)  # type: ignore[arg-type]
        if -1 not in sizes and all(ref in self._constants for ref in node.refs):
            self._constants[name] = node.evaluate(self._constants, 0)
            return
        self._nodes.append(node)
        if value.dtype == torch.float32 and sizes and self._is_batch(value.shape[0]) and -1 not in sizes[1:]:
            self._specs[name] = TensorSpec(tuple(sizes[1:]))

    def _argument(self, value: Any, op: str) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(element, op) for element in value]
        if isinstance(value, fx.Node):
            if value.op == "get_attr" or isinstance(value.meta["val"], Tensor):
                return Ref(self._name(self._original(value)))
            if self._is_batch(value.meta["val"]):
                return BatchSize()
            raise ValueError(f"{op} takes a number that is computed at run time")
        if isinstance(value, torch.dtype) or (isinstance(value, float) and not math.isfinite(value)):
            return Named(str(value).removeprefix("torch."))
        if value is None or isinstance(value, int | float | str):
            return value
        raise ValueError(f"{op} takes a {type(value).__name__}")

    def _is_batch(self, size: object) -> bool:
        return isinstance(size, torch.SymInt) and str(size) == str(self._batch)

    def _name(self, node: fx.Node) -> str:
        return self._names.setdefault(node, f"v{len(self._names)}_{node.name[:40]}")

    @staticmethod
    def _original(node: fx.Node) -> fx.Node:
        while str(node.target) in [f"aten.{kind}.default" for kind in _COPIES]:
            node = node.all_input_nodes[0]
        return node


def fold_batch_norms(graph: Graph) -> Graph:
    """Merges each BatchNorm into the convolution that feeds only it."""
    constants = graph.constants
    readers = Counter([*graph.structure.outputs, *(name for node in graph.nodes for name in node.refs)])
    nodes: dict[str, Node] = {}
    for node in graph.nodes:
        layer = nodes.get(node.refs[0]) if node.kind == BATCH_NORM else None
        if (
            layer
            and layer.kind == "conv2d"
            and readers[layer.name] == 1
            and set(layer.refs[1:]) <= set(constants)
        ):
            weight, bias = (_constant(constants, arg) for arg in [*layer.args, None][1:3])
            gain, offset, mean, variance = (_constant(constants, arg) for arg in node.args[1:5])
            scale = (1 if gain is None else gain) / (variance + node.args[6]).sqrt()
            folded_bias = ((0 if bias is None else bias) - mean) * scale + (0 if offset is None else offset)
            folded = {
                f"{node.name}_weight": weight * scale.view(-1, 1, 1, 1),
                f"{node.name}_bias": folded_bias,
            }
            constants |= {name: tensor.float() for name, tensor in folded.items()}
            del nodes[layer.name]
            args = [layer.args[0], *map(Ref, folded), *layer.args[3:]]
            node = msgspec.structs.replace(layer, name=node.name, args=args)
        nodes[node.name] = node
    return Graph(msgspec.structs.replace(graph.structure, nodes=list(nodes.values())), constants)


def _constant(constants: dict[str, Tensor], argument: object) -> Any:
    return constants[argument.name].double() if isinstance(argument, Ref) else None
