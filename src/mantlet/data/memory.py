"""Data that a Python caller already holds: arrays, tensors and loaders."""

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data.formats.arrays import Stored, read_named
from mantlet.data.samples import (
    LABEL_NAMES,
    SAMPLE_NAMES,
    Samples,
    Source,
    check_size,
    preferred,
    reading,
)
from mantlet.errors import InputError
from mantlet.progress import log


def read_memory(source: Any) -> Source:
    if isinstance(source, Mapping):
        arrays = {
            str(name): Stored(_shape(value), partial(_array, value))
            for name, value in source.items()
        }
        return read_named(arrays, "the data")
    if _is_pair(source) and all(_is_labelled(half) for half in source):
        return {
            "train": _samples(source[0], "the training data"),
            "test": _samples(source[1], "the test data"),
        }
    return {"all": _samples(source, "the data")}


def _samples(source: Any, origin: str) -> Samples:
    class_names = None
    if _is_torch(source, "Dataset"):
        loader = sys.modules["torch.utils.data"].DataLoader
        source = loader(source, batch_size=256)
    if _is_torch(source, "DataLoader"):
        names = getattr(source.dataset, "classes", None)
        class_names = tuple(map(str, names)) if isinstance(names, list | tuple) else None
        torch, source = sys.modules["torch"], _in_order(source)
        # Iterating draws from the global generator, which belongs to the caller.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            x, y = _gathered(source, origin)
            if not isinstance(source.dataset, torch.utils.data.IterableDataset):
                _notice_randomness(source, x, origin)
    elif _is_pair(source):
        x, y = map(_array, source)
    else:
        raise InputError(
            "data must be a path, a name, (x, y) arrays or a DataLoader, and is of type "
            f"{type(source).__name__}"
        )
    return Samples(origin, x.shape, lambda: x, y, class_names)


def _in_order(loader: Any) -> Any:
    """Every sample, in the data set's order: splits and seeds must not depend on a shuffle."""
    data, sampler = sys.modules["torch.utils.data"], loader.sampler
    if type(loader) is not data.DataLoader or loader.batch_size is None:
        return loader
    rows: Any
    if type(sampler) is data.SubsetRandomSampler:
        rows = sorted(map(int, sampler.indices))
    elif type(sampler) in (data.SequentialSampler, data.RandomSampler, data.DistributedSampler):
        whole = getattr(sampler, "data_source", loader.dataset)
        if type(sampler) is data.RandomSampler and len(sampler) != len(whole):
            return loader
        rows = range(len(whole))
    else:
        return loader
    kept = "batch_size", "num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context"
    return data.DataLoader(loader.dataset, sampler=rows, **{k: getattr(loader, k) for k in kept})


def _notice_randomness(loader: Any, x: NDArray, origin: str) -> None:
    again, _ = _gathered(islice(loader, 1), origin)
    if not np.array_equal(again, x[: len(again)], equal_nan=x.dtype.kind == "f"):
        log.warning(
            "The loader of %s is random, and mantlet reads it once. For new variations in each "
            "epoch, give plain samples and train's augment option.",
            origin,
        )


def _gathered(batches: Iterable[Any], origin: str) -> tuple[NDArray, NDArray]:
    xs, ys, count = [], [], 0
    for batch in batches:
        if isinstance(batch, Mapping):
            keys = preferred(batch, (*SAMPLE_NAMES, "pixel_values")), preferred(batch, LABEL_NAMES)
            batch = [batch[key] for key in keys if key]
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(f"each batch of {origin} must hold samples and labels")
        xs.append(np.atleast_1d(_array(batch[0])))
        ys.append(_array(batch[1]))
        count += len(xs[-1])
        check_size(origin, (count, *xs[0].shape[1:]))
    if not xs:
        raise InputError(f"{origin} holds no samples")
    with reading(origin, "batches of one shape"):
        return np.concatenate(xs), np.concatenate(ys)


def _array(value: Any) -> NDArray:
    with reading("the data", "an array"):
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            value = (value.float() if value.is_floating_point() else value).numpy()
        array = np.asarray(value)
        return np.array(array.tolist()) if array.dtype == object else array


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if hasattr(value, "shape") else _array(value).shape


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2


def _is_labelled(value: Any) -> bool:
    if _is_pair(value):
        return all(getattr(half, "ndim", 0) for half in value)
    return _is_torch(value, "DataLoader") or _is_torch(value, "Dataset")


def _is_torch(value: Any, kind: str) -> bool:
    """Whoever holds a torch object has imported torch, so this module need not."""
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(value, getattr(module, kind))
