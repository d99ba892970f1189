"""Puts together the network that a recipe trains: fixed first layers, trunks and a head."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mantlet.data import Dataset
from mantlet.errors import InputError
from mantlet.masking import find_device, footprint
from mantlet.network import Network, Node, Runner, ops
from mantlet.network.ops import show_shape
from mantlet.network.simplify import simplify
from mantlet.training.architectures import ARCHITECTURES
from mantlet.training.defaults import completed, head_of, is_picture, typical_samples
from mantlet.training.heads import HEADS, without_decoder
from mantlet.training.layers import ACTIVATIONS, Layers, deployable
from mantlet.training.recipe import Recipe

DEFAULT_DEVICE = "stm32f407"

_LARGEST_SIDE = 64  # larger pictures are averaged down to it first
_RAMP = 0.6  # of the greys that an attack cannot reach from black or white
_WIDTHS = [step / 32 for step in range(32, 1, -1)]
_FINE_STEPS = 127  # fewer may be meant as a defence
_COMPARED, _LEAST_AGREEMENT = 500, 0.95
_SPARE_RAM = 5 * 1024  # for the guard


def new_network(dataset: Dataset, eps: float, recipe: Recipe, side: int | None = None) -> Network:
    """For a `completed` recipe. It ends at the head's own outputs, ahead of any decoder."""
    architecture, layers = ARCHITECTURES[str(recipe.arch)], Layers(dataset.shape, recipe.seed)
    widths = architecture.widths if recipe.widths is None else recipe.widths
    if recipe.arch != "mlp" and len(widths) != len(architecture.widths):
        takes = ",".join(map(str, architecture.widths))
        how = f"--widths such as {takes}" if takes else "--width, not --widths"
        raise InputError(f"--arch {recipe.arch} takes {how}")
    layers.width = recipe.width or 1
    layers.activation = ACTIVATIONS[recipe.activation or architecture.activation]
    _front(layers, dataset, eps, recipe, side)
    head = HEADS[str(recipe.head)](dataset.classes)
    start, ends = layers.last, []
    for _ in range(architecture.trunks if head.is_code else 1):
        layers.last = start
        architecture.trunk(layers, widths)
        ends.append(layers.last)
    if len(ends) > 1:
        layers.add(ops.Concat(0), *ends)
    head.attach(layers, len(ends), architecture.bit_widths)
    return layers.network(dataset.class_names)


def without_rounding(given: Network, dataset: Dataset) -> Network:
    """An int8 model as a float one, unless it relies on its steps or on their limits.

    New weights are floats, so the rounding would only slow the attacks and the firmware.
    """

    def smooth(node: Node) -> Node:
        if not isinstance(op := node.op, ops.Quantize) or op.high - op.low < _FINE_STEPS:
            return node
        if op.low == 0 and node.inputs[0] not in rectified:  # an exporter's way to write a ReLU
            return replace(node, op=ops.Relu())
        return replace(node, op=ops.Affine(np.ones((), "f4"), np.zeros((), "f4")))

    rectified = {node.name for node in given.nodes if isinstance(node.op, ops.Relu)}
    if (nodes := tuple(map(smooth, given.nodes))) == given.nodes:
        return given
    floats, x = simplify(replace(given, nodes=nodes)), typical_samples(dataset)[:_COMPARED]
    before, after = (Runner(network)(x).argmax(1) for network in (given, floats))
    return floats if np.mean(before == after) >= _LEAST_AGREEMENT else given


def with_head(given: Network, recipe: Recipe) -> Network:
    """A given model without its decoder, or with a new head in place of its last layer."""
    own, last = head_of(given), type(given.nodes[-1].op)
    if own == "ecoc" == recipe.head and (bits := without_decoder(given)):
        return bits
    if own == "softmax" == recipe.head:
        return given
    if own != "softmax" or last is not ops.Dense:
        raise InputError(
            f"--head {recipe.head} replaces a last dense layer of scores, and this model ends in "
            + ("a code: drop --head" if own != "softmax" else last.__name__)
        )
    layers = Layers.after(given.up_to(given.nodes[-1].inputs[0]), recipe.seed)
    HEADS[str(recipe.head)](given.classes).attach(layers, 1, ())
    return layers.network(given.class_names, given.provenance)


def sized_for(
    device: str, dataset: Dataset, eps: float, recipe: Recipe, firmware: Mapping[str, Any]
) -> tuple[Recipe, Network]:
    """The widest network whose masked firmware fits. `firmware` holds options of `compile`."""
    if recipe.arch is None and recipe.widths is None and is_picture(dataset):
        recipe = replace(recipe, arch="tiny")
    recipe = completed(recipe, dataset, eps, None)
    head, ram = HEADS[str(recipe.head)](dataset.classes), find_device(device).ram - _SPARE_RAM

    def at(width: float) -> tuple[Recipe, Network]:
        sized = replace(recipe, width=width)
        return sized, new_network(dataset, eps, sized, _LARGEST_SIDE // 2)

    def ram_of(width: float) -> int:
        network = head.decoding(deployable(at(width)[1]))
        return footprint(network, None, device, dataset.domain, **firmware).ram_bytes

    def fits(width: float) -> bool:
        try:
            return ram_of(width) <= ram
        except InputError:
            return False

    widths = [recipe.width] if recipe.width else _WIDTHS
    width = widths[bisect_left(widths, True, hi=len(widths) - 1, key=fits)]
    if width == widths[-1]:
        ram_of(width)  # refuses, with the sizes, if even this does not fit
    return at(width)


def _front(layers: Layers, dataset: Dataset, eps: float, recipe: Recipe, side: int | None) -> None:
    """The fixed layers, which bring a sample to values of about unit size."""
    is_image, shape = dataset.domain.is_image, dataset.shape
    if recipe.threshold:
        if not is_image or eps >= 0.5:
            raise InputError("--threshold is for images, and an --eps below 0.5")
        slope = 1 / (_RAMP * (1 - 2 * eps))
        layers.add(ops.Affine(np.array(slope, "f4"), np.array((1 - slope) / 2, "f4")))
        layers.add(ops.Clip(0.0, 1.0))
    is_whole = recipe.arch == "mlp" and side is None
    if (
        is_image
        and not is_whole
        and (by := math.ceil(max(shape[1:]) / (side or _LARGEST_SIDE))) > 1
    ):
        window = min(by, shape[1]), min(by, shape[2])
        layers.add(ops.AveragePool(window, window))
    if not recipe.threshold:
        layers.add(_standardiser(typical_samples(dataset), (0, 2, 3) if is_image else (0,)))
    if recipe.arch == "mlp":
        layers.reshape(math.prod(layers.shape()))
    elif len(shape) == 2:
        layers.reshape(1, *shape)
    elif len(shape) != 3:
        raise InputError(
            f"--arch {recipe.arch} takes samples with two or three axes, and these have the shape "
            f"{show_shape(shape)}: use --arch mlp"
        )


def _standardiser(x: NDArray, axes: tuple[int, ...]) -> ops.Affine:
    x = x.astype(np.float64)
    # The floor keeps a feature that is seldom anything but zero from becoming huge.
    spread = np.maximum(x.std(axes, keepdims=True), np.ptp(x, axes, keepdims=True) / 10)[0]
    scale = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    shift = -x.mean(axes, keepdims=True)[0] * scale
    return ops.Affine(scale.astype(np.float32), shift.astype(np.float32))


def without_standardiser(network: Network) -> Network:
    """Folds the scaling of an image into the dense layer that follows, once training is over."""
    nodes: list[Any] = list(network.nodes)
    kinds = [type(node.op) for node in nodes]
    at = kinds.index(ops.Affine) if ops.Affine in kinds else len(kinds)
    if kinds[at : at + 3] != [ops.Affine, ops.Reshape, ops.Dense]:
        return network
    affine, flat, dense = nodes[at : at + 3]
    scale, shift = (np.broadcast_to(a, affine.shape).ravel() for a in affine.op.arrays().values())
    folded = ops.Dense(dense.op.weight * scale, dense.op.bias + dense.op.weight @ shift)
    nodes[at : at + 3] = replace(flat, inputs=affine.inputs), replace(dense, op=folded)
    return replace(network, nodes=tuple(nodes))
