"""Writes docs/reference/ from the signatures and docstrings of the public names.

Run `python scripts/make_reference.py` after changing one. The source is read, not imported, so the pages come
out the same on every version of Python.
"""

import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

import griffe

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs" / "reference"
WIDTH = 100
NOTICE = "<!-- Made by scripts/make_reference.py. Edit the docstrings, and run it again. -->"
SOURCES = {"treadle": "src", "treadle_agents": "agents", "treadle_tools": "tools"}


class Page(NamedTuple):
    file: str
    title: str
    modules: tuple[str, ...]  # Each is under `treadle`, unless it is a package of its own.
    is_top_level: bool = True  # Whether `treadle` itself exports the modules' names.


PAGES = (
    Page("graphs", "Graphs", ("graph",)),
    Page("agents", "Agents, tools and middleware", ("agents", "tools", "middleware", "mcp", "tracing")),
    Page("models", "Messages and models", ("messages", "models")),
    Page("long-tasks", "Long tasks and files", ("long_tasks", "files")),
    Page("storage", "Savers and stores", ("storage.savers", "storage.stores")),
    Page("errors", "Errors", ("errors",)),
    Page("testing", "Testing and evaluation", ("testing", "evals"), is_top_level=False),
    Page(
        "ready-made", "Ready-made agents and tools", ("treadle_agents", "treadle_tools"), is_top_level=False
    ),
    Page("server", "The server", ("server",), is_top_level=False),
    Page("langchain", "Ported programs", ("langchain",), is_top_level=False),
    Page(
        "prebuilt",
        "Prebuilt agents of ported programs",
        tuple(f"langchain.{name}" for name in ("react", "agents", "middleware", "supervisor", "swarm")),
        is_top_level=False,
    ),
    Page(
        "extending",
        "Flows, adapters and conformance suites",
        (
            "flows",
            "adapters",
            "testing.conformance",
            "storage.savers.conformance",
            "storage.stores.conformance",
        ),
        is_top_level=False,
    ),
    Page(
        "protocols",
        "Writing a protocol",
        (
            "server.web",
            "server.service",
            "server.service.requests",
            "server.service.questions",
            "agents.loans",
        ),
        is_top_level=False,
    ),
)
# These modules have no `__all__`, because Treadle's own code shares more of their names than users need.
PUBLIC_NAMES = {
    "treadle.adapters": "Adapter Kind register_adapter",
    "treadle.agents.loans": "front_end_call",
    "treadle.server.service.questions": "answer_to Approval approvals_in text_of Verdict why_it_waits",
    "treadle.server.service.requests": "AssistantCreate AssistantPatch AssistantSearch CronFilter CronPatch "
    "CronRequest CronSearch HistoryQuery StateQuery StateUpdate ThreadCreate ThreadSearch Ttl VersionSearch",
    "treadle.storage.savers.conformance": "SaverConformance",
    "treadle.storage.stores.conformance": "StoreConformance",
    "treadle.testing.conformance": "ModelConformance ToolConformance",
}
# These serve only the inspector, and give types that are not public.
FOR_THE_INSPECTOR = {f"ThreadAccess.{name}" for name in ("branches", "inspect", "timeline", "unindexed")}


class Entry(NamedTuple):
    page: Page
    module: str  # Where a user imports it from.
    name: str
    target: griffe.Object


def is_documented_member(member: griffe.Object) -> bool:
    is_field = member.is_attribute and "instance-attribute" in member.labels and member.annotation is not None
    # Users need neither the conformance suites' tests nor the parsing settings of the server's requests.
    is_hidden = member.name.startswith(("_", "test_")) or member.name in ("ignored", "nullable")
    is_hidden = is_hidden or f"{member.parent.name}.{member.name}" in FOR_THE_INSPECTOR
    return not is_hidden and bool(
        member.is_function or "property" in member.labels or is_field or member.docstring
    )


def ancestors(owner: griffe.Class) -> list[griffe.Class]:
    try:
        return owner.mro()
    except ValueError:
        return []


def parameters_of(function: griffe.Function) -> Iterator[griffe.Parameter]:
    """Without `self`, and with `**options: Unpack[Options]` spelt out."""
    is_bound = function.parent.is_class and "staticmethod" not in function.labels
    for parameter in list(function.parameters)[is_bound:]:
        # Every way of running a graph takes RunOptions, which has an entry of its own.
        if not str(parameter.annotation).startswith("Unpack[") or "RunOptions" in str(parameter.annotation):
            yield parameter
            continue
        options = function.modules_collection[parameter.annotation.slice.canonical_path]
        for name, option in options.attributes.items():
            kind = griffe.ParameterKind.keyword_only
            yield griffe.Parameter(name, annotation=option.annotation, kind=kind, default="...")


def parameter_texts(function: griffe.Function) -> Iterator[str]:
    kinds = griffe.ParameterKind
    has_star = False
    for parameter in parameters_of(function):
        if parameter.name.startswith("_"):
            continue
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not has_star:
            yield "*"
        has_star = has_star or stars == "*" or parameter.kind is kinds.keyword_only
        hint = f": {parameter.annotation}" if parameter.annotation else ""
        # Griffe shows a dataclass's `default_factory=lambda: x` as a call of the lambda.
        value = re.sub(r"^\(lambda: (.*)\)\(\)$", r"\1", str(parameter.default))
        default = f" = {value}" if parameter.default and not stars else ""
        yield f"{stars}{parameter.name}{hint}{default}"


def signature(head: str, function: griffe.Function, *, with_result: bool = True) -> str:
    parameters = list(parameter_texts(function))
    result = f" -> {function.returns}" if with_result and function.returns else ""
    head = f"async {head}" if "async" in function.labels else head
    line = f"{head}({', '.join(parameters)}){result}"
    if len(line) <= WIDTH:
        return line
    return f"{head}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){result}"


def declaration(name: str, value: griffe.Attribute) -> str:
    line = f"{name}: {value.annotation}" if value.annotation else name
    assigned = f"{line} = {value.value}"
    is_set_at_run_time = value.labels == {"instance-attribute"}
    uses_private_function = str(value.value).startswith(("_", "partial(_"))
    is_shown = value.value is not None and not is_set_at_run_time and not uses_private_function
    return assigned if is_shown else line


def with_comment(text: str, field: griffe.Attribute) -> str:
    """Adds the comment that follows a field in the source."""
    _, mark, comment = field.lines[-1].partition("  # ") if field.lines else ("", "", "")
    return text if comment.startswith(("type:", "noqa")) else f"{text}{mark}{comment}"


def with_arguments_listed(docstring: str) -> str:
    """A tool's `Args:` section as a list, since Markdown would run its lines together."""
    prose, heading, arguments = docstring.partition("Args:\n")
    return prose + re.sub(r"^    (\w+):", r"- `\1`:", arguments, flags=re.MULTILINE) if heading else prose


def is_async_twin(name: str, siblings: Container[str]) -> bool:
    return name.startswith("a") and name[1:] in siblings


def code(lines: list[str]) -> str:
    return "```pyi\n" + "\n".join(lines) + "\n```"


class FrozenDataclasses(griffe.Extension):
    """Has Griffe take Treadle's `frozen_dataclass` for the standard decorator."""

    def on_module_members(self, *, mod: griffe.Module, **_: object) -> None:
        if isinstance(alias := mod.members.get("frozen_dataclass"), griffe.Alias):
            alias.target_path = "dataclasses.dataclass"


class Reference:
    def __init__(self) -> None:
        paths = [ROOT / folder for folder in SOURCES.values()]
        extensions = griffe.load_extensions(FrozenDataclasses)
        loader = griffe.GriffeLoader(extensions=extensions, search_paths=paths, allow_inspection=False)
        for package in SOURCES:
            loader.load(package)
        self.modules = loader.modules_collection
        self.entries = [entry for page in PAGES for entry in self._entries_of(page)]
        # An object with several names is described under its own, on the first page that has it.
        self.homes: dict[str, Entry] = {}
        for entry in sorted(self.entries, key=lambda entry: entry.name != entry.target.name):
            self.homes.setdefault(entry.target.path, entry)
        self.undocumented: list[str] = []

    def _entries_of(self, page: Page) -> Iterator[Entry]:
        for path in page.modules:
            module = self.modules[path if path in SOURCES else f"treadle.{path}"]
            names = module.exports or PUBLIC_NAMES[module.path].split()
            for name in sorted(map(str, names), key=str.lower):
                yield Entry(
                    page, "treadle" if page.is_top_level else module.path, name, self._resolve(module[name])
                )

    def _resolve(self, member: griffe.Object | griffe.Alias) -> griffe.Object:
        """Follows imports, and assignments such as `MemorySaver = InMemorySaver`."""
        target = member.final_target if member.is_alias else member
        if target.is_attribute and isinstance(target.value, griffe.ExprName) and not target.docstring:
            path = target.value.canonical_path
            if path.startswith("treadle."):
                return self._resolve(self.modules[path])
        return target

    def _link(self, entry: Entry, label: str) -> str:
        twins = [each for each in self._described_on(entry.page) if each.name.lower() == entry.name.lower()]
        # Headings that differ only in case get numbered anchors.
        number = f"-{place}" if (place := twins.index(entry)) else ""
        return f"[`{label}`]({entry.page.file}.md#{entry.name.lower()}{number})"

    def _described_on(self, page: Page) -> list[Entry]:
        return [each for each in self.entries if each.page is page and self.homes[each.target.path] is each]

    def _prose(self, target: griffe.Object, *fallbacks: griffe.Object) -> str:
        for each in (target, *fallbacks):
            if each.docstring:
                return with_arguments_listed(each.docstring.value)
        self.undocumented.append(f"{target.relative_package_filepath}:{target.lineno} {target.path}")
        return ""

    def _function(self, name: str, function: griffe.Function) -> str:
        return code([signature(f"def {name}", function)])

    def _members(self, owner: griffe.Class) -> dict[str, list[griffe.Object]]:
        """Each member's definitions, nearest first. A public base class describes its own."""
        chain = [owner, *ancestors(owner)]
        described = {name for base in chain[1:] if base.path in self.homes for name in base.all_members}
        members: dict[str, list[griffe.Object]] = {}
        for each in chain:
            for name, member in each.members.items():
                is_news = name not in described or (each is owner and member.docstring)
                if not member.is_alias and is_documented_member(member) and (is_news or name in members):
                    members.setdefault(name, []).append(member)
        return members

    def _class(self, name: str, owner: griffe.Class) -> Iterator[str]:
        members = self._members(owner)
        constructor = owner.all_members.get("__init__")
        lines = [
            signature(f"class {name}", constructor, with_result=False) if constructor else f"class {name}"
        ]
        taken = {each.name for each in constructor.parameters} if constructor else set()
        for key, (member, *_) in members.items():
            if member.is_attribute and not member.docstring and "property" not in member.labels:
                line = declaration(key, member)
                if key not in taken or with_comment(line, member) != line:
                    lines.append(f"    {with_comment(line, member)}")
        yield code(lines)
        yield self._prose(owner)
        bases = [self.homes[base.path] for base in ancestors(owner) if base.path in self.homes]
        if bases:
            yield f"Its base class is {self._link(bases[0], bases[0].name)}."
        yield from self._attributes_and_methods(name, members)

    def _attributes_and_methods(self, owner: str, members: dict[str, list[griffe.Object]]) -> Iterator[str]:
        attributes = [
            f"- `{declaration(name, first)}`: " + " ".join(self._prose(first).split())
            for name, (first, *_) in members.items()
            if first.is_attribute and (first.docstring or "property" in first.labels)
        ]
        yield "\n".join(attributes)
        for name, (first, *rest) in members.items():
            if first.is_function and (first.docstring or not is_async_twin(name, members)):
                twin = f" Its async twin is `a{name}`." if f"a{name}" in members else ""
                yield from (f"#### {owner}.{name}", self._function(name, first))
                yield self._prose(first, *rest) + twin

    def _section(self, entry: Entry) -> Iterator[str]:
        yield f"### {entry.name}"
        if entry.target.is_class:
            yield from self._class(entry.name, entry.target)
            return
        is_function = entry.target.is_function
        yield (
            self._function(entry.name, entry.target)
            if is_function
            else code([declaration(entry.name, entry.target)])
        )
        yield self._prose(entry.target)

    def _names(self, page: Page) -> Iterator[str]:
        """A paragraph for each module that users import from, with a link for each of its names."""
        links: dict[str, list[str]] = {}
        for entry in sorted(self.entries, key=lambda entry: entry.name.lower()):
            if entry.page is page:
                links.setdefault(entry.module, []).append(
                    self._link(self.homes[entry.target.path], entry.name)
                )
        for module in dict.fromkeys(entry.module for entry in self.entries if entry.page is page):
            yield f"From `{module}`: {', '.join(links[module])}"

    def _page(self, page: Page) -> Iterator[str]:
        yield from (NOTICE, f"# Reference: {page.title[0].lower()}{page.title[1:]}", *self._names(page))
        module = None
        for entry in self._described_on(page):
            if entry.module != module:
                module = entry.module
                yield f"## From `{module}`"
            yield from self._section(entry)

    def _index(self) -> Iterator[str]:
        yield from (NOTICE, "# Reference")
        yield "These are Treadle's public names. [The manual](../README.md) says what they are for."
        for page in PAGES:
            yield from (f"## [{page.title}]({page.file}.md)", *self._names(page))

    def files(self) -> dict[Path, str]:
        """The text of each page. This also fills `undocumented`."""
        pages = {"README": self._index(), **{page.file: self._page(page) for page in PAGES}}
        return {
            FOLDER / f"{name}.md": "\n\n".join(filter(None, parts)) + "\n" for name, parts in pages.items()
        }


if __name__ == "__main__":
    reference = Reference()
    FOLDER.mkdir(exist_ok=True)
    for path, text in reference.files().items():
        path.write_text(text, encoding="utf-8")
    for place in reference.undocumented:
        print(f"No docstring: {place}")
