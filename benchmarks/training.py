"""`train` beside ART's `AdversarialTrainerMadryPGD`: the time to one robust accuracy on MNIST.

Both train the same small CNN from the same weights on the same samples, with four PGD steps. It has
no input threshold, which would hide the gradient from ART's attack. ART runs for a fixed number of
epochs; mantlet gets ever more until it has caught up. Held-out training samples judge both.
"""

import time
from dataclasses import replace

import numpy as np
import torch
from art.defences.trainer import AdversarialTrainerMadryPGD
from art.estimators.classification import PyTorchClassifier
from support import dataset, sized

import mantlet
from mantlet.network import to_module
from mantlet.training.holdout import hold_out
from mantlet.training.layers import deployable
from mantlet.training.recipe import Recipe
from mantlet.training.run import Job

EPS, ART_EPOCHS = 0.1, sized(6, 1)
SETTINGS = {"arch": "tiny", "width": 0.5, "threshold": False, "attack_steps": 4, "augment": ()}


def with_art(network, split):
    model = to_module(network, trainable=True)
    classifier = PyTorchClassifier(
        model,
        torch.nn.CrossEntropyLoss(),
        network.input_shape,
        network.classes,
        torch.optim.Adam(model.parameters(), 2e-3, fused=True),
        clip_values=(0, 1),
    )
    trainer = AdversarialTrainerMadryPGD(
        classifier, ART_EPOCHS, 256, EPS, eps_step=2.5 * EPS / 4, max_iter=4
    )
    trainer.attack.set_params(batch_size=256, verbose=False)  # its default of 32 is far slower
    trainer.fit(split.x, np.eye(network.classes, dtype="f4")[split.y])
    return deployable(model.to_network())


def main():
    mnist = dataset("mnist")
    fitting, held_out = hold_out(mnist.train)
    judge = replace(mnist, read_test=lambda: held_out, read_first=None)

    def timed(name, train):
        started = time.perf_counter()
        network = train()
        seconds = time.perf_counter() - started
        result = mantlet.evaluate(network, judge, EPS, effort="quick")
        clean, robust = result.clean_accuracy, result.robust_accuracy
        print(f"{name:20} {seconds:6.1f} s  clean {clean:.1%}  robust {robust:.1%}", flush=True)
        return seconds, robust

    network = Job.of(None, mnist, EPS, Recipe(**SETTINGS)).start
    theirs, goal = timed(f"ART, {ART_EPOCHS} epochs", lambda: with_art(network, fitting))
    for epochs in 0.125, 0.25, 0.5, 1, 2, 4:
        ours, robust = timed(
            f"mantlet, {epochs} epochs",
            lambda n=epochs: mantlet.train(mnist, EPS, epochs=n, **SETTINGS).network,
        )
        if robust >= goal:
            print(f"mantlet gets there {theirs / ours:.1f} times as fast")
            return
    print("mantlet did not get there")


if __name__ == "__main__":
    main()
