"""`treadle draw`."""

from typing import Annotated

import typer

from treadle.cli.options import Target


def draw(
    target: Target,
    xray: Annotated[
        bool, typer.Option("--xray", help="Open subgraphs, such as the agents of a team.")
    ] = False,
) -> None:
    """Print a graph as a Mermaid flowchart."""
    from treadle.cli.targets import load_target

    _, graph = load_target(target)
    print(graph.get_graph(xray=xray).draw_mermaid(), end="")
