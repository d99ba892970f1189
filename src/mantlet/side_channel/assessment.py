"""Simulated fixed-against-random tests of a compiled firmware, with their controls."""

import math
import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from mantlet import workers
from mantlet.checkpoints import Journal, digest_of, journal_of
from mantlet.errors import InputError
from mantlet.masking import open_compiled
from mantlet.progress import Progress, log
from mantlet.side_channel import plan
from mantlet.side_channel.campaign import (
    Crew,
    Experiment,
    Job,
    check_traces,
    on_inputs,
    on_weights,
    split,
)
from mantlet.side_channel.findings import Findings, Leakage, Outcome, Summary
from mantlet.side_channel.plan import Plan
from mantlet.side_channel.simulator.machine import Divergence
from mantlet.side_channel.simulator.program import Span
from mantlet.side_channel.statistics import threshold
from mantlet.side_channel.subject import Device, Subject, subject_of
from mantlet.side_channel.survey import Survey, survey
from mantlet.side_channel.windows import COHORTS, FIXED_VALUES

BUDGET_SECONDS = 120.0
ENOUGH_COVERAGE = 0.5

_EXPERIMENTS = {"inputs": on_inputs, "weights": on_weights}


@workers.together()
def leakage(
    folder: str | Path,
    traces: int | None = None,
    *,
    seconds: float | None = None,
    order: int = 1,
    noise: float = 0.0,
    seed: int = 0,
) -> Leakage:
    """Tests a Cortex-M folder's firmware for leaks of its inputs and of its weights.

    Args:
        folder: What `compile` wrote.
        traces: Each test's total. Every instruction is then tested, however long that takes.
        seconds: Without `traces`, the time to plan for: 120 s, and at most 10,000 traces.
        order: 2 tests pairs of points, which two shares are not meant to withstand.
        noise: The standard deviation of Gaussian noise on each sample, in bits.

    Under torchrun the workers share the traces, and each gets the whole result.
    """
    check_traces(traces)
    if seconds is not None and (traces is not None or order == 2):
        raise InputError("a time budget goes with neither a number of traces nor second order")
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"the time budget must be a positive number of seconds, not {seconds}")
    if order not in (1, 2):
        raise InputError(f"the order must be 1 or 2, not {order}")
    if not 0 <= noise <= 1e6:
        raise InputError(f"noise must be from 0 to 1,000,000 bits, not {noise}")
    subject = subject_of(open_compiled(folder))
    return assess(subject, traces, seconds=seconds, order=order, noise=noise, seed=seed)


@workers.together()
def assess(
    subject: Subject,
    traces: int | None,
    *,
    seconds: float | None = None,
    order: int = 1,
    noise: float = 0.0,
    seed: int = 0,
) -> Leakage:
    started, rng, team = time.monotonic(), np.random.default_rng(seed), workers.current()
    firmware = digest_of((subject.program.segments, subject.waived), ())
    options = traces and int(traces), seconds, order, float(noise), seed
    team.require_same(firmware=firmware, options=options)
    device = Device(subject, rng)
    course = survey(device, rng)
    with journal_of("leakage", lambda: digest_of((firmware, options), ())) as journal:
        if order == 2:
            chosen = plan.in_pairs(course, int(traces or plan.USUAL_TRACES))
        elif traces:
            chosen = plan.whole(course, int(traces))
        else:
            # The controls are still to come, and take about as long as the survey did.
            left = (seconds or BUDGET_SECONDS) - 2 * (time.monotonic() - started)
            choice = journal.step(lambda: plan.within(left, course, Crew(device), *rng.spawn(1)))
            chosen = plan.in_passes(course, *choice)
            if chosen.traces < plan.USUAL_TRACES or chosen.steps < course.instructions:
                share = f"{chosen.steps / course.instructions:.0%} of {course.instructions:,}"
                log.info(
                    "The time budget allows %d traces on %s instructions", chosen.traces, share
                )
        rng = np.random.default_rng([seed, 1])  # the same traces whether or not a budget chose them
        bare, bench = Device(subject, rng, randomness=False), _Bench(course, noise, rng, journal)
        tests, controls = {}, {}
        for name, design in _EXPERIMENTS.items():
            tests[name] = bench.test(f"Leakage test on {name}", device, design(device, rng), chosen)
            controls[name] = bench.control(f"Control on {name}", bare, design(bare, rng), chosen)
    counted = [test for name, test in tests.items() if name not in subject.waived]
    too_few = not traces and chosen.traces < plan.ENOUGH_TRACES
    leaks, verdict = _verdict(tests, controls, subject.waived, too_few)
    return Leakage(
        leaks=leaks,
        verdict=verdict,
        max_abs_t=max((test.max_abs_t for test in counted), default=0.0),
        threshold=tests["inputs"].threshold,
        traces=chosen.traces,
        instructions=course.instructions,
        coverage=min(test.coverage for test in counted or tests.values()),
        target=subject.target,
        order=order,
        noise=noise,
        waived=subject.waived,
        tests=tests,
        controls=controls,
        seconds=team.first(lambda: time.monotonic() - started),
    )


@dataclass(frozen=True)
class _Bench:
    """What the tests of one firmware and their controls have in common."""

    course: Survey
    noise: float
    rng: np.random.Generator
    journal: Journal

    def test(
        self,
        task: str,
        device: Device,
        experiment: Experiment,
        chosen: Plan,
        until_flagged: bool = False,
    ) -> Outcome:
        counts = split(chosen.traces, COHORTS)
        comparisons = chosen.comparisons * FIXED_VALUES * len(_EXPERIMENTS)
        limit = threshold(comparisons, min(counts), confirmed=True)
        findings = Findings(device.subject, self.course, list(experiment.fixed), limit)
        crew, progress = Crew(device), Progress(task, chosen.traces * chosen.steps)

        def run_pass(spans: list[Span], jobs: list[Job], noises: list) -> tuple[Any, list[Summary]]:
            """Where the traces first left lock-step, or else a summary of each window."""
            windows = [chosen.window(span, counts, self.noise) for span in spans]
            parting = None
            try:
                crew.fill(windows, jobs, experiment, self.course.instructions, progress)
            except Divergence as error:
                parting = error.step, error.kind, error.address
            if partings := list(filter(None, crew.team.gather(parting))):
                return min(partings), []
            own = crew.merge(windows, jobs)
            judged = crew.map(lambda n: findings.summary(windows[n], windows[n].t(noises[n])), own)
            numbered = sorted(chain(*crew.team.gather(list(zip(own, judged, strict=True)))))
            return None, [summary for _, summary in numbered]

        for spans in chosen.passes:
            while spans:
                # Drawn for a pass that is only read back too, so that later ones get their own.
                draws = crew.jobs(counts, self.rng), self.rng.spawn(len(spans))
                parting, summaries = self.journal.step(partial(run_pass, spans, *draws))
                for summary in summaries:
                    findings.add(Summary(*summary))
                if not parting:
                    break
                # Traces line up only until here, and no device gets to a second inference.
                findings.divergence = parting
                before = [Span(start, min(end, parting[0])) for start, end in spans]
                spans = [s for s in before if s.start < s.end and not experiment.carries_state]
            if findings.divergence or (until_flagged and findings.leaks):
                break
        return findings.outcome(chosen.traces)

    def control(self, task: str, bare: Device, experiment: Experiment, tested: Plan) -> Outcome:
        """With few traces first, and with as many as the test had if those are not enough."""
        experiment = replace(experiment, carries_state=False)
        for traces in sorted({min(plan.FEWEST_TRACES, tested.traces), tested.traces}):
            chosen = plan.for_control(self.course, tested, traces)
            if (outcome := self.test(task, bare, experiment, chosen, until_flagged=True)).leaks:
                break
        return outcome


def _verdict(
    tests: dict[str, Outcome], controls: dict[str, Outcome], waived: tuple[str, ...], too_few: bool
) -> tuple[bool | None, str]:
    counted = [name for name in tests if name not in waived]
    if not counted:
        return False, "Both tests were waived, so neither inputs nor weights are protected."
    if leaky := [name for name in counted if tests[name].leaks]:
        return True, f"The firmware leaks its {' and its '.join(leaky)}."
    if blind := [name for name in counted if not controls[name].leaks]:
        return None, (
            f"Inconclusive: the control on {blind[0]} was not flagged, so this test could not "
            "have seen a leak. Give more --traces."
        )
    test = tests[counted[0]]
    extent = f"{test.traces:,} traces on {test.coverage:.1%} of the instructions"
    if too_few or test.coverage < ENOUGH_COVERAGE:
        return None, (
            f"Inconclusive: {extent} show no leak, which is too little to call the firmware "
            "clean. A first-order test with --traces covers all of it."
        )
    return False, f"No leak of the {' or the '.join(counted)} in {extent}."
