"""One real run from end to end, and everything that must stop a run before it starts."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import mantlet
from mantlet.cli import run
from mantlet.data import demo_digits
from mantlet.errors import InputError
from mantlet.masking import footprint, open_compiled
from mantlet.output import file_hash
from mantlet.pipeline import job
from mantlet.report import judged
from mantlet.side_channel.subject import Device, subject_of
from mantlet.side_channel.survey import survey
from tests.masking.networks import network_and_data
from tests.pipeline.page import Page
from tests.training.helper import accuracy_under_foolbox


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "out"
    return mantlet.demo(out), out


def test_the_demo_is_robust_on_the_real_test_set(demo, shared):
    _, out = demo
    mnist = mantlet.load_data(shared / "data/mnist", limit=2000)
    network = mantlet.load(out / "model.onnx").network
    clean, robust = accuracy_under_foolbox(network, mnist, 0.1)
    assert clean > 0.9
    assert robust > 0.6
    first = mantlet.evaluate(out / "firmware/host", mnist, 0.1, effort="quick", limit=300)
    assert first.robust_accuracy > 0.6  # unlike foolbox, it sees through an input threshold
    assert mantlet.predict(out / "firmware/host", mnist).accuracy == pytest.approx(clean, abs=0.003)


def test_the_demos_firmware_is_clean_fits_and_has_a_flagged_control(demo):
    result, _ = demo
    assert result.leakage.leaks is False
    assert all(control.leaks for control in result.leakage.controls.values())
    assert result.firmware.device == "stm32f407"
    assert result.firmware.ram_bytes + result.firmware.stack_bytes <= 192 * 1024


def test_each_layers_cost_is_near_what_the_simulator_counts(demo):
    result, out = demo
    rng = np.random.default_rng(0)
    course = survey(Device(subject_of(open_compiled(out / "firmware/cortex-m4")), rng), rng)
    lengths = np.diff(course.layer_starts, append=course.instructions)
    counted = dict(zip(course.layer_names, np.bincount(course.layer_numbers, lengths), strict=True))
    counted["flag"] += sum(n for name, n in counted.items() if name and name.startswith("guard"))
    assert len(result.layers) >= 7
    for layer in result.layers:
        assert layer.instructions == pytest.approx(counted[layer.name], rel=0.06, abs=3000)
    assert sum(layer.weight_bytes for layer in result.layers) == 8 * result.firmware.parameters


def test_the_report_describes_the_files_beside_it(demo):
    _, out = demo
    report, digits = json.loads((out / "report.json").read_text()), demo_digits()
    for folder in "host", "cortex-m4":
        shipped = mantlet.predict(out / "firmware" / folder, digits)
        assert report["evaluation"]["clean_accuracy"] == shipped.accuracy
    assert report["evaluation"]["judged_by"] == ["integer", "float"]
    stored = json.loads((out / "firmware/cortex-m4/firmware.json").read_text())
    assert {"mantlet_format": 1, **report["firmware"]} == stored
    assert (out / "firmware/host/libmodel.so").is_file()
    assert {name: file_hash(out / name) for name in report["run"]["sha256"]} == report["run"][
        "sha256"
    ]
    plain, guarded = (
        onnxruntime.InferenceSession(out / name).run(None, {"input": digits.test.x})
        for name in ("model.onnx", "guarded.onnx")
    )
    np.testing.assert_allclose(plain[0], guarded[0], atol=1e-5)
    assert report["guard"]["false_alarms"] == guarded[2].mean()
    np.testing.assert_array_equal(mantlet.predict(out / "guarded.onnx", digits).flags, guarded[2])
    assert report["firmware"]["guarded"] and np.mean(shipped.flags == guarded[2]) >= 0.99


def test_the_page_is_self_contained_with_the_verdicts_first(demo):
    result, out = demo
    html = (out / "report.html").read_text()
    page = Page(html)
    assert all(link.startswith(("data:image/", "#")) for link in page.links)
    assert sum(link.startswith("data:image/svg") for link in page.links) == 4
    assert all(f'id="{link[1:]}"' in html for link in page.links if link.startswith("#"))
    assert max(page.text.index(v.headline) for v in result.verdicts) < page.text.index("Broke")
    assert f"{result.evaluation.robust_accuracy:.1%} right under attack" in page.text
    assert page.text.count("Limits of this claim") == 4


@pytest.mark.parametrize(("leaks", "state"), [(True, "failed"), (None, "inconclusive")])
def test_a_failed_leak_test_gives_status_1_and_still_the_outputs(
    demo, wine, tmp_path, monkeypatch, leaks, state
):
    clean = demo[0].leakage
    failed = replace(clean, leaks=leaks, tests=clean.controls if leaks else clean.tests)
    monkeypatch.setattr(job, "leakage", lambda *_, **__: failed)
    arguments = f"harden --data {wine} --bounds data --eps 0.05 --epochs 5 --out {tmp_path}"
    assert run([*arguments.split(), "--device", "stm32f072"]) == 1
    assert json.loads((tmp_path / "report.json").read_text())["leakage"]["leaks"] is leaks
    html = (tmp_path / "report.html").read_text()
    assert f'"state {state}"' in html
    assert ("Where the weights leak most" in html) == bool(leaks)
    assert (tmp_path / "firmware/cortex-m0/firmware.elf").is_file()


def test_a_waived_secret_is_never_called_clean(wine, tmp_path):
    options = {"public_input": True, "weights": "flash", "traces": 1000, "epochs": 5}
    result = mantlet.harden(data=wine, bounds="data", eps=0.05, out=tmp_path, **options)
    assert result.leakage.waived == ("inputs", "weights")
    assert "--public-input --weights flash" in result.run.command
    verdict = result.verdicts[2]
    assert verdict.state == "limited"
    assert verdict.headline == "The inputs and the weights are not protected"
    assert verdict.detail.count("largest |t|") == 2
    assert all(caution in verdict.detail for caution in result.firmware.cautions)
    text = Page((tmp_path / "report.html").read_text()).text
    assert text.count("waived, leaks") == 2
    assert "no leak" not in text.lower()


def test_a_model_that_only_guesses_is_not_called_robust(demo):
    result, _ = demo
    guessing = replace(result.evaluation, robust_accuracy=0.1)
    verdict, *_ = judged(replace(result, evaluation=guessing)).verdicts
    assert verdict.state == "limited"
    assert "commonest class" in verdict.detail


def test_a_scikit_learn_model_on_features_passes_every_stage(wine, tmp_path, capsys, monkeypatch):
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    train = mantlet.load_data(wine, bounds="data").train
    classifier = MLPClassifier((8,), solver="lbfgs", random_state=0)
    theirs = make_pipeline(StandardScaler(), classifier).fit(train.x, train.y)
    model, out = tmp_path / "their model.onnx", tmp_path / "out"
    model.write_bytes(to_onnx(theirs, train.x[:1]).SerializeToString())
    command = shlex.join(["harden", str(model), "--data", str(wine), "--eps", "0.05"])
    command += f" --out {out} --traces 2000 --bounds data"
    assert run([*shlex.split(command), "--json", str(tmp_path / "result.json")]) == 0
    report = json.loads((tmp_path / "result.json").read_text())
    assert report["evaluation"]["robust_accuracy"] > 0.7
    assert report["leakage"]["traces"] == 2000
    assert report["firmware"]["device"] is None
    assert report["run"]["command"] == f"mantlet {command}"
    assert re.search(r"Crafted inputs: [\d.]+% right under attack", capsys.readouterr().out)

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    before = {path: file_hash(path) for path in out.rglob("*") if path.is_file()}
    monkeypatch.setattr(job, "evaluate", interrupt)
    assert run([*shlex.split(command), "--seed", "1", "--epochs", "1"]) == 130
    assert {path: file_hash(path) for path in out.rglob("*") if path.is_file()} == before


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(job.Job, "run", lambda *_, **__: pytest.fail("training started"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": 0}, "above zero"),
        ({"device": "z80"}, "unknown device"),
        ({"device": "ram=4K,flash=64K"}, "RAM"),
        ({"weights": "disk"}, "disk"),
        ({"traces": 1}, "traces"),
        ({"false_alarms": 0.0001}, "held-out samples"),
        ({"max_loss": -1}, "--max-loss"),
        ({"epochs": -1}, "--epochs"),
        ({"model": "absent.onnx"}, "absent.onnx"),
        ({"mean": 0.5}, "none was given"),
        ({"skip": "gard"}, "--skip must be one of"),
        ({"skip": ["train"]}, "needs a model"),
    ],
)
def test_bad_options_stop_it_before_training(no_training, tmp_path, options, cause):
    with pytest.raises(InputError, match=cause):
        mantlet.harden(**{"data": demo_digits(), "eps": 0.1, "out": tmp_path / "out", **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.onnx", "report.html", "firmware/host/model.h"])
def test_a_users_file_in_the_way_stops_it_before_training(no_training, tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        mantlet.demo(tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_device_with_no_room_for_a_detector_stops_it_before_training(no_training, tmp_path):
    network, data = network_and_data("tiny")
    flash = footprint(network, "cortex-m4", None).flash_bytes
    with pytest.raises(InputError, match="of flash"):
        mantlet.harden(network, data=data, eps=0.1, out=tmp_path, device=f"ram=64K,flash={flash}")


def test_cut_test_data_stops_it_before_training(no_training, shared, tmp_path):
    for file in (shared / "data/mnist").glob("*.gz"):
        if file.name.startswith("t10k-images"):
            (tmp_path / file.name).write_bytes(file.read_bytes()[:100_000])
        else:
            (tmp_path / file.name).symlink_to(file)
    with pytest.raises(InputError, match="t10k-images"):
        mantlet.harden(data=tmp_path, eps=0.1, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "device", "cause"),
    [("eran_convsmall", "stm32f407", "RAM"), ("marabou_attention_pgd", None, "no masked form")],
)
def test_a_model_that_cannot_ship_stops_it_before_training(
    no_training, shared, tmp_path, name, device, cause
):
    model = shared / "models" / f"{name}.onnx"
    with pytest.raises(InputError, match=f"{cause}.*--from-scratch"):
        mantlet.harden(model, data=demo_digits(), eps=0.1, out=tmp_path, device=device)


def test_wrong_preprocessing_stops_it_before_training(no_training, shared, tmp_path):
    model, data = shared / "models/mlperf_tiny_resnet8_int8.tflite", shared / "data/cifar10"
    few = mantlet.load_data(data, limit=200).test
    with pytest.raises(InputError, match="--scale 255"):
        mantlet.harden(model, data=(few.x, few.y), eps="2/255", out=tmp_path)
