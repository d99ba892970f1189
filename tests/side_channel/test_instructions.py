"""Random encodings, one instruction at a time, against Unicorn."""

import re
from collections import defaultdict

import capstone
import numpy as np
import pytest
import unicorn
from unicorn.arm_const import UC_ARM_REG_APSR, UC_ARM_REG_PC

from mantlet.errors import InputError
from mantlet.side_channel.simulator import thumb
from mantlet.side_channel.simulator.datapath import CONDITIONS
from mantlet.side_channel.simulator.machine import Divergence, Machine, Memory
from mantlet.side_channel.simulator.micro import CARRY, NZ, OVERFLOW
from tests.side_channel.arm import RAM, REGISTERS, build, oracle

LANES, COMPARED, SLOT, RAM_BYTES = 32, 6, 16, 1 << 14
EDGES = [0, 1, 2, 31, 32, 33, 255, 256, 0x8000, 2**31 - 1, 2**31, 2**32 - 1]
NAMES = {name: row.number for name, row in thumb._REGISTERS.items()}
DECODER = capstone.Cs(capstone.CS_ARCH_ARM, capstone.CS_MODE_THUMB | capstone.CS_MODE_MCLASS)
# What random bits seldom or never spell.
RARE = """clz r1,r2; rbit r3,r4; rev.w r8,r1; rev16.w r8,r1; revsh.w r1,r9; udiv r0,r1,r2
sdiv r0,r1,r2; mul r8,r1,r2; smmul r1,r2,r3; smulbt r1,r2,r3; rrx r1,r2; rrxs r1,r2; bfc r1,#3,#9
uxtb r1,r9,ror #8; sxth r1,r9,ror #16; sxtah r1,r2,r3; uxtab r1,r2,r3,ror #24; umaal r1,r2,r3,r4
lsl.w r1,r2,r3; lsls.w r1,r2,r3; lsrs.w r1,r2,r3; asrs.w r1,r2,r3; rors.w r1,r2,r3; nop
ubfx r1,r2,#3,#9; sbfx r1,r2,#20,#12; sbfx r1,r2,#0,#32; bfi r1,r2,#8,#5; ssat r1,#8,r2
usat r1,#7,r2,asr #3; ssat r1,#32,r2,lsl #2; usat r1,#0,r2; pkhbt r1,r2,r3,lsl #16
lsrs r1,r2,#32; asrs r1,r2,#32; ands r1,r2,r3,lsr #32; tst r1,#0xff00ff00; tst r1,#0xff000000
push.w {r4-r11,lr}; pop.w {r4-r11}; pop {r1,pc}; ldr pc,[sp],#4; str r1,[sp,#-4]!; bx r1; blx r2
mov pc,r3; add pc,r3; add r1,pc; tbb [pc,r1]; tbh [pc,r1,lsl #1]; tbb [r2,r1]; adr.w r1,.-6
addw r1,pc,#77; subw r1,pc,#77; ldrd r1,r2,[pc,#8]; ldr.w r1,[r2,r3,lsl #2]; strh.w r1,[r2,r3]
ldrsb.w r1,[r2,r3,lsl #1]; strb.w r1,[r2,r3,lsl #3]; mvn r1,#0xff; movs.w r1,#0x80000000"""


def is_defined(size, mnemonic, text):
    """Leaves out what the architecture calls unpredictable, and what the simulator refuses."""
    registers = [word for word in re.findall(r"\w+", text) if word in NAMES]
    writes_back = "!" in text or "], " in text
    pairs = re.match(r"ldrd|[su]m(ull|lal|aal)", mnemonic)
    if "pc" in registers and (
        writes_back or not re.match(r"ldr.* \w+, \[pc, #", f"{mnemonic} {text}")
    ):
        return False
    if registers.count("sp") > ("[sp" in text or (size == 2 and "#" in text)):
        return False
    if (writes_back or pairs) and len(set(registers)) < len(registers):
        return False
    names_source_twice = size == 4 and re.match("rev|clz|rbit", mnemonic)
    if mnemonic.startswith("it") or names_source_twice:
        return False
    try:
        thumb.translate(0, size, mnemonic, text, False)
    except thumb.UnknownInstruction:
        return False
    return True


def random_encodings(rng):
    """A few of each form: a mnemonic, a size and a pattern of operands."""
    forms = defaultdict(list)
    short = rng.integers(0, 0xE800, (6_000, 2))
    long = np.stack([rng.integers(0xE800, 0xFC00, 60_000), rng.integers(0, 0x10000, 60_000)], 1)
    for halves in np.concatenate([short, long]).astype("<u2"):
        for _, size, mnemonic, text in DECODER.disasm_lite(halves.tobytes(), 0, 1):
            form = forms[
                mnemonic, size, re.sub(r"\{.*\}|0x\w+|\b(r?\d+|s[bl]|[fi]p|lr)\b", "", text)
            ]
            if len(form) < 3 and is_defined(size, mnemonic, text):
                form.append(".hword " + ",".join(map(str, halves[: size // 2])))
    return [line for form in forms.values() for line in form]


def random_state(rng, text):
    """Registers and flags by lanes. What steers a branch or an address is alike in all lanes."""
    shape = (15, LANES)
    words = np.where(
        rng.random(shape) < 0.4, rng.choice(EDGES, shape), rng.integers(0, 2**32, shape)
    )
    flags = np.stack([rng.choice([0, 1, 2**31], LANES), *rng.integers(0, 2, (2, LANES))])
    words[13] = RAM + RAM_BYTES // 2
    name, _, operands = text.partition(" ")
    if re.match(r"b(?!ic|f)|cb|it", name) or operands.startswith("pc"):
        words, flags = words[:, :1].repeat(LANES, 1), flags[:, :1].repeat(LANES, 1)
        if name in ("bx", "blx") or operands.startswith("pc, r"):
            words[:13] = words[14] = 0x0800_0001 if name != "add" else 8
    pointers = re.match(r"(?:ldm|stm)\S* (\w+)()", text) or re.search(r"\[(\w+)(?:, (\w+))?", text)
    if pointers:
        base, index = pointers.groups()
        if index:
            words[NAMES[index]] = rng.integers(0, 8)
        if base not in ("sp", "pc"):
            may_be_unaligned = re.match(r"(ldr|str)(?!d)", name)
            words[NAMES[base]] = RAM + RAM_BYTES // 2 + rng.integers(0, 4) * bool(may_be_unaligned)
    return words.astype(np.uint32), flags.astype(np.uint32)


def status(nz, carry, overflow):
    return int(nz) >> 31 << 31 | int(nz == 0) << 30 | int(carry) << 29 | int(overflow) << 28


def compare(program, lines, rng, steps=1):
    """Runs each slot on both simulators, and gives the mnemonics that were compared."""
    machine, core = Machine(program, Memory(program, 0), LANES), oracle(program)
    machine.reset()
    ram = machine.at(program.symbol("ram"))
    contents = rng.integers(0, 2**32, ram.shape, np.uint32)
    contents[RAM_BYTES // 8 :][:2] = 0x0800_0001  # return addresses
    compared = set()
    for slot in range(len(lines)):
        address = program.symbol("slots").start + SLOT * slot + 2 * (slot % 2)
        program.decode(address)
        text = program.texts[address]
        if re.search(r"\[(\w+), \1\b", text):
            continue
        words, flags = random_state(rng, text)
        expected = []
        try:
            for lane in range(COMPARED):
                core.mem_write(RAM, contents[:, lane].tobytes())
                core.reg_write_batch(list(zip(REGISTERS, words[:, lane].tolist(), strict=True)))
                core.reg_write(UC_ARM_REG_APSR, status(*flags[:, lane]))
                expected.append(run_oracle(core, address, steps))
        except unicorn.UcError:
            continue  # an encoding that capstone reads but a core refuses
        for run in (machine.record, machine.skip):
            ram[:], machine.rows[:15], machine.rows[[NZ, CARRY, OVERFLOW]] = contents, words, flags
            machine.pc = address
            run(steps)
            for lane, state in enumerate(expected):
                rows = machine.rows[:, lane]
                flags_now = status(*rows[[NZ, CARRY, OVERFLOW]])
                assert (rows[:15].tolist(), flags_now, machine.pc) == state[:3], lines[slot] + text
                assert ram[:, lane].tobytes() == state[3], text
        compared.add(text.split()[0].removesuffix(".w"))
    return compared


def run_oracle(core, address, steps):
    try:
        core.emu_start(address | 1, address + 2 * steps if steps > 1 else 0, count=steps == 1)
    except unicorn.UcError as error:
        if error.errno != unicorn.UC_ERR_FETCH_UNMAPPED:  # a branch to anywhere is fine
            raise
    flags, pc = core.reg_read(UC_ARM_REG_APSR) >> 28 << 28, core.reg_read(UC_ARM_REG_PC)
    return list(core.reg_read_batch(REGISTERS)), flags, pc, core.mem_read(RAM, RAM_BYTES)


def in_slots(folder, lines):
    """Every other slot starts off a word boundary, which matters to what reads the PC."""
    slots = [f".balign {SLOT}; {'nop;' * (n % 2)} {line}" for n, line in enumerate(lines)]
    padding = ".rept 1100; .word 0x12345678 + \\+; .endr"
    ram = f".data; ram: .space {RAM_BYTES}; .size ram, {RAM_BYTES}"
    return build(folder, "\n".join([padding, f".balign {SLOT}; slots:", *slots, padding, ram]))


def test_every_instruction_agrees_with_unicorn(tmp_path):
    rng = np.random.default_rng(0)
    lines = random_encodings(rng) + 3 * re.split(r"; |\n", RARE)
    compared = compare(in_slots(tmp_path, lines), lines, rng)
    untested = [p.pattern for p, _ in thumb._HANDLERS if not any(map(p.fullmatch, compared))]
    assert not untested
    assert len(compared) > 110


def test_it_blocks_agree_with_unicorn(tmp_path):
    block = "itte {0}; add{0} r0,r1,r2; lsl{0} r3,r4,#3; cmp{1} r5,r6"
    pairs = ["eq ne", "hs lo", "mi pl", "vs vc", "hi ls", "ge lt", "gt le"]
    lines = 8 * [block.format(*pair.split()[::way]) for pair in pairs for way in (1, -1)]
    assert set(" ".join(pairs).split()) == CONDITIONS
    assert compare(in_slots(tmp_path, lines), lines, np.random.default_rng(1), steps=4) == {"itte"}


def start(tmp_path, code):
    program = build(tmp_path, f".type f, %function; f: {code}; bx lr; .data; .space 256")
    machine = Machine(program, Memory(program, 0), LANES)
    machine.reset()
    machine.call("f", RAM)
    machine.rows[1, -1] = 4
    return machine


@pytest.mark.parametrize(
    "code", ["uadd8 r0,r1,r2", "svc #1", "mrs r0,primask", ".hword 0xffff,0xffff"]
)
def test_an_unknown_instruction_is_an_error(tmp_path, code):
    with pytest.raises(InputError, match=r"does not know the instruction .* at 0x8000000 in f"):
        start(tmp_path, code).skip(9)


@pytest.mark.parametrize("code", ["ldr r0,[r2]", "adr r0,f; str r0,[r0]", "bx r2"])
def test_a_crash_is_an_error(tmp_path, code):
    with pytest.raises(InputError, match="crashes"):
        start(tmp_path, code).skip(9)


@pytest.mark.parametrize(
    ("code", "kind", "step"),
    [
        ("nop; ldr r0,[r0,r1]", "address", 1),
        ("cmp r1,#0; beq 1f; 1:", "branch", 1),
        ("cmp r1,#0; it ne; movne r0,#1", "branch", 2),
        ("add lr,r1", "branch", 1),
    ],
)
def test_one_lane_that_differs_ends_lock_step(tmp_path, code, kind, step):
    with pytest.raises(Divergence) as caught:
        start(tmp_path, code).record(9)
    assert (caught.value.kind, caught.value.step) == (kind, step)


def test_each_channel_leaks_what_it_is_defined_to(tmp_path):
    code = "eor r3,r1,r2,ror #4; str r3,[r0]; sub r4,r2,#1; ldrb r1,[r0,#1]; strh r2,[r0,#2]"
    machine = start(tmp_path, code)
    machine.count(slice(1, 30))
    machine.rows[1:5] = np.random.default_rng(2).integers(0, 2**32, (4, LANES))
    r1, r2, r3, r4 = machine.rows[1:5].copy()
    x, less, half = r1 ^ (r2 >> 4 | r2 << 28), r2 - 1, r2 & 0xFFFF
    byte = x >> 8 & 0xFF
    result, overwrite, bus_a, bus_b, memory, memory_bus, cell = range(7)
    expected = [
        *[(bus_a, r1), (bus_b, r2), (result, x), (overwrite, r3 ^ x)],
        *[(bus_b, r2 ^ x), (memory, x), (memory_bus, x), (cell, x)],
        *[(bus_a, r1 ^ r2), (result, less), (overwrite, r4 ^ less)],
        *[(memory, byte), (memory_bus, x ^ byte), (overwrite, r1 ^ byte)],
        *[(bus_b, x ^ r2), (memory, half), (memory_bus, byte ^ half), (cell, x >> 16 ^ half)],
    ]
    found = machine.record(9, samples=True)
    samples = np.bitwise_count([words for _, words in expected]).astype(int)
    assert found.channels.tolist() == [channel for channel, _ in expected]
    assert found.starts.tolist() == [0, 4, 8, 11, 14, 18]
    assert (found.samples == samples).all()
    assert (found.sums == samples[:, 1:30].sum(1)).all()
    assert (found.squares == (samples[:, 1:30] ** 2).sum(1)).all()


def test_sums_hold_the_largest_values(tmp_path):
    program = build(tmp_path, ".type f, %function; f: mvn r0,#0; bx lr")
    machine = Machine(program, Memory(program, 0), 256)
    machine.reset()
    machine.count(slice(1, None))
    machine.call("f")
    found = machine.record(9)
    assert (found.sums.tolist(), found.squares.tolist()) == ([255 * 32] * 2, [255 * 1024] * 2)
