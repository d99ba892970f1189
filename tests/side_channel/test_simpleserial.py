"""The capture script and the SimpleSerial target, talking to each other through Unicorn."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from unicorn.arm_const import UC_ARM_REG_LR, UC_ARM_REG_PC, UC_ARM_REG_SP

import mantlet
from mantlet.masking import open_compiled
from mantlet.side_channel.simulator.machine import BUFFERS
from tests.side_channel import arm

HAL = """
volatile uint8_t line_in[512], line_out[64];
volatile uint32_t sent, received, answered, trigger_edges;
__attribute__((noinline)) void idle(void) { __asm__ volatile(""); }
static void platform_init(void) {}
static void init_uart(void) {}
static void trigger_setup(void) {}
static void trigger_high(void) { trigger_edges = 10 * trigger_edges + 1; }
static void trigger_low(void) { trigger_edges = 10 * trigger_edges + 2; }
static void putch(char c) { line_out[answered++] = c; }
static char getch(void) { while (received == sent) idle(); return line_in[received++]; }
"""


def crc(data):
    """The remainder modulo x^8 + x^6 + x^3 + x^2 + 1."""
    rest = int.from_bytes(data) << 8
    while rest >> 8:
        rest ^= 0x14D << rest.bit_length() - 9
    return rest


def stuffed(data):
    return b"".join(bytes([len(run) + 1]) + run for run in data.split(b"\0")) + b"\0"


def unstuffed(frame):
    runs = []
    while frame:
        runs.append(frame[1 : frame[0]])
        frame = frame[frame[0] :]
    return b"\0".join(runs)


class Board:
    """Stands in for ChipWhisperer's scope and target. Its "trace" is the input that arrived."""

    def __init__(self, program):
        self.program, self.core, self.answers = program, arm.oracle(program), []
        self.adc, self.labels, self.arrived = SimpleNamespace(), [], []
        self.core.reg_write(UC_ARM_REG_SP, BUFFERS)
        self.core.emu_start(self.at("main") | 1, self.at("idle"))

    def at(self, name):
        return self.program.symbol(name).start

    def words(self, name):
        start, end = self.program.symbol(name)
        return np.frombuffer(self.core.mem_read(start, end - start), np.uint32)

    def write(self, raw):
        for name, value in ("sent", len(raw)), ("received", 0), ("answered", 0):
            self.core.mem_write(self.at(name), value.to_bytes(4, "little"))
        self.core.mem_write(self.at("line_in"), raw)
        self.core.emu_start(self.core.reg_read(UC_ARM_REG_LR), self.at("idle"), timeout=10**7)
        assert self.core.reg_read(UC_ARM_REG_PC) == self.at("idle")
        answered = self.words("line_out").tobytes()[: self.words("answered")[0]]
        self.answers += map(unstuffed, answered.split(b"\0")[:-1])

    def send_cmd(self, letter, subcommand, data):
        body = bytes([ord(letter), subcommand, len(data), *data])
        self.write(stuffed(body + bytes([crc(body)])))

    def simpleserial_read(self, letter, length, timeout, ack):
        answer = self.answers.pop(0)
        assert (answer[:2], answer[-1]) == (bytes([ord(letter), length]), crc(answer[:-1]))
        if letter == "r":
            self.labels.append(np.frombuffer(answer[2:-1], "<u4").sum(dtype=np.uint32))
        return answer[2:-1]

    def simpleserial_wait_ack(self, timeout=0):
        return self.simpleserial_read("e", 1, timeout, False)

    def arm(self):
        self.core.mem_write(self.at("trigger_edges"), bytes(4))

    def capture(self):
        return self.words("trigger_edges")[0] != 12

    def get_last_trace(self, as_int):
        self.arrived.append(self.words("shares").reshape(2, -1))
        return self.arrived[-1].sum(0, dtype=np.uint32)

    def default_setup(self):
        pass

    dis = default_setup


@pytest.fixture(params=["cortex-m4", "cortex-m0"])
def bench(request, firmware, tmp_path):
    folder = firmware(request.param, name="net")
    (tmp_path / "hal.h").write_text(HAL)
    source = f'#include "{folder}/simpleserial/target.c"'
    others = [f"-I{tmp_path}", "-Wall", "-Werror", *folder.glob("*.[cS]")]
    return folder, Board(arm.build(tmp_path, source, request.param.replace("-", "_"), ".c", others))


def capture(monkeypatch, folder, board, *arguments):
    library = SimpleNamespace(
        scope=lambda: board, target=lambda *_: board, targets=SimpleNamespace(SimpleSerial2=None)
    )
    monkeypatch.setitem(sys.modules, "chipwhisperer", library)
    monkeypatch.setattr(sys, "argv", ["capture.py", *map(str, arguments)])
    runpy.run_path(folder / "simpleserial" / "capture.py", run_name="__main__")


def test_a_capture_goes_through_to_tvla(bench, monkeypatch, tmp_path):
    folder, board = bench
    capture(monkeypatch, folder, board, tmp_path / "out", "--traces", 60)
    traces, groups = (tmp_path / "out" / name for name in ("traces.npy", "groups.npy"))
    inputs, is_random = np.load(traces), np.load(groups)
    assert inputs.any(1).tolist() == is_random.tolist()
    assert is_random.sum() == 30 and 5 < np.count_nonzero(np.diff(is_random)) < 55
    assert board.labels == open_compiled(folder).model.program.run(inputs)[:, 0].tolist()
    assert np.mean(np.bitwise_count(board.arrived)) == pytest.approx(16, abs=0.3)
    assert mantlet.tvla(traces, groups=groups).leaks
    with pytest.raises(SystemExit):
        capture(monkeypatch, folder, board, tmp_path / "out")
    assert (np.load(traces) == inputs).all()


def test_a_capture_that_is_cut_short_is_kept(bench, monkeypatch, tmp_path):
    folder, board = bench
    board.capture = lambda: len(board.labels) == 5
    with pytest.raises(SystemExit, match="no trigger"):
        capture(monkeypatch, folder, board, tmp_path / "out")
    assert [len(np.load(file)) for file in (tmp_path / "out").iterdir()] == [5, 5]


def test_the_target_refuses_bad_frames_and_recovers(bench):
    _, board = bench
    bad_command, bad_crc, bad_length, bad_frame, no_seed = 1, 2, 4, 5, 16
    board.write(b"\0\0")
    board.send_cmd("x", 0, b"")
    board.send_cmd("?", 0, b"")
    board.send_cmd("i", 2, bytes(8))
    board.send_cmd("s", 0, bytes(31))
    for first in (72, 2**32 - 1):
        board.send_cmd("i", 0, first.to_bytes(4, "little") + bytes(4))
    board.write(stuffed(b"x\0\0\1"))
    board.write(b"\x09xxxx\0")
    board.write(b"\1" * 400 + b"\0")
    board.send_cmd("s", 0, bytes(32))
    statuses = [board.simpleserial_wait_ack()[0] for _ in range(len(board.answers))]
    refusals = [no_seed, *[bad_command] * 2, *[bad_length] * 3, bad_crc, bad_frame, bad_length]
    assert statuses == [*refusals, 0]
