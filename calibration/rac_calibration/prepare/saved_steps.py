"""The finished steps of a calibration, kept on disk so that a stopped one can go on."""

import hashlib
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor

from rac_runtime import RacError
from rac_runtime.errors import log
from rac_runtime.format.storage import write_file
from rac_training.loop import Checkpoint
from rac_training.models.weights import tensor_bytes

_PREFIX = "rac-calibrate-"
_SECONDS_BETWEEN_CHECKPOINTS = 20
# A step's folder or file, or a draft of the file.
_STEP = re.compile(r"[0-9a-f]{32}(\.safetensors)?|\.[0-9a-f]{32}\.safetensors\.partial-\w+")
# Each workspace that this thread holds through `resumable`, with the jobs that it has begun there.
_resumable_jobs = ContextVar[dict[Path, set[Path]]]("resumable_jobs")


class SavedSteps:
    """Steps are known by all that they depend on, so that none is ever reused for another job."""

    def __init__(self, workspace: Path, job: bytes) -> None:
        self._folder = workspace / f"{_PREFIX}job-{hashlib.sha256(job).hexdigest()[:32]}"
        if self._folder.is_dir():
            log.info("Resuming from %s", workspace)
        own = _resumable_jobs.get({}).get(workspace, set())
        own.add(self._folder)
        for other in sorted(set(workspace.glob(f"{_PREFIX}job-*")) - own):
            log.warning(
                "%s is from another model or other images: delete it if you will not resume it", other
            )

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
def fresh_files(workspace: Path, names: Iterable[str]) -> Iterator[dict[str, Path]]:
    """Paths for what is quick to make again, in place of any that a killed process left."""
    folder = workspace / f"{_PREFIX}pixels"
    paths = {name: folder / name for name in names}
    _remove(folder, paths.values())
    folder.mkdir(exist_ok=True)
    try:
        yield paths
    finally:
        _remove(folder, paths.values())


@contextmanager
def locked(workspace: Path) -> Iterator[None]:
    """Keeps other calibrations out, unless `resumable` is doing so for this one."""
    with nullcontext() if workspace in _resumable_jobs.get({}) else _lock(workspace):
        yield


@contextmanager
def resumable(workspace: Path) -> Iterator[Path]:
    """A workspace for one process at a time. If the block succeeds, its own steps are deleted."""
    jobs = set[Path]()
    token = _resumable_jobs.set({**_resumable_jobs.get({}), workspace: jobs})
    try:
        with _lock(workspace):
            yield workspace
            for job in filter(Path.is_dir, jobs):
                _remove(job, [path for path in job.iterdir() if _STEP.fullmatch(path.name)])
    except BaseException:
        if any(map(Path.is_dir, jobs)):
            log.warning("The work so far is in %s: repeat the command to resume, or delete it", workspace)
        raise
    finally:
        _resumable_jobs.reset(token)
        with suppress(OSError):
            workspace.rmdir()


@contextmanager
def _lock(workspace: Path) -> Iterator[None]:
    workspace.mkdir(parents=True, exist_ok=True)
    lock = FileLock(workspace / f"{_PREFIX}lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RacError(f"another calibration is using {workspace}: wait, or choose another folder") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


def _remove(folder: Path, ours: Iterable[Path]) -> None:
    """The folder goes too, unless it holds something else."""
    for path in ours:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
