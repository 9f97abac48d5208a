"""Read the manual's pages: their code blocks, commands, links and anchors."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# A line of shell, with the here-document that it opens, if any.
SHELL_LINE = re.compile(r"""[^\n]*<<-? *['"]?(\w+)['"]?.*?\n\1$|[^\n]+""", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    code: str
    line: int
    note: str  # the HTML comment just above it


@dataclass(frozen=True)
class Command:
    """One command of a shell block. It has `arguments` only if it runs glyphsafe."""

    words: list[str]
    arguments: list[str] | None
    piped_from: list[str]
    redirected_to: str | None


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def blocks(page):
    return [
        Block(token.info, token.content, token.map[0] + 1, _comment(before))
        for before, token in pairwise(tokens(page))
        if token.type == "fence"
    ]


def _comment(token):
    found = token.type == "html_block" and re.fullmatch(r"<!--(.*)-->", token.content.strip(), re.DOTALL)
    return found[1].strip() if found else ""


def shell_lines(block):
    return [found[0] for found in SHELL_LINE.finditer(block.code.replace("\\\n", " "))]


def commands(line):
    """Split a line of shell at `&&`, `;` and `|`."""
    lexer = shlex.shlex(line.partition("\n")[0], posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    previous, operator = [], None
    for is_operator, group in groupby(lexer, ("&&", "||", ";", "|").__contains__):
        words = list(group)
        if is_operator:
            (operator,) = words
            continue
        target = words[words.index(">") + 1] if ">" in words else None
        words = words[: words.index(">")] if target else words
        yield Command(words, _arguments(words), previous if operator == "|" else [], target)
        previous = words


def _arguments(words):
    for at, word in enumerate(words):
        only_variables_before = all("=" in before for before in words[:at])
        if Path(word).name == "glyphsafe" and (only_variables_before or words[at - 1] == "-m"):
            return words[at + 1 :]
    return None


def links(page):
    return [
        child.attrs["href" if child.type == "link_open" else "src"]
        for child in inline(page)
        if child.type in ("link_open", "image")
    ]


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    found = set()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children).lower()
            slug = re.sub(r"[^\w\- ]", "", text).replace(" ", "-")
            found.add(
                next(each for each in (slug, *(f"{slug}-{n}" for n in range(1, 99))) if each not in found)
            )
    return found
