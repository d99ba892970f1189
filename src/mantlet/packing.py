"""Dataclasses with arrays in them, as JSON beside those arrays. Reading them runs no code."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


def packed(value: Any, arrays: dict[str, Any], name_of: Callable[[type], str]) -> Any:
    """As JSON, with arrays moved to `arrays`. `name_of` gives each dataclass's stored name."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: packed(getattr(value, name), arrays, name_of) for name in names}
        return {"type": name_of(type(value)), "fields": fields}
    if isinstance(value, np.ndarray):
        arrays[name := f"array{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, Mapping):
        return {"items": packed(tuple(value.items()), arrays, name_of)}
    if isinstance(value, tuple | list):
        return [packed(item, arrays, name_of) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def unpacked(value: Any, arrays: Mapping[str, NDArray], kind_of: Callable[[str], type]) -> Any:
    """Every sequence comes back as a tuple."""
    if isinstance(value, list):
        return tuple(unpacked(item, arrays, kind_of) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays[value["array"]]
    if "items" in value:
        return dict(unpacked(value["items"], arrays, kind_of))
    fields = {name: unpacked(item, arrays, kind_of) for name, item in value["fields"].items()}
    return kind_of(value["type"])(**fields)
