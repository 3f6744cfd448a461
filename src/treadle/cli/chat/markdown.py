"""Markdown that arrives a few characters at a time."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.markdown import Markdown

from treadle.cli.text import safe

# HTML and entities stay as they were written: rich would drop the one, and the other can spell control codes.
_parser = MarkdownIt(options_update={"html": False}).enable(["table", "strikethrough"]).disable("entity")
_OPERAND = re.compile(r"[A-Za-z0-9)]$")


def render(text: str) -> Markdown:
    """Links show their address, and a line break is kept."""
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _parser.parse(safe(text))
    for token in markdown.parsed:
        _keep_products(token.children or [])
        for child in token.children or ():
            child.content = safe(child.content)  # An autolink's text is percent-decoded.
            child.type = "hardbreak" if child.type == "softbreak" else child.type
    return markdown


def _keep_products(tokens: list[Token]) -> None:
    """As emphasis, the stars of 2*3*4 would vanish and leave 234."""
    opened: list[bool] = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.tag in ("em", "strong"):
            if token.nesting == 1:
                opened.append(bool(before and before.type == "text" and _OPERAND.search(before.content)))
            if opened[-1] if token.nesting == 1 else opened.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no later text can change, and the rest."""
    lines = text.split("\n")
    tokens = _parser.parse(safe("\n".join(lines[:-1])))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    if len(starts) < 2:
        return "", text
    return "\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :])
