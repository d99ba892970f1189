"""Planted leaks, controls, budgets and verdicts, on the toy firmware."""

import json

import numpy as np
import pytest
from scipy import stats

from mantlet.errors import CheckError, InputError
from mantlet.results import to_json
from mantlet.side_channel import assessment, campaign, plan, subject
from mantlet.side_channel.assessment import assess, leakage
from mantlet.side_channel.simulator.machine import Machine, Memory
from mantlet.side_channel.simulator.program import Program, Span
from mantlet.side_channel.survey import WINDOW_STEPS
from mantlet.side_channel.windows import COHORTS, Window
from tests.side_channel.arm import build
from tests.side_channel.toy import FIRST_BODY_LINE, SOUND, toy

# Each flaw is the last line, after the shares were loaded soundly into r3 and r5.
PLANTED = {
    "result_value": ["add r6, r3, r5"],
    "register_overwrite": ["mov r3, r5"],
    "operand_bus_a": ["and r6, r3, #0", "and r7, r5, #0"],
    "operand_bus_b": ["mov r6, r3", "mov r10, r5"],
    "memory_bus": ["ldr r6, [r0]"],
    "memory_overwrite": ["ldr r4, [r12]", "str r3, [r12]", "str r8, [r12, #4]", "str r5, [r12]"],
}
UNMASK = [*SOUND, "add r6, r3, r5"]


def idle(steps):
    return [f"ldr r7, ={steps // 2}", "1: subs r7, #1", "bne 1b"]


def found(outcome):
    return {(leak.channel, int(leak.source.split(":")[1])) for leak in outcome.places}


def last_line(body):
    return FIRST_BODY_LINE + len(body) - 1


def test_sound_code_is_clean_and_its_controls_are_flagged(tmp_path):
    result = assess(toy(tmp_path), 100_003)
    assert (result.leaks, result.traces, result.coverage) == (False, 100_003, 1)
    assert 0 < result.max_abs_t < result.threshold
    assert [(c.leaks, c.traces) for c in result.controls.values()] == [(True, 256)] * 2
    assert json.loads(to_json(result))["tests"]["inputs"]["places"] == []


@pytest.mark.parametrize("channel", PLANTED)
def test_a_planted_leak_is_found_on_its_channel_alone(tmp_path, channel):
    body = SOUND + PLANTED[channel]
    result = assess(toy(tmp_path, body), 8_000)
    assert (result.leaks, result.tests["weights"].leaks) == (True, False)
    (leak,) = result.tests["inputs"].places
    assert (leak.channel, leak.layer, leak.gadget) == (channel, "dense", "flawed")
    assert leak.source == f"source.S:{last_line(body)}"
    assert leak.instruction[:3] == body[-1][:3]
    curve = result.tests["inputs"]
    assert curve.curve_steps[np.argmax(curve.curve_abs_t)] == leak.step


def test_a_plain_value_in_memory_is_found(tmp_path):
    body = [*UNMASK, "str r6, [r12]", "ldr r4, [r0]", "ldr r10, [r12]"]
    assert ("memory_value", last_line(body)) in found(
        assess(toy(tmp_path, body), 800).tests["inputs"]
    )


@pytest.mark.parametrize(
    ("channel", "flaw"),
    [
        ("branch", ["cmp r6, #9", "bhi 1f; 1:"]),
        ("address", ["and r6, #4", "ldr r6, [r12, r6]"]),
    ],
)
def test_a_secret_branch_or_address_is_a_leak(tmp_path, channel, flaw):
    body = UNMASK + flaw
    result = assess(toy(tmp_path, body), 800)
    assert result.leaks is True
    assert {(channel, last_line(body)), ("result_value", last_line(UNMASK))} < found(
        result.tests["inputs"]
    )


def test_a_branch_that_only_one_fixed_value_takes_is_found(tmp_path):
    """All lanes of that cohort agree, but for the pilot."""
    body = [*UNMASK, "cbz r6, 1f; nop; 1:"]
    outcome = assess(toy(tmp_path, body, input_levels=2**31), 800).tests["inputs"]
    assert ("branch", last_line(body)) in found(outcome)


def test_weights_that_are_never_refreshed_are_flagged(tmp_path):
    result = assess(toy(tmp_path, refresh=False), 2_000)
    assert (result.leaks, result.tests["inputs"].leaks) == (True, False)
    assert result.tests["weights"].places[0].layer is None


def test_a_leak_that_one_fixed_value_hides_is_found_by_another(tmp_path):
    """For a zero input this result has one bit set, as it has on average."""
    body = [*UNMASK, "add r6, #1", "and r6, #3"]
    places = assess(toy(tmp_path, body), 8_000).tests["inputs"].places
    (leak,) = (p for p in places if (p.instruction[:3], p.channel) == ("and", "result_value"))
    assert leak.fixed_value != "zeros"


def test_a_waived_test_is_shown_but_does_not_count(tmp_path):
    result = assess(toy(tmp_path, UNMASK, waived=("inputs",)), 2_000)
    assert (result.leaks, result.waived, result.tests["inputs"].leaks) == (False, ("inputs",), True)
    assert result.max_abs_t == result.tests["weights"].max_abs_t < result.threshold


def test_noise_hides_a_leak_and_the_control_says_so(tmp_path):
    leaky = toy(tmp_path, UNMASK)
    quiet, noisy, drowned = (assess(leaky, 8_000, noise=noise) for noise in (0, 4, 1000))
    assert quiet.max_abs_t > 2 * noisy.max_abs_t
    assert (noisy.leaks, drowned.leaks) == (True, None)
    assert "control on inputs was not flagged" in drowned.verdict


def test_too_few_traces_are_inconclusive(tmp_path):
    assert assess(toy(tmp_path), 16).leaks is None


def test_second_order_finds_two_shares_and_not_one(tmp_path):
    both = assess(toy(tmp_path), 40_000, order=2).tests["inputs"]
    assert found(both) == {("memory_value", last_line(SOUND))}
    assert not assess(toy(tmp_path, SOUND[:2]), 40_000, order=2).tests["inputs"].leaks


def test_a_long_program_is_tested_in_passes_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "MOMENT_BYTES", 4_000_000)
    body = [*idle(3 * WINDOW_STEPS), *UNMASK]
    result = assess(toy(tmp_path, body), 512)
    assert result.coverage == 1
    assert found(result.tests["inputs"]) == {("result_value", last_line(body))}
    assert result.tests["inputs"].places[0].step == result.instructions - 4
    assert result.controls["inputs"].leaks and not result.tests["weights"].leaks


def test_a_spent_budget_tests_every_routine_and_is_never_clean(tmp_path):
    waits = idle(5 * WINDOW_STEPS)
    sound = assess(toy(tmp_path, [*waits, *SOUND, *waits]), None, seconds=1e-6)
    assert (sound.leaks, sound.traces) == (None, plan.FEWEST_TRACES)
    assert 0.1 < sound.coverage < 0.3
    assert assess(toy(tmp_path, [*waits, *UNMASK, *waits]), None, seconds=1e-6).leaks is True


def test_low_coverage_alone_is_inconclusive(tmp_path, monkeypatch):
    monkeypatch.setattr(plan._Clock, "seconds", lambda _, chosen: chosen.steps / WINDOW_STEPS * 25)
    result = assess(toy(tmp_path, [*SOUND, *idle(10 * WINDOW_STEPS)]), None)
    assert (result.leaks, result.traces) == (None, 10_000)
    assert 0.3 < result.coverage < assessment.ENOUGH_COVERAGE


def test_the_default_is_ten_thousand_traces_and_repeats(tmp_path):
    planned, given = assess(toy(tmp_path), None), assess(toy(tmp_path), 10_000)
    assert (planned.leaks, planned.tests) == (False, given.tests)


def test_a_wrong_label_stops_the_test(tmp_path):
    with pytest.raises(CheckError, match="gives label 0 in the simulator, and its integer model 3"):
        assess(toy(tmp_path, reference=lambda codes: 3), 800)


def test_a_generator_that_stands_still_stops_the_test(tmp_path):
    with pytest.raises(CheckError, match="never renews"):
        assess(toy(tmp_path, renew_key="nop"), 800)


def test_a_path_that_depends_on_earlier_inferences_is_refused(tmp_path):
    body = ["ldr r7, [r12, #4]", "eor r7, #1", "str r7, [r12, #4]", "cbz r7, 1f; nop; 1:"]
    with pytest.raises(CheckError, match="different path"):
        assess(toy(tmp_path, body), 8_000)


def test_large_firmware_gets_fewer_lanes_or_is_refused(tmp_path, monkeypatch):
    sound = toy(tmp_path)
    device = subject.Device(sound, np.random.default_rng(0))
    monkeypatch.setattr(campaign, "STATE_BYTES", 40 * device.lane_bytes)
    crew = campaign.Crew(device)
    assert (crew.threads, crew.batch, assess(sound, 800).leaks) == (1, 31, False)
    monkeypatch.setattr(subject, "STATE_BYTES", 31 * device.lane_bytes)
    with pytest.raises(InputError, match="MB of RAM and weights"):
        assess(sound, 800)


def test_t_from_summed_batches_agrees_with_scipy(tmp_path):
    program = build(tmp_path, ".type f, %function; f: mul r2, r0, r1; and r3, r2, r0; bx lr")
    machine, rng = Machine(program, Memory(program, 0), 256), np.random.default_rng(3)
    machine.reset()
    window, lanes = Window(Span(0, 3), [2_500] * COHORTS, 0), slice(1, 251)
    cohorts = [[] for _ in range(COHORTS)]
    for cohort in 10 * list(range(COHORTS)):
        machine.call("f")
        machine.count(lanes)
        machine.rows[:2] = rng.integers(0, 2**32 >> cohort % 4, (2, 256))
        recording = machine.record(3, samples=True)
        window.add(cohort, recording, lanes, rng)
        cohorts[cohort].append(recording.samples[:, lanes].astype(float))
    x = np.array([np.hstack(batches) for batches in cohorts]).reshape(2, 4, -1, 2_500)
    t = stats.ttest_ind(x[:, 1:], x[:, :1], axis=-1, equal_var=False).statistic
    assert window.t(rng) == pytest.approx(abs(t).min(0) * (t[0] * t[1] > 0), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"traces": 0}, "traces must be from 16"),
        ({"traces": 100.5}, "traces must be from 16"),
        ({"seconds": float("nan")}, "positive number of seconds"),
        ({"traces": 100, "seconds": 5}, "time budget goes with neither"),
        ({"order": 3}, "order must be 1 or 2"),
        ({"noise": -1}, "noise must be from 0"),
    ],
)
def test_senseless_options_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        leakage(tmp_path, **options)


def test_a_cut_elf_file_is_bad_input(tmp_path):
    path = toy(tmp_path).program.path
    content = path.read_bytes()
    for length in (0, 30, 100, len(content) // 2, len(content) - 10):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match="cannot read"):
            Program(path)
