"""The `nexus-bench` command. Each subcommand imports lazily, so that --help is fast."""

import io
import json
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import click

from nexus_bench import __version__
from nexus_bench.errors import ExitCode, InputError, RunnerError
from nexus_bench.redaction import redact_secrets
from nexus_bench.runner.executors import EXECUTORS, check_resources, select_executor
from nexus_bench.text import escape_unprintable

DIRECTORY = click.Path(file_okay=False, path_type=Path)
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "8m". As a click type, it reports ValueError."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([smh])", text)
    if not match or not float(match[1]):
        raise ValueError(f'"{text}" is not a positive number with a unit, such as 90s, 8m or 1.5h.')
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


class _ExitCodeGroup(click.Group):
    """Converts a subcommand's return value or exception to the exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            ctx.exit(super().invoke(ctx) or ExitCode.DONE)
        except InputError as error:
            message, code = str(error), int(ExitCode.BAD_INPUT)
        except BrokenPipeError:
            raise  # click exits silently
        except (RunnerError, OSError) as error:
            file = getattr(error, "filename", None)
            cause = f"{file}: {error.args[-1]}" if file else error
            message, code = f"Stopped: {cause}. Finished runs are kept.", ExitCode.NOT_MEASURED
        except KeyboardInterrupt:
            message, code = "Interrupted. Run the same command to resume.", ExitCode.INTERRUPTED
        click.echo(escape_unprintable(redact_secrets(message)), err=True)
        ctx.exit(code)


@click.group(cls=_ExitCodeGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Measure training recipes: memory, throughput, communication and convergence.

    \b
    Exit codes: 0 done, 1 a gate failed, 2 bad input,
                3 a cell failed or nothing was measured.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding may lack a label's characters
        sys.stdout.reconfigure(errors="backslashreplace")


_set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change the matrix: steps=50, seeds=1, optimizer.lr=1e-3, 'precision=[fp32, bf16]'.",
)
_reuse_untracked_option = click.option(
    "--reuse-untracked",
    is_flag=True,
    help="Reuse results whose plug-ins used the network, a subprocess or other untracked inputs.",
)
_executor_option = click.option(
    "--executor",
    type=click.Choice(list(EXECUTORS)),
    default="local",
    help="Where to run. ray uses the cluster at RAY_ADDRESS. torchrun is detected automatically.",
)
_sbatch_option = click.option(
    "--sbatch",
    "sbatch_options",
    multiple=True,
    metavar="OPTIONS",
    help="For --executor slurm: '--partition=gpu --time=4:00:00'. --array=%4 caps the jobs at 4.",
)


@main.command()
@click.argument("matrix")
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="The output directory.  [default: results/MATRIX]",
)
@_set_option
@click.option("--budget", metavar="80GiB", help="Skip the cells whose estimated peak is larger.")
@click.option("--dry-run", is_flag=True, help="List the cells and their cost, and run nothing.")
@click.option(
    "--pilot",
    type=DIRECTORY,
    help="Evaluate the claims on fresh seeds, with the sample sizes that this pilot run implies.",
)
@click.option(
    "--against", metavar="GIT_REF", help="Compare with this revision, interleaving the timed runs."
)
@_executor_option
@_sbatch_option
@_reuse_untracked_option
@click.option(
    "--time-limit",
    "time_limit_s",
    type=parse_duration,
    metavar="8m",
    help="Stop the runs after this long, and report. The same command resumes them.",
)
@click.option("--follow", type=int, hidden=True)  # --against passes it to the base revision
def run(
    matrix: str,
    output_directory: Path | None,
    overrides: tuple[str, ...],
    budget: str | None,
    dry_run: bool,
    against: str | None,
    executor: str,
    sbatch_options: tuple[str, ...],
    time_limit_s: float | None,
    follow: int | None,
    **options: Any,
) -> int:
    """Measure MATRIX and write its report.

    MATRIX is a YAML file, or the name of a built-in matrix such as quickstart. Runs whose results
    are already in the output directory are not repeated.
    """
    executor = select_executor(executor, sbatch_options)
    if against is not None and executor != "local":
        raise InputError(f"--against is incompatible with the {executor} executor. Choose one.")
    if options["pilot"] and against is not None:
        raise InputError("choose one of --against and --pilot.")
    if time_limit_s and against is not None:
        raise InputError("--against cannot resume its interleaved runs. Remove --time-limit.")
    if not (dry_run or against is not None or follow is not None):
        from nexus_bench.cli.running import run_and_print

        options |= {"overrides": overrides, "budget": budget, "time_limit_s": time_limit_s}
        return run_and_print(
            matrix,
            output_directory=output_directory,
            executor=executor,
            sbatch_options=sbatch_options,
            **options,
        )

    from rich.console import Console

    from nexus_bench.api.running import prepare_sweep
    from nexus_bench.runner.progress import show_preparation
    from nexus_bench.spec.python_values import format_overrides

    assignments = format_overrides(overrides, budget)
    with show_preparation(Console(stderr=True, quiet=follow is not None)):
        check = partial(check_resources, executor, sbatch_options)
        sweep = prepare_sweep(matrix, output_directory, assignments, check_matrix=check, **options)
    if dry_run:
        from nexus_bench.cli.dry_run import print_dry_run

        return print_dry_run(sweep, executor, sbatch_options, time_limit_s)

    from nexus_bench.cli.against import run_against, run_as_follower

    if follow is not None:
        return run_as_follower(sweep, follow)
    return run_against(sweep, str(against), matrix, assignments)


@main.command()
@click.argument("matrix", required=False)
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="The output directory.  [default: results/optimize, or results/MATRIX-optimize]",
)
@_set_option
@click.option("--budget", metavar="6GiB", help="Memory per rank.  [default: 85% of the device's]")
@click.option(
    "--objective",
    default="time_to_target",
    metavar="NAME",
    help="time_to_target (to tuned AdamW's loss, the default), throughput, memory or loss.",
)
@click.option(
    "--time-limit",
    "time_limit_s",
    type=parse_duration,
    metavar="30m",
    help="Answer after this long with the best recipe so far. The same command resumes.",
)
@_executor_option
@_sbatch_option
@_reuse_untracked_option
def optimize(matrix: str | None, **options: Any) -> int:
    """Search for the best recipe for a model, its data and a memory budget.

    What MATRIX or --set names is fixed, and an axis limits a setting to its values. The other
    settings are searched, except for the data and the global batch size.
    """
    from nexus_bench.cli.running import optimize_and_print

    return optimize_and_print(matrix, **options)


@main.command()
@click.argument("matrix")
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="The output directory.  [default: results/MATRIX-estimate]",
)
@_set_option
@click.option(
    "--budget", metavar="80GiB", help="Find the fewest ranks that fit this memory per rank."
)
@_reuse_untracked_option
def estimate(matrix: str, **options: Any) -> int:
    """Estimate MATRIX's memory and communication, without the hardware.

    The cells run on fake tensors, at any size and on any number of ranks. `device` may name a GPU
    that this machine lacks: --set device=h100.
    """
    from nexus_bench.cli.running import run_and_print

    return run_and_print(matrix, estimate=True, **options)


@main.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=DIRECTORY)
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="The output directory.  [default: DIR, or results/merged]",
)
def report(directories: tuple[Path, ...], output_directory: Path | None) -> int:
    """Render stored results again. Several directories are merged."""
    from nexus_bench.cli.reporting import run_report

    default = directories[0] if len(directories) == 1 else Path("results/merged")
    return run_report(directories, output_directory or default)


@main.command()
@click.argument("base", type=DIRECTORY)
@click.argument("new", type=DIRECTORY)
@click.option(
    "--out", "output_directory", type=DIRECTORY, help="The output directory.  [default: NEW]"
)
def compare(base: Path, new: Path, output_directory: Path | None) -> int:
    """Fail if the results in NEW regress from those in BASE."""
    from nexus_bench.cli.reporting import run_gate

    return run_gate(base, new, output_directory or new)


@main.command()
@click.argument("matrix")
@click.argument("revisions", metavar="RANGE")
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="The output directory.  [default: results/MATRIX-history]",
)
@_set_option
@_reuse_untracked_option
@click.option("--bisect", is_flag=True, help="Measure only the commits that locate each change.")
def history(**options: Any) -> int:
    """Measure MATRIX at each commit of RANGE, and find the lasting changes.

    RANGE is a git range such as main~20..main, and includes both ends. Commits whose results are
    in the output directory are not measured again. Fails if the last is worse than the first.
    """
    from nexus_bench.cli.history import run_history

    return run_history(**options)


@main.command()
@click.argument("directories", metavar="DIR...", nargs=-1, required=True, type=DIRECTORY)
@click.option(
    "--to",
    "names",
    multiple=True,
    required=True,
    metavar="TRACKER",
    help="tensorboard, mlflow or wandb. It may be repeated.",
)
@click.option(
    "--out",
    "output_directory",
    type=DIRECTORY,
    help="Where to create the directory tensorboard.  [default: DIR]",
)
@click.option(
    "--timeout",
    "timeout_s",
    type=parse_duration,
    metavar="2m",
    help="How long a tracker may take to accept one run.  [default: 30s]",
)
def export(directories: tuple[Path, ...], **options: Any) -> int:
    """Send stored results to experiment trackers.

    Runs that were exported before are updated, and not duplicated.
    """
    from nexus_bench.cli.exporting import run_export

    return run_export(directories, **options)


@main.command("list")
def list_catalog() -> None:
    """Show the settings, techniques, matrices and claims."""
    from nexus_bench.cli.listing import print_catalog

    print_catalog()


@main.command()
@click.argument("file", default="matrix.yaml", type=click.Path(dir_okay=False, path_type=Path))
def init(file: Path) -> None:
    """Write a commented starter matrix to FILE (matrix.yaml)."""
    from nexus_bench.spec.builtin_matrices import STARTER_MATRIX

    try:
        with file.open("xb") as created:
            created.write(STARTER_MATRIX.read_bytes())
    except OSError as error:
        if error.filename is None:  # it was created, and then the disk was full
            file.unlink()
        raise InputError(f"{file}: {error.strerror}. Give another name.") from None
    click.echo(f"Wrote {file}. Next: nexus-bench run {file} --dry-run")


@main.command()
def schema() -> None:
    """Print the JSON Schema of a matrix, for editors."""
    from nexus_bench.spec.schema import build_matrix_schema

    sys.stdout.write(json.dumps(build_matrix_schema(), indent=2) + "\n")
