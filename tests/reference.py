"""Writes docs/reference.md from the commands, signatures and docstrings: python -m tests.reference

The text above the page's marker is kept.
"""

import ast
import dataclasses
import inspect
import sys
import typing
from collections import Counter
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path

import docstring_parser

import mantlet
from mantlet import cli
from mantlet.cli import common

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MARKER = "<!-- The rest is written by `python -m tests.reference`. -->"


def page():
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER, *commands(), "## Functions"]
    parts += [part for function in functions() for part in described(function)]
    parts += ["## Results", "† marks what only Python gets; the other fields are the JSON's keys."]
    parts += [part for kind in results() for part in fields_of(kind)]
    return "\n\n".join(filter(None, parts)) + "\n"


def functions():
    public = (getattr(mantlet, name) for name in dict.fromkeys([*cli.COMMANDS, *mantlet.__all__]))
    return [each for each in public if inspect.isfunction(each)]


@cache
def results():
    """Each type that a function returns or a JSON holds, with a title that no other has."""
    found = {}
    for function in functions():
        collect(returned(function), found)
    names = Counter(kind.__name__ for kind in found)
    return {
        kind: f"{kind.__module__.split('.')[1]}." * (names[kind.__name__] > 1) + kind.__name__
        for kind in found
    }


def commands():
    app = cli._app()
    app.command(common._shared, name="shared")
    reading = {"default_parameter": app.default_parameter, "parse_docstring": True}
    options = {
        name: [option_row(a) for a in app[name].assemble_argument_collection(**reading)]
        for name in (*cli.COMMANDS, "shared")
    }
    shared = options.pop("shared") + [row for row in options["demo"] if "--json" in row[0]]
    yield "## Shared options"
    yield table(shared)
    yield "## Commands"
    for name, rows in options.items():
        text = docstring_parser.parse(app[name].default_command.__doc__)
        yield f"### `mantlet {name}`"
        yield one_line(f"{text.short_description} {text.long_description or ''}")
        alike = [row for row in rows if row[2] in {each[2] for each in shared}]
        yield table([row for row in rows if row not in alike])
        names = (row[0].split()[0].strip("`") for row in alike)
        yield f"[Shared](#shared-options): {', '.join(f'`{name}`' for name in names)}."


def option_row(argument):
    default, choices = argument.field_info.default, argument.get_choices()
    shown = ", ".join(argument.names) + (" " + "\\|".join(choices) if choices else "")
    if isinstance(default, tuple):
        default = ",".join(map(str, default)) or None
    default = "" if default is None or default is False else f"`{default}`"
    return f"`{shown}`", "Required" if argument.required else default, argument.parameter.help or ""


def table(rows):
    lines = [("Option", "Default", "Meaning"), ("---",) * 3, *rows]
    return "\n".join(f"| {' | '.join(map(one_line, line))} |" for line in lines) if rows else ""


def described(function):
    signature, text = inspect.signature(function), docstring_parser.parse(function.__doc__ or "")
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    call = signature.replace(parameters=bare, return_annotation=signature.empty)
    result = returned(function)
    yield f"### `mantlet.{function.__name__}`"
    yield f"`{function.__name__}{call}`" + (f" → {link(result)}" if is_result(result) else "")
    yield one_line(f"{text.short_description or ''} {text.long_description or ''}")
    yield "\n".join(f"- `{p.arg_name}`: {one_line(p.description)}" for p in text.params)


def returned(function):
    hint = inspect.signature(function).return_annotation
    return vars(sys.modules[function.__module__]).get(hint) if isinstance(hint, str) else hint


def is_result(hint):
    return dataclasses.is_dataclass(hint) and hint.__name__ != "Dataset"


def results_in(hint):
    return [hint] if is_result(hint) else [k for a in typing.get_args(hint) for k in results_in(a)]


def collect(hint, found):
    for kind in results_in(hint):
        if kind not in found:
            found[kind] = None
            for field in dataclasses.fields(kind):
                if field.metadata.get("json", True):
                    collect(typing.get_type_hints(kind)[field.name], found)


def link(kind):
    return f"[{kind.__name__}](#{results()[kind].lower().replace('.', '')})"


def fields_of(kind):
    notes, entries = field_notes(kind), []
    for field in sorted(dataclasses.fields(kind), key=lambda field: field.kw_only):
        in_json = field.metadata.get("json", True)
        inner = results_in(typing.get_type_hints(kind)[field.name]) if in_json else []
        name = f"`{field.name}`" + "†" * (not in_json) + "".join(f" ({link(k)})" for k in inner)
        entries.append((name, notes.get(field.name)))
    for name, member in inspect.getmembers(kind, lambda m: isinstance(m, property)):
        if not name.startswith("_"):
            entries.append((f"`{name}`†", member.__doc__))
    lines = []
    for has_note, run in groupby(entries, key=lambda entry: bool(entry[1])):
        if has_note:
            lines += [f"- {name}: {one_line(note)}" for name, note in run]
        else:
            lines.append("- " + ", ".join(name for name, _ in run))
    yield f"### {results()[kind]}"
    yield "" if kind.__doc__.startswith(f"{kind.__name__}(") else one_line(kind.__doc__)
    yield "\n".join(lines)


def field_notes(kind):
    """Python does not keep the string that follows a field."""
    bases = [base for base in kind.__mro__ if dataclasses.is_dataclass(base)]
    bodies = [ast.parse(inspect.getsource(base)).body[0].body for base in reversed(bases)]
    return {
        field.target.id: note.value.value
        for body in bodies
        for field, note in pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr)
    }


def one_line(text):
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page())
