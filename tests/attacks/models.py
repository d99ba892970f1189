"""Small models for the tests of attacks and of evaluation."""

from functools import cache

import torch
from torch import nn

from mantlet.data import demo_digits


@cache
def digits(count=100):
    test = demo_digits().test[:count]
    return torch.tensor(test.x), torch.tensor(test.y)


@cache
def digit_model():
    """An undefended 784-32-10 network, about 90% accurate. Tests must not change it."""
    train = demo_digits().train
    x, y = torch.tensor(train.x), torch.tensor(train.y)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
        for rows in torch.randint(len(x), (200, 64)):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimiser.step()
    return model.eval().requires_grad_(False)


class Noisy(nn.Module):
    """Adds noise to its input, in evaluation mode too."""

    def __init__(self, model, sigma):
        super().__init__()
        self.model, self.sigma = model, sigma

    def forward(self, x):
        return self.model(x + self.sigma * torch.randn_like(x))


def survivors(model, points, y):
    return int((model(points).argmax(1) == y).sum())
