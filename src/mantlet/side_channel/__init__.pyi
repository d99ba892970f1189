from .assessment import leakage as leakage
from .campaign import check_traces as check_traces
from .correlation import cpa as cpa
from .tvla import Tvla as Tvla
from .tvla import tvla as tvla
