"""PyTorch models, by every route: both exporters, .pt2 and the module itself."""

import json
import pickle
import types
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mantlet import InputError
from mantlet.network import Runner, as_module, match_classes, read_network
from tests.network.helpers import assert_computes, dataset, export, kinds, pixels

IMAGE = (3, 12, 12)
COMPILABLE = {
    *("Dense", "Conv", "Affine", "MaxPool", "AveragePool", "Relu", "LeakyRelu", "Clip", "Elu"),
    *("Sigmoid", "Tanh", "Silu", "Gelu", "Add", "Mul", "Concat", "Reshape", "Transpose", "Slice"),
}


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def shuffle(x, conv):
    left, right = x.chunk(2, 1)
    x = torch.cat([left, conv(right)], 1)
    return x.view(x.size(0), 2, 4, 12, 12).transpose(1, 2).reshape(x.size(0), -1, 12, 12)


def excite(x, squeeze, widen):
    return x * F.hardsigmoid(widen(squeeze(x.mean((2, 3))).relu()))[:, :, None, None]


def tokens(x, encoder, embedding):
    x = x.flatten(2).transpose(1, 2)
    x = torch.cat([embedding.weight[:1].expand(x.shape[0], -1, -1), x], 1) + embedding.weight
    return encoder(x)[:, 0]


def stem():
    return nn.Conv2d(3, 8, 3, padding=1)


def blocks():
    """Name -> (layers before the classifier, input shape, whether it must be compilable)."""
    conv, encoder = nn.Conv2d, nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    residual = Apply(lambda x, c, n: (x + n(c(x))).relu(), conv(8, 8, 3, 1, 1), nn.BatchNorm2d(8))
    shortcut = Apply(lambda x: F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, 2, 2)))
    convnext = Apply(
        lambda x, norm, dense: dense(norm(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2) + x,
        *(nn.LayerNorm(8), nn.Linear(8, 8)),
    )
    compilable = {
        "residual": [stem(), residual, nn.AdaptiveAvgPool2d(1)],
        "mobile": [
            *(stem(), nn.Hardswish(), conv(8, 8, 3, 2, 1, groups=8), nn.ReLU6()),
            *(Apply(excite, nn.Linear(8, 2), nn.Linear(2, 8)), nn.SiLU()),
        ],
        "shuffle": [stem(), Apply(shuffle, conv(4, 4, 1)), nn.MaxPool2d(3, 2, ceil_mode=True)],
        "activations": [
            *(stem(), nn.GELU(), conv(8, 8, 1), nn.GELU("tanh"), nn.PReLU(8), nn.SELU()),
            *(nn.LeakyReLU(), nn.CELU(0.5), nn.Hardtanh(), nn.Dropout(), Apply(torch.abs)),
        ],
        "pads": [
            *(nn.ZeroPad2d((0, 1, 2, 0)), conv(3, 4, 2, padding="same", dilation=3)),
            *(nn.ReflectionPad2d(1), nn.AvgPool2d(3, 2, 1), nn.ReplicationPad2d(1)),
            nn.AvgPool2d(2, 2, 1, ceil_mode=True, count_include_pad=False),
        ],
        "resized": [nn.Upsample(scale_factor=2), stem(), nn.Upsample((9, 7), mode="bilinear")],
        "maxout": [stem(), Apply(lambda x: torch.maximum(x[:, :4], x[:, 4:]).amax((2, 3)))],
        "flipped": [Apply(lambda x: x[:, [2, 1, 0]].flip(3)), stem(), nn.PixelUnshuffle(2)],
    }
    other = {
        "shortcut": [stem(), shortcut, nn.ConstantPad2d(1, 0.5)],
        "norms": [
            *(stem(), nn.GroupNorm(2, 8), nn.Mish(), nn.InstanceNorm2d(8, affine=True)),
            *(nn.LocalResponseNorm(3, 0.5), nn.Softsign(), Apply(F.normalize)),
        ],
        "convnext": [stem(), convnext],
        "transformer": [conv(3, 8, 4, 4), Apply(tokens, encoder, nn.Embedding(10, 8))],
    }
    sensor = [
        *(nn.Conv1d(3, 8, 5, padding=2), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(8, 8, 2, dilation=2), nn.AvgPool1d(3, 2, 1)),
        Apply(lambda x: x.mean(-1)),
    ]
    found = {
        name: (layers, IMAGE, name in compilable) for name, layers in (compilable | other).items()
    }
    return found | {"sensor": (sensor, (3, 20), True)}


def classifier(name):
    torch.manual_seed(0)
    layers, shape, compilable = blocks()[name]
    body = nn.Sequential(*layers, nn.Flatten())
    width = body(torch.rand(8, *shape)).shape[1]  # also moves the batch statistics
    return nn.Sequential(body, nn.Linear(width, 5)).eval(), shape, compilable


def check(network, module, shape):
    x = pixels(3, *shape, seed=5)
    with torch.no_grad():
        assert_computes(network, x, module(torch.from_numpy(x)).numpy())


@pytest.mark.parametrize("route", ["module", "opset 13, batch 4", "free batch"])
@pytest.mark.parametrize("name", blocks())
def test_kinds_of_model(name, route, tmp_path):
    module, shape, compilable = classifier(name)
    free = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "opset_version": 20}
    old = {"batch": 4, "opset_version": 14 if name == "transformer" else 13}
    model = module
    if route != "module":
        model = export(module, shape, tmp_path / "m.onnx", **(free if "free" in route else old))
    network = read_network(model, dataset(shape))
    check(network, module, shape)
    assert not compilable or set(kinds(network.expanded())) <= COMPILABLE


@pytest.mark.parametrize("name", ["mobile", "convnext"])
def test_the_newer_exporter_with_external_data(name, tmp_path):
    module, shape, _ = classifier(name)
    free = ({0: torch.export.Dim("n")},)
    export(module, shape, tmp_path / "m.onnx", 2, dynamo=True, dynamic_shapes=free)
    assert (tmp_path / "m.onnx.data").exists()
    check(read_network(tmp_path / "m.onnx"), module, shape)


def test_batch_norm_and_spelt_out_activations_fold(tmp_path):
    module = nn.Sequential(
        *(nn.ZeroPad2d(1), stem(), nn.BatchNorm2d(8), nn.GELU(), nn.BatchNorm2d(8)),
        *(nn.Conv2d(8, 4, 3), nn.SiLU(), nn.GELU("tanh"), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        *(nn.Linear(4, 3), nn.LogSoftmax(1)),
    ).eval()
    path = export(module, IMAGE, tmp_path / "m.onnx", opset_version=11, do_constant_folding=False)
    expected = "Conv Gelu Conv Silu Gelu AveragePool Reshape Dense"
    assert " ".join(kinds(read_network(path))) == expected


def saved_program(module, shape, path, **options):
    torch.export.save(torch.export.export(module, (torch.rand(2, *shape),), **options), path)
    return path


@pytest.mark.parametrize("name", ["shuffle", "transformer"])
def test_pt2(name, tmp_path):
    module, shape, _ = classifier(name)
    free = {"dynamic_shapes": ({0: torch.export.Dim("n")},)} if name == "shuffle" else {}
    check(read_network(saved_program(module, shape, tmp_path / "m.pt2", **free)), module, shape)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def rewritten(path, change):
    target = path.with_name("changed.pt2")
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return target


def test_nothing_is_ever_unpickled(tmp_path):
    marker = tmp_path / "unpickled"
    payload = pickle.dumps(Touch(marker))
    torch.save(Touch(marker), tmp_path / "zipped.pt")
    (tmp_path / "plain.onnx").write_bytes(payload)
    for name in ("zipped.pt", "plain.onnx"):
        with pytest.raises(InputError, match=r"pickled.*torch\.onnx\.export"):
            read_network(tmp_path / name)

    program = saved_program(nn.Linear(4, 3), (4,), tmp_path / "m.pt2")
    changed = rewritten(program, lambda name, old: payload if "sample_inputs" in name else old)
    assert read_network(changed).classes == 3
    changed = rewritten(program, lambda _, old: old.replace(b'pickle": false', b'pickle": true'))
    with pytest.raises(InputError, match="never unpickles"):
        read_network(changed)
    for target in ("os.getcwd", "torch.ops.aten.from_file.default"):
        swap = (b"torch.ops.aten.linear.default", target.encode())
        with pytest.raises(InputError, match=f"unsupported operators: {target}"):
            read_network(rewritten(program, lambda _, old, swap=swap: old.replace(*swap)))
    assert not marker.exists()


def test_damaged_pt2_graphs_are_bad_input(tmp_path):
    module = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Flatten(), nn.Linear(4, 3))
    program, rng, refused = (
        saved_program(module, (2, 4), tmp_path / "m.pt2"),
        np.random.default_rng(0),
        0,
    )

    def damage(name, content):
        if not name.endswith(".json") or rng.random() < 0.5:
            return content
        parent = tree = json.loads(content)
        while parent:
            key = list(parent if isinstance(parent, dict) else range(len(parent)))[
                rng.integers(len(parent))
            ]
            if not isinstance(parent[key], dict | list) or rng.random() < 0.1:
                parent[key] = [None, -1, 10**12, "", []][rng.integers(5)]
                break
            parent = parent[key]
        return json.dumps(tree)

    for _ in range(60):
        try:
            read_network(rewritten(program, damage))
        except InputError:
            refused += 1
    assert 5 < refused < 60


@pytest.mark.parametrize("route", ["module", "wrapped", "onnx", "pt2"])
def test_training_mode_is_noticed_and_set_aside(route, tmp_path, caplog):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    data, model = dataset((6,)), module
    if route == "onnx":
        mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        model = export(module, (6,), tmp_path / "m.onnx", 2, **mode)
    elif route == "pt2":
        model = saved_program(module, (6,), tmp_path / "m.pt2")
    before, x = module[1].running_mean.clone(), torch.from_numpy(data.test.x)
    ours = as_module(read_network(model, data) if route == "module" else model, data)(x)
    assert caplog.text.count("training mode") == 1
    assert module.training and module[0].weight.requires_grad
    assert torch.equal(before, module[1].running_mean)
    torch.testing.assert_close(ours, module.eval()(x).detach())


def test_training_mode_that_changes_nothing_is_not_mentioned(caplog):
    as_module(nn.Linear(6, 3), dataset((6,)))
    assert not caplog.text


def test_random_outputs_are_refused(tmp_path):
    module = Apply(lambda x, dense: dense(x + 0.1 * torch.randn_like(x)), nn.Linear(6, 3)).eval()
    files = (
        export(module, (6,), tmp_path / "m.onnx"),
        saved_program(module, (6,), tmp_path / "m.pt2"),
    )
    for model in (module, *files):
        with pytest.raises(InputError, match="random"):
            as_module(model, dataset((6,)))
    assert as_module(module, dataset((6,)), allow_random=True).is_random


@pytest.mark.parametrize(
    "ending",
    [
        lambda z: types.SimpleNamespace(logits=z),
        lambda z: {"features": 2 * z, "logits": z},
        lambda z: (z, z.sum()),
        lambda z: z.softmax(1),
        lambda z: F.log_softmax(z, -1),
        lambda z: torch.log(F.softmax(z, 1)).view(-1, 4),
        lambda z: z[:, :, None, None].sigmoid().flatten(1),
    ],
)
def test_a_module_gives_raw_scores_however_it_ends(ending):
    dense, data = nn.Linear(36, 4), dataset((1, 6, 6))
    module, x = Apply(lambda x, dense: ending(dense(x)), dense), torch.from_numpy(data.test.x)
    expected = dense((x.flatten(1) * 255 - 100) / 50).detach()
    options = {"scale": 255, "mean": 100, "std": 50}
    torch.testing.assert_close(as_module(module, data, **options)(x), expected)
    assert_computes(read_network(module, data, **options), data.test.x, expected.numpy())


def test_one_sigmoid_output_is_two_classes():
    module, data = nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()).double(), dataset((6,))
    x = torch.from_numpy(data.test.x)
    for scores in (
        as_module(module, data)(x),
        torch.from_numpy(Runner(read_network(module, data))(x)),
    ):
        torch.testing.assert_close(scores.softmax(1)[:, 1:], module(x.double()).detach().float())


def test_a_module_that_cannot_be_imported_can_still_be_attacked():
    module = Apply(lambda x, lstm: lstm(x)[0][:, -1], nn.LSTM(3, 4, batch_first=True))
    data = dataset((5, 3), image=False)
    x = torch.from_numpy(data.test.x).requires_grad_()
    as_module(module, data)(x).sum().backward()
    assert x.grad.any()
    with pytest.raises(InputError, match="unsupported operators: LSTM"):
        read_network(module, data)


def test_a_module_that_does_not_fit_the_data():
    with pytest.raises(InputError, match=r"1x6x6.*5x3"):
        as_module(nn.Linear(5, 3), dataset((1, 6, 6)))
    data = dataset((5,), classes=4)
    with pytest.raises(InputError, match="3 classes, but the data has 4"):
        match_classes(as_module(nn.Linear(5, 3), data), data)
    with pytest.raises(InputError, match="OrderedDict"):
        as_module(nn.Linear(5, 3).state_dict(), data)
