"""The forms of a model that the cascade attacks. None of them ever judges a result."""

import math
from functools import cached_property

import torch
from torch import Generator, Tensor

from mantlet.attacks.loop import Model, probe, search
from mantlet.attacks.losses import labels_of, margin, targeted_margin
from mantlet.attacks.momentum import Momentum
from mantlet.attacks.threat import Ball, Region, Threat
from mantlet.evaluation.exposure import Window, expose, gate_of, soften
from mantlet.evaluation.kernels import gains_from_bfloat16, in_bfloat16, streamlined
from mantlet.evaluation.subject import Subject
from mantlet.network import Network, ops, to_module

_VALUES_A_BATCH = 1 << 19  # in the largest layer: a step then stays in the processor's caches
_MOST_ROWS = 512
_GPU_FACTOR = 32
_STRETCHES = (0.75, 1.5, 3, 6, 12)  # in multiples of what a random move does to a layer
_TRIAL_STEPS = 4
_BFLOAT16_LOSS = 0.05  # the share of one step's gain that its rounding may cost, or misreport


class Surrogate:
    """Each form gives `rivals` scores to attack, and the model's true scores as its last.

    A module that has no graph is its own surrogate. `trial` holds a few samples, which set the
    widths of the smoothing and show whether bfloat16 is precise enough.
    """

    def __init__(
        self, subject: Subject, threat: Threat, trial: Tensor, labels: Tensor, generator: Generator
    ) -> None:
        self._subject = subject
        self._network: Network | None = None
        self._window: Window | None = None
        self.threshold: Window | None = None
        """Under L2, where a steep input gate changes."""
        self._smoothed: dict[float, Model] = {}
        self.rivals, self.is_exposed = subject.classes, False
        self._ceiling = math.inf
        self.findings: list[str] = []
        largest = 8 * trial[0].numel()
        if network := subject.network:
            exposed = expose(network)
            self._network, self.rivals = streamlined(exposed.network), exposed.rivals
            self._ceiling = exposed.ceiling
            self.is_exposed = exposed.network.classes > network.classes
            self.findings += exposed.findings
            largest = max(map(math.prod, network.shapes.values()))
            if gate_of(network):
                self._open_gate(network, threat, trial)
        rows = min(max(_VALUES_A_BATCH // largest, 4), _MOST_ROWS)
        self._bucket = 2 ** min(max(rows.bit_length() - 4, 0), 4)
        self.rows = rows // self._bucket * self._bucket * (_GPU_FACTOR if trial.is_cuda else 1)
        self._trial = self.narrow(threat.around(trial[: self.rows]))
        self._labels = labels[: self.rows]
        noise = torch.empty_like(self._trial.centre).normal_(generator=generator)
        self._probes = self._trial.project(self._trial.centre + self._trial.steepest(noise))

    def narrow(self, region: Region) -> Region:
        return self._window.narrow(region) if self._window else region

    @cached_property
    def exact(self) -> Model:
        return self._runnable(self._network) if self._network else self._subject.module

    def smoothed(self, share: float = 1) -> Model:
        """With a `share` of the smoothing that suits the model, and perhaps in bfloat16."""
        if self._network is None or not share:
            return self.exact
        if share not in self._smoothed:
            self._smoothed[share] = self._softened(share * self._stretch)
        return self._smoothed[share]

    def contest(self, scores: Tensor, goal: Tensor) -> Tensor:
        """The scores to attack. Where they saturate, only lowering the label's can still help."""
        scores = scores[:, : self.rivals]
        if self._ceiling == math.inf:
            return scores
        labels = labels_of(goal)[:, None]
        return scores.clamp(max=self._ceiling).scatter(1, labels, scores.gather(1, labels))

    def margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        return margin(self.contest(scores, goal), goal)

    def targeted_margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        return targeted_margin(self.contest(scores, goal), goal)

    def true_margin(self, scores: Tensor, goal: Tensor) -> Tensor:
        """Towards the goal's target, by the true scores. It needs a smoothed form's gradients."""
        classes = self._subject.classes
        true = torch.cat([scores[:, -classes:], scores[:, classes : self.rivals]], 1)
        return targeted_margin(true, goal)

    @cached_property
    def _stretch(self) -> float:
        """The smoothing under which a few steps get furthest on the trial samples."""
        region, labels = self._trial, self._labels

        def reached(stretch: float) -> float:
            walker = Momentum(region, region.centre.clone(), _TRIAL_STEPS, size=2, memory=0.5)
            points = search(self._softened(stretch), walker, labels, self.margin, None).points
            return float(probe(self.exact, points, labels, self.margin, False)[1].nanmean())

        return max(_STRETCHES, key=reached)

    def _softened(self, width: float) -> Model:
        assert self._network
        network = soften(self._network, self._trial, self._probes, width)
        return self._runnable(network, self._bfloat16_serves)

    def _open_gate(self, network: Network, threat: Threat, trial: Tensor) -> None:
        everywhere = threat.anywhere(trial[:1])
        window = Window.of(network, everywhere.low, everywhere.high)
        if isinstance(everywhere, Ball):
            is_steep = (window.high - window.low < (everywhere.high - everywhere.low) / 2).any()
            self.threshold = window if is_steep else None
            how = "passed gradients straight through"
        else:
            self._window = window
            how = "attacked the exact interval behind it"
        self.findings.append(f"The input passes through a threshold or is rounded: {how}.")

    @cached_property
    def _bfloat16_serves(self) -> bool:
        network, region = self._network, self._trial
        assert network
        if not gains_from_bfloat16(network, region.centre.device):
            return False
        rough = self._runnable(network, bfloat16=True)

        def gain(steered_by: Model, scored_by: Model) -> Tensor:
            _, before, gradient = probe(steered_by, region.centre, self._labels, self.margin)
            ahead = region.project(region.centre + region.steepest(gradient))
            return probe(scored_by, ahead, self._labels, self.margin, False)[1] - before

        true = gain(self.exact, self.exact)
        errors = torch.stack([gain(rough, self.exact), gain(self.exact, rough)]) - true
        return bool(errors.abs().median(1).values.max() < _BFLOAT16_LOSS * true.abs().median())

    def _runnable(self, network: Network, bfloat16: bool = False) -> Model:
        module = (in_bfloat16 if bfloat16 else to_module)(network).to(self._probes.device)
        if not any(isinstance(node.op, ops.Conv) for node in network.nodes):
            return module

        def in_few_sizes(x: Tensor) -> Tensor:
            # Each new batch size makes a convolution compile a kernel, which takes milliseconds.
            if spare := -len(x) % self._bucket:
                return module(torch.cat([x, x.new_zeros(spare, *x.shape[1:])]))[:-spare]
            return module(x)

        return in_few_sizes
