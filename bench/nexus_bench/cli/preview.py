"""Prints a training example with its scored spans marked."""

from rich.console import Console

from nexus_bench.text import escape_unprintable
from nexus_bench.workloads.data.types import Preview


def print_preview(console: Console, cell_label: str, preview: Preview) -> None:
    console.out(
        f"First training example of {escape_unprintable(cell_label)}. [[Scored tokens]] are marked."
    )
    for text, is_scored in preview:
        # Control characters in the data must not reach the terminal.
        escaped = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
        if is_scored:
            console.out(f"[[{escaped}]]", style="green", end="")
        else:
            console.out(escaped, end="")
    console.out("\n")
