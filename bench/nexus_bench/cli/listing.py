"""`nexus-bench list`."""

import inspect
import json
from typing import Any, get_args

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from nexus_bench.records.metrics import Measure
from nexus_bench.spec.builtin_matrices import list_builtin_matrices
from nexus_bench.spec.claims import load_claim_catalog
from nexus_bench.spec.settings import Settings
from nexus_bench.spec.trackers import TRACKERS
from nexus_bench.spec.yaml_parser import read_document
from nexus_bench.techniques import REGISTRIES, Component


def print_catalog() -> None:
    """Print every setting, component, measure, tracker, built-in matrix and claim."""
    console = Console(markup=False, highlight=False)

    def print_section(title: str, rows: dict[str, Any]) -> None:
        table = Table(Column(min_width=22, no_wrap=True), "", box=None, show_header=False)
        for name, description in rows.items():
            table.add_row(name, description)
        console.print(Text(title, style="bold"), table, "", sep="\n")

    for setting, registry in REGISTRIES.items():
        default = Settings.model_fields[setting].default.name
        print_section(
            f"{setting} (default: {default})",
            {n: _describe_component(cls()) for n, cls in registry.items()},
        )
    scalars = {name: f for name, f in Settings.model_fields.items() if name not in REGISTRIES}
    print_section(
        "other settings",
        {f"{n}: {_format_yaml(f.default)}": f.description for n, f in scalars.items()},
    )
    print_section("measure", dict.fromkeys(get_args(Measure), ""))
    print_section("export", dict.fromkeys(TRACKERS, ""))
    matrices = list_builtin_matrices().items()
    print_section(
        "matrices", {n: read_document(path, n).to_python()["name"] for n, path in matrices}
    )
    print_section(
        "claims",
        {name: entry.to_python()["documented"] for name, entry in load_claim_catalog().items()},
    )


def _describe_component(component: Component) -> Text:
    options = ", ".join(
        f"{option}: {_format_yaml(value)}" for option, value in component.get_options().items()
    )
    return Text.assemble(
        inspect.getdoc(component) or "", (f"\n{options}" if options else "", "dim")
    )


def _format_yaml(value: Any) -> str:
    return "none" if value is None else json.dumps(value).replace('"', "")
