"""What every command shares: its help, its errors and its log."""

import logging
import subprocess
import sys

import click
import pytest
from tqdm import tqdm

from glyphsafe.cli import COMMANDS, main, summary

EVERY_HELP = """
import sys
from glyphsafe.cli import main
for command in ([], *([name] for name in main.commands)):
    main([*command, "--help"], standalone_mode=False)
assert not {"torch", "numpy", "diffusers"} & sys.modules.keys()
"""


def python(program, *arguments):
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_help_answers_without_importing_torch():
    result = python(EVERY_HELP)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Usage:") == 1 + len(main.commands)


def test_help_lists_each_command_under_its_job_with_a_whole_sentence(run):
    sections = [" ".join(section.split()) for section in run("--help").stdout.split("\n\n")]
    for heading, commands in COMMANDS.items():
        assert " ".join([f"{heading}:", *(f"{each.name} {summary(each)}" for each in commands)]) in sections
        assert all(summary(each).endswith(".") and not summary(each).endswith("...") for each in commands)


def test_a_missing_library_names_the_extra_that_has_it(tmp_path):
    program = "import sys; sys.modules['torch'] = None; from glyphsafe.cli import main; main()"
    result = python(program, "train", "--base", "mini", "--out", tmp_path)
    assert (result.returncode, 'pip install ".[diffusers]"' in result.stderr) == (2, True)


@pytest.fixture
def logging_command(monkeypatch):
    @click.command()
    def command():
        logger = logging.getLogger("glyphsafe.training")
        for _ in tqdm(range(1), "A bar"):
            logger.debug("A detail.")
            logger.info("A step.")
            logger.warning("Typed \x1b[2J text.")

    monkeypatch.setitem(main.commands, "log", command)


def test_the_log_goes_to_stderr_on_lines_of_its_own_and_only_while_a_command_runs(run, logging_command):
    result = run("log")
    shown = [line.rpartition("\r")[2] for line in result.stderr.split("\n")]  # as a terminal shows them
    assert shown[:2] == ["A step.", "'Typed \\x1b[2J text.'"] and shown[2].startswith("A bar: 100%")
    assert result.stdout == "" and not logging.getLogger("glyphsafe").handlers


def test_only_the_first_of_several_processes_prints_the_log(run, logging_command, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    assert "A step." not in run("log").stderr
