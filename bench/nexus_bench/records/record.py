"""The record of one run: its measurements and their provenance."""

import base64
import zlib
from datetime import datetime
from typing import Annotated, Any, Final, Literal, get_args

from pydantic import BaseModel, ConfigDict, PlainSerializer

from nexus_bench.redaction import redact_secrets

FORMAT: Final = 1
MAX_CPU_WAIT_FRACTION: Final = 0.1
UNKEYED_SETTINGS: Final = ("timeout", "save_interval")  # they decide only whether a run finishes

Probe = Literal["memory", "throughput", "communication", "convergence", "profile"]
Phase = Literal["data", "forward", "backward", "communication", "optimizer"]
Status = Literal["ok", "skipped", "diverged", "oom", "timeout", "failed"]
Basis = Literal["measured", "emulated", "estimated"]

PHASES: Final[tuple[Phase, ...]] = get_args(Phase)
FAILURES: Final[frozenset[Status]] = frozenset({"oom", "timeout", "failed"})

# A component is a mapping of `name` and its options; every other setting is a scalar.
PlainSettings = dict[str, Any]
# Text that may quote a user's code, options or errors. It is stored without secrets.
FreeText = Annotated[str, PlainSerializer(redact_secrets, when_used="json")]


class RecordModel(BaseModel):
    """The base of models that are stored as JSON."""

    # JSON has no NaN, so a non-finite value is stored as None.
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Memory(RecordModel):
    """Bytes on the rank with the highest memory use."""

    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    peak_bytes: int
    layer_bytes: int = 0  # the part of `param_bytes` in the layers that low precision converts
    flops: int = 0  # of a step's forward and backward passes, recomputation included
    method: str


class Traffic(RecordModel):
    bytes: int
    calls: float


class Communication(RecordModel):
    """Per optimizer step: sent by the busiest rank, and leaving the busiest node."""

    comm_bytes: int
    cross_node_bytes: int
    by_collective: dict[str, Traffic]


class Compilation(RecordModel):
    seconds: float
    cold: bool  # from an empty cache
    graphs: int
    graph_breaks: list[FreeText]  # each cause, with its source location


class Throughput(RecordModel):
    """One process's steady-state step time: the median of `samples_s`, each over full periods."""

    step_s: float
    samples_s: list[float]
    startup_s: float  # building the model, the optimizer and the data
    warmup_s: float  # the first steps, with any compilation
    compilation: Compilation | None = None
    update_s: float | None = None  # the time of the optimizer update
    wait_share: float | None = None  # the fraction of a step spent waiting for its batch
    eval_s: float | None = None  # one pass over the validation data
    # The fraction of a run spent evaluating, at the cell's interval.
    eval_share: float | None = None
    cpu_wait_fraction: float | None = None  # of a sample, spent waiting behind other processes
    # If the run paused between its samples, their start and end on the machine's monotonic clock.
    lockstep_span: tuple[float, float] | None = None

    @property
    def is_contended(self) -> bool:
        return (self.cpu_wait_fraction or 0.0) > MAX_CPU_WAIT_FRACTION


class PhaseTime(RecordModel):
    busy_s: float
    idle_s: float = 0.0  # with no kernel running; always 0 on a CPU


class Profile(RecordModel):
    """Means per step under torch's profiler, on the rank that waits least for the others."""

    phases: dict[Phase, PhaseTime]
    operator_seconds: dict[str, float]  # the largest, in descending order
    operator_bytes: dict[str, float]  # allocated; likewise
    model_flops: int  # this and the next two are totals over all ranks
    recomputed_flops: int
    peak_flops_per_s: float
    peak_source: str
    trace: str  # in the record, so that it needs no file system that the workers share
    is_contended: bool = False  # waiting for a CPU distorted the proportions

    @property
    def is_peak_measured(self) -> bool:
        return self.peak_source.startswith("measured")

    @staticmethod
    def encode_trace(content: bytes) -> str:
        return base64.b64encode(zlib.compress(content)).decode()

    def decode_trace(self) -> bytes:
        return zlib.decompress(base64.b64decode(self.trace))


class CurvePoint(RecordModel):
    step: int
    train_loss: float | None  # the mean since the last point; None at step 0
    val_loss: float | None


class StoredFinding(RecordModel):
    check: str
    message: FreeText


class Convergence(RecordModel):
    """A full training run. One that diverged keeps its curve and has no `val_loss`."""

    val_loss: float | None
    recall: float | None = None  # at 10, in the contrastive task, whose `val_loss` is 1 - recall
    curve: list[CurvePoint]
    figures: dict[str, float] = {}  # task-specific metrics, such as accuracy or correlation
    skipped_steps: int = 0  # updates that the loss scaler skipped
    findings: list[StoredFinding] = []
    first_loss_ratio: float | None = None  # over ln(classes), for a model that starts untrained
    weights_digest: str | None = None  # of the final weights, as the ranks hold them
    resumed_from: int | None = None  # the step of the checkpoint that it last resumed from
    # Losses have a common scale if both digests agree. Tuning trials and older records have none.
    validation_digest: str | None = None  # of the examples that were scored
    scorer_digest: str | None = None  # of the function that scored them


class Provenance(RecordModel):
    """Reports are shared, so this holds no path, user name or host name."""

    versions: dict[str, str]
    commit: str | None  # of the repository that holds the matrix
    source: str  # digest of `nexus` and the measuring code
    data: str  # digest of the corpus; losses compare only on equal data
    hardware: str  # the processor or GPU that ran the cell
    cores: int
    threads: int  # per rank
    machine: str  # opaque; times compare only on equal machines
    command: FreeText
    # A digest, by name, of everything besides the settings and seed that the result depends on.
    # Empty in records that were written before dependencies had names.
    dependencies: dict[str, str] = {}
    # Those that only this run read, and not the preflight check. They can differ between probes.
    runtime_dependencies: dict[str, str] = {}


class Outcome(RecordModel):
    """What a worker reports. Of the five result fields, only that of the run's probe is set."""

    status: Status = "ok"
    reason: FreeText = ""
    basis: Basis = "measured"
    # How each part ran, such as {"optimizer": "compiled", "precision": "emulated in fp32"}.
    code_path: dict[str, FreeText] = {}
    code: FreeText = ""  # a script that applies the recipe that ran, and trains with it
    parameters: int | None = None
    memory: Memory | None = None
    throughput: Throughput | None = None
    communication: Communication | None = None
    convergence: Convergence | None = None
    profile: Profile | None = None


class Record(Outcome):
    format: Literal[1] = FORMAT
    key: str
    probe: Probe
    settings: PlainSettings
    seed: int
    # The invocation ID. Two timed runs are paired only within one invocation.
    sitting: str
    finished: datetime
    wall_s: float
    provenance: Provenance
