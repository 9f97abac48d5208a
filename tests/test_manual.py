"""The manual's examples run, its commands parse, and its links resolve. See CONTRIBUTING.md."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import manual
import pytest
import tomli
import write_reference
from click.testing import CliRunner
from manual import PAGES, ROOT

from glyphsafe.adapters.adapter_file import FILE_NAME
from glyphsafe.adapters.bases import find_base
from glyphsafe.cli import main

RELEASE = ROOT / "tests" / "released" / "cb2d35a"
# The commands that take seconds, and the exit statuses that they may give. The others are only parsed.
CHEAP = {"check": (0, 1), "scan": (0, 1), "diff": (0, 1), "policy": (0, 1)} | dict.fromkeys(
    ("score", "verify", "bake", "publish"), (0,)
)


def each_page(pages=PAGES):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def shell_commands(page):
    lines = (
        line for block in manual.blocks(page) if block.language == "sh" for line in manual.shell_lines(block)
    )
    return [command for line in lines for command in manual.commands(line)]


def parse(arguments):
    """Raise if click refuses the arguments. No command runs."""
    command, context = main, None
    while isinstance(command, click.Group) and not arguments[0].startswith("-"):
        context = click.Context(command, context)
        command, arguments = command.commands[arguments[0]], arguments[1:]
    if not {"--help", "--version"} & set(arguments):
        command.make_context(command.name, arguments, context)


def flags(command):
    own = {name for option in command.params for name in (*option.opts, *option.secondary_opts)}
    return own.union(["--help"], *map(flags, getattr(command, "commands", {}).values()))


@each_page()
def test_links_and_anchors_resolve(page):
    broken = []
    for link in manual.links(page):
        if not (parts := urlsplit(link)).scheme:
            target = page.parent / unquote(parts.path) if parts.path else page
            if not target.exists() or (parts.fragment and parts.fragment not in manual.anchors(target)):
                broken.append(link)
    assert broken == []


@each_page()
def test_commands_parse_and_the_scripts_that_they_name_exist(page, monkeypatch):
    for kind in (click.Path, click.File):
        monkeypatch.setattr(kind, "convert", lambda _, value, *__: value)  # the files need not exist
    for command in shell_commands(page):
        if command.arguments:
            parse(command.arguments)
        scripts = [word for word in command.words if re.fullmatch(r"(benchmarks|tools)/\S+\.(py|toml)", word)]
        assert all((ROOT / script).exists() for script in scripts), command.words


@each_page([page for page in PAGES if page.name != "CHANGELOG.md"])  # which names what was removed
def test_commands_in_the_prose_have_the_flags_that_it_gives_them(page):
    for code in (token.content for token in manual.inline(page) if token.type == "code_inline"):
        name, *rest = code.removeprefix("glyphsafe ").split() or [""]
        if name in main.commands:
            assert {word for word in rest if word.startswith("--")} <= flags(main.commands[name]), code


@each_page()
def test_toml_and_json_examples_are_well_formed(page):
    for block in manual.blocks(page):
        if block.language == "toml":
            tomli.loads(block.code)
        elif block.language in ("json", "jsonl"):
            rest = block.code.strip()
            while rest:
                rest = rest[json.JSONDecoder().raw_decode(rest)[1] :].strip()


def test_the_reference_is_up_to_date():
    fresh = write_reference.PAGE.read_text(encoding="utf-8") == write_reference.reference()
    assert fresh, "Run python tools/write_reference.py"


@pytest.fixture
def workspace(miniature, base, hub, tmp_path, monkeypatch):
    """The folder in which a page's examples run, with the demo's files. The Hub has a tiny Z-Image."""
    shutil.copytree(RELEASE / "release" / "sd3", tmp_path / "out")
    shutil.copy(RELEASE / "report" / "sheet.png", tmp_path / "out" / "report")
    (folder := tmp_path / "out" / "base").mkdir()
    for part in miniature.iterdir():
        (folder / part.name).symlink_to(part)
    (folder / "sampling.json").write_text(json.dumps(dict(find_base("mini").sampling)))
    hub.add("Tongyi-MAI/Z-Image-Turbo", base("z-image"))
    hub.add(
        name := "test/glyphsafe-z-image",
        {FILE_NAME: (RELEASE / "comfyui" / "built.safetensors").read_bytes()},
    )
    hub.repos[name].tags["v1"] = hub.repos[name].head
    monkeypatch.chdir(tmp_path)


class Shell:
    """Runs a page's cheap glyphsafe commands, and the lines that write files for them."""

    def __init__(self):
        self.not_made = []  # the output folders of the commands that were only parsed

    def run(self, line):
        commands = list(manual.commands(line))
        if commands and all(command.words[0] in ("cat", "echo", "printf", "mkdir") for command in commands):
            subprocess.run(["bash", "-c", line], check=True)
        for command in (command for command in commands if command.arguments):
            arguments = [argument.replace("YOUR_NAME", "test") for argument in command.arguments]
            if arguments[0] in CHEAP and not self.lacks_input(arguments):
                self.invoke(arguments, command)
            elif "--out" in arguments and not (out := Path(arguments[arguments.index("--out") + 1])).exists():
                self.not_made.append(out)

    def lacks_input(self, arguments):
        paths = [Path(each, "report") if arguments[0] == "publish" else Path(each) for each in arguments]
        return any(path.is_relative_to(folder) for path in paths for folder in self.not_made)

    def invoke(self, arguments, command):
        piped = subprocess.check_output(command.piped_from) if command.piped_from else None
        result = CliRunner().invoke(main, arguments, input=piped)
        assert result.exit_code in CHEAP[arguments[0]], f"{' '.join(arguments)}\n{result.output}"
        if command.redirected_to:
            Path(command.redirected_to).write_text(result.stdout, encoding="utf-8")


def has_examples(page):
    runs = any(command.arguments and command.arguments[0] in CHEAP for command in shell_commands(page))
    return runs or any(block.language == "python" for block in manual.blocks(page))


@pytest.mark.slow
@each_page(list(filter(has_examples, PAGES)))
def test_examples_run(page, workspace):
    names, shell = {"__name__": "__main__"}, Shell()
    for block in manual.blocks(page):
        if block.note.startswith("file:"):
            Path(block.note.removeprefix("file:").strip()).write_text(block.code, encoding="utf-8")
        elif block.language == "python":
            code = compile("\n" * block.line + block.code.replace("YOUR_NAME", "test"), page, "exec")
            if not block.note.startswith("not run:"):
                exec(code, names)
        elif block.language == "sh" and not block.note.startswith("not run:"):
            for line in manual.shell_lines(block):
                shell.run(line)
