"""A firmware small enough to read: one shared input, one shared weight, and room for a flaw."""

import numpy as np

from mantlet.side_channel.subject import Subject
from tests.side_channel.arm import build

# `gadget` gets the input's shares at [r0] and [r1], and r8 to r11 hold random words.
SOURCE = """
.macro function name; .type \\name, %function; \\name: ; .endm
.macro done name; .size \\name, . - \\name; .endm
.macro object name, bytes; \\name: .space \\bytes; .size \\name, \\bytes; .endm
function gadget
{body}
    bx lr
function layer
    push {{lr}}; bl gadget; pop {{pc}}
done layer
function refill
    ldr r4, =key; ldr r5, =pool; ldr r6, [r4]; ldr r7, =0x9e3779b9; movs r3, #5
1:  add r6, r7; eor r8, r6, r6, lsr #16; mul r8, r7; eor r8, r8, r8, lsr #13; mul r8, r7
    eor r8, r8, r8, lsr #16; str r8, [r5], #4; subs r3, #1; bne 1b
    {renew_key}; bx lr
function toy_predict_shared
    push {{lr}}; bl refill
    ldr r4, =pool; ldr r12, =weights
    ldr r5, [r12]; ldr r3, [r4]; {refresh_first}; str r5, [r12]
    ldr r8, [r4, #4]; str r8, [r4, #4]; eor r9, r8, r8
    ldr r6, [r12, #4]; {refresh_second}; str r6, [r12, #4]
    ldr r8, [r4, #4]; ldr r9, [r4, #8]; ldr r10, [r4, #12]; ldr r11, [r4, #16]
    mov r3, r8; mov r4, r9; mov r5, r10; mov r6, r11; ldr r12, =cell; str r9, [r12]; cmp r8, r9
    bl layer
    pop {{pc}}
done toy_predict_shared
function toy_init
    ldr r1, =weights; ldr r2, [r0]; str r2, [r1]; rsb r2, r2, #77; str r2, [r1, #4]; bx lr
.data
object weights, 8; object key, 4; object pool, 20; object cell, 8
"""
FIRST_BODY_LINE = SOURCE.splitlines().index("{body}") + 1
SOUND = ["ldr r3, [r0]", "ldr r4, [r12]", "ldr r5, [r1]"]


def toy(folder, body=SOUND, *, refresh=True, renew_key="str r6, [r4]", **fields):
    steps = ("add r5, r3", "sub r6, r3") if refresh else ("nop", "nop")
    source = SOURCE.format(
        body="\n".join(body), refresh_first=steps[0], refresh_second=steps[1], renew_key=renew_key
    )
    defaults = {
        "program": build(folder, source),
        "name": "toy",
        "inputs": 1,
        "input_levels": 256,
        "weights": ("weights",),
        "share_positions": (np.array([0]), np.array([1])),
        "refreshes": True,
        "key": "key",
        "pool": "pool",
        "layers": {"layer": "dense"},
        "gadgets": {"gadget": "flawed"},
    }
    return Subject(**defaults | fields)
