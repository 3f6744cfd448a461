"""Markdown as a tree for the page to build: a node is some text, or `[tag, attributes, *children]`.

No HTML is parsed or written on the way, so a model's text cannot become markup. Images become links.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.token import Token

Node: TypeAlias = str | list[Any]

_LONGEST = 100_000
_DEEPEST = 20
_PARSER = MarkdownIt("commonmark", {"html": False, "maxNesting": _DEEPEST}).enable(["table", "strikethrough"])
_FOLLOWABLE = re.compile("https?://|mailto:", re.IGNORECASE)
_BARE_URL = re.compile(r"""(\bhttps?://[^\s<>"]*[^\s<>"'.,;:!?)\]])""")
_CHECKBOXES = {"[ ] ": "☐ ", "[x] ": "☑ ", "[X] ": "☑ "}
# The page's own title is its only first-level heading.
_TAGS = {"s": "del", "h1": "h2", "h2": "h3", "h3": "h4", "h4": "h5", "h5": "h6"}


def tree_of(text: str) -> list[Node]:
    """Text that is too long or too deeply nested for the parser is shown as it is."""
    tokens = _PARSER.parse(text) if len(text) <= _LONGEST else None
    if tokens is None or any(token.level >= _DEEPEST - 1 for token in tokens):
        return [["p", {}, text]]
    return _nodes(tokens)


def unmarked(text: str) -> str:
    """The start of some Markdown as one line without its marks, for a preview."""
    line = re.sub(r"```\w*|(^|\s)#+ |\|[-:| ]*", " ", text[:200])
    tokens = (token for inline in _PARSER.parseInline(line) for token in inline.children or ())
    return " ".join("".join(token.content or " " * token.type.endswith("break") for token in tokens).split())


def link(url: str, label: str) -> Node:
    return ["a", {"href": url}, label] if _FOLLOWABLE.match(url) else label


def _nodes(tokens: Iterable[Token]) -> list[Node]:
    opened: list[list[Any]] = [[]]
    for token in tokens:
        if token.nesting > 0:
            opened.append(_element(token) if len(opened) <= _DEEPEST else ["span", {}])
        elif token.nesting < 0:
            closed = opened.pop()
            opened[-1] += closed[2:] if closed[0] == "span" else [closed]
        else:
            opened[-1] += _leaves(token, [node[0] for node in opened[1:]])
    return opened[0]


def _element(token: Token) -> list[Any]:
    attributes = token.attrs
    if token.tag == "a":
        url = str(attributes["href"])
        return ["a", {"href": url}] if _FOLLOWABLE.match(url) else ["span", {}]
    kept = {"start": str(attributes["start"])} if "start" in attributes else {}
    if "style" in attributes:
        kept["data-align"] = str(attributes["style"]).removeprefix("text-align:")
    return [_TAGS.get(token.tag, token.tag), kept]


def _leaves(token: Token, within: list[str]) -> Iterator[Node]:
    match token.type:
        case "inline":
            nodes = _nodes(token.children or ())
            if within[-2:] == ["li", "p"] and nodes and isinstance(first := nodes[0], str):
                nodes[0] = _CHECKBOXES.get(first[:4], first[:4]) + first[4:]
            yield from nodes
        case "fence" | "code_block":
            language = next(iter(token.info.split()), "")
            yield ["pre", {"language": language}, token.content.removesuffix("\n")]
        case "code_inline":
            yield ["code", {}, token.content]
        case "softbreak" | "hardbreak":
            yield "\n"
        case "hr":
            yield ["hr", {}]
        case "image":
            url = "" if "a" in within else str(token.attrs["src"])
            yield link(url, f"Image: {token.content or url[:80]}")
        case _:
            pieces = [token.content] if "a" in within else _BARE_URL.split(token.content)
            yield from (link(each, each) if place % 2 else each for place, each in enumerate(pieces) if each)
