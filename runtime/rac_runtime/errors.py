"""What we tell users: progress, and errors that they can put right."""

import importlib
import logging
from types import ModuleType

log = logging.getLogger("rac_edge")

_TOOLKIT = "install rac-edge with the [cpu] or [gpu] extra"
_REMEDIES = {
    "torch": _TOOLKIT,
    "onnx": _TOOLKIT,
    "onnx_ir": _TOOLKIT,
    "onnxscript": _TOOLKIT,
    "safetensors": _TOOLKIT,
    "scipy": "install rac-edge with the [cpu], [gpu] or a [jetpack] extra, or install scipy",
    "tqdm": _TOOLKIT,
    "filelock": _TOOLKIT,
    "timm": "install rac-edge with the [models] extra",
    "torchvision": "install rac-edge with the [models] extra",
    "pillow_heif": "for HEIC photos, install rac-edge with the [heic] extra",
    "onnxruntime": "install rac-edge with the [onnxruntime], [cpu] or [gpu] extra",
    "cuda": "install rac-edge with the [gpu], [jetpack6] or [jetpack7] extra",
    "tensorrt": "install rac-edge with the [gpu] extra, or on Jetson use the system's python3-libnvinfer",
    "openvino": "install rac-edge with the [openvino] extra",
    "pynvml": "install rac-edge with the [gpu] extra",
    "tensorrt_rtx": "install tensorrt-rtx",
}


class RacError(Exception):
    """Bad input, a damaged file, or a missing package or device. The message is one line."""


class BadArgument(RacError):
    """A fault of the calling program, not of a bundle or a device."""


class UnreadableImage(RacError):
    """One damaged or missing file, which need not stop the work on the others."""


def summary(error: BaseException) -> str:
    """The first line of another library's error, for quoting in ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def missing_package(error: ModuleNotFoundError) -> RacError:
    package = (error.name or "").partition(".")[0]
    return RacError(f"the {package} package is missing: {_REMEDIES.get(package, 'install it')}")


def require(module: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that holds it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing_package(error) from error
    except ImportError as error:
        raise RacError(f"{module} is installed but does not load: {summary(error)}") from error


def printable(text: str) -> str:
    """Escapes what would break a line or drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
