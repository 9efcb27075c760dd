"""An optimiser that trains small convolutional nets in few epochs."""

from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.7
# The quintic Newton-Schulz iteration of Muon (Jordan et al., 2024).
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 3


class OrthogonalMomentum(torch.optim.Adam):
    """Muon for convolutions, whose scale BatchNorm must make irrelevant, and Adam for the rest.

    PyTorch's own Muon takes no 4-D weights, and computes in bfloat16, which most CPUs emulate slowly.
    """

    def __init__(self, model: nn.Module, convolution_rate: float, other_rate: float) -> None:
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        kernels = [parameter for parameter in trained if parameter.ndim == 4]
        others = [parameter for parameter in trained if parameter.ndim != 4]
        groups: list[dict[str, Any]] = [{"params": kernels, "lr": convolution_rate}, {"params": others}]
        super().__init__(groups, other_rate, betas=(0.9, 0.99), fused=True)
        for kernel in kernels:  # where a checkpoint finds them. Adam expects a step in every state.
            self.state[kernel] = {"momentum": torch.zeros_like(kernel), "step": torch.zeros(())}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        group = self.param_groups[0]
        for kernel in group["params"]:
            momentum = self.state[kernel]["momentum"].lerp_(kernel.grad, 1 - _MOMENTUM)
            update = _orthogonalised(kernel.grad.lerp(momentum, _MOMENTUM).flatten(1))
            kernel.mul_(len(kernel) ** 0.5 / kernel.norm()).sub_(update.view(kernel.shape), alpha=group["lr"])
            kernel.grad = None  # so that Adam passes it over
        return super().step(closure)


def _orthogonalised(matrix: Tensor) -> Tensor:
    a, b, c = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix
