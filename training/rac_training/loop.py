"""The one training loop, for trunks and for everything that calibration fits."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn
from tqdm import tqdm

from rac_runtime import RacError
from rac_runtime.format.storage import write_file
from rac_training.models.weights import read_metadata, tensor_bytes

Batch = TypeVar("Batch")
_WARM_UP_SHARE = 0.15
_LANES = 8


@dataclass(frozen=True)
class Checkpoint:
    """Where an interrupted job resumes from. `job` tells it from any other job."""

    path: Path
    job: str
    every: float = 0.0
    """The least seconds between two saves, but for the last."""

    def save(self, model: nn.Module, optimiser: torch.optim.Optimizer, epochs_done: int) -> None:
        tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{index}/{name}": tensor for name, tensor in state.items()}
        write_file(self.path, tensor_bytes(tensors, {"job": self.job, "epochs_done": str(epochs_done)}))

    def restore(self, model: nn.Module, optimiser: torch.optim.Optimizer) -> int:
        """Returns the number of epochs already done."""
        if not self.path.exists():
            return 0
        metadata = read_metadata(self.path)
        if metadata.get("job") != self.job:
            raise RacError(
                f"{self.path} is from training with other settings or images: "
                "repeat that command to resume it, or delete the file to start again"
            )
        groups: dict[str, dict[str, Tensor]] = {}
        for key, tensor in safetensors.torch.load_file(self.path).items():
            group, _, name = key.partition("/")
            groups.setdefault(group, {})[name] = tensor
        model.load_state_dict(groups.pop("model"))
        optimiser.load_state_dict(optimiser.state_dict() | {"state": {int(i): s for i, s in groups.items()}})
        for parameter, state in optimiser.state.items():  # a fused optimiser takes layouts to be the same
            like = {name: tensor for name, tensor in state.items() if tensor.ndim == parameter.ndim}
            state.update({name: torch.empty_like(parameter).copy_(tensor) for name, tensor in like.items()})
        return int(metadata["epochs_done"])


def check_device(device: str) -> None:
    if device not in ("cpu", "cuda"):
        raise RacError(f"the device must be cpu or cuda, not {device!r}")
    if device == "cuda" and not torch.cuda.is_available():
        raise RacError("no CUDA GPU is available to PyTorch")


def fit(
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    batches: Callable[[int], Iterable[Batch]],
    loss_of: Callable[[Batch], Tensor],
    *,
    epochs: int,
    steps_per_epoch: int,
    title: str,
    checkpoint: Checkpoint | None = None,
    seconds: float = math.inf,
) -> float:
    """Warms the learning rate up to the optimiser's own, then lowers it to zero.

    `batches(epoch)` must depend on the epoch alone, so that a resumed job equals an unbroken one.
    If the steps would take over `seconds`, the rate follows the clock instead, and training ends on time.
    Returns the share of the steps that were taken.
    """
    first_epoch = checkpoint.restore(model, optimiser) if checkpoint else 0
    peaks = [group["lr"] for group in optimiser.param_groups]
    steps = epochs * steps_per_epoch
    model.train()
    began = saved = time.monotonic()
    done_before, late = first_epoch / epochs, 0.0
    step = steps - 1
    with tqdm(
        desc=title, total=steps, initial=first_epoch * steps_per_epoch, disable=None, leave=False
    ) as bar:
        for epoch in range(first_epoch, epochs):
            total = torch.zeros(())
            for step, batch in enumerate(batches(epoch), start=epoch * steps_per_epoch):
                progress = max((step + 0.5) / steps, late)
                rate = min(progress / _WARM_UP_SHARE, (1 - progress) / (1 - _WARM_UP_SHARE))
                for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                    group["lr"] = peak * rate
                loss = loss_of(batch)
                optimiser.zero_grad()
                loss.backward()
                optimiser.step()
                total = total + loss.detach()
                bar.update()
                # The clock counts only after the warm-up, whose first steps are slow on any machine.
                used = (time.monotonic() - began) / max(seconds, 1e-9) * (1 - done_before) + done_before
                late = used if used > _WARM_UP_SHARE else 0.0
                if late >= 1:
                    break
            mean_loss = float(total) / steps_per_epoch
            if not math.isfinite(mean_loss):
                raise RacError(f"{title} diverged in epoch {epoch + 1}: the loss is not finite")
            bar.set_postfix(epoch=epoch + 1, loss=f"{mean_loss:.3f}")
            done = epochs if late >= 1 else epoch + 1
            if checkpoint and (done == epochs or time.monotonic() - saved >= checkpoint.every):
                checkpoint.save(model, optimiser, done)
                saved = time.monotonic()
            if late >= 1:
                break
    model.eval()
    return (step + 1) / steps


def suits_channels_last(weights: Iterable[Tensor]) -> bool:
    """It is faster, but PyTorch's CPU backward can hang on it with 1x1 kernels and few maps."""
    return all(min(w.shape[:2]) >= _LANES or w.shape[2] > 1 for w in weights if w.ndim == 4)
