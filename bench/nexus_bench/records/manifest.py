"""The manifest of a result directory: its cells, their expected records, and its claims."""

from typing import Any, Literal

from nexus_bench.records.criteria import Criterion, GateThresholds
from nexus_bench.records.metrics import Measure
from nexus_bench.records.record import FORMAT, FreeText, PlainSettings, RecordModel
from nexus_bench.records.search_range import SearchRange

LR_PATH = "optimizer.lr"  # the learning rate's key in `tuned` and in a trial's values
OVER_BUDGET = "is over the budget"  # part of `skipped`, for a cell that the budget excluded

Objective = Literal["time_to_target", "loss", "throughput", "memory"]


class CellRuns(RecordModel):
    """The keys of a cell's runs. A key with no record is a run that has not finished."""

    memory: str | None = None
    communication: str | None = None
    throughput: list[str] = []  # one per round
    convergence: dict[int, str] = {}  # by seed
    lengths: dict[int, dict[int, str]] = {}  # by seed, then by steps; for time_to_target
    profile: str | None = None


class CellEntry(RecordModel):
    label: str  # unique in its manifest, and how other entries refer to this one
    settings: PlainSettings  # with defaults filled in, before tuning; `compare` matches by these
    baseline: str | None  # a baseline names itself; None if no baseline shares its other axes
    ranks: int
    tokens_per_step: int
    example_count: int | None = None  # of its training data; with packing, the rows
    lr: float  # the learning rate that the runs used
    tuned: dict[str, Any] = {}  # chosen values by path, such as {"optimizer.lr": 0.003}
    skipped: FreeText | None = None  # why it cannot run here
    notes: tuple[FreeText, ...] = ()  # about its model and data, such as truncated examples
    shares_processor: bool = False  # its ranks share one, so its time does not measure scaling
    for_claim: bool = False  # added by a claim, not by the matrix's axes
    for_budget: bool = False  # added by the search for the fewest ranks
    recipe: str | None = None  # in that search: the first cell that differs only in its ranks
    seeds: tuple[int, ...] = ()  # after a pilot, cells differ in these; if empty, the manifest's
    rung: int | None = None  # its index in a ladder
    runs: CellRuns = CellRuns()
    model_path: str | None = None  # of its saved model, relative to the manifest


class TrialEntry(RecordModel):
    values: dict[str, Any]  # by path; always has "optimizer.lr"
    key: str


class SearchEntry(RecordModel):
    """One hyperparameter search, and the cells that share it."""

    cells: list[str]
    space: dict[str, list[Any]]  # the listed values of the searched hyperparameters, by path
    ranges: dict[str, SearchRange] = {}  # the continuous ones, by path
    warm_start: str | None = None  # the first cell of the search that this one continues
    trials: list[TrialEntry]
    best: int | None  # index into `trials`; None while searching, or if none gave a loss
    at_edge: bool  # the best learning rate is the lowest or highest that was tried
    edges: list[str] = []  # the paths whose best value is at an edge of what was searched


class RecipeTrialEntry(RecordModel):
    """One recipe that `optimize` timed, trained or rejected before its confirmation."""

    label: str
    phase: str
    reason: FreeText  # why it was eliminated; empty if it was selected in its phase
    key: str | None = None  # of its training run, if it has one
    values: dict[str, Any] = {}  # its tuned hyperparameters, by path
    step_s: float | None = None
    peak_bytes: int | None = None


class CaseEntry(RecordModel):
    cell: str
    baseline: str
    figure: float | None  # the documented value in the claim's unit; None for kind "better"
    rung: int | None = None  # its index in the claim's ladder


class ClaimEntry(Criterion):
    """A claim holds at a scale if all of its cases at that rung do."""

    cases: list[CaseEntry]


class Manifest(RecordModel):
    format: Literal[1] = FORMAT
    name: str
    command: FreeText
    measure: list[Measure]
    seeds: list[int]
    cells: list[CellEntry]
    searches: list[SearchEntry] = []
    claims: list[ClaimEntry] = []
    gate: GateThresholds = GateThresholds()
    budget: int | None = None  # bytes on each rank
    objective: Objective | None = None  # if None, the report selects it from what was measured
    recipe_trials: list[RecipeTrialEntry] = []
