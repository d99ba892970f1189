import numpy as np
import pytest
import torch

from mantlet import masking
from mantlet.attacks import Threat, perturb
from mantlet.data import Split, load_data
from mantlet.network import Builder, to_module
from mantlet.network.ops import Add, Affine, AveragePool, Dense, Reshape
from mantlet.training.augmentation import AUGMENTATIONS, shift
from mantlet.training.holdout import hold_out
from mantlet.training.optimisers import orthogonalised
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job
from mantlet.training.stem import Stem

CPU = torch.device("cpu")


def linear_behind(*ops):
    builder = Builder((2, 6, 6))
    for op in ops:
        builder.add(op)
    size = int(np.prod(builder.shape()))
    builder.add(Reshape((size,)))
    weight = np.random.default_rng(0).standard_normal((2, size), "f4")
    builder.add(Dense(weight, np.zeros(2, "f4")))
    return builder.network()


@pytest.mark.parametrize(("strides", "body_input"), [((2, 2), (18,)), ((1, 1), (2, 6, 6))])
def test_an_attack_behind_the_stem_is_as_strong_as_on_the_input_and_no_stronger(
    strides, body_input
):
    scale = np.random.default_rng(1).standard_normal((2, 6, 6), "f4")
    network = linear_behind(Affine(scale, scale), AveragePool((2, 2), strides))
    stem, whole = Stem(network, CPU), to_module(network)
    assert stem.body.input_shape == body_input
    x = torch.rand(16, 2, 6, 6, generator=torch.Generator().manual_seed(0))
    y, threat, body = torch.zeros(16, dtype=torch.long), Threat(0.05), to_module(stem.body)
    centre, behind = stem(x, threat)
    # PGD solves a linear model with two classes exactly.
    expected = whole(perturb(whole, x, y, threat, steps=4))
    torch.testing.assert_close(body(perturb(body, centre, y, behind, steps=4)), expected)
    torch.testing.assert_close(to_module(stem.joined(stem.body))(x), whole(x))


def test_the_stem_ends_where_the_graph_forks():
    builder, one = Builder((4,)), np.ones(4, "f4")
    fork = builder.add(Affine(one, one))
    builder.add(Add(), builder.add(Affine(-one, one)), fork)
    builder.add(Dense(np.eye(4, dtype="f4"), one))
    assert len(Stem(builder.network(), CPU).body.nodes) == 3


@pytest.mark.parametrize(
    ("shape", "bounds"),
    [((1, 28, 28), None), ((3, 32, 32), None), ((128, 9), (0, 1)), ((13,), "data")],
)
def test_the_default_network_fits_an_stm32f407_and_uses_it(shape, bounds):
    x = np.random.default_rng(0).random((40, *shape), "f4")
    dataset = load_data((x, np.arange(40) % 10), bounds=bounds)
    network = Job.of(None, dataset, 0.1, Recipe(), "stm32f407").untrained
    masking.footprint(network, "cortex-m4", "stm32f407")
    assert 15_000 < network.parameters < 192 * 1024 / 8


def test_held_out_samples_keep_the_classes_in_proportion():
    y = np.repeat([0, 1, 2], [700, 200, 100])
    _, held_out = hold_out(Split(np.zeros((1000, 1), "f4"), y))
    assert np.bincount(held_out.y).tolist() == [175, 50, 25]


def test_shifts_reach_every_neighbour_and_no_further():
    images = torch.zeros(200, 1, 5, 5)
    images[:, 0, 2, 2] = 1
    places = shift(images, torch.Generator().manual_seed(0)).nonzero()[:, 2:]
    assert len(places) == 200
    assert set(map(tuple, places.tolist())) == {(i, j) for i in (1, 2, 3) for j in (1, 2, 3)}


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_an_augmentation_changes_images_and_keeps_them_images(name):
    images = torch.rand(8, 3, 16, 20, generator=torch.Generator().manual_seed(0))
    changed = AUGMENTATIONS[name](images.clone(), torch.Generator().manual_seed(1))
    assert changed.shape == images.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    assert not torch.equal(changed, images)


@pytest.mark.parametrize("shape", [(16, 80), (80, 16)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    matrix *= torch.linspace(0.2, 1, shape[1])
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    values = left.T @ orthogonalised(matrix) @ right.T
    assert 0.6 < values.diag().min() <= values.diag().max() < 1.25
    assert (values - values.diag().diag()).abs().max() < 0.1
