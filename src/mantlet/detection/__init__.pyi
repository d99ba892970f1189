from .calibration import check_false_alarms as check_false_alarms
from .fit import FALSE_ALARMS as FALSE_ALARMS
from .fit import guard as guard
from .result import Guard as Guard
from .runtime import Monitor as Monitor
from .runtime import Verdict as Verdict
