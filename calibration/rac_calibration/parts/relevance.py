"""The feature-relevance matrix (RAC, algorithm 1), by alpha2-beta1 layer-wise relevance propagation."""

import math
from collections.abc import Iterable, Mapping, Sequence

import msgspec
import torch
import torch.nn.functional as F
from torch import Tensor

from rac_calibration.graph.capture import BATCH_NORM
from rac_calibration.graph.health import is_health
from rac_calibration.graph.operations import Graph, Node
from rac_calibration.graph.trunk import ACTIVATIONS, Layer, Trunk
from rac_calibration.prepare.job import Job
from rac_calibration.prepare.passes import trunk_batches
from rac_runtime import RacError

ALPHA, BETA = 2.0, 1.0
_WEIGHTED = frozenset({"conv2d", "linear"})
# Each unit keeps its relevance.
_UNIT_WISE = ACTIVATIONS | {BATCH_NORM, "group_norm", "instance_norm", "layer_norm", "sigmoid", "hardsigmoid"}
_ARITHMETIC = frozenset({"add", "sub", "mul", "div"})
# Each output is one input, which takes all of its relevance.
_ROUTING = frozenset(
    "cat max_pool2d adaptive_max_pool2d pad constant_pad_nd slice select split split_with_sizes "
    "index_select amax max upsample_nearest2d reshape permute transpose unsqueeze".split()
)
# Each output is a sum, whose terms share its relevance in proportion.
_SUMMING = frozenset({"add", "sub", "avg_pool2d", "adaptive_avg_pool2d", "mean", "sum"})
_TINY = 1e-12
# A class's mean relevance settles long before its images run out, and each costs several forward passes.
_IMAGES = 2000
MIN_PER_CLASS = 10


def class_relevance(job: Job, layers: Sequence[Layer], most: float = _IMAGES) -> dict[int, Tensor]:
    """The relevance matrices, from a sample of about `most` training images with as many of each class."""
    images = job.training
    share = max(MIN_PER_CLASS, math.ceil(min(most, _IMAGES) / images.class_count))

    def matrices() -> dict[str, Tensor]:
        by_class = [(images.labels == label).nonzero()[:share, 0] for label in range(images.class_count)]
        sample = images[torch.cat(by_class)]
        labels = iter(sample.labels)
        batches = ((x, torch.stack([next(labels) for _ in x])) for x in trunk_batches(sample, "relevance"))
        found = relevance_matrices(job.trunk, layers, batches, images.class_count, job.device)
        return {str(number): matrix for number, matrix in found.items()}

    stored = job.steps.tensors(("relevance", layers, share), matrices)
    return {layer.number: stored[str(layer.number)] for layer in layers}


def relevance_matrices(
    trunk: Trunk,
    layers: Sequence[Layer],
    batches: Iterable[tuple[Tensor, Tensor]],
    class_count: int,
    device: str = "cpu",
) -> dict[int, Tensor]:
    """For each layer, the mean relevance of each map to each class, as [classes, maps]."""
    totals = {layer.number: torch.zeros(class_count, layer.shape[0], dtype=torch.float64) for layer in layers}
    counts = torch.zeros(class_count, 1)
    graph = Graph(trunk.graph.structure, trunk.graph.constants).to(device)  # the trunk's own stays on the CPU
    for images, labels in batches:
        at_output = F.one_hot(labels, class_count).float()
        relevance = propagate(
            graph, images.to(device), at_output.to(device), [layer.tensor for layer in layers]
        )
        for layer in layers:
            totals[layer.number].index_add_(0, labels, relevance[layer.tensor].mean((2, 3)).cpu().double())
        counts += at_output.sum(0)[:, None]
    return {number: (total / counts.clamp_min(1)).float() for number, total in totals.items()}


def propagate(graph: Graph, inputs: Tensor, at_output: Tensor, wanted: Sequence[str]) -> dict[str, Tensor]:
    """The relevance of each unit in the wanted tensors."""
    values, constants = graph.values(inputs), graph.constants
    relevance = {graph.structure.outputs[0]: at_output}
    pending, found = set(wanted), {}
    for node in reversed(graph.nodes):
        if node.name in pending:
            pending.remove(node.name)
            found[node.name] = relevance.get(node.name, torch.zeros_like(values[node.name]))
        if not pending:
            return found
        sources = [name for name in node.refs if name not in constants and not is_health(name)]
        if sources and node.name in relevance:  # a gate's own layers get none
            shares = _step(node, sources, values, relevance.pop(node.name))
            for name, share in shares.items():
                relevance[name] = relevance[name] + share if name in relevance else share
        del values[node.name]
    return found | {name: relevance[name] for name in pending}


def _signal(node: Node, sources: list[str], values: Mapping[str, Tensor]) -> str | None:
    """The input that takes all, where the others only scale or shift it: a gate, or a norm's statistics."""
    if len(sources) == 1 or node.kind in _UNIT_WISE:
        return sources[0] if node.kind in _UNIT_WISE | _ARITHMETIC else None
    if node.kind == "mul":  # a gate is smaller than its signal or, as in x * sigmoid(x), is made after it
        return max((name for name in values if name in sources), key=lambda name: values[name].numel())
    centres = node.kind == "sub" and values[sources[1]].numel() < values[sources[0]].numel()
    return sources[0] if centres or node.kind == "div" else None


def _step(
    node: Node, sources: list[str], values: Mapping[str, Tensor], relevance: Tensor
) -> dict[str, Tensor]:
    if len(sources) == 1 and node.kind in _WEIGHTED and sources[0] == node.refs[0]:
        return {sources[0]: _alpha_beta(node, values, relevance)}
    if (signal := _signal(node, sources, values)) and values[signal].shape == relevance.shape:
        return {signal: relevance}
    spreads = node.kind == "mul" and len(sources) == 1  # as a binary model's one logit does into two
    if node.kind not in _ROUTING | _SUMMING and not spreads:
        raise RacError(
            f"relevance cannot pass through the model's {node.kind} operation, which follows a bank"
        )
    leaves = {name: values[name].detach().requires_grad_() for name in sources}
    with torch.enable_grad():
        output = node.evaluate({**values, **leaves}, len(relevance))
    routes = node.kind in _ROUTING
    gradients = torch.autograd.grad(
        output, list(leaves.values()), relevance if routes else _ratio(relevance, output)
    )
    return {name: g if routes else values[name] * g for name, g in zip(sources, gradients, strict=True)}


def _alpha_beta(node: Node, values: Mapping[str, Tensor], relevance: Tensor) -> Tensor:
    """Shares each output's relevance among its positive and its negative contributions. Bias takes none."""
    source, weight = node.refs[:2]
    unbiased = msgspec.structs.replace(node, args=[*node.args[:2], None, *node.args[3:]])
    positive, negative = values[weight].clamp_min(0), values[weight].clamp_max(0)
    above = values[source].clamp_min(0).requires_grad_()
    below = values[source].clamp_max(0).requires_grad_()

    def layer(x: Tensor, w: Tensor) -> Tensor:
        return unbiased.evaluate({source: x, weight: w}, len(x))

    with torch.enable_grad():
        leaves, excite, inhibit = [above], layer(above, positive), layer(above, negative)
        if below.any():  # never after a ReLU, which halves the work
            leaves.append(below)
            excite, inhibit = excite + layer(below, negative), inhibit + layer(below, positive)
    ratios = [ALPHA * _ratio(relevance, excite), -BETA * _ratio(relevance, inhibit)]
    gradients = torch.autograd.grad([excite, inhibit], leaves, ratios)
    shares = [leaf.detach() * gradient for leaf, gradient in zip(leaves, gradients, strict=True)]
    return sum(shares[1:], shares[0])


def _ratio(relevance: Tensor, total: Tensor) -> Tensor:
    return torch.where(total.abs() > _TINY, relevance / total.detach(), 0)
