"""Each stage on a model far larger than any device holds: `microsoft/resnet-50`.

    python benchmarks/large_model.py [STEP ...]

It downloads the model from Hugging Face. The pictures are crops of scikit-learn's two photographs,
labelled by the model itself. Commands get its ONNX export, and functions the `nn.Module`.
`certify` has an eps so small that the picture survives, and the last two steps must be refused.
"""

import argparse
import warnings
from functools import partial

from support import KEPT, call, command_line, run, sized

import mantlet

PREPROCESSING = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
MODEL, DATA = KEPT / "resnet-50.onnx", KEPT / "resnet-50-crops.npz"
SIDE, TRAIN, TEST = sized(224, 64), 20, sized(80, 10)
GIVEN = {"data": DATA, **PREPROCESSING}
ATTACKED = GIVEN | {"eps": "2/255"}
STEPS = {
    "inspect": ("inspect", {"data": DATA}),
    "predict": ("predict", GIVEN | {"limit": TEST // 10}),
    "predict-10x": ("predict", GIVEN),
    "evaluate": ("evaluate", ATTACKED | {"limit": sized(4, 1)}),
    "evaluate-10x": ("evaluate", ATTACKED | {"limit": sized(40, 2)}),
    "certify": ("evaluate", GIVEN | {"eps": "1e-5", "attack": "fgsm", "limit": 1}),
    "guard": ("guard", ATTACKED | {"false_alarms": 0.2, "device": "stm32f407", "out": KEPT / "no"}),
    "compile": ("compile", GIVEN | {"out": KEPT / "no"}),
}


def resnet():
    from transformers import ResNetForImageClassification

    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()


def prepare():
    import numpy as np
    import torch
    from sklearn.datasets import load_sample_images
    from sklearn.feature_extraction.image import extract_patches_2d

    crop = partial(extract_patches_2d, max_patches=(TRAIN + TEST) // 2, random_state=0)
    x = np.concatenate([crop(photo, (SIDE, SIDE)) for photo in load_sample_images().images])
    x = np.random.default_rng(0).permutation(x)
    model, mean, std = resnet(), *map(np.float32, PREPROCESSING.values())
    fed = torch.tensor((x / np.float32(255) - mean) / std).permute(0, 3, 1, 2)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        y = torch.cat([model(part).logits.argmax(1) for part in fed.split(4)]).numpy()
        KEPT.mkdir(parents=True, exist_ok=True)
        np.savez(DATA, x_train=x[:TRAIN], y_train=y[:TRAIN], x_test=x[TRAIN:], y_test=y[TRAIN:])
        torch.onnx.export(model, (fed[:1],), MODEL, dynamo=False)


def as_function(step):
    (name, options), model = STEPS[step], resnet()

    def job():
        try:
            getattr(mantlet, name)(model, **options)
        except mantlet.InputError as error:
            return f"refused: {error}"
        return ""

    print(*call(job), sep="   ")


def main(steps, only):
    if not MODEL.exists():
        run([__file__, "--child", "prepare"])
    for step in steps:
        name, options = STEPS[step]
        if only != "function":
            cost, printed = run(command_line(name, MODEL, **options), statuses=(0, 2))
            lines = [line for line in printed.splitlines() if "%" in line or "error" in line]
            print(f"{step:13}command  {cost}   {' | '.join(lines[:3])}", flush=True)
        if only != "command":
            print(f"{step:13}function {run([__file__, step, '--child', 'function'])[1]}", end="")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("steps", nargs="*", help=f"by default {', '.join(STEPS)}")
    parser.add_argument("--only", choices=("command", "function"))
    parser.add_argument("--child", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child == "prepare":
        prepare()
    elif given.child:
        as_function(given.steps[0])
    else:
        main(given.steps or sized(STEPS, ["predict", "compile"]), given.only)
