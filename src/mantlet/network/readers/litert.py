"""Runs a TFLite model with LiteRT's reference kernels: those of microcontrollers, on any host.

LiteRT aborts the process on some damaged models. So a model's first run is in a process of its
own, for which this file is the script; it imports nothing of mantlet's, to start quickly.
"""

import io
import subprocess
import sys
import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def run_here(model: bytes, batches: NDArray, tensors: Sequence[int]) -> list[NDArray]:
    """The numbered tensors, each stacked over the batches."""
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    with warnings.catch_warnings(action="ignore"):
        interpreter = Interpreter(
            model_content=model,
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=len(tensors) > 1,
        )
    interpreter.allocate_tensors()
    port, results = interpreter.get_input_details()[0], []
    for batch in batches:
        interpreter.set_tensor(port["index"], batch.reshape(port["shape"]))
        interpreter.invoke()
        results.append([interpreter.get_tensor(int(index)) for index in tensors])
    return [np.stack(column) for column in zip(*results, strict=True)]


def run_apart(model: bytes, batches: NDArray, tensors: Sequence[int]) -> list[NDArray]:
    job = _packed([np.frombuffer(model, np.uint8), batches, np.array(tensors)])
    done = subprocess.run([sys.executable, "-P", __file__], input=job, capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip().splitlines()
        raise RuntimeError(said[-1] if said else "it stops at a failed check")
    return _unpacked(done.stdout)


def _packed(arrays: list[NDArray]) -> bytes:
    file = io.BytesIO()
    np.savez(file, *arrays)
    return file.getvalue()


def _unpacked(content: bytes) -> list[NDArray]:
    return list(np.load(io.BytesIO(content)).values())


if __name__ == "__main__":
    model, batches, tensors = _unpacked(sys.stdin.buffer.read())
    sys.stdout.buffer.write(_packed(run_here(model.tobytes(), batches, tensors.tolist())))
