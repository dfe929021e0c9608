"""Optimizers and their default hyperparameters.

Weight decay is decoupled and multiplied by the learning rate. Its defaults therefore suit
`default_lr`, and it shrinks along with the learning rate when a pretrained model is fine-tuned.
"""

from functools import partial
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from nexus_bench.techniques.component import Component
from nexus_bench.techniques.models import FineTuning

Beta = Annotated[float, Field(ge=0, lt=1)]

# Factors on `default_lr`. For AdamW they give the customary 3e-5 for full fine-tuning and 3e-4 for
# LoRA.
FINE_TUNING_LR_FACTORS: dict[FineTuning, float] = {"full": 0.01, "lora": 0.1}
_ADAM_BOUNDS = {"betas.0": (0.5, 0.99), "betas.1": (0.8, 0.999), "weight_decay": (0.01, 1.0)}


class OptimizerSpec(Component):
    default_lr: ClassVar[float]  # for training from scratch
    scales_lr_for_fine_tuning: ClassVar[bool] = True
    default_schedule: ClassVar[str] = "cosine"
    needs_all_gradients: ClassVar[bool] = False  # so it cannot step during the backward pass

    lr: PositiveFloat | None = None

    @property
    def effective_lr(self) -> float:
        return self.lr or self.default_lr

    def get_default_lr(self, fine_tuning: FineTuning | None) -> float:
        """Return the learning rate that tuning starts from, and that an untuned cell uses."""
        if fine_tuning is None or not self.scales_lr_for_fine_tuning:
            return self.default_lr
        return float(f"{self.default_lr * FINE_TUNING_LR_FACTORS[fine_tuning]:.6g}")

    @property
    def period(self) -> int:
        """The step interval at which the optimizer's work repeats. Probes cover whole periods."""
        return 1

    @property
    def peak_lr(self) -> float | None:
        """The learning rate at the end of the warm-up."""
        return self.effective_lr

    def build_config(self, low_precision_weights: bool = False, state_bits: int = 32) -> Any:
        """Return a callable that creates the optimizer for a model."""
        storage = {} if state_bits == 32 else {"state_bits": state_bits}
        factory = self.get_factory(low_precision_weights or bool(storage))
        optimizer = partial(factory, **self.get_arguments(), **storage)
        return resolve_name("nexus.training:OptimizerConfig")(
            optimizer, self.get_grouping_function()
        )

    def get_arguments(self) -> dict[str, Any]:
        return {**self.get_options(), "lr": self.effective_lr}

    def get_grouping_function(self) -> Any:
        return None

    def get_factory(self, low_precision: bool) -> Any:
        return self.load()


_SpecType = TypeVar("_SpecType", bound=type[OptimizerSpec])
OPTIMIZERS: dict[str, type[OptimizerSpec]] = {}


def register_optimizer(spec: _SpecType) -> _SpecType:
    OPTIMIZERS[spec.name] = spec
    return spec


@register_optimizer
class AdamWSpec(OptimizerSpec):
    """The baseline: torch's fused AdamW, or Nexus's for low-precision weights or state."""

    name = "adamw"
    target = "nexus.training.optimizers:AdamW"
    default_lr = 3e-3
    search_bounds = _ADAM_BOUNDS
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    implementation: Literal["fused", "foreach", "loop"] = "fused"

    def get_arguments(self) -> dict[str, Any]:
        return {name: v for name, v in super().get_arguments().items() if name != "implementation"}

    def get_factory(self, low_precision: bool) -> Any:
        # torch's AdamW would lose most updates to rounding, and has no 8-bit state.
        if low_precision:
            return self.load()
        kernel = "fused" if self.implementation == "fused" else "foreach"
        return partial(resolve_name("torch.optim:AdamW"), **{kernel: self.implementation != "loop"})


@register_optimizer
class LionSpec(OptimizerSpec):
    """Updates by the sign of an interpolated momentum, and keeps one state buffer."""

    name = "lion"
    target = "nexus.training.optimizers:Lion"
    default_lr = 1e-3
    search_bounds = {"betas.0": (0.5, 0.98), "betas.1": (0.8, 0.995), "weight_decay": (0.03, 3.0)}
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.3


@register_optimizer
class SophiaSpec(OptimizerSpec):
    """Preconditions with a diagonal Hessian estimate from a periodic extra pass, and clips."""

    name = "sophia"
    target = "nexus.training.optimizers:Sophia"
    default_lr = 1e-3
    search_bounds = {"betas.0": (0.5, 0.99), "rho": (0.004, 2.0), "weight_decay": (0.03, 3.0)}
    betas: tuple[Beta, Beta] = (0.965, 0.99)
    rho: PositiveFloat = 0.04
    weight_decay: NonNegativeFloat = 0.3
    hessian_interval: PositiveInt = 10
    estimator: Literal["gauss_newton", "hutchinson"] = "gauss_newton"

    @property
    def period(self) -> int:
        return self.hessian_interval


@register_optimizer
class ProdigySpec(OptimizerSpec):
    """AdamW that estimates its learning rate, which lr multiplies. It is meant to run at lr: 1."""

    name = "prodigy"
    target = "nexus.training.optimizers:Prodigy"
    default_lr = 1.0
    search_bounds = _ADAM_BOUNDS
    scales_lr_for_fine_tuning = False  # its estimate adapts to the model
    needs_all_gradients = True
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    weight_decay: NonNegativeFloat = 0.1
    d0: PositiveFloat = 1e-6
    use_bias_correction: bool = True
    safeguard_warmup: bool = True


@register_optimizer
class ScheduleFreeSpec(OptimizerSpec):
    """AdamW with iterate averaging instead of learning rate decay. Default schedule: constant."""

    name = "schedule_free"
    target = "nexus.training.optimizers:ScheduleFreeAdamW"
    default_lr = 1e-2
    search_bounds = _ADAM_BOUNDS
    default_schedule = "constant"
    betas: tuple[Annotated[float, Field(gt=0, lt=1)], Beta] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.1


@register_optimizer
class SoapSpec(OptimizerSpec):
    """Adam in the eigenbases of each matrix's gradient."""

    name = "soap"
    target = "nexus.training.optimizers:SOAP"
    default_lr = 1e-2
    search_bounds = _ADAM_BOUNDS | {"weight_decay": (0.003, 1.0)}
    betas: tuple[Beta, Beta] = (0.95, 0.95)
    weight_decay: NonNegativeFloat = 0.01
    precondition_frequency: PositiveInt = 10
    max_precond_dim: NonNegativeInt = 10_000

    @property
    def period(self) -> int:
        return self.precondition_frequency


@register_optimizer
class MuonSpec(OptimizerSpec):
    """Orthogonalized momentum for hidden matrices, and AdamW for the rest."""

    name = "muon"
    target = "nexus.training.optimizers:Muon"
    default_lr = 1e-2
    search_bounds = {"momentum": (0.7, 0.99), "weight_decay": (0.01, 1.0)}
    momentum: Beta = 0.95
    weight_decay: NonNegativeFloat = 0.1
    ns_steps: PositiveInt = 5
    # With match_rms_adamw, one learning rate suits both Muon and AdamW, so one search tunes both.
    adjust_lr_fn: Literal["original", "match_rms_adamw"] = "match_rms_adamw"
    adamw_lr_ratio: NonNegativeFloat | None = None
    product_dtype: Literal["float32", "bfloat16", "float16"] | None = None  # None: the fastest

    def get_grouping_function(self) -> Any:
        return resolve_name("nexus.training.optimizers:muon_groups")
