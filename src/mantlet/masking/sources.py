"""Renders a plan as the source files of a compiled folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from numpy.typing import NDArray

from mantlet import __version__
from mantlet.masking import c_code, chacha
from mantlet.masking.devices import RAM_ORIGINS
from mantlet.masking.integer_model import IntegerModel
from mantlet.masking.layout import HOST_TILE
from mantlet.masking.plan import STACK_RESERVE, Plan
from mantlet.masking.program import Convolution, Elementwise, Gather, Pool
from mantlet.masking.thumb.library import Library
from mantlet.masking.thumb.routines import GENERATOR_FIELDS, Slot

HOST_SOURCES = ("model.c", "model_weights.c")
THUMB_SOURCES = (*HOST_SOURCES, "model_routines.S")
_HOST_VARIANTS = (  # level, suffix, lanes, features
    (0, "c99", 1, ""),
    (1, "simd128", 4, ""),
    (2, "avx2", 8, "avx2"),
    (3, "avx2_vaes", 8, "avx2,aes,vaes"),
    (4, "avx512_vaes", 16, "avx512f,aes,vaes"),
)


class Sources:
    def __init__(self, model: IntegerModel, plan: Plan, library: Library | None) -> None:
        """`library` is None for the host."""
        self._plan, self._library = plan, library
        name, program = plan.options.name, plan.program
        self._environment = jinja2.Environment(
            loader=jinja2.PackageLoader("mantlet.masking"),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            keep_trailing_newline=True,
        )
        self._environment.filters.update(
            table=c_code.table,
            comment=c_code.comment,
            string_literal=c_code.string,
            fields=dataclasses.astuple,
            prefixed=lambda symbol: f"{name}_{symbol}",
        )
        self._environment.globals.update(
            version=__version__,
            name=name,
            NAME=name.upper(),
            plan=plan,
            options=plan.options,
            program=program,
            coding=model.coding,
            shape=model.domain.low.shape,
            input_constants=_input_constants(model),
            classes=program.sizes[program.scores],
            class_names=model.class_names,
            cautions=plan.options.cautions,
            examples=model.examples.tolist(),
            labels=program.run(model.examples)[:, 0].tolist(),
            flags=program.flag and program.run(model.examples, program.flag)[:, 0].tolist(),
            stored_banks=self._stored_banks(),
            steps=[self._step(tensor) for tensor in range(1, len(program.sizes))],
            kernels=self._kernels(),
            sources=THUMB_SOURCES if library else HOST_SOURCES,
            c=c_code,
            chacha=chacha,
            variants=_HOST_VARIANTS,
        )
        if library:
            generator = ("prepare_key", "keystream")
            self._environment.globals.update(
                assemblies=library.assemblies,
                routines=[routine for routine in library.assemblies if routine not in generator],
                slots=[slot.name for slot in Slot],
                generator_fields=GENERATOR_FIELDS,
                ram_origins=RAM_ORIGINS,
                stack_reserve=STACK_RESERVE,
            )

    def write_code(self, folder: Path) -> None:
        own = ("model_routines.S", "link.ld", "example/startup.c") if self._library else ()
        common = ("model.h", "model_weights.c", "test_vectors.h", "example/main.c")
        builds = ("example/Makefile", "example/CMakeLists.txt")
        for name in (*common, *builds, *(own or ["model_kernels.h"])):
            self._write(folder / name, name)
        self._write(folder / "model.c", "cortex_model.c" if self._library else "host_model.c")

    def write_capture_target(self, folder: Path, firmware: object) -> None:
        for name in self._environment.list_templates():
            if name.startswith("simpleserial/") and "__pycache__" not in name:
                self._write(folder / name.removesuffix(".jinja"), name, firmware=firmware)

    def _write(self, path: Path, template: str, **more: object) -> None:
        path.parent.mkdir(exist_ok=True)
        path.write_text(self._environment.get_template(template).render(more))

    def _stored_banks(self) -> list[NDArray]:
        layout, values, banks = self._plan.layout, self._plan.layout.values(), []
        for bank in self._plan.banks:
            part = values[bank.first : bank.first + bank.count]
            part = np.pad(part, [(0, bank.stored - bank.count), (0, 0)])
            banks.append((layout.shares(part) if self._plan.options.masked else part).ravel())
        return banks

    def _kernels(self) -> list[dict[str, Any]]:
        views = []
        for kernel, name in self._plan.kernels.items():
            body, randoms = c_code.gadget_body(kernel)
            views.append(
                {"name": name, "body": body, "randoms": randoms, "secret": any(kernel.secret)}
            )
        return views

    def _tensor(self, tensor: int, start: int = 0) -> str:
        if tensor == len(self._plan.program.steps):
            return "label"
        if tensor == 0:
            return f"after(input, {start})" if start else "input"
        if tensor == self._plan.program.flag and not self._plan.on_host:
            return "make_tensor({0}, {0} + 1)".format(f"{self._plan.options.name}_flag_shares")
        return f"AT({self._plan.offsets[tensor] + start})"

    def _step(self, tensor: int) -> dict[str, Any]:
        plan, step = self._plan, self._plan.program.steps[tensor - 1]
        starts: Sequence[int] = (
            step.starts if isinstance(step, Elementwise) else [0] * len(step.sources)
        )
        view = {
            "number": tensor,
            "kind": type(step).__name__,
            "layer": step.layer,
            "size": step.size,
            "out": self._tensor(tensor),
            "sources": list(map(self._tensor, step.sources, starts)),
            "kernels": [plan.kernels[kernel] for kernel in plan.kernels_of(tensor)],
        }
        if isinstance(step, Gather):
            source, start, length = step.runs.T
            runs = np.stack([np.cumsum(length) - length, start, length], axis=1)
            view["runs"] = [runs[source == n].tolist() for n in range(len(step.sources))]
        if isinstance(step, Pool | Convolution):
            view["grid"] = step.grid
        return view | (self._convolution(step) if isinstance(step, Convolution) else {})

    def _convolution(self, step: Convolution) -> dict[str, Any]:
        plan, grid = self._plan, step.grid
        if self._library:
            starts, dots = zip(*self._library.of_layer[step], strict=True)
            pairs = (", ".join(f"{plan.options.name}_{name}" for name in n) for n in (starts, dots))
            tail = "{{{}}}, {{{}}}".format(*pairs)
        else:
            single_use = grid.pixels == 1 and (grid.taps >= 0).all()
            tail = f"{int(plan.secret[step.sources[0]])}, {int(single_use)}"
        settings = (*plan.layout.groups(step), step.weights.shape[2], step.depthwise, step.joined)
        zeros = (0,) * (grid.channels + (0 if self._library else HOST_TILE.rows))
        return {
            "settings": [*map(int, settings), plan.layout.starts[step]],
            "padding": step.padding and step.padding + zeros,
            "tail": tail,
        }


def _input_constants(model: IntegerModel) -> dict[str, list[str]]:
    """One value where every feature has the same."""
    arrays = {"SCALE": model.coding.step.ravel(), "OFFSET": model.coding.offset.ravel()}
    same = model.domain.is_image or all((a == a[0]).all() for a in arrays.values())
    return {label: [f"{v:.9e}" for v in (a[:1] if same else a)] for label, a in arrays.items()}
