from .assessment import check_traces as check_traces
from .assessment import leakage as leakage
from .correlation import cpa as cpa
from .tvla import Tvla as Tvla
from .tvla import tvla as tvla
