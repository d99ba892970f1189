"""Architectures, heads and the layers that exist only in training."""

import numpy as np
import pytest
import scipy.linalg
import torch
from torch import distributions, nn
from torch.nn import functional as F

import mantlet
from mantlet import masking
from mantlet.data import demo_digits, load_data
from mantlet.errors import InputError
from mantlet.network import Runner, ops, to_module
from mantlet.training.architectures import ARCHITECTURES
from mantlet.training.heads import HEADS, hadamard_code
from mantlet.training.layers import Bottleneck, Layers, deployable, learnable
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job
from mantlet.training.trainee import Trainee
from tests.training.helper import small_digits

CPU = torch.device("cpu")


def noise(*shape, classes=10, bounds=None):
    x = np.random.default_rng(0).random((40, *shape), "f4")
    return load_data((x, np.arange(40) % classes), bounds=bounds)


def job(dataset, eps=0.1, **settings):
    return Job.of(None, dataset, eps, Recipe(**settings))


@pytest.mark.parametrize(
    ("arch", "shape", "published"),
    [
        ("madry", (1, 28, 28), 3_274_634),
        ("carlini", (3, 32, 32), 1_147_978),
        ("resnet8", (3, 32, 32), 77_706),
        ("resnet18", (3, 32, 32), 11_169_162),
        ("vgg16", (3, 32, 32), 14_719_818),
        ("mobilenet", (3, 32, 32), 3_206_282),
    ],
)
def test_at_full_width_the_size_is_the_published_one_with_batch_norm_folded(arch, shape, published):
    network = job(noise(*shape), arch=arch).untrained
    assert sum(node.op.parameters for node in network.nodes if node.op.learned) == published


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("shape", [(3, 32, 32), (9, 3)])
def test_every_architecture_exports_what_it_learnt_and_has_a_masked_form(arch, shape):
    dataset = noise(*shape, bounds=None if len(shape) == 3 else (0, 1))
    start = job(dataset, arch=arch, width=1 / 32).start
    model, x = to_module(start, trainable=True), torch.from_numpy(dataset.train.x)
    for _ in range(3):
        model(x)  # moves the running statistics
    exported = deployable(model.to_network())
    np.testing.assert_allclose(Runner(exported)(x), model.eval()(x).detach(), atol=1e-4)
    assert not masking.lowering.unsupported(exported)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (4, 2), (3, 2)])
def test_a_normalised_convolution_learns_as_pytorchs_two_layers_do(kernel, stride):
    layers = Layers((3, 9, 8))
    layers.conv(6, kernel, stride, activated=False)
    ours = to_module(learnable(layers.network()), trainable=True)
    conv = nn.Conv2d(3, 6, kernel, stride, 1, bias=False)
    conv.weight.data = ours.layers[0].weight.detach().clone()
    theirs = nn.Sequential(conv, nn.BatchNorm2d(6))
    x = torch.randn(5, 3, 9, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for is_training in True, False:
        found = []
        for model, weight in (ours, ours.layers[0].weight), (theirs, conv.weight):
            y = model.train(is_training)(x)
            found.append([y, *torch.autograd.grad(y.sin().sum(), [x, weight])])
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("is_training", [True, False])
def test_no_point_in_the_box_is_worse_than_the_interval_bound(head, is_training):
    start = job(noise(1, 8, 8), arch="tiny", width=0.25, head=head).start
    model = Trainee(start, HEADS[head](10), CPU).train(is_training)
    for layer in model.body.layers:
        layer.training &= not isinstance(layer.op, Bottleneck)
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(20, 1, 8, 8, generator=generator), torch.arange(20) % 10
    clean = model.head.loss(model.outputs(x), y)
    torch.testing.assert_close(model.head.loss(model.worst(x, x, y), y), clean, atol=1e-3, rtol=0)
    model.eval()
    worst = model.head.loss(model.worst(x - 0.01, x + 0.01, y), y)
    for _ in range(20):
        corner = x + 0.01 * torch.randn(x.shape, generator=generator).sign()
        assert (model.head.loss(model.outputs(corner), y) <= worst).all()


@pytest.mark.parametrize("classes", [2, 3, 10, 16, 17, 100])
def test_code_words_are_rows_of_a_hadamard_matrix(classes):
    code = hadamard_code(classes)
    bits = code.shape[1]
    assert bits == 8 or bits < 2 * classes
    np.testing.assert_array_equal(code, scipy.linalg.hadamard(bits)[:classes])


def test_tanhens_has_four_trunks_that_each_decide_four_bits():
    start = job(noise(1, 28, 28), arch="tanhens", head="ecoc").start
    assert sum(node.op.parameters for node in start.nodes if node.op.learned) == 216_144
    model = to_module(start, trainable=True).eval()
    firsts = [layer.weight for layer in model.layers if layer.op.describe().count("32x1x5x5")]
    bits = model(torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))).sum(0)
    for place, bit in enumerate(bits):
        slopes = torch.autograd.grad(bit, firsts, retain_graph=True)
        assert [bool(slope.any()) for slope in slopes] == [n == place // 4 for n in range(4)]


def test_the_ecoc_loss_is_a_hinge_on_each_bit():
    bits, y = torch.randn(6, 16, generator=torch.Generator().manual_seed(0)), torch.arange(6)
    code = torch.tensor(scipy.linalg.hadamard(16)).float()
    expected = F.margin_ranking_loss(bits, 0 * bits, code[y], margin=1)
    torch.testing.assert_close(HEADS["ecoc"](10).loss(bits, y).mean(), expected)


def test_the_vib_loss_is_the_likelihood_plus_beta_times_the_divergence():
    start = job(noise(6, bounds=(0, 1)), widths=[8], head="ecoc-vib").start
    model, x, y = Trainee(start, HEADS["ecoc-vib"](10), CPU), torch.rand(5, 6), torch.arange(5)
    model.beta = 0.3
    nodes = zip(start.nodes, model.body.layers, strict=True)
    node, layer = next(pair for pair in nodes if isinstance(pair[0].op, Bottleneck))
    features = model.features(x, node.inputs[0])
    spread = F.softplus(F.conv2d(features, layer.spread_weight, layer.spread_bias))
    latent = distributions.Normal(F.conv2d(features, layer.weight, layer.bias), spread)
    kl = distributions.kl_divergence(latent, distributions.Normal(0, 1)).sum() / 5 / 16
    layer.noise = torch.randn_like(spread)
    bits = model.from_features(latent.mean + spread * layer.noise, node.name)
    targets = torch.tensor(hadamard_code(10)[y] > 0).float()
    expected = F.binary_cross_entropy((1 + bits.tanh()) / 2, targets) + 0.3 * kl
    torch.testing.assert_close(model.judge(x, y).loss, expected, atol=1e-4, rtol=1e-4)

    def redrawn():
        model.redraw()
        return model(x)

    assert not torch.equal(redrawn(), redrawn())
    model.eval()
    assert torch.equal(redrawn(), redrawn())


def test_beta_follows_its_schedule():
    seen = []

    def watching(step):
        seen.append(step.model.beta)
        return step.clean.loss

    settings = {"head": "ecoc-vib", "defence": watching, "widths": [8], "batch_size": 2}
    mantlet.train(noise(6, bounds=(0, 1)), 0.1, beta=[0, 0.2, 0.2], epochs=2, **settings)
    np.testing.assert_allclose(seen, np.minimum(0.4 * np.arange(len(seen)) / len(seen), 0.2))


def test_the_threshold_is_for_near_binary_images_only():
    def has_threshold(dataset, **settings):
        return any(isinstance(node.op, ops.Clip) for node in job(dataset, **settings).start.nodes)

    digits = demo_digits()
    assert has_threshold(digits)
    assert not has_threshold(digits, defence="none")
    assert not has_threshold(digits, threshold=False)
    assert not has_threshold(noise(1, 28, 28))
    dim = load_data((digits.train.x * 0.4, digits.train.y))
    assert not has_threshold(dim)


def test_a_given_model_takes_a_code_and_keeps_it_when_tuned_again(tmp_path):
    digits = small_digits()
    plain = mantlet.train(digits, defence="none", widths=[32], epochs=4).network
    file = tmp_path / "coded.onnx"
    coded = mantlet.train(digits, 0.05, file, from_model=plain, head="ecoc", epochs=12)
    assert coded.validation.clean_accuracy > 0.7
    again = mantlet.train(digits, 0.05, from_model=file, epochs=0.2)
    assert again.given.clean_accuracy == coded.validation.clean_accuracy
    np.testing.assert_array_equal(
        again.checkpoints[-1].network.nodes[-1].op.weight, hadamard_code(10)
    )
    with pytest.raises(InputError, match="ends in a code"):
        mantlet.train(digits, 0.05, from_model=coded.network, head="softmax")


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("defence", ["none", "adv", "trades", "mart", "awp", "help", "fast", "ibp"])
def test_heads_defences_and_cafe_combine(head, defence):
    settings = {"arch": "tiny", "width": 0.25, "attack_steps": 1, "batch_size": 16, "epochs": 1}
    dataset = noise(1, 16, 16, classes=3)
    result = mantlet.train(dataset, 0.05, head=head, defence=defence, cafe=True, **settings)
    first, last = (Runner(result.checkpoints[n].network)(dataset.test.x) for n in (0, -1))
    assert np.isfinite(last).all()
    assert last.shape == (len(dataset.test), 3)
    assert not np.array_equal(first, last)


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "ecoc-vib", "defence": "trades", "cafe": True, "arch": "tiny", "threshold": True},
        {"head": "ecoc", "defence": "none", "arch": "tanhens", "width": 0.125, "epochs": 4},
    ],
    ids=["vib", "tanhens"],
)
def test_a_coded_model_evaluates_guards_and_compiles(settings, tmp_path):
    digits, file = small_digits(1000), tmp_path / "m.onnx"
    mantlet.train(digits, 0.05, file, **{"width": 0.5, "attack_steps": 1, "epochs": 6, **settings})
    found = mantlet.evaluate(file, digits, 0.05, effort="quick", limit=50)
    assert found.robust_accuracy > 0.3
    mantlet.guard(file, digits, 0.2, tmp_path / "guarded.onnx")
    mantlet.compile(file, digits, tmp_path / "host")
    labels = [mantlet.predict(tmp_path / name, digits).labels for name in ("guarded.onnx", "host")]
    assert np.mean(np.equal(*labels)) > 0.97
