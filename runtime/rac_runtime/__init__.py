"""Run rac-edge bundles. Needs neither torch nor onnx."""

from rac_runtime.classifier import Classifier
from rac_runtime.counters import Counters
from rac_runtime.errors import RacError
from rac_runtime.frames import Frame
from rac_runtime.images import Preprocessing
from rac_runtime.plan import Decision, Result

__all__ = ["Classifier", "Counters", "Decision", "Frame", "Preprocessing", "RacError", "Result"]
