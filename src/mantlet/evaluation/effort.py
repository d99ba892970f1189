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
    last_round: Budget
    most_last_rounds: int
    """It runs again for as long as it breaks samples, up to this many times."""
    apgd: Budget
    square: Budget
    fab: Budget | None
    blind_queries: int
    """For Square on every survivor, once gradients have proved useless."""
    evasion: Budget
    """For the attack on a detector, which meets every broken sample."""
    certificate_work: float
    """Multiplications a sample, for linear bounds on hidden values."""


EFFORTS: dict[str, Effort] = {
    "quick": Effort(
        targets=9,
        probe_steps=3,
        rounds=(Budget(0.2, 18),),
        last_round=Budget(0.03, 45, 2),
        most_last_rounds=1,
        apgd=Budget(0.01, 20),
        square=Budget(0.01, 100),
        fab=None,
        blind_queries=500,
        evasion=Budget(1, 50, 3),
        certificate_work=0,
    ),
    "default": Effort(
        targets=9,
        probe_steps=5,
        rounds=(Budget(1, 21), Budget(0.15, 48, 3)),
        last_round=Budget(0.025, 150, 9),
        most_last_rounds=4,
        apgd=Budget(0.05, 100),
        square=Budget(0.03, 600, 2),
        fab=None,
        blind_queries=5000,
        evasion=Budget(1, 90, 8),
        certificate_work=1e9,
    ),
    "thorough": Effort(
        targets=30,
        probe_steps=30,
        rounds=(Budget(3, 60, 2), Budget(0.5, 150, 9)),
        last_round=Budget(0.05, 600, 30),
        most_last_rounds=4,
        apgd=Budget(0.25, 100, 5),
        square=Budget(0.1, 5000, 2),
        fab=Budget(0.05, 100),
        blind_queries=20000,
        evasion=Budget(1, 300, 21),
        certificate_work=1e10,
    ),
}
