"""Markdown that arrives a few characters at a time."""

from markdown_it import MarkdownIt
from rich.markdown import Markdown

from treadle.cli.text import safe

# HTML and entities stay as they were written: rich would drop the one, and the other can spell control codes.
_parser = MarkdownIt(options_update={"html": False}).enable(["table", "strikethrough"]).disable("entity")


def render(text: str) -> Markdown:
    """Links show their address, and a line break is kept."""
    markdown = Markdown("", hyperlinks=False, code_theme="ansi_dark")
    markdown.parsed = _parser.parse(safe(text))
    for token in markdown.parsed:
        for child in token.children or ():
            child.content = safe(child.content)  # An autolink's text is percent-decoded.
            child.type = "hardbreak" if child.type == "softbreak" else child.type
    return markdown


def split_finished(text: str) -> tuple[str, str]:
    """The blocks that no later text can change, and the rest."""
    lines = text.split("\n")
    tokens = _parser.parse(safe("\n".join(lines[:-1])))
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    if len(starts) < 2:
        return "", text
    return "\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :])
