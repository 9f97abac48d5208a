"""Write docs/reference.md from the commands' help and the public API's docstrings.

    python tools/write_reference.py

tests/test_manual.py fails if that page is out of date.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import glyphsafe
from glyphsafe.cli import COMMANDS, main, summary
from glyphsafe.detector.verdict import Finding, Verdict
from glyphsafe.guards.guarded_call import Output
from glyphsafe.guards.record import Record, Redraw

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
RESULT_TYPES = (Verdict, Finding, Output, Record, Redraw)
WIDTH = 100
INTRODUCTION = """\
# Reference

This page lists [every command](#commands) and [the Python API](#python-api).
`glyphsafe COMMAND --help` prints the same text for one command.
[Files](formats.md) describes what they read and write.

It is generated from the source. To change it, edit the help text or the docstring, and run
`python tools/write_reference.py`."""
EXIT_STATUS = """\
A command exits with 0 on success, 2 on an error, and 130 if it is interrupted. Some exit with 1 to report a
result, as their descriptions say. Results go to the standard output, and progress to the standard error."""


def table(headings: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> str:
    lines = [headings, ("---",) * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def help_as_markdown(text: str) -> str:
    """Set flags as code, and turn the paragraphs that click leaves unwrapped into code blocks."""
    paragraphs = []
    for paragraph in inspect.cleandoc(text).split("\n\n"):
        if paragraph.startswith("\b"):
            paragraphs.append(f"```text{paragraph[1:]}\n```")
        else:
            paragraphs.append(re.sub(r"(`.*?`)|(?<![\w-])(--[a-z][\w-]*)", _as_code, paragraph))
    return "\n\n".join(paragraphs)


def _as_code(found: re.Match[str]) -> str:
    return found[1] or f"`{found[2]}`"


def command_section(command: click.Command, parent: click.Context) -> Iterator[str]:
    context = click.Context(command, parent, command.name)
    yield f"### {context.command_path}"
    yield f"```text\n{context.command_path} {' '.join(command.collect_usage_pieces(context))}\n```"
    yield help_as_markdown(command.help or "")
    records = (
        option.get_help_record(context) for option in command.params if isinstance(option, click.Option)
    )
    if rows := [
        (f"`{flag}`", " ".join(help_as_markdown(text).split())) for flag, text in filter(None, records)
    ]:
        yield table(("Option", "Meaning"), rows)
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            yield from command_section(subcommand, context)


def commands_section() -> Iterator[str]:
    yield "## Commands"
    rows = [
        ("" if at else job, f"[`{each.name}`](#glyphsafe-{each.name})", help_as_markdown(summary(each)))
        for job, commands in COMMANDS.items()
        for at, each in enumerate(commands)
    ]
    yield table(("Job", "Command", "What it does"), rows)
    yield EXIT_STATUS
    for command in main.commands.values():
        yield from command_section(command, click.Context(main, info_name="glyphsafe"))


def annotation(node: ast.expr) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)


def parameters(function: Any) -> list[str]:
    """Return the parameters with their types as the source writes them, and the values of their defaults."""
    types = {
        each.arg: each.annotation for each in ast.walk(definition(function).args) if isinstance(each, ast.arg)
    }
    parts: list[str] = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        if kind := types[name]:  # `self` has none
            stars = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + "**" * (
                parameter.kind is parameter.VAR_KEYWORD
            )
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            parts.append(f"{stars}{name}: {annotation(kind)}{default}")
    return parts


def definition(thing: Any) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]


def signature_block(name: str, parts: list[str], result: str = "") -> str:
    if len(line := f"{name}({', '.join(parts)}){result}") > WIDTH:
        line = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){result}"
    return f"```text\n{line}\n```"


def members(kind: type) -> Iterator[str]:
    """List a class's public fields, properties and methods. A field is described by its comment."""
    lines = inspect.getsource(kind).splitlines()
    for member in definition(kind).body:
        if isinstance(member, ast.AnnAssign):
            shown = f"{ast.unparse(member.target)}: {annotation(member.annotation)}"
            meaning = lines[member.lineno - 1].partition("  # ")[2]
        elif isinstance(member, ast.FunctionDef) and member.returns:
            method, result = getattr(kind, member.name), annotation(member.returns)
            call = f"({', '.join(parameters(method))}) -> " if callable(method) else ": "
            shown, meaning = member.name + call + result, " ".join((ast.get_docstring(member) or "").split())
        else:
            continue
        if not shown.startswith("_"):
            yield f"- `{shown}`" + (f"<br>{meaning[0].upper()}{meaning[1:].rstrip('.')}." if meaning else "")


def api_section(thing: Any) -> Iterator[str]:
    node = definition(thing)
    name = f"glyphsafe.{node.name}" if node.name in glyphsafe.__all__ else node.name
    yield f"### {name}"
    if not inspect.isclass(thing):
        yield signature_block(name, parameters(thing), f" -> {annotation(node.returns)}")
    elif issubclass(thing, Exception):
        yield f"A subclass of `{thing.__bases__[0].__name__}`."
    elif thing is glyphsafe.Detector:
        yield signature_block(name, parameters(thing.__init__))
    elif thing is glyphsafe.Policy:
        yield signature_block(name, [f"{each.name}={each.default!r}" for each in dataclasses.fields(thing)])
    yield ast.get_docstring(node) or ""
    if inspect.isclass(thing) and (listed := "\n".join(members(thing))):
        yield f"**Members**\n\n{listed}"


def reference() -> str:
    exported = [getattr(glyphsafe, name) for name in sorted(glyphsafe.__all__, key=str.swapcase)]
    parts = [
        INTRODUCTION,
        *commands_section(),
        "## Python API",
        "These names are the public interface. Everything else in the package may change.",
        *(part for thing in exported for part in api_section(thing)),
        "## Result types",
        "The functions above return these. You do not need to import them.",
        *(part for thing in RESULT_TYPES for part in api_section(thing)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
