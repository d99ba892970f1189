import subprocess

import numpy as np
import pyaegis
import pytest

from mantlet.masking import build, chacha
from mantlet.masking.words import Circuit
from tests.masking.networks import Board, integer_model

# Strombergson's test vectors for ChaCha, case 1: eight rounds, a zero key, the first 96 bytes.
ZERO_KEY_STREAM = bytes.fromhex(
    "3e00ef2f895f40d67f5bb8e81f09a5a12c840ec3ce9a7f3b181be188ef711a1e"
    "984ce172b9216f419f445367456d5619314a42a3da86b001387bfdb80e0cfe42"
    "d2aefa0deaa5c151bf0adb6c01f2a5adc0fd581259f9a2aadcf20f8fd566a26b"
)
# The initial state of AEGIS-128X2 in the CFRG's draft, for the key and nonce 00 01 .. 1f: the
# first lane of blocks 1, 2, 3 and 6, from which the first output follows.
AEGIS_STATE = {
    1: "380f435cf801763b1f0c2a2f7212052d",
    2: "6ee1de433ea877fa33bc0782abff2dcb",
    3: "85f94b0d4263bfa86fdf45a603d8b6ac",
    6: "571c207988659e2cdfbdaae77f4f37e3",
}


def blocks(key, count):
    circuit = Circuit()
    first = [circuit.input() for _ in range(16)]
    mixed = chacha.remaining_rounds(chacha.counter_free_part(first))
    words = [a + b for a, b in zip(first, mixed, strict=True)]
    state = np.uint32([[*chacha.CONSTANTS, *key, counter, 0, 0, 0] for counter in range(count)])
    values = circuit.run(dict(zip(first, state.T, strict=True)), words)
    return np.stack([values[word] for word in words], axis=1)


def test_chacha8_matches_its_test_vector():
    assert blocks([0] * 8, 2).tobytes().startswith(ZERO_KEY_STREAM)


@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m0"])
def test_the_assembly_gives_chacha8_and_replaces_its_key_every_eight_blocks(tmp_path, target):
    build(integer_model("tiny"), tmp_path, target=target, weights="flash")
    board = Board(tmp_path / "firmware.elf")
    board.call("init", bytes(32))
    key = np.zeros(8, np.uint32)
    for refill in range(3):
        board.call("refill")
        expected = blocks(key, 8).ravel()
        assert refill or board.words("pool").tobytes().startswith(ZERO_KEY_STREAM)
        np.testing.assert_array_equal(board.words("pool"), expected)
        np.testing.assert_array_equal(board.words("key"), key := expected[-8:])


DRAWS = """
#include <stdio.h>
#include "model.c"
__attribute__((target(FEATURES))) static void draw(void) {
    NAMED(lanes) pair[2];
    NAMED(start_inference)();
    for (size_t bytes = 0; bytes < 4096; bytes += sizeof pair) {
        NAMED(draw)(&NAMED(generator), pair);
        fwrite(pair, sizeof pair, 1, stdout);
    }
}
int main(void) {
    if (widest_on_this_cpu() < LEVEL) return 77;
    for (int n = 0; n < 32; n++) ((uint8_t *)model_key)[n] = n;
    draw();
    fwrite(model_key, sizeof model_key, 1, stdout);
    return 0;
}
"""


@pytest.fixture(scope="module")
def host_words(tmp_path_factory, tool):
    """The first 1,024 random words of a variant, and its key afterwards."""
    folder = tmp_path_factory.mktemp("host")
    build(integer_model("tiny"), folder)
    (folder / "draws.c").write_text(DRAWS)

    def run(suffix, level, features):
        macros = [f"-DNAMED(n)=n##_{suffix}", f"-DLEVEL={level}", f'-DFEATURES="{features}"']
        macros.append(f"-DMODEL_WIDEST={max(level, 2)}")
        command = [tool("gcc"), *macros, "draws.c", "model_weights.c", "-o", suffix]
        subprocess.run(command, cwd=folder, check=True)
        done = subprocess.run([folder / suffix], capture_output=True)
        if done.returncode == 77:
            pytest.skip(f"this CPU lacks {features}")
        words = np.frombuffer(done.stdout, np.uint32)
        return words[:-8], words[-8:]

    return run


@pytest.mark.parametrize(("suffix", "lanes", "level"), [("simd128", 4, 1), ("avx2", 8, 2)])
def test_the_host_draws_chacha8_and_never_its_next_key(host_words, suffix, lanes, level):
    words, key_after = host_words(suffix, level, "avx2" if level == 2 else "sse2")
    key, expected = np.arange(32, dtype=np.uint8).view(np.uint32), []
    for _ in range(2):
        pool = blocks(key, 64).reshape(-1, lanes, 16).swapaxes(1, 2).ravel()
        usable = pool[: (1024 - 8) // (2 * lanes) * 2 * lanes]
        expected, key = [*expected, *usable.reshape(-1, 2 * lanes)[::-1].ravel()], pool[-8:]
    assert words.tolist() == expected[:1024] and key_after.tolist() == key.tolist()


@pytest.mark.parametrize(
    ("suffix", "level", "cipher"),
    [("avx2_vaes", 3, pyaegis.Aegis128X2), ("avx512_vaes", 4, pyaegis.Aegis128X4)],
)
def test_the_host_draws_aegis_and_never_its_next_key(host_words, suffix, level, cipher):
    words, key_after = host_words(suffix, level, f"{'avx512f' if level == 4 else 'avx2'},aes,vaes")
    seed, lanes = bytes(range(32)), 16 if level == 4 else 8
    stream = np.frombuffer(cipher().encrypt(seed[:16], seed[16:], bytes(8192)), np.uint32)
    assert key_after.tolist() == stream[:8].tolist()
    rest = stream[2 * lanes :]
    if level == 4:
        assert words.tolist() == rest[:1024].tolist()
    else:  # through a pool, from its end
        assert words[:1008].tolist() == rest[:1008].reshape(-1, 16)[::-1].ravel().tolist()
        s = {n: np.frombuffer(bytes.fromhex(text), np.uint32) for n, text in AEGIS_STATE.items()}
        assert key_after[:4].tolist() == (s[6] ^ s[1] ^ (s[2] & s[3])).tolist()
