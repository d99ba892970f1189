"""The forms in which a Python caller gets a trained model back."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from mantlet.network import Network, to_module
from mantlet.results import NOT_IN_JSON


@dataclass(frozen=True, kw_only=True)
class Trained:
    network: Network = field(repr=False, metadata=NOT_IN_JSON)
    """The trained model, which every other function takes."""
    state_dict: dict[str, Tensor] | None = field(default=None, repr=False, metadata=NOT_IN_JSON)
    """For the `load_state_dict` of an `nn.Module` that was trained as itself."""

    @property
    def module(self) -> nn.Module:
        """The trained model as `load` gives it: frozen, with its preprocessing inside."""
        return to_module(self.network)
