"""A tiny convolutional network on the input that learns what perturbations look like.

Its responses are clipped to [0, 1] and averaged, so it counts patches of each kind, and a few
strong edges cannot outweigh the flat parts, where noise shows best.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from mantlet.attacks.loop import untouched
from mantlet.detection import benign, examples
from mantlet.detection.distances import logit_margin
from mantlet.detection.evidence import Evidence
from mantlet.detection.graph import Detector, attach
from mantlet.network import INPUT, ops


class Size(NamedTuple):
    patch: int
    stride: int
    widths: tuple[int, ...]
    steps: int


SIZES = (
    Size(4, 2, (16, 32), 3000),
    Size(4, 2, (16, 8), 2000),
    Size(4, 3, (16, 8), 1500),
    Size(4, 4, (8, 4), 500),
    Size(4, 4, (4,), 400),
    Size(4, 4, (2,), 400),
)
"""From the best to the cheapest."""

_CROP = 32
_BATCH, _RATE = 64, 0.014
_SAMPLES_A_STEP = 10
_MISS_COST, _FALSE_ALARM_COST = 10.0, 2.5  # beside 1 for missing a fainter attack


def patch_filter(evidence: Evidence) -> Iterator[Detector]:
    """The best size that the budget allows beside the logit margin."""
    shape = evidence.network.input_shape
    if len(shape) != 3 or min(shape[1:]) < SIZES[0].patch:
        return
    with untouched(None, evidence.attacker.seed, torch.device("cpu")):
        for size in SIZES:
            model = _Filter(shape[0], size)
            team = [*logit_margin(evidence), model.detector(shape)]
            if not evidence.budget.objection(attach(evidence.network, team)):
                break
        else:
            return
        floor = benign.SENSOR_NOISE
        if not evidence.attacker.domain.is_image:
            floor = evidence.attacker.eps * float(evidence.attacker.domain.eps_unit.mean()) / 8
        model.whiten(torch.tensor(evidence.clean.x[:300, :, :_CROP, :_CROP]), floor)
        with torch.enable_grad():
            _train(model, *_lessons(evidence, _SAMPLES_A_STEP * size.steps))
    yield model.detector(shape)


class _Filter(nn.Module):
    """Learns on whitened patches, in which faint directions weigh as much as strong ones."""

    def __init__(self, channels: int, size: Size) -> None:
        super().__init__()
        self.size, values = size, channels * size.patch**2
        self.whitening, self.centre = torch.eye(values), torch.zeros(values)
        faintest_first = torch.linspace(1, 0.2, values) ** 2
        start = torch.randn(size.widths[0], values) * faintest_first / faintest_first.norm()
        self.directions, self.bias = nn.Parameter(start), nn.Parameter(torch.zeros(len(start)))
        self.mixers = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in pairwise(size.widths))
        self.norm = nn.BatchNorm1d(size.widths[-1], affine=False, momentum=0.02)
        self.head = nn.Linear(size.widths[-1], 1)

    def whiten(self, images: Tensor, floor: float) -> None:
        patches = F.unfold(images, self.size.patch, stride=2).transpose(0, 1).flatten(1).double()
        variances, axes = torch.linalg.eigh(torch.cov(patches))
        self.whitening = (axes / (variances.clamp(min=0) + floor**2).sqrt()).T.float()
        self.centre = patches.mean(1).float()

    def kernels(self) -> list[tuple[Tensor, Tensor, int]]:
        """Each convolution's weight, bias and stride."""
        rows, side = self.directions @ self.whitening, self.size.patch
        first = rows.view(len(rows), -1, side, side), self.bias - rows @ self.centre
        return [(*first, self.size.stride), *((m.weight, m.bias, 1) for m in self.mixers)]  # type: ignore[list-item]

    def forward(self, x: Tensor) -> Tensor:
        for weight, bias, stride in self.kernels():
            x = F.hardtanh(F.conv2d(x, weight, bias, stride), 0, 1)
        return self.head(self.norm(x.mean((2, 3))))[:, 0]

    @torch.no_grad()
    def detector(self, shape: ops.Shape) -> Detector:
        steps: list[ops.Op] = []
        for weight, bias, stride in self.kernels():
            conv = ops.Conv(weight.detach().numpy(), bias.detach().numpy(), (stride, stride))
            steps, shape = [*steps, conv, ops.Clip(0.0, 1.0)], conv.output_shape(shape)
        steps += [ops.AveragePool((shape[1], shape[2]), (1, 1)), ops.Reshape(shape[:1])]
        weights = self.head.weight[0] / (self.norm.get_buffer("running_var") + self.norm.eps).sqrt()
        return Detector("patch filter", (INPUT,), lambda e: e.chain(INPUT, *steps), weights.numpy())


def _lessons(evidence: Evidence, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """About `count` samples, whether each is attacked, and the cost of getting it wrong.

    Attacks are dear, so each perturbation is laid over several images.
    """
    attacker, clean, domain = evidence.attacker, evidence.clean, evidence.attacker.domain
    random = np.random.default_rng(attacker.seed)
    first = clean[: examples.affordable(evidence.network)]
    attempts = attacker.attempts(first, examples.FOR_FITTING, "Fitting the patch filter")

    def drawn(x: NDArray, count: int) -> NDArray:
        return _crops(x, random.integers(len(x), size=count), random)

    copies = [x for _, x in benign.variants(drawn(clean.x, count // 6), domain, attacker.seed)][:3]
    parts = [(x, 0, 3 * _FALSE_ALARM_COST / len(copies)) for x in copies]
    for name, points in attempts.items():
        source = attempts[examples.PGD] if name == examples.JPEG_PGD else points
        each = count // 2 // len(attempts)
        x = drawn(clean.x, each) + drawn(source - first.x[: len(source)], each)
        x = x.clip(domain.low.min(), domain.high.max())
        x = benign.as_jpeg(x) if name == examples.JPEG_PGD else x
        parts.append((x, 1, _MISS_COST if name in examples.AT_FULL_STRENGTH else 1))
    sizes = [len(part[0]) for part in parts]
    labels, costs = (np.repeat(np.array([part[n] for part in parts], "f4"), sizes) for n in (1, 2))
    x = torch.empty(sum(sizes), *parts[0][0].shape[1:], memory_format=torch.channels_last)
    np.concatenate([part[0] for part in parts], out=x.numpy())
    return x, torch.tensor(labels), torch.tensor(costs)


def _crops(x: NDArray, rows: NDArray, random: np.random.Generator) -> NDArray:
    height, width = (min(side, _CROP) for side in x.shape[2:])
    windows = np.lib.stride_tricks.sliding_window_view(x, (height, width), axis=(2, 3))
    top, left = (random.integers(places, size=len(rows)) for places in windows.shape[2:4])
    return windows[rows, :, top, left]


def _train(model: _Filter, x: Tensor, labels: Tensor, costs: Tensor) -> None:
    steps = model.size.steps
    optimiser = torch.optim.Adam(model.parameters(), _RATE, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, _RATE, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for rows in torch.randint(len(x), (steps, _BATCH)):
        optimiser.zero_grad()
        F.binary_cross_entropy_with_logits(model(x[rows]), labels[rows], costs[rows]).backward()
        optimiser.step()
        schedule.step()
