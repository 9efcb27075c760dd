"""The user's model as a graph, its layers, and the places where it can be cut."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate, pairwise

import msgspec
import torch
from torch import Tensor, nn

from rac_calibration.graph.capture import BATCH_NORM, capture
from rac_calibration.graph.health import guarded, is_health
from rac_calibration.graph.operations import Graph, Node, Ref
from rac_runtime import Preprocessing, RacError
from rac_runtime.format.plan import IMAGES, TensorSpec
from rac_training.models.scores import TWO_FROM_ONE, Scores, as_logits

ACTIVATIONS = frozenset(
    "relu relu6 hardtanh leaky_relu elu selu celu gelu silu hardswish mish prelu _prelu_kernel tanh".split()
)


@dataclass(frozen=True)
class Layer:
    """A convolution's maps after its BatchNorm, residual sum and activation."""

    number: int
    """Convolutions count from 1. One on a shortcut shares the number of the sum that it joins."""
    tensor: str
    shape: tuple[int, ...]
    cut: int
    """How many nodes run up to and including this layer."""
    live: int
    """How many tensors cross a cut here."""
    cost: float
    """The share of the trunk's MACs spent so far."""
    weights: int = 0
    """How many constants have been read so far."""
    health: str | None = None
    """A tensor that is NaN for the images that have met one so far, where a model can."""


class Trunk:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.images, self.logits = graph.structure.specs[IMAGES], graph.structure.outputs[0]
        macs = list(accumulate(graph.node_macs()))
        sizes = {name: constant.numel() for name, constant in graph.constants.items()}
        weights = list(accumulate(sum(sizes.get(name, 0) for name in node.refs) for node in graph.nodes))
        self.macs, self.weights = macs[-1], weights[-1]
        self._readers: dict[str, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for name in node.refs:
                self._readers[name].append(position)
        specs = graph.structure.specs
        ends = sorted({self._layer_end(i) for i, node in enumerate(graph.nodes) if node.kind == "conv2d"})
        self.layers: dict[int, Layer] = {}
        for number, end in enumerate(ends, start=1):
            name, live = graph.nodes[end].name, self._live(end + 1)
            if name in live and all(tensor in specs for tensor in live):
                health = next(filter(is_health, live), None)
                crossing, cost = len(live) - bool(health), macs[end] / self.macs
                self.layers[number] = Layer(
                    number, name, specs[name].shape, end + 1, crossing, cost, weights[end], health
                )

    def segments(self, layers: Sequence[Layer]) -> list[Graph]:
        """The trunk cut after each of these layers, which are in order."""
        graphs = []
        for start, stop in pairwise([0, *(layer.cut for layer in layers), len(self.graph.nodes)]):
            made = {node.name for node in self.graph.nodes[start:stop]}
            outputs = [name for name in (*self._live(stop), self.logits) if name in made]
            graphs.append(self.graph.section(start, stop, outputs))
        return graphs

    def tapped(self, layers: Sequence[Layer], logits: bool) -> Graph:
        """A graph from images to these layers' maps, then the logits if asked for."""
        outputs = [layer.tensor for layer in layers]
        if logits:
            return self.graph.section(0, len(self.graph.nodes), [*outputs, self.logits])
        return self.graph.section(0, max(layer.cut for layer in layers), outputs)

    def _live(self, cut: int) -> list[str]:
        made = [IMAGES, *(node.name for node in self.graph.nodes[:cut])]
        return [name for name in made if any(reader >= cut for reader in self._readers[name])]

    def _layer_end(self, position: int) -> int:
        nodes: list[Node] = self.graph.nodes
        while (
            nodes[position].kind not in ACTIVATIONS
            and len(readers := self._readers[nodes[position].name]) == 1
        ):
            if nodes[readers[0]].kind not in (BATCH_NORM, "group_norm", "add", *ACTIVATIONS):
                break
            position = readers[0]
        return position


def capture_trunk(model: nn.Module, preprocessing: Preprocessing, class_count: int, images: Tensor) -> Trunk:
    """Captures a copy of the model, and checks the graph against it on real images."""
    network = Scores(float_copy(model), preprocessing, class_count)
    network.checked_width()
    graph = capture(network, {IMAGES: TensorSpec(preprocessing.shape, "uint8")}, ["logits"])
    with torch.no_grad():
        expected = network(images)
    if not expected.isfinite().all():
        raise RacError("the model's scores are not finite: its weights may be damaged")
    if (graph(images)[0] - expected).abs().max() > 1e-3 * expected.abs().max():
        raise RacError(
            "the captured graph disagrees with the model: forward must be deterministic in eval mode"
        )
    plain = _ending_in_logits(graph)
    if plain is graph and network.gives_probabilities():  # made in another way, such as a mean of softmaxes
        inputs: dict[str, TensorSpec | None] = {IMAGES: graph.structure.specs[IMAGES]}
        plain = capture(nn.Sequential(network, _Logits()), inputs, ["logits"])
    return Trunk(guarded(_with_a_logit_per_class(plain, network.class_outputs)))


class _Logits(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return as_logits(probabilities, probabilities=True)


def float_copy(model: nn.Module) -> nn.Module:
    """On the CPU, in FP32, and out of any wrapper that runs it on GPUs or compiles it."""
    if not isinstance(model, nn.Module):
        raise RacError(f"the model must be an nn.Module, not this {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return float_copy(model.module)
    if isinstance(original := getattr(model, "_orig_mod", None), nn.Module):
        return float_copy(original)
    # Pruning and weight_norm leave computed tensors on modules, which deepcopy refuses.
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(v): v.detach() for v in attributes if isinstance(v, Tensor) and not v.is_leaf}
    return deepcopy(model, computed).cpu().float()


def _with_a_logit_per_class(graph: Graph, class_outputs: list[int]) -> Graph:
    """Where a binary model gives one, or a model has spare outputs."""
    structure, (output,) = graph.structure, graph.structure.outputs
    (width,) = structure.specs[output].shape
    if width == len(class_outputs):
        return graph
    *nodes, last = graph.nodes
    own = msgspec.structs.replace(last, name="own_logits")
    if width == 1:
        constant = torch.tensor(TWO_FROM_ONE)
        step = Node(output, "mul.Tensor", [Ref(own.name), Ref("to_classes")])
    else:
        constant = torch.tensor(class_outputs)
        step = Node(output, "index_select.default", [Ref(own.name), 1, Ref("to_classes")])
    specs = structure.specs | {own.name: structure.specs[output], output: TensorSpec((len(class_outputs),))}
    structure = msgspec.structs.replace(structure, nodes=[*nodes, own, step], specs=specs)
    return Graph(structure, graph.constants | {"to_classes": constant})


def _only_reshapes(graph: Graph, node: Node) -> bool:
    if node.kind in ("select", "slice"):  # as x[:, 0] does to a single output
        return graph.structure.specs.get(node.refs[0]) == TensorSpec((1,))
    return node.kind == "reshape"


def _ending_in_logits(graph: Graph) -> Graph:
    """Gates take logits, so a final softmax or sigmoid goes, even behind a reshape."""
    position = len(graph.nodes) - 1
    while _only_reshapes(graph, graph.nodes[position]):
        position -= 1
    last = graph.nodes[position]
    if last.kind not in ("softmax", "log_softmax", "_softmax", "_log_softmax", "sigmoid"):
        return graph
    (output,) = graph.structure.outputs
    logits = Node(output, "reshape.default", [last.args[0], [-1, *graph.structure.specs[output].shape]])
    return Graph(
        msgspec.structs.replace(graph.structure, nodes=[*graph.nodes[:position], logits]), graph.constants
    )
