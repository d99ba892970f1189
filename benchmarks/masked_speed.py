"""Times masked inference on the host, one input at a time, and counts it on Cortex-M.

    python benchmarks/masked_speed.py

The paper's 784-128-10 sigmoid network runs beside the paper's scheme and onnxruntime; the
convolutional models beside --unmasked and onnxruntime. All are called from Python, in turns.
"""

import ctypes
import secrets
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import support
from support import KEPT, sized

import mantlet
from mantlet.masking import build, open_compiled, quantise
from mantlet.masking.approximations import SIGMOID, Approximation
from mantlet.network import ops, read_network, to_onnx
from mantlet.side_channel.subject import Device, subject_of
from mantlet.side_channel.survey import survey

HERE = Path(__file__).resolve().parent
PAPER_NETWORK = KEPT / "paper-network.onnx"
CONVOLUTIONAL = "zoo_mnist8_cntk", "oval_cifar_base_kw", "mlperf_tiny_resnet8"
VARIANTS = ("plain C99", "128-bit vectors", "AVX2", "AVX2 + VAES")


def shares_of(values):
    masks = np.frombuffer(secrets.token_bytes(4 * values.size), np.uint32).reshape(values.shape)
    return values.astype(np.uint32) - masks, masks.copy()


def library_call(library, prefix, codes):
    """A call on one input, as shares. It returns nothing; `label` gives its answer."""
    library[f"{prefix}_init"](secrets.token_bytes(32))
    share0, share1 = (share.tobytes() for share in shares_of(codes))
    label = (ctypes.c_uint32 * 2)()
    call = partial(library[f"{prefix}_predict_shared"], share0, share1, label)
    call.label = lambda: (call(), sum(label) % 2**32)[1]
    return call


def compiled(path, *arguments):
    subprocess.run(["cc", "-shared", "-fPIC", *arguments, "-o", path], check=True)
    return ctypes.CDLL(str(path))


def paper_library(network, path, *flags):
    library = compiled(path, "-O3", "-march=native", *flags, HERE / "paper_scheme.c")
    layers = [node.op for node in network.nodes if isinstance(node.op, ops.Dense)]
    fit = Approximation("chebyshev", 1).fit(SIGMOID)
    parts = [part for layer in layers for part in (layer.weight, layer.bias)]
    real = np.concatenate([*map(np.ravel, parts), [fit.high], fit.polynomial.coef])
    table = np.stack(shares_of(np.rint(256 * real).astype(np.int64)), axis=1).tobytes()
    ctypes.memmove(library.paper_weights, table, len(table))
    return library


def onnxruntime_calls(network, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(to_onnx(network).SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("input", x)
    binding.bind_ortvalue_output(
        "logits", onnxruntime.OrtValue.ortvalue_from_numpy(np.empty((1, network.classes), "f4"))
    )
    return {
        "onnxruntime": partial(session.run, None, {"input": x}),
        "onnxruntime, bound buffers": partial(session.run_with_iobinding, binding),
    }


def race(calls, seconds_a_turn=0.008):
    """The median time of each, in microseconds."""
    times = {name: [] for name in calls}
    for _ in range(sized(25, 1)):
        for name, call in calls.items():
            call()
            count, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds_a_turn:
                for _ in range(8):
                    call()
                count += 8
            times[name].append(1e6 * elapsed / count)
    return {name: float(np.median(each)) for name, each in times.items()}


def measure(title, network, dataset, scratch, with_paper):
    started = time.perf_counter()
    model = quantise(network, dataset)
    build(model, scratch / "masked")
    print(f"\n{title}: compiled in {time.perf_counter() - started:.1f} s, {model.approximation}")
    build(model, scratch / "unmasked", unmasked=True)
    x = dataset.test.x[:1]
    codes = model.coding.flat(x)
    libraries = {n: ctypes.CDLL(str(scratch / n / "libmodel.so")) for n in ("masked", "unmasked")}
    for level, variant in enumerate(VARIANTS if with_paper else ()):
        sources = sorted((scratch / "masked").glob("*.c"))
        path, flag = scratch / f"{level}.so", f"-DMODEL_WIDEST={level}"
        libraries[f"masked, {variant}"] = compiled(path, "-std=c99", "-O2", flag, *sources)
    calls = {name: library_call(library, "model", codes) for name, library in libraries.items()}
    assert {call.label() for call in calls.values()} == set(model.predict(x))
    if with_paper:
        for name, flags in (("scalar", ["-fno-tree-vectorize"]), ("vectorised by cc", [])):
            library = paper_library(network, scratch / f"paper{len(flags)}.so", *flags)
            rows = model.coding.flat(dataset.test.x[:1000])
            labels = [library_call(library, "paper", row).label() for row in rows]
            print(
                f"The paper's scheme, {name}: {np.mean(labels == dataset.test.y[:1000]):.1%} right"
            )
            calls[f"paper's scheme, {name}"] = library_call(library, "paper", codes)
    times = race(calls | onnxruntime_calls(network, x))
    for name, microseconds in times.items():
        print(f"  {name:34}{microseconds:10.1f} us{microseconds / times['masked']:8.2f} x masked")
    for target in ("cortex-m4", "cortex-m0"):
        for unmasked in (False, True):
            firmware = build(model, scratch / target, target=target, unmasked=unmasked)
            total = count_instructions(scratch / target)
            rest = total - firmware.generator_instructions
            print(
                f"  {target} {'unmasked' if unmasked else 'masked':9}{total:13,} instructions "
                f"(estimate {firmware.instructions:,}), "
                f"{total / firmware.parameters:.1f} a weight, "
                f"{rest / firmware.parameters:.1f} without the generator; "
                f"about {firmware.cycles:,} cycles"
            )


def count_instructions(folder):
    rng = np.random.default_rng(0)
    return survey(Device(subject_of(open_compiled(folder)), rng), rng).instructions


def main():
    digits = support.dataset("mnist")
    if not PAPER_NETWORK.exists():
        settings = {"arch": "mlp", "widths": [128], "activation": "sigmoid", "defence": "none"}
        mantlet.train(digits, out=PAPER_NETWORK, epochs=sized(None, 8), **settings)
    with tempfile.TemporaryDirectory() as scratch:
        network = read_network(PAPER_NETWORK, digits)
        measure("784-128-10", network, digits, Path(scratch, "paper"), with_paper=True)
        for name in sized(CONVOLUTIONAL, CONVOLUTIONAL[:1]):
            path, data, preprocessing = support.third_party()[name]
            network = read_network(path, support.dataset(data), **preprocessing)
            measure(name, network, support.dataset(data), Path(scratch, name), with_paper=False)


if __name__ == "__main__":
    main()
