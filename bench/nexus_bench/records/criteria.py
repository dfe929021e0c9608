"""The metrics, claim criteria and gate thresholds, which a matrix fixes before any measurement."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator

from nexus_bench.records.metrics import METRICS, Measure, Metric


class InputModel(BaseModel):
    """The base of models that users write. Unknown keys are errors."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _reject_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        # pydantic would read `steps: true` as 1.
        has_bool = any(isinstance(v, bool) for v in (value if isinstance(value, list) else [value]))
        if has_bool and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("true and false are not valid values for it")
        return value


class Criterion(InputModel):
    """What a claim asserts about r, the ratio of a cell's metric to its baseline's."""

    id: str = Field(min_length=1)
    documented: str = Field("", description="The claim as it is advertised.")
    metric: Metric
    unit: Literal["ratio", "saving", "overhead", "factor", "GB"] = Field(
        "ratio",
        description="ratio: r. saving: 100(1 - r) percent. overhead: 100(r - 1) percent. "
        "factor: 1/r, as in '2x faster' or '4x less'. "
        "GB: the cell's own bytes over 1e9, whatever the baseline's.",
    )
    kind: Literal["at_least", "at_most", "within", "better"]
    tolerance: float = Field(0.0, ge=0, description="The absolute tolerance, in `unit`.")
    relative_tolerance: float = Field(
        0.0, ge=0, description="The tolerance as a fraction of `figure`."
    )
    beside: list[Metric] = Field(
        [], description="Secondary metrics, which are reported but not evaluated."
    )
    device: Literal["any", "gpu"] = Field(
        "any", description="The device class that the claim needs for a published verdict."
    )
    origin: Literal["documented", "nexus"] = Field(
        "documented", description="Claims that Nexus makes about itself are listed apart."
    )

    @property
    def is_about_loss(self) -> bool:
        """Whether it compares losses, or the training needed for one. Both depend on the scale."""
        metric = METRICS[self.metric]
        return metric.unit == "loss" or metric.measure == "time_to_target"

    def get_measures(self) -> set[Measure]:
        return {METRICS[metric].measure for metric in (self.metric, *self.beside)}


class GateThresholds(InputModel):
    """The largest relative increases that `compare` accepts."""

    bytes: float = Field(0.001, ge=0)
    loss: float = Field(0.01, ge=0)
    time: float = Field(0.05, ge=0)
