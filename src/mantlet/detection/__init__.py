"""A detector of adversarial inputs, fused into the model's ONNX graph."""

from mantlet.detection.calibration import check_false_alarms
from mantlet.detection.fit import FALSE_ALARMS, Guard, guard

__all__ = ["FALSE_ALARMS", "Guard", "check_false_alarms", "guard"]
