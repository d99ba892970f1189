"""A detector of adversarial inputs: fused into the model's ONNX graph, or run beside it."""

from mantlet.detection.calibration import check_false_alarms
from mantlet.detection.fit import FALSE_ALARMS, guard
from mantlet.detection.result import Guard
from mantlet.detection.runtime import Monitor, Verdict

__all__ = ["FALSE_ALARMS", "Guard", "Monitor", "Verdict", "check_false_alarms", "guard"]
