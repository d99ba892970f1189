import typing

__version__: str

# Under this condition mypy reads the stages in their own order, and so keeps their types.
if typing.TYPE_CHECKING:
    from . import attacks as attacks
    from . import data as data
    from . import detection as detection
    from . import network as network
    from . import training as training
    from .comparison import compare as compare
    from .data import load_data as load_data
    from .detection import guard as guard
    from .errors import CheckError as CheckError
    from .errors import InputError as InputError
    from .evaluation import evaluate as evaluate
    from .masking import compile as compile
    from .network import load as load
    from .pipeline import assess as assess
    from .pipeline import demo as demo
    from .pipeline import harden as harden
    from .pipeline import inspect as inspect
    from .pipeline import predict as predict
    from .side_channel import cpa as cpa
    from .side_channel import leakage as leakage
    from .side_channel.tvla import tvla as tvla
    from .training import explain as explain
    from .training import train as train
    from .workers import alone as alone
