from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

import mantlet
from mantlet.cli.common import Data, Json, number_list, save_json, say, sharing, table
from mantlet.errors import InputError

_NETWORK, _DEFENCE, _OPTIMISER = (
    Parameter(group=Group(name, sort_key=place))
    for place, name in enumerate(("The network", "The defence", "The optimiser"))
)


@sharing("epochs", "minutes", "bounds", "scale", "mean", "std", "seed")
def train(
    recipe: Path | None = None,
    /,
    *,
    data: Data | None = None,
    out: Path | None = None,
    eps: Annotated[str | None, Parameter(allow_leading_hyphen=True)] = None,
    from_model: Annotated[Path | None, Parameter(name="--from"), _NETWORK] = None,
    arch: Annotated[str | None, _NETWORK] = None,
    width: Annotated[float | None, _NETWORK] = None,
    widths: Annotated[tuple[int, ...] | None, number_list(int), _NETWORK] = None,
    device: Annotated[str | None, _NETWORK] = None,
    activation: Annotated[str | None, _NETWORK] = None,
    threshold: Annotated[bool | None, Parameter(negative="--no-threshold"), _NETWORK] = None,
    head: Annotated[str | None, _NETWORK] = None,
    beta: Annotated[tuple[float, ...] | None, number_list(float), _NETWORK] = None,
    defence: Annotated[str | None, _DEFENCE] = None,
    cafe: Annotated[bool | None, _DEFENCE] = None,
    regression: Annotated[str | None, _DEFENCE] = None,
    tradeoff: Annotated[float | None, _DEFENCE] = None,
    attack_steps: Annotated[int | None, _DEFENCE] = None,
    step_size: Annotated[float | None, _DEFENCE] = None,
    overshoot: Annotated[float | None, _DEFENCE] = None,
    eps_warm_up: Annotated[float | None, _DEFENCE] = None,
    augment: Annotated[str | None, _DEFENCE] = None,
    optimiser: Annotated[str | None, _OPTIMISER] = None,
    rate: Annotated[float | None, _OPTIMISER] = None,
    decay: Annotated[float | None, _OPTIMISER] = None,
    batch_size: Annotated[int | None, _OPTIMISER] = None,
    json: Json = None,
    **shared: Any,
) -> None:
    """Train a robust model, or make one of yours robust.

    What you leave open follows the best recipe measured for your kind of data.
    A run that is killed goes on when you repeat its command.

    Args:
        recipe: A TOML file with any of these options. Options given here win.
        out: The ONNX file to write.
        eps: The attack to train against, such as 0.1 or 8/255. Pixels span 0 to 1.
        from_model: Start from this model's layers and weights.
        arch: mlp, tiny, cnn, carlini, alexnet, mobilenet, squeezenet,
            vgg16, resnet8, resnet18, madry or tanhens.
        width: A factor on the size of every layer, such as 0.25.
        widths: The layers' sizes, such as 128,64. Without --arch they are dense.
        device: Take the widest network whose masked firmware fits this part, such as stm32f407.
        activation: relu, silu, elu, sigmoid or tanh.
        threshold: Push each pixel towards black or white first. For near-binary images.
        head: softmax, ecoc or ecoc-vib.
        beta: The weight of ecoc-vib's bottleneck; several, such as 0,0.1, are a schedule.
        defence: adv, trades, mart, awp, help, fast, ibp (certified) or none.
        cafe: Then estimate causal features, and inoculate the model with them.
        regression: For --cafe: scaled, or paper for the authors' rate and penalty.
        tradeoff: The weight of robustness in trades, mart, awp, help and ibp.
        attack_steps: Of PGD, for each batch.
        step_size: Of PGD, as a share of eps.
        overshoot: Train against this multiple of eps.
        eps_warm_up: The share of the run in which eps rises from zero.
        augment: none, or any of shift, crop, flip, warp and blend, with commas between.
        optimiser: muon, adamw, adam or sgd.
        rate: The peak learning rate.
        decay: The weight decay.
        batch_size: Samples a step.
    """
    options = {name: value for name, value in locals().items() if name not in ("json", "shared")}
    options["augment"] = None if augment is None else augment.split(",")
    from mantlet.training.run import arguments

    settings = arguments(**options, **shared)
    if "out" not in settings:
        raise InputError("give --out, the ONNX file to write")
    result = mantlet.train(**settings)
    save_json(json, result)
    say(
        f"Trained {result.parameters:,} parameters for {round(result.epochs, 2):g} epochs "
        f"in {result.seconds:.0f} s"
    )
    under = "Certified" if result.defence == "ibp" else "Under PGD"
    rows = [(f"{result.validation.samples:,} validation samples", "Clean", under)]
    for name, point in ("Before", result.given), ("Trained", result.validation):
        if point:
            robust = "-" if point.robust_accuracy is None else f"{point.robust_accuracy:.1%}"
            rows.append((name, f"{point.clean_accuracy:.1%}", robust))
    table(rows)
    say(f"Wrote {settings['out']}; `mantlet evaluate` measures it on test data")
