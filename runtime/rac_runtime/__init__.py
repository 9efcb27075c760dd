"""Run rac-edge bundles. Needs neither torch nor onnx."""

from rac_runtime.classifier import Classifier
from rac_runtime.errors import RacError
from rac_runtime.execute.counters import Counters
from rac_runtime.format.verdicts import Decision, Result
from rac_runtime.pixels.frames import Frame
from rac_runtime.pixels.images import Preprocessing

__all__ = ["Classifier", "Counters", "Decision", "Frame", "Preprocessing", "RacError", "Result"]
