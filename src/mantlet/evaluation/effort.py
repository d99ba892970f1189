"""How much each stage of the cascade may spend."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

EffortName = Literal["quick", "default", "thorough"]


class Budget(NamedTuple):
    share: float
    """How many of the nearest samples or pairs take part, as a share of the survivors."""
    steps: int
    restarts: int = 1


@dataclass(frozen=True)
class Effort:
    targets: int
    probe_steps: int
    rounds: tuple[Budget, ...]
    encores: int
    """How often the last round may run again, while it still breaks samples."""
    apgd: Budget
    square: Budget
    fab: Budget | None
    blind_queries: int
    """For Square on every survivor, once gradients have proved useless."""
    certificate_work: float
    """Multiplications a sample, for linear bounds on hidden values."""


EFFORTS: dict[str, Effort] = {
    "quick": Effort(
        targets=9,
        probe_steps=3,
        rounds=(Budget(0.2, 18), Budget(0.02, 30, 3)),
        encores=0,
        apgd=Budget(0.01, 20),
        square=Budget(0.01, 100),
        fab=None,
        blind_queries=500,
        certificate_work=0,
    ),
    "default": Effort(
        targets=9,
        probe_steps=5,
        rounds=(Budget(1, 21), Budget(0.15, 45, 4), Budget(0.03, 90, 12)),
        encores=3,
        apgd=Budget(0.05, 100),
        square=Budget(0.03, 600, 2),
        fab=None,
        blind_queries=5000,
        certificate_work=1e9,
    ),
    "thorough": Effort(
        targets=30,
        probe_steps=30,
        rounds=(Budget(3, 60, 2), Budget(0.5, 120, 10), Budget(0.1, 300, 30)),
        encores=3,
        apgd=Budget(0.25, 100, 5),
        square=Budget(0.1, 5000, 2),
        fab=Budget(0.05, 100),
        blind_queries=20000,
        certificate_work=1e10,
    ),
}
