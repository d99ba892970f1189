"""A digest of a user's own function, so that an edited one never resumes from stale work."""

import hashlib
import inspect
import os
import sysconfig
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

_LIBRARIES = sysconfig.get_path("stdlib"), str(Path(__file__).parent) + os.sep


def fingerprint(value: Any) -> str:
    """Follows the user's code into the values and the functions that it names.

    What cannot be followed counts by its `repr`, which by default differs in every process.
    """
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(piece if isinstance(piece, bytes) else repr(piece).encode())
    return digest.hexdigest()[:12]


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield from (value.shape, value.tobytes())
    elif (parts := _parts(value)) is None:
        yield getattr(value, "__qualname__", value) if callable(value) else value
    elif id(value) not in seen or isinstance(value, tuple | frozenset):
        seen[id(value)] = value  # held, so that no later value gets its id
        yield len(parts)
        for part in parts:
            yield from _pieces(part, seen)


def _parts(value: Any) -> list[Any] | None:
    match value:
        case Mapping():
            return list(value.items())
        case list() | tuple():
            return list(value)
        case set() | frozenset():
            return sorted(value, key=repr)
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case FunctionType() if not _is_library(value.__code__.co_filename):
            names = sorted(_names(value.__code__))
            named = [value.__globals__[name] for name in names if name in value.__globals__]
            named += inspect.getclosurevars(value).nonlocals.values()
            # As in `config.WEIGHT`.
            own = [vars(each) for each in named if isinstance(each, ModuleType) and _is_own(each)]
            named += [members[name] for members in own for name in names if name in members]
            return [value.__code__, value.__defaults__, value.__kwdefaults__, *named]
        case FunctionType():
            return [value.__qualname__, inspect.getclosurevars(value).nonlocals]
        case type() if _is_own(inspect.getmodule(value)):
            members = vars(value).items()
            return [value.__bases__, *(m for m in members if callable(m[1]) or m[0][:2] != "__")]
        case type() | ModuleType():
            return None
    is_own = isinstance(value, torch.nn.Module) or _is_own(inspect.getmodule(type(value)))
    return [type(value), vars(value)] if is_own and hasattr(value, "__dict__") else None


def _names(code: CodeType) -> set[str]:
    inner = (_names(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _is_own(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    return not _is_library(getattr(module, "__file__", None) or _LIBRARIES[0])


def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "-packages" + os.sep in file
