"""Seeded damage, for tests of file readers."""

import numpy as np


def damaged(content, count, seed=0):
    """Cut, overwritten, stretched and shortened copies. Half of the damage is near the start."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        copy = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(1 + min(len(copy), rng.choice([200, len(copy)])))
            noise = rng.bytes(rng.integers(1, 5))
            match rng.integers(8):
                case 0:
                    del copy[at:]
                case 1:
                    copy[at:at] = noise
                case 2:
                    del copy[at : at + len(noise)]
                case 3:
                    copy[at : at + 1] = [rng.choice(list(b'\0\xff\x7f\n,;" -9'))]
                case _:
                    copy[at : at + len(noise)] = noise
        yield bytes(copy)
