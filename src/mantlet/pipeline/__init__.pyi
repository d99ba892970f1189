from .assessment import assess as assess
from .hardening import demo as demo
from .hardening import harden as harden
from .inspection import Inspection as Inspection
from .inspection import inspect as inspect
from .prediction import Prediction as Prediction
from .prediction import predict as predict
