"""Parquet: Hugging Face's image layout, a column of arrays, or a plain table."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from mantlet.data.formats.images import Pictures, decoded
from mantlet.data.formats.table import feature_columns, named_label
from mantlet.data.samples import (
    MAX_BYTES,
    SAMPLE_NAMES,
    Part,
    Samples,
    Source,
    check_size,
    joined,
    listed,
    preferred,
    reading,
)
from mantlet.errors import InputError
from mantlet.progress import log


def read_parquet(paths: Mapping[Part, Sequence[Path]]) -> Source:
    parts = {part: [_Shard(path) for path in files] for part, files in paths.items()}
    if "test" in parts and len(parts) > 1 and all(map(_Shard.is_unlabelled, parts["test"])):
        log.warning("%s has no labels (all are -1), and is left out.", parts.pop("test")[0].path)
    first, *others = (shard for shards in parts.values() for shard in shards)
    for shard in others:
        if (shard.columns, shard.class_names) != (first.columns, first.class_names):
            raise InputError(f"{first.path} and {shard.path} differ in columns or class names")
    if not first.has_pictures:
        return {part: joined([s.numbers() for s in shards]) for part, shards in parts.items()}
    return decoded({part: _pictures(shards) for part, shards in parts.items()})


def _pictures(shards: Sequence["_Shard"]) -> Pictures:
    def fetch(rows: NDArray[np.int64]) -> Iterator[tuple[str, bytes]]:
        for shard in shards:
            yield from shard.pictures(rows)
            rows = rows - len(shard.labels)

    labels = np.concatenate([shard.labels for shard in shards])
    return Pictures(str(shards[0].path), fetch, labels, shards[0].class_names)


class _Shard:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "Parquet"), pq.ParquetFile(path) as file:
            schema, layout = file.schema_arrow, file.metadata
            groups = [layout.row_group(number) for number in range(layout.num_row_groups)]
            self._group_rows = [group.num_rows for group in groups]
            check_size(path, (sum(self._group_rows),))
            if sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise InputError(f"{path} unpacks to over the limit of {MAX_BYTES >> 30} GiB")
            info = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {})
            named = {
                name: tuple(map(str, feature["names"]))
                for name, feature in info.get("features", {}).items()
                if isinstance(feature, dict) and "names" in feature
            }
            label = next(iter(named)) if len(named) == 1 else named_label(schema.names)
            if label is None:
                raise InputError(f"{path} has no column 'label', only {listed(schema.names)}")
            self.class_names = named.get(label)
            self.labels = self._array(file.read([label]), label)
            self._choose_columns([field for field in schema if field.name != label])

    def _choose_columns(self, fields: list[pa.Field]) -> None:
        pictures = [field.name for field in fields if _is_picture(field.type)]
        whole = pictures or [field.name for field in fields if _is_list(field.type)]
        if len(whole) > 1:
            if not (usual := preferred(whole, SAMPLE_NAMES)):
                raise InputError(f"{self.path} has samples in {listed(whole)}; name one 'image'")
            whole = [usual]
        self.has_pictures = bool(pictures)
        self.columns = whole or feature_columns([field.name for field in fields], self.path)

    def is_unlabelled(self) -> bool:
        return self.labels.dtype.kind == "i" and bool((self.labels == -1).all())

    def pictures(self, rows: NDArray[np.int64]) -> Iterator[tuple[str, bytes]]:
        """Reads only the row groups that hold `rows`."""
        start = 0
        for group, count in enumerate(self._group_rows):
            wanted = rows[np.searchsorted(rows, start) : np.searchsorted(rows, start + count)]
            if len(wanted):
                with reading(self.path, "Parquet"), pq.ParquetFile(self.path) as file:
                    column = file.read_row_group(group, self.columns).column(0)
                    cells = column.take(wanted - start)
                    if pa.types.is_struct(cells.type):
                        cells = cells.flatten()[cells.type.get_field_index("bytes")]
                    contents = cells.to_pylist()
                for row, content in zip(wanted, contents, strict=True):
                    if not isinstance(content, bytes):
                        raise InputError(f"{self.path} has no embedded picture in row {row}")
                    yield f"{self.path}, row {row}", content
            start += count

    def numbers(self) -> Samples:
        with reading(self.path, "Parquet"), pq.ParquetFile(self.path) as file:
            if not len(self.labels):
                raise InputError(f"{self.path} holds no samples")
            first = self._values(next(file.iter_batches(1, columns=self.columns)))
        shape = (len(self.labels), *first.shape[1:])
        check_size(self.path, shape)
        read = partial(self._all_values, shape)
        return Samples(str(self.path), shape, read, self.labels, self.class_names)

    def _all_values(self, shape: tuple[int, ...]) -> NDArray:
        with reading(self.path, "Parquet"), pq.ParquetFile(self.path) as file:
            return self._values(file.read(self.columns)).reshape(shape)

    def _values(self, table: Any) -> NDArray:
        columns = [self._array(table, name) for name in self.columns]
        for name, column in zip(self.columns, columns, strict=True):
            if column.dtype.kind not in "biuf":
                raise InputError(f"{self.path}: the column {name!r} does not hold numbers")
        return columns[0] if len(columns) == 1 else np.stack(columns, axis=1)

    def _array(self, table: Any, name: str) -> NDArray:
        """A column, with an axis for each level of nested lists."""
        column = table.column(name)
        cells = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        shape = [len(cells)]
        while True:
            cells = getattr(cells, "storage", cells)
            if cells.null_count:
                raise InputError(f"{self.path}: the column {name!r} has missing values")
            if not _is_list(cells.type):
                break
            lengths = cells.value_lengths().unique().to_pylist()
            if len(lengths) > 1:
                raise InputError(f"{self.path}: the rows of {name!r} differ in length")
            shape += lengths
            cells = cells.flatten()
        values = cells.to_numpy(zero_copy_only=False)
        return (values.astype(str) if values.dtype == object else values).reshape(shape)


def _is_picture(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def _is_list(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
