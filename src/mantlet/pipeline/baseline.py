"""An earlier `report.json`, which a new report must not fall below."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mantlet.errors import InputError
from mantlet.output import MARK
from mantlet.pipeline.origin import TEST_SAMPLES, Origin
from mantlet.report import Change, Report
from mantlet.report.changes import since
from mantlet.results import JSON_FORMAT, check_format, plain


@dataclass(frozen=True)
class Baseline:
    path: Path
    record: dict[str, Any]
    tolerance: float

    @classmethod
    def read(cls, path: Path, out: Path, tolerance: float) -> "Baseline":
        if path.resolve() == (out / "report.json").resolve():
            raise InputError(
                f"{path} would be replaced, and a second run would pass: copy it first"
            )
        try:
            record = json.loads(path.read_bytes(), parse_constant=int)  # NaN would pass every gate
            check_format(path, record[MARK], JSON_FORMAT)
            figures = since(record, record, tolerance)
            dict(record["run"].get("inputs", {}))
        except InputError:
            raise
        except OSError as error:
            raise InputError(f"the baseline {path} cannot be opened: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{path} is not a report.json from assess or harden") from error
        if not figures:
            raise InputError(f"{path} holds no figure to compare with")
        return cls(path, record, tolerance)

    def require_alike(self, origin: Origin, samples: int, **settings: Any) -> None:
        """Figures from other samples, or from another attack, show nothing about the model."""
        if not (earlier := self.record["evaluation"]):
            return
        for name, value in (settings | {"samples": samples}).items():
            if earlier.get(name) != value:
                raise InputError(
                    f"{self.path} has {name} {earlier.get(name)}, and this run {value}: "
                    "they cannot be compared"
                )
        now = origin.inputs[TEST_SAMPLES]
        if dict(self.record["run"].get("inputs", {})).get(TEST_SAMPLES, now) != now:
            raise InputError(f"{self.path} is of other test samples, or other --bounds")

    def changes_to(self, report: Report) -> tuple[Change, ...]:
        return since(self.record, plain(report), self.tolerance)
