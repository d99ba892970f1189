"""CSV and its relatives, as spreadsheets and scripts save them: one sample a row."""

import csv
import gzip
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mantlet.data.formats.table import feature_columns, is_row_number, named_label
from mantlet.data.samples import (
    MAX_BYTES,
    Part,
    Samples,
    Source,
    check_size,
    joined,
    listed,
    reading,
)
from mantlet.errors import InputError
from mantlet.progress import log

_SEPARATORS = ("\t", ";", "|", ",", None)
"""None is any white space. The comma comes late, as it may also be a decimal mark."""
_HEAD = 200
_LONGEST_LINE = 2**26
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.I | re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_NOT_BLANK = re.compile(r'[^\s,;|"]')


def read_tables(paths: Mapping[Part, Sequence[Path]]) -> Source:
    # The training file comes first, as it sets the order of the features.
    parts = {part: list(map(_Table, paths[part])) for part in sorted(paths, key="train".__ne__)}
    first, *others = (table for tables in parts.values() for table in tables)
    for table in others:
        if differing := set(first.names) ^ set(table.names):
            raise InputError(
                f"{first.path} and {table.path} differ in the columns {listed(sorted(differing))}; "
                "make them agree, or name one file"
            )
    label = first.label()
    features = feature_columns([name for name in first.names if name != label], first.path)
    if (notes := list(filter(first.is_text, features))) and len(notes) < len(features):
        log.warning("%s: columns without numbers are left out: %s.", first.path, listed(notes))
        features = [name for name in features if name not in notes]
    return {
        part: joined([table.samples(label, features) for table in tables])
        for part, tables in parts.items()
    }


class _Table:
    def __init__(self, path: Path) -> None:
        self.path = path
        head = list(itertools.islice(self._lines(), _HEAD))
        if not head:
            raise InputError(f"{path} is empty")
        with reading(path, "CSV"):
            self._separator, self._width = self._layout([line for _, line in head])
            rows = [self._cells(line) for _, line in head]
        start, header = _find_header(rows, self._width)
        self._body = [row for row in rows[start:] if len(row) == self._width]
        if not self._body:
            raise InputError(f"{path} has a header and no samples")
        self._first_line = head[start][0]
        self._places: dict[str, int] = {}
        for place in range(self._width):
            name = header[place] if header else f"column {place + 1}"
            if (header and name) or any(row[place] for row in self._body):
                if name in self._places:
                    raise InputError(f"{path} has two columns named {name!r}")
                self._places[name] = place
        self.names = list(self._places)

    def label(self) -> str:
        """By name; else the only column of text; else the end column that counts classes."""
        if name := named_label(self.names):
            return name
        names = [name for name in self.names if not is_row_number(name)]
        found = [n for n in names if not any(_is_number(r[self._places[n]]) for r in self._body)]
        if not found and names:
            ends = dict.fromkeys((names[0], names[-1]))
            found = [name for name in ends if _counts_classes(self._column(name))]
        if len(found) != 1:
            raise InputError(
                f"{self.path}: cannot tell which of {listed(found or names)} holds the labels; "
                "name that column 'label' in a header row"
            )
        log.info("%s has no column named 'label', so %r is taken as it.", self.path, found[0])
        return found[0]

    def is_text(self, name: str) -> bool:
        """Cells such as "3 kg" or "$3" are a feature in the wrong form, to be reported."""
        return not any(re.match(r"\W*\d", row[self._places[name]]) for row in self._body)

    def samples(self, label: str, features: Sequence[str]) -> Samples:
        labels = self._column(label)
        shape = (len(labels), len(features))
        check_size(self.path, shape)
        return Samples(str(self.path), shape, partial(self._numbers, features, len(labels)), labels)

    def _lines(self, first: int = 1) -> Iterator[tuple[int, str]]:
        """The lines that hold anything, with their numbers."""
        opener = gzip.open if self.path.suffix.lower() == ".gz" else open
        size = 0
        with (
            reading(self.path, "UTF-8 text"),
            opener(self.path, "rt", encoding="utf-8-sig") as file,
        ):
            for number, line in enumerate(iter(partial(file.readline, _LONGEST_LINE), ""), 1):
                size += len(line)
                if size > MAX_BYTES or len(line) == _LONGEST_LINE:
                    raise InputError(
                        f"{self.path} is over the limit of {MAX_BYTES >> 30} GiB of text, or "
                        f"{_LONGEST_LINE >> 20} MiB a line"
                    )
                if number >= first and _NOT_BLANK.search(line):
                    yield number, line.rstrip("\n")

    def _layout(self, lines: list[str]) -> tuple[str | None, int]:
        """The separator that cuts most lines into equally many cells, and that number."""
        for separator in _SEPARATORS:
            widths = Counter(len(_split(line, separator)) for line in reversed(lines))
            width, count = widths.most_common(1)[0]
            if width > 1 and 2 * count >= len(lines):
                return separator, width
        raise InputError(f"{self.path} is not a table with features and a label in each row")

    def _cells(self, line: str) -> list[str]:
        return [cell.strip() for cell in _split(line, self._separator)]

    def _column(self, name: str) -> NDArray[np.str_]:
        """Also checks that every row is whole."""
        place, separator, cells = self._places[name], self._separator, []
        with reading(self.path, "CSV"):
            for number, line in self._lines(self._first_line):
                if separator and '"' not in line:
                    width = line.count(separator) + 1
                    row = line.split(separator, place + 1)
                else:
                    width = len(row := _split(line, separator))
                if width != self._width:
                    raise InputError(
                        f"{self.path}, line {number}, has {width} cells, not {self._width}"
                    )
                if len(cell := row[place].strip()) > 255 or not cell:
                    fault = "over 255 characters" if cell else "nothing"
                    raise InputError(f"{self.path}, line {number}, has {fault} in {name!r}")
                cells.append(cell)
        column = np.array(cells)
        if all(map(_is_number, set(cells))):
            return np.char.replace(column, ",", ".")
        return column

    def _numbers(self, names: Sequence[str], count: int) -> NDArray:
        with suppress(ValueError):
            values = np.loadtxt(
                (line for _, line in self._lines(self._first_line)),
                np.float32,
                delimiter=self._separator,
                usecols=[self._places[name] for name in names],
                quotechar='"',
                comments=None,
                ndmin=2,
            )
            if len(values) == count:  # an unclosed quote swallows rows
                return values
        with reading(self.path, "CSV"), np.errstate(over="ignore"):
            return self._numbers_cell_by_cell(names)

    def _numbers_cell_by_cell(self, names: Sequence[str]) -> NDArray:
        """Reads decimal commas, and names the cell that is not a number."""
        rows, comma, comma_is_decimal, has_point = [], "", False, False
        for number, line in self._lines(self._first_line):
            row = self._cells(line)
            cells = [row[self._places[name]].replace("\N{MINUS SIGN}", "-") for name in names]
            for name, cell in zip(names, cells, strict=True):
                if not _is_number(cell):
                    fault = (
                        f"has {cell[:40]!r}, which is not a plain number," if cell else "is empty"
                    )
                    raise InputError(f"{self.path}, line {number}, {fault} in {name!r}")
                has_point |= "." in cell
                if "," in cell:
                    comma = comma or f"line {number}, has {cell!r}"
                    comma_is_decimal = comma_is_decimal or not _MAYBE_THOUSANDS.fullmatch(cell)
            rows.append(np.array([float(cell.replace(",", ".")) for cell in cells], np.float32))
        if comma and (has_point or not comma_is_decimal):
            raise InputError(
                f"{self.path}, {comma}, whose comma could mark decimals or thousands; save it with "
                "decimal points and no thousands separators"
            )
        return np.stack(rows)


def _split(line: str, separator: str | None) -> list[str]:
    if '"' not in line:
        return line.split(separator)
    text = line if separator else line.strip()
    return next(csv.reader([text], delimiter=separator or " ", skipinitialspace=True))


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _find_header(rows: list[list[str]], width: int) -> tuple[int, list[str] | None]:
    """The first row of samples, and the header above it. Titles come before both."""
    for number, row in enumerate(rows):
        texts = [cell for cell in row if cell and not _is_number(cell)]
        filled = sum(map(bool, row))
        if len(row) != width:
            if _is_number(row[0]):
                return number, None  # a damaged row of samples, to be reported and not skipped
            continue
        row[0] = row[0].lstrip("# ")  # as numpy.savetxt writes a header
        below = [other for other in rows[number + 1 :] if len(other) == width]
        # A class may be called "target" too, but then the name comes again.
        label = named_label(row)
        is_named = label and all(other[row.index(label)] != label for other in below)
        if is_named and filled > 1:
            return number + 1, row
        is_title = row[0] in texts and filled <= max(1, width // 2)
        is_under_header = below and not any(map(_is_number, below[0])) and all(below[0][1:])
        if is_title or (texts and is_under_header):
            continue
        if width > 3 and row == [str(place) for place in range(width)]:
            return number + 1, None  # as pandas writes unnamed columns
        is_header = len(texts) == filled or _names_channels(row, texts, below)
        return (number + 1, row) if is_header else (number, None)
    return len(rows), None


def _names_channels(row: list[str], texts: list[str], below: list[list[str]]) -> bool:
    """Rising numbers, such as wavelengths, beside a word that is no sample's class."""
    numbers = [float(cell.replace(",", ".")) for cell in row if _is_number(cell)]
    rising = len(numbers) > 2 and all(a < b for a, b in itertools.pairwise(numbers))
    if len(texts) != 1 or not rising:
        return False
    classes = {other[row.index(texts[0])] for other in below}
    return texts[0] not in classes and not any(map(_is_number, classes))


def _counts_classes(column: NDArray[np.str_]) -> bool:
    """Whole numbers that repeat, from 0 or 1 and without gaps."""
    distinct = np.unique(column).tolist()
    if not all(map(_is_number, distinct)) or not 2 <= len(distinct) < len(column):
        return False
    values = sorted(set(map(float, distinct)))
    return any(values == list(range(start, start + len(values))) for start in (0, 1))
