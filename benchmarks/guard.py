"""`guard` on models from other people: what it finds, what it adds, and its time at batch 1."""

import timeit
from pathlib import Path

import onnxruntime

import mantlet
from mantlet.network import read_network, to_onnx

SHARED = Path(__file__).resolve().parents[2] / "shared"
CASES = [
    ("omlt_mlp_logsoftmax", "mnist", "0.1", 1),
    ("zoo_mnist8_cntk", "mnist", "0.1", 1),
    ("zoo_mnist8_cntk", "mnist", "0.3", 1),
    ("mlperf_tiny_resnet8", "cifar10", "8/255", 255),
    ("mlperf_tiny_resnet8", "cifar10", "2/255", 255),
]


def microseconds(model, sample):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    runs = timeit.repeat(lambda: session.run(None, {"input": sample}), number=100, repeat=10)
    return 1e4 * min(runs)


def main():
    datasets = {name: mantlet.load_data(SHARED / "data" / name) for name in ("mnist", "cifar10")}
    for name, data, eps, scale in CASES:
        dataset = datasets[data]
        network = read_network(SHARED / "models" / f"{name}.onnx", dataset, scale=scale)
        result = mantlet.guard(network, dataset, eps)
        bare, guarded = (
            microseconds(m, dataset.test.x[:1]) for m in (to_onnx(network), result.model)
        )
        found = ", ".join(
            f"{d.attack} {d.detection_rate:.1%} of {d.successful}" for d in result.detection
        )
        print(
            f"{name} at {eps}: false alarms {result.false_alarms:.1%}, with noise "
            f"{result.noisy_false_alarms:.1%}; {found}; {result.bytes_added / 1000:.0f} kB; "
            f"{bare:.0f} -> {guarded:.0f} us; fitted and measured in {result.seconds:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
