import numpy as np

from mantlet.data import load_data


def robust_and_fragile(samples=1500, seed=0):
    """Feature 0 is right 90% of the time and survives eps 0.1. The rest are perfect and do not.

    This is Tsipras et al.'s example: plain training gets 100% and 0%, robust training 90% and 90%.
    """
    random = np.random.default_rng(seed)
    y = random.integers(0, 2, samples)
    sign = 2.0 * y - 1
    strong = np.where(random.random(samples) < 0.9, sign, -sign) * 0.8
    weak = 0.04 * sign[:, None] + 0.02 * random.standard_normal((samples, 7))
    return load_data((np.column_stack([strong, weak]).astype("f4"), y), bounds=(-1, 1))


def accuracy_under_foolbox(network, dataset, eps):
    """Clean and robust accuracy, by another library's attack."""
    import foolbox
    import torch

    from mantlet.network import to_module

    bounds = float(dataset.domain.low.min()), float(dataset.domain.high.max())
    model = foolbox.PyTorchModel(to_module(network), bounds)
    x, y = torch.from_numpy(dataset.test.x), torch.from_numpy(dataset.test.y)
    torch.manual_seed(0)
    _, _, broken = foolbox.attacks.LinfPGD(steps=20, rel_stepsize=0.15)(model, x, y, epsilons=eps)
    return foolbox.accuracy(model, x, y), 1 - broken.float().mean().item()


def small_digits(count=600):
    """The bundled digits at 14x14, near-binary like the originals."""
    from mantlet.data import demo_digits

    train = demo_digits().train.shuffled()[:count]
    return load_data((np.ascontiguousarray(train.x[:, :, ::2, ::2]), train.y))
