"""The finished steps of a calibration, kept on disk so that a stopped one can go on."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from rac_runtime import RacError
from rac_runtime.errors import log
from rac_runtime.storage import write_file
from rac_training.loop import Checkpoint
from rac_training.weights import tensor_bytes

_PREFIX = "rac-calibrate-"
_SECONDS_BETWEEN_CHECKPOINTS = 20


class Progress:
    """Steps are known by all that they depend on, so that none is ever reused for another job."""

    def __init__(self, workspace: Path, job: bytes) -> None:
        self._folder = workspace / f"{_PREFIX}job-{hashlib.sha256(job).hexdigest()[:32]}"
        if self._folder.is_dir():
            log.info("Resuming from %s", workspace)
        for other in set(workspace.glob(f"{_PREFIX}job-*")) - {self._folder}:
            shutil.rmtree(other)

    def path(self, *step: object) -> Path:
        return self._folder / hashlib.sha256(repr(step).encode()).hexdigest()[:32]

    def tensors(self, step: object, compute: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        path = self.path(step).with_suffix(".safetensors")
        if not path.exists():
            write_file(path, tensor_bytes(compute()))
        return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}

    def checkpoint(self, *step: object) -> Checkpoint:
        return Checkpoint(self.path(*step).with_suffix(".safetensors"), "", _SECONDS_BETWEEN_CHECKPOINTS)


@contextmanager
def fresh_folder(workspace: Path) -> Iterator[Path]:
    """For what is quick to make again. It takes the place of one that a killed process left."""
    folder = workspace / f"{_PREFIX}pixels"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@contextmanager
def resumable(workspace: Path) -> Iterator[Path]:
    """A workspace for one process at a time, whose steps stay unless the block succeeds."""
    workspace.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workspace / f"{_PREFIX}lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RacError(f"another calibration is using {workspace}: wait, or choose another output") from None
    try:
        yield workspace
        for job in workspace.glob(f"{_PREFIX}job-*"):
            shutil.rmtree(job)
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            workspace.rmdir()
        if any(workspace.glob(f"{_PREFIX}job-*")):
            log.warning("The work so far is in %s: repeat the command to resume, or delete it", workspace)
