"""How often `tvla` calls clean captures leaky, beside the customary rule that |t| passes 4.5."""

import numpy as np
from support import sized

import mantlet

RUNS, SAMPLES = sized(200, 2), 5_000
RNG = np.random.default_rng(0)
NOISES = {
    "Gaussian": lambda shape: RNG.standard_normal(shape, np.float32),
    "skewed": lambda shape: RNG.standard_exponential(shape, np.float32),
    "99% clipped": lambda shape: (RNG.random(shape, np.float32) < 0.01).astype(np.int8),
}

print(f"Alarms in {RUNS} clean captures of {SAMPLES:,} samples")
print("noise        groups      over 4.5  first order  second order")
for name, draw in NOISES.items():
    for sizes in ((25, 25), (500, 500), (100, 900)):
        alarms = np.zeros(3, int)
        for _ in range(RUNS):
            result = mantlet.tvla(*(draw((size, SAMPLES)) for size in sizes))
            alarms += [result.max_abs_t > 4.5, result.leaks, result.second_order.leaks]
        print(f"{name:12} {sizes!s:11} {alarms[0]:8} {alarms[1]:12} {alarms[2]:13}", flush=True)
