"""The tree that the page is given for some Markdown."""

import pytest

from treadle.server.inspector.markdown import tree_of, unmarked


def sketch(nodes):
    def one(node):
        if isinstance(node, str):
            return node
        tag, attributes, *children = node
        return f"{'='.join([tag, *filter(None, attributes.values())])}({sketch(children)})"

    return "".join(map(one, nodes))


@pytest.mark.parametrize(
    ("text", "tree"),
    {
        "a **b *c*** ~~d~~ `<e>`": "p(a strong(b em(c)) del(d) code(<e>))",
        r"snake_case_name, 2 * 3 * 4, \*x\*, **open": "p(snake_case_name, 2 * 3 * 4, *x*, **open)",
        "# A\r\n\r\n> b\r\n\r\n---": "h2(A)blockquote(p(b))hr()",
        "- a\n  - b\n\n- [x] c": "ul(li(p(a)ul(li(p(b))))li(p(☑ c)))",
        "3. a\n\t- b": "ol=3(li(p(a)ul(li(p(b)))))",
        "```py\n\tif **a**:\n\n# open": "pre=py(\tif **a**:\n\n# open)",
        "Run:\n\n    x = *a*\n      # y": "p(Run:)pre(x = *a*\n  # y)",
        "a | b\n--|--:\n1 \\| 2 | 3": "table(thead(tr(th(a)th=right(b)))tbody(tr(td(1 | 2)td=right(3))))",
        "<script>a</script> [b](/c) [d](vbscript:e)": "p(<script>a</script> b [d](vbscript:e))",
        "See http://a.test/b. ![c](https://d.test)": "p(See a=http://a.test/b(http://a.test/b). "
        "a=https://d.test(Image: c))",
    }.items(),
)
def test_tree(text, tree):
    assert sketch(tree_of(text)) == tree


@pytest.mark.parametrize(
    "start", [">" * 5000, "- " * 5000, "[*a " * 500, "*a " * 2000, "**" * 900, "a " * 60_000], ids=len
)
def test_no_text_is_lost_however_it_is_nested(start):
    assert "end" in sketch(tree_of(f"{start}end{'*' * 1800}"))


def test_a_preview_has_no_marks():
    assert unmarked("## A **b**\n[c](https://d.test) `e`") == "A b c e"
