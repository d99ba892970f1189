"""A researcher's own module, loaders and functions."""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import mantlet
from mantlet import InputError
from mantlet.fingerprint import fingerprint
from mantlet.network import Runner
from mantlet.training import loop
from tests.training.helper import robust_and_fragile, small_digits


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 6, 4, 2, 1, bias=False), nn.BatchNorm2d(6))
        self.inner = nn.Conv2d(6, 6, 3, padding=1)
        self.drop, self.last = nn.Dropout(0.1), nn.Linear(6 * 49, 10)

    def forward(self, x):
        x = self.first(x).relu()
        x = (x + self.inner(x)).relu()
        return self.last(self.drop(x.view(len(x), -1))).log_softmax(1)


@pytest.fixture(scope="module")
def digits():
    return small_digits(800)


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Net()


def test_an_untrained_module_learns_as_itself_and_takes_its_weights_back(net, digits, caplog):
    before = copy.deepcopy(net.state_dict())
    result = mantlet.train(digits, from_model=net, defence="none", epochs=5, mean=0.1, std=0.3)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert result.given is None
    assert net.training
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    assert result.state_dict["first.1.running_mean"].any()
    net.load_state_dict(result.state_dict)
    x = torch.from_numpy(digits.test.x)
    theirs = net.eval()((x - 0.1) / 0.3).detach()
    assert (theirs.argmax(1).numpy() == digits.test.y).mean() > 0.8
    torch.testing.assert_close(result.module(x).log_softmax(1), theirs, atol=1e-4, rtol=1e-4)


def test_frozen_parts_stay_and_a_trained_module_is_fine_tuned(net, digits):
    net.load_state_dict(mantlet.train(digits, from_model=net, defence="none", epochs=2).state_dict)
    net.first.eval().requires_grad_(False)
    result = mantlet.train(digits, 0.1, from_model=net, epochs=2, attack_steps=1)
    assert result.validation.robust_accuracy > result.given.robust_accuracy
    for name, value in net.state_dict().items():
        assert torch.equal(value, result.state_dict[name]) == name.startswith("first"), name


def test_lucky_or_custom_first_weights_are_not_taken_for_training():
    data, (lucky, custom) = robust_and_fragile(), (nn.Linear(8, 2) for _ in range(2))
    lucky.weight.data = torch.tensor([[-0.3], [0.3]]).repeat(1, 8)
    custom.weight.data = torch.ones(2, 8)
    for module in lucky, custom:
        assert mantlet.train(data, from_model=module, defence="none", epochs=0.1).given is None
    lucky.weight.data *= 10
    assert mantlet.train(data, from_model=lucky, defence="none", epochs=0.1).given


def test_dropout_acts_in_the_loss_and_not_in_attacks(net, digits):
    seen = set()

    def watch(step):
        step.examples  # noqa: B018
        seen.add(("attack", modes[-1]))
        loss = step.clean.loss
        seen.add(("loss", modes[-1]))
        return loss

    modes = []
    net.drop.register_forward_hook(lambda part, *_: modes.append(part.training))
    mantlet.train(digits, 0.1, from_model=net, defence=watch, epochs=0.2)
    assert seen == {("attack", False), ("loss", True)}


def test_a_killed_run_of_a_module_resumes_to_the_same_weights(net, digits, tmp_path, monkeypatch):
    run = partial(mantlet.train, digits, from_model=net, defence="none", epochs=1)
    whole, save = run().state_dict, loop.save_state

    def save_and_die(path, state):
        save(path, state)
        if state["steps"][0] == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(loop, "save_state", save_and_die)
    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path / "m.onnx")
    resumed = run(out=tmp_path / "m.onnx").state_dict  # from the start it would die again
    assert all(torch.equal(resumed[k], v) for k, v in whole.items() if v.is_floating_point())


def test_a_defence_that_bounds_the_model_trains_its_graph(net, digits):
    result = mantlet.train(digits, 0.02, from_model=net, defence="ibp", epochs=3)
    assert result.state_dict is None
    assert (Runner(result.network)(digits.test.x).argmax(1) == digits.test.y).mean() > 0.6


def test_a_loader_gives_the_same_data_however_it_shuffles(digits):
    samples = TensorDataset(torch.from_numpy(digits.train.x), torch.from_numpy(digits.train.y))
    plain = mantlet.load_data(DataLoader(samples, 50))
    for loader in (
        DataLoader(samples, 50, shuffle=True, drop_last=True),
        DataLoader(samples, 50, sampler=SubsetRandomSampler(range(len(samples)))),
    ):
        np.testing.assert_array_equal(mantlet.load_data(loader).test.x, plain.test.x)


def test_a_random_transform_is_called_out(digits, caplog):
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x * torch.rand(()), y

    tensors = torch.from_numpy(digits.test.x), torch.from_numpy(digits.test.y)
    mantlet.load_data(DataLoader(TensorDataset(*tensors), 50, shuffle=True))
    assert "reads it once" not in caplog.text
    mantlet.load_data(DataLoader(Noisy(*tensors), 50))
    assert "reads it once" in caplog.text


def test_normalised_images_become_the_very_pixels_again():
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3, 8, 8), np.uint8)
    mean, std, y = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26), np.arange(20) % 2
    x = (pixels / 255 - np.reshape(mean, (3, 1, 1))) / np.reshape(std, (3, 1, 1))
    wanted = mantlet.load_data((pixels, y)).test.x
    np.testing.assert_array_equal(mantlet.load_data((x, y), mean=mean, std=std).test.x, wanted)
    for wrong in {}, {"mean": 0.1, "std": 0.3}, {"mean": (0.5, 0.5), "std": 0.25}:
        with pytest.raises(InputError, match="normalised with"):
            mantlet.load_data((x, y), **wrong).test  # noqa: B018


@pytest.mark.parametrize(
    ("defence", "cause"),
    [
        (lambda model, x, y: 0, r"function of \(step\)"),
        (lambda step: step.clean.scores, "one value"),
        (lambda step: step.clean.loss.item(), "returned float"),
        (nn.Linear, "must derive"),
    ],
)
def test_a_misshapen_defence_is_named(defence, cause):
    with pytest.raises(InputError, match=cause):
        mantlet.train(robust_and_fragile(), 0.1, defence=defence, epochs=0.1)


SCRIPT = """
import torch
from mantlet.training import Defence
WEIGHT, MASK = 0.5, torch.ones(3)
def helper(step, power=2):
    return [MASK * step ** power for _ in {"a", "b"}]
class Mine(Defence):
    size = 1.0
    def forward(self, step):
        return super().forward(step) + WEIGHT * helper(step)
"""


def digest(script):
    names = {"__name__": "__main__"}
    exec(script, names)
    return fingerprint(names["Mine"])


@pytest.mark.parametrize(
    "edit",
    [("0.5", "0.6"), ("ones", "zeros"), ("power=2", "power=3"), ("**", "*"), ("1.0", "2.0")],
)
def test_any_edit_to_a_defence_changes_its_fingerprint(edit):
    assert digest(SCRIPT) == digest("\n# moved\n" + SCRIPT) != digest(SCRIPT.replace(*edit))


def test_a_fingerprint_is_the_same_in_another_process():
    ending = "from mantlet.fingerprint import fingerprint\nprint(fingerprint(Mine))"
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT + ending], text=True)
    assert printed.strip() == digest(SCRIPT)


def test_an_attack_of_ones_own_is_credited_with_its_own_points_alone():
    def timid(model, x, y, threat):
        return x.lerp(mantlet.attacks.fgsm(model, x, y, threat), 0.01)

    data, model = robust_and_fragile(), nn.Linear(8, 2, bias=False)
    model.weight.data = torch.tensor([[-1.0], [1.0]]) * torch.arange(8).sign()
    alone = mantlet.evaluate(model, data, 0.1, attack=timid)
    assert alone.robust_accuracy == alone.clean_accuracy == 1
    after = mantlet.evaluate(model, data, 0.1, attack=[timid, "cascade"], effort="quick")
    assert after.robust_accuracy == 0
    assert (after.attacks[-1].name, after.attacks[-1].broken) == ("timid", 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_double_scripted_and_lazy_modules(net, digits):
    plain = mantlet.predict(net.eval(), digits).accuracy
    scripted = torch.jit.script(net)
    assert mantlet.evaluate(scripted, digits, 0.1, attack="fgsm").clean_accuracy == plain
    double = mantlet.evaluate(net.double(), digits, 0.0)
    assert double.certified_accuracy == double.clean_accuracy == plain
    with pytest.raises(InputError, match="lazy layers"):
        mantlet.train(digits, 0.1, from_model=nn.Sequential(nn.Flatten(), nn.LazyLinear(10)))
