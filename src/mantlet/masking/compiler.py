"""`compile`: from a model and its data to a folder of firmware."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mantlet.data import load_data
from mantlet.errors import CheckError
from mantlet.masking import toolchain
from mantlet.masking.fitting import require_fit, require_room
from mantlet.masking.folder import RECORD, REFERENCE, Firmware, Symbols, write_records
from mantlet.masking.host_library import HostLibrary
from mantlet.masking.integer_model import IntegerModel, classifier_of, quantise
from mantlet.masking.plan import Options, Plan
from mantlet.masking.sources import HOST_SOURCES, THUMB_SOURCES, Sources
from mantlet.masking.thumb.library import Library, Meter
from mantlet.network import check_preprocessing, match_classes, read_guarded, read_network
from mantlet.network.inputs import Numbers
from mantlet.output import check_folder, new_folder


def compile(
    model: Any,
    data: Any,
    out: str | Path,
    *,
    target: str | None = None,
    device: str | None = None,
    unmasked: bool = False,
    public_input: bool = False,
    weights: str = "ram",
    name: str = "model",
    compiler: str | None = None,
    approximation: str | None = None,
    max_loss: float | None = None,
    bounds: Any = None,
    scale: Numbers = None,
    mean: Numbers = None,
    std: Numbers = None,
) -> Firmware:
    """Calibrate on the training data, and write masked firmware to the folder `out`.

    `target` is "host", "cortex-m4" or "cortex-m0": by default the device's, or else the host.
    A guarded model's detector is compiled with it.
    """
    options = Options.checked(target, device, unmasked, public_input, weights, name)
    command = toolchain.find_compiler(compiler)
    check_folder(out)
    preprocessing: dict[str, Any] = {"scale": scale, "mean": mean, "std": std}
    dataset = load_data(data, bounds=bounds, **preprocessing)
    guarded = read_guarded(model, dataset, **preprocessing)
    source = guarded or read_network(model, dataset, **preprocessing)
    network = classifier_of(source)
    dataset = match_classes(network, dataset)
    require_room(source, options, dataset.domain)
    integer_model = quantise(source, dataset, approximation=approximation, max_loss=max_loss)
    accuracy = integer_model.fidelity.float_accuracy
    check_preprocessing(network, dataset, accuracy, split=dataset.train, **preprocessing)
    return _build(integer_model, out, options, command)


def build(
    model: IntegerModel, out: str | Path, *, compiler: str | None = None, **options: Any
) -> Firmware:
    """The second half of `compile`, with its options, for building one model several ways."""
    return _build(model, out, Options.checked(**options), toolchain.find_compiler(compiler))


def _build(
    model: IntegerModel, out: str | Path, options: Options, compiler: tuple[str, ...]
) -> Firmware:
    plan = Plan(model.program, options)
    on_cortex = replace(options, target="cortex-m4") if plan.on_host else options
    library = Library(Plan(model.program, on_cortex))
    if not plan.on_host:
        require_fit(model.program, options)
    sources = Sources(model, plan, None if plan.on_host else library)
    files = HOST_SOURCES if plan.on_host else THUMB_SOURCES
    with new_folder(out, (*files, "model.h", RECORD, REFERENCE)) as folder:
        sources.write_code(folder)
        entry = f"{options.name}_init"
        sizes = toolchain.build_binary(folder, files, options.target, entry, compiler)
        firmware = _describe(model, plan, library, sizes)
        write_records(folder, firmware, model)
        if not plan.on_host:
            sources.write_capture_target(folder, firmware)
        elif not compiler:  # the user's may build for another CPU
            _check_test_vectors(folder, model, options.name)
    return firmware


def _check_test_vectors(folder: Path, model: IntegerModel, name: str) -> None:
    library = HostLibrary(folder / toolchain.binary_name("host"), name, model.coding.levels)
    program, codes = model.program, model.examples
    answers = [(library.predict(codes), program.run(codes))]
    if program.flag:
        answers.append((library.flags(codes), program.run(codes, program.flag)))
    if any(found != expected[:, 0].tolist() for found, expected in answers):
        raise CheckError("the compiled library disagrees with the integer reference")


def _describe(
    model: IntegerModel, plan: Plan, library: Library, sizes: toolchain.Sizes
) -> Firmware:
    options, program, meter = plan.options, plan.program, Meter(library)
    routine_stack = 0 if plan.on_host else max(a.stack for a in library.assemblies.values())
    device, total = options.device, meter.work + meter.generator
    return Firmware(
        target=options.target,
        device=device.name if device else None,
        name=options.name,
        masked=options.masked,
        public_input=options.public_input,
        weights=options.weights,
        cautions=options.cautions,
        inputs=program.sizes[0],
        input_levels=program.levels,
        parameters=sum(step.weights.size + step.bias.size for step in program.convolutions),
        approximation=model.approximation,
        fidelity=model.fidelity,
        ram_bytes=sizes.ram,
        flash_bytes=sizes.flash,
        stack_bytes=sizes.c_stack + routine_stack,
        device_ram_bytes=device.ram if device else None,
        device_flash_bytes=device.flash if device else None,
        instructions=round(total.instructions),
        generator_instructions=round(meter.generator.instructions),
        cycles=round(total.cycles),
        random_words=meter.random_words,
        symbols=_symbols(plan, library),
        guarded=bool(program.flag),
    )


def _symbols(plan: Plan, library: Library) -> Symbols:
    options, name = plan.options, plan.options.name
    if plan.on_host:
        return Symbols((), None, None, {}, {})
    array = "weights" if options.refreshes else "stored"
    layers = {f"{name}_step_{n}": step.layer for n, step in enumerate(plan.program.steps, 1)}
    return Symbols(
        weights=tuple(f"{name}_{array}_{n}" for n, bank in enumerate(plan.banks) if bank.count),
        key=f"{name}_key" if options.masked else None,
        pool=f"{name}_pool" if options.masked else None,
        layers=layers | ({f"{name}_refresh_bank": "refresh"} if options.refreshes else {}),
        gadgets={f"{name}_{routine}": a.gadget for routine, a in library.assemblies.items()},
    )
