import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mantlet.masking import boolean, gadgets
from mantlet.masking.boolean import Masked
from mantlet.masking.gadgets import Linear, Maximum, Product, Rescale, Sum
from mantlet.masking.probing import is_fresh, probe
from mantlet.masking.words import Circuit, Role

SMALL = [
    (Linear(), 4),
    (Linear((3, -1), 1), 4),
    (Sum(), 4),
    (Product(), 4),
    (Maximum(3), 3),
    (Rescale(1, 3, 4), 4),
    (Rescale(0, 2, 4, factor=-1), 4),
    (Rescale(1, 2, 4, floor=True), 4),
    (Rescale(0, 1, 4, ceiling=True), 4),
    (Rescale(0, 1, 4, floor=True, ceiling=True), 4),
    (Rescale(1, 1, 4, floor=True, ceiling=True, factor=3, constant=1, low=1), 4),
]


def check(gadget, bits):
    trace = gadget.trace((True,) * gadget.arity, bits)
    return probe(trace.circuit, trace.output), is_fresh(trace.circuit, trace.output)


@pytest.mark.parametrize(("gadget", "bits"), SMALL, ids=str)
def test_no_word_of_a_gadget_depends_on_the_secret(gadget, bits):
    assert check(gadget, bits) == ([], gadget.fresh)


def test_every_kind_of_gadget_is_probed():
    assert {type(gadget) for gadget, _ in SMALL} == set(gadgets.KINDS.values())


def shared(circuit, name):
    return circuit.input(Role.SHARE, name), circuit.input(Role.SHARE, name)


def test_the_refresh_of_weights_is_sound():
    circuit = Circuit(4)
    (result,) = gadgets.refresh([shared(circuit, "w")], [circuit.input(Role.RANDOM)])
    assert not probe(circuit, result) and is_fresh(circuit, result)


def dot_products(make):
    circuit = Circuit(2)
    terms = [(shared(circuit, ("w", n)), shared(circuit, ("x", n))) for n in range(2)]
    return probe(circuit, [make(circuit.input(Role.BLINDED), terms)])


def chained(total, terms):
    for w, x in terms:
        (total,) = gadgets.multiply_accumulate([total], [w], [x])
    return total


def in_parallel(total, terms):
    sums = [total.circuit.constant(0)] * 4
    for w, x in terms:
        sums = gadgets.partial_sums(sums, w, x)
    return gadgets.fold(total, sums)


@pytest.mark.parametrize("form", [chained, in_parallel])
def test_a_dot_product_is_sound_only_on_a_masked_total(form):
    assert not dot_products(form)
    assert dot_products(lambda total, terms: form(total.circuit.constant(0), terms))


def test_a_factored_product_is_caught():
    assert dot_products(lambda total, t: total + t[0][0][0] * (t[0][1][0] + t[0][1][1]))


def test_a_square_on_one_sharing_is_caught():
    circuit = Circuit(3)
    x = shared(circuit, "x")
    assert probe(circuit, Product().apply(lambda: circuit.input(Role.RANDOM), x, x))


def test_the_papers_xor_of_the_two_shares_is_caught():
    circuit = Circuit(4)
    x = shared(circuit, "x")
    assert probe(circuit, [x[0] ^ -x[1]])


def test_an_unmasking_order_of_xors_is_caught(monkeypatch):
    monkeypatch.setattr(Masked, "under", lambda x, mask: Masked(x.value ^ x.mask ^ mask, mask))
    assert check(Rescale(1, 2, 4, floor=True), 4)[0]


def test_a_reused_mask_is_caught(monkeypatch):
    def stingy(x, width, random):
        only = random()
        return boolean.to_boolean(x, width, lambda: only)

    monkeypatch.setattr(gadgets, "to_boolean", stingy)
    assert check(Rescale(1, 2, 4, floor=True), 4)[0]


def on_shares(gadget, *operands):
    trace, rng = gadget.trace((True,) * gadget.arity), np.random.default_rng(0)

    def masks():
        extremes = rng.choice([0, 1, 2**31, 2**32 - 1], len(operands[0]))
        words = rng.integers(0, 2**32, len(extremes))
        return np.where(rng.random(len(words)) < 0.3, extremes, words).astype(np.uint32)

    given = {word: masks() for word in trace.randoms}
    for (first, second), x in zip(trace.inputs, operands, strict=True):
        given[second] = masks()
        given[first] = x.astype(np.uint32) - given[second]
    values = trace.circuit.run(given, trace.output)
    return (values[trace.output[0]] + values[trace.output[1]]).view(np.int32)


def spread_over(low, high, seed=0):
    """Values of every magnitude, with both ends."""
    rng = np.random.default_rng(seed)
    x = rng.integers(low, high, 500, endpoint=True) >> rng.integers(0, 31, 500)
    return np.clip([low, high, 0, -1, *x], low, high)


def assert_computes(gadget, expected, *operands):
    np.testing.assert_array_equal(on_shares(gadget, *operands), expected)
    np.testing.assert_array_equal(gadget(*(x.astype(np.int32) for x in operands)), expected)
    low, high = gadget.bounds(*((int(x.min()), int(x.max())) for x in operands))
    assert low <= expected.min() and expected.max() <= high


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.data())
def test_rescale_rounds_and_saturates_exactly(data):
    bits = data.draw(st.integers(1, 22))
    shift = data.draw(st.integers(0, 30 - bits))
    low = data.draw(st.integers(-(1 << bits), 0))
    factor = data.draw(st.sampled_from([1, -1, 3]))
    ends = [-(1 << data.draw(st.integers(0, 28))) + 1, (1 << data.draw(st.integers(0, 28))) - 1]
    x = spread_over(*ends)
    expected = np.clip(np.floor(factor * x / 2**shift + 0.5), low, low + 2**bits - 1)
    assert_computes(Rescale.clamping(tuple(ends), shift, low, bits, factor), expected, x)


@pytest.mark.parametrize("width", [3, 9, 10, 17, 18, 32])
def test_maximum_is_exact(width):
    a, b = (spread_over(-(1 << width - 2), (1 << width - 2) - 1, seed) for seed in (0, 1))
    b[:2] = b[1::-1]
    assert_computes(Maximum(width), np.maximum(a, b), a, b)


def test_sums_and_products_are_exact():
    a, b = spread_over(-(1 << 15), 1 << 15), spread_over(-(1 << 14), 1 << 14, seed=1)
    assert_computes(Product(), a * b, a, b)
    assert_computes(Sum(), a + b, a, b)
    assert_computes(Linear((7, -3), 11), 7 * a - 3 * b + 11, a, b)
