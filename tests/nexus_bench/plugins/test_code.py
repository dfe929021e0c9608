"""The script that a report shows for a cell reproduces the cell's loss when run standalone."""

import html
import os
import re
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from nexus.training import ActivationOffloader
from nexus_bench.harness.source_printer import (
    LINE_WIDTH,
    SourcePrinter,
    UnprintableError,
    wrap_source,
)
from nexus_bench.report.document import CodeListing, Document, Section
from nexus_bench.report.exporters.markup import render_html, render_markdown
from nexus_bench.spec.component_lookup import list_built_in_classes
from tests.support.jobs import create_small_job, measure_in_process

PLUGIN_SOURCE = """
    import torch
    import torch.nn.functional as F

    make = lambda model, lr=0.3, betas=(0.5, 0.5): torch.optim.Adam(model.parameters(), lr, betas)

    def loss(model, batch, smoothing):
        logits = model(batch[0]).flatten(0, 1)
        return F.cross_entropy(logits, batch[1].flatten(), label_smoothing=smoothing)

    def step(model, optimizer, batch, smoothing=0):
        value = loss(model, batch, smoothing)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value
"""


def read_scripts(project):
    page = (project.output_directory / "report.md").read_text()
    return re.findall(r"^```python\n(.*?)^```", page, re.MULTILINE | re.DOTALL)


def run_script(script, project, *launcher):
    file = project.write("recipe.py", script)
    command = [sys.executable, *launcher, file.name]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=file.parent, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return [float(loss) for loss in re.findall(r"\d\.\d+?(?=\d\.|$)", run.stdout, re.MULTILINE)]


@pytest.mark.slow
def test_report_scripts_reproduce_losses_with_tuned_values_and_plugins(project):
    for name in ("mine.py", "src/inner.py", "my-code.py"):
        project.write(name, PLUGIN_SOURCE)
    rows = project.run_and_read_rows(
        """
        matrix: {optimizer: muon}
        include:
          - {optimizer: {name: src/inner.py:make, lr: 0.1, betas: [0.8, 0.9]}, step: mine.py:step}
          - {optimizer: {name: my-code.py:make, lr: 0.1}, loss: {name: mine:loss, smoothing: 0.2}}
        tune: {trials: 3}
        """,
        "--set=seeds=[5]",
    )
    assert rows[0]["lr"] != "0.01"  # the default
    assert run_script("\n".join(read_scripts(project)), project) == [
        float(r["val_loss"]) for r in rows
    ]
    page = (project.output_directory / "report.html").read_text()
    assert list(map(html.unescape, re.findall("<code>(.*?)</code>", page, re.S))) == read_scripts(
        project
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in list_built_in_classes("parallelism") if name != "single"]
)
def test_multi_rank_script_runs_under_torchrun(project, name):
    (row,) = project.run_and_read_rows(f"matrix: {{parallelism: {name}, model: {{layers: 2}}}}")
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert run_script(*read_scripts(project), project, *torchrun) == [float(row["val_loss"])] * 2


EACH_TECHNIQUE = [
    {setting: name}
    for setting in ("optimizer", "schedule", "precision", "checkpointing")
    for name in list_built_in_classes(setting)
    if name != "tf32"
]
COMBINED_SETTINGS = [
    {"precision": "{name: fp8, master_weights: false, keep_wide: ['*.0.*']}", "state_bits": 8},
    {"step_in_backward": "true", "clip": "none", "attention": "math"},
    {"accumulation": 2, "zero_grad": "in_place", "rollback": "true", "overfit": "true"},
    {"model": "resnet-tiny", "data": "{name: shapes, validation_tokens: 8}", "task": "classify"},
    {"data": "python-stdlib", "loss": "siglip"},
    {"teacher": "{name: gpt-tiny, width: 16}", "loss": "{name: distillation, teacher_steps: 2}"},
]


@pytest.mark.parametrize(
    "settings",
    [
        *EACH_TECHNIQUE[::4],
        *(pytest.param(s, marks=pytest.mark.slow) for i, s in enumerate(EACH_TECHNIQUE) if i % 4),
        *(pytest.param(settings, marks=pytest.mark.slow) for settings in COMBINED_SETTINGS),
    ],
    ids=str,
)
def test_generated_code_reproduces_each_technique(settings, capsys):
    outcome = measure_in_process(
        create_small_job("convergence", seed=3, **{"steps": 3, **settings})
    )
    exec(outcome.code, {})
    # The suite emulates 16-bit matmuls that the processor lacks, which changes the rounding.
    tolerance = 1e-3 if outcome.basis == "emulated" else 0
    expected = pytest.approx(outcome.convergence.val_loss, rel=tolerance, abs=0)
    assert float(capsys.readouterr().out) == expected


def test_generated_code_omits_unused_teacher(capsys):
    job = create_small_job("convergence", steps=2, teacher="gpt-tiny", loss="cross_entropy")
    outcome = measure_in_process(job)
    exec(outcome.code, {})
    assert "teacher" not in outcome.code
    assert float(capsys.readouterr().out) == outcome.convergence.val_loss


def test_script_does_not_reveal_symlink_target(project, tmp_path):
    (tmp_path / "private").mkdir()
    (project.directory / "src").symlink_to(tmp_path / "private")
    project.write("src/linked.py", PLUGIN_SOURCE)
    project.run_and_read_rows("matrix: {optimizer: {name: src/linked.py:make, lr: 0.1}}")
    (script,) = read_scripts(project)
    assert 'sys.path.insert(0, "src")' in script


def round_trip(value):
    printer = SourcePrinter()
    text, variables = wrap_source(printer.format_value(value)), {}
    exec("\n".join(printer.format_imports()), variables)
    return eval(text, variables), text


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(LITERALS)
def test_literals_round_trip_through_source(value):
    assert repr(round_trip(value)[0]) == repr(value)


class Color(Enum):
    RED = 1


@dataclass(frozen=True)
class Config:
    parts: tuple = ()
    color: Color | None = None
    untouched: list = field(default_factory=list)


def test_config_source_omits_defaults_and_fits_line_width():
    config = Config((torch.bfloat16, frozenset({1}), *range(40)), Color.RED)
    restored, text = round_trip(config)
    assert restored == config
    assert "untouched" not in text
    assert max(map(len, text.splitlines())) <= LINE_WIDTH
    assert (
        round_trip(ActivationOffloader(True, 2.0))[1]
        == "ActivationOffloader(offload_threshold_mb=2.0)"
    )
    assert round_trip(partial(dict, **{"a-b": 1, "class": 2}))[0]() == {"a-b": 1, "class": 2}
    with pytest.raises(UnprintableError):
        round_trip(Config((lambda: 1,)))


def test_code_listing_is_escaped_in_markdown_and_html():
    code = "x = '''\n```\n</code><script>\n'''\n    y = 1\n"
    document = Document("t", "", [], [Section("s", listings=[CodeListing("<b>", code, "a")])])
    assert f"\n````python\n{code}````\n" in render_markdown(document).decode()
    assert "&lt;/code&gt;&lt;script&gt;" in render_html(document).decode()
