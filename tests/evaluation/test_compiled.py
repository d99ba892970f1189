"""Compiled models are judged in integers, on bytes."""

import ctypes
import dataclasses

import numpy as np
import pytest

import mantlet
from mantlet import InputError
from mantlet.data import Domain, demo_digits
from mantlet.evaluation.subject import round_towards
from mantlet.masking import build, quantise
from mantlet.masking.coding import InputCoding
from tests.attacks.models import digits
from tests.evaluation.networks import digit_network

EPS = 0.041  # 10.455 bytes


@pytest.fixture(scope="module")
def integer():
    return quantise(digit_network(), demo_digits(), max_loss=1)


@pytest.fixture(scope="module")
def on_bytes():
    """The float model's figure at the eps that bytes allow."""
    return mantlet.evaluate(digit_network(), digits(), "10/255", effort="quick")


def test_the_built_library_misreads_every_saved_example(integer, on_bytes, tmp_path):
    folder, saved = tmp_path / "host", tmp_path / "adv.npz"
    build(integer, folder)
    found = mantlet.evaluate(folder, digits(), EPS, effort="quick", save_adversarial=saved)
    assert found.judged_by == ("integer",) and found.certified_model == "float"
    assert found.robust_accuracy == pytest.approx(on_bytes.robust_accuracy, abs=0.021)

    examples = np.load(saved)
    codes = np.rint(examples["x"] * 255)
    assert np.abs(examples["x"] * 255 - codes).max() < 1e-4
    assert np.abs(codes - np.rint(digits()[0].numpy()[examples["index"]] * 255)).max() == 10
    library = ctypes.CDLL(str(folder / "libmodel.so"))
    library.model_init(bytes(range(32)))
    labels = [library.model_predict(image.astype(np.uint8).tobytes()) for image in codes]
    assert (labels != examples["y"]).all()
    assert len(labels) == round(100 * (1 - found.robust_accuracy))
    with pytest.raises(InputError, match="scale, mean and std"):
        mantlet.evaluate(folder, digits(), EPS, scale=255)


@pytest.mark.parametrize(("attack", "norm", "eps"), [("apgd-t", "linf", EPS), ("cw", "l2", 1)])
def test_rounding_does_not_undo_a_chosen_attack(integer, attack, norm, eps):
    rounded, exact = (
        mantlet.evaluate(model, digits(50), eps, norm=norm, attack=attack, effort="quick")
        for model in (integer, digit_network())
    )
    assert rounded.robust_accuracy <= exact.robust_accuracy + 0.07 < exact.clean_accuracy - 0.1


def test_beside_its_float_model_a_sample_must_withstand_both(integer, on_bytes):
    class Faulty:
        """Never says 0, and says 9 as soon as the first pixel is not black."""

        guarded = None

        coding = integer.coding

        def predict(self, x):
            labels = integer.predict(x)
            return np.where((labels == 0) | (x[:, 0, 0, 0] > 0), 9, labels)

    both, faulty = (
        mantlet.evaluate(digit_network(), digits(), EPS, compiled=compiled, effort="quick")
        for compiled in (integer, Faulty())
    )
    alone = mantlet.evaluate(digit_network(), digits(), EPS, effort="quick")
    assert both.judged_by == ("integer", "float")
    assert alone.robust_accuracy - 0.021 <= both.robust_accuracy <= alone.robust_accuracy
    assert faulty.classes[0].clean_accuracy == 0 < both.classes[0].clean_accuracy
    assert faulty.certified_accuracy <= faulty.robust_accuracy < both.robust_accuracy - 0.15


def test_bytes_are_rounded_towards_the_clean_image():
    coding = InputCoding(Domain.pixels((256,)))
    clean = (np.arange(256, dtype="f4") / 255)[None]
    for move, whole in [(8 / 255, 8), (0.1, 25), (-0.1, -25), (0.9 / 255, 0), (-1.9 / 255, -1)]:
        rounded = round_towards(coding, clean, np.clip(clean + np.float32(move), 0, 1))
        assert np.array_equal(coding.encode(rounded)[0], np.clip(np.arange(256) + whole, 0, 255))


def test_rounding_never_passes_a_clean_value_that_lies_between_codes():
    domain = dataclasses.replace(Domain.pixels((500,)), is_image=False)
    random = np.random.default_rng(0)
    clean = random.uniform(-0.001, 0.01, (20, 500)).astype("f4")
    points = clean + random.normal(0, 3e-5, clean.shape).astype("f4")
    share = (round_towards(InputCoding(domain), clean, points) - clean) / (points - clean + 1e-30)
    assert share.min() == 0 and 0.9 < share.max() < 1.001
