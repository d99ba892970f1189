"""Runs one Cortex-M firmware on many traces in lock-step, and records what each would leak.

`thumb` turns an instruction into the `micro` operations of a row machine, in which a register is
a row with one lane for each trace. `kernel` interprets them on the vector loops of `vectors`.
`Program` holds the ELF file and its decoded code; `Machine` holds the lanes' state.
"""
