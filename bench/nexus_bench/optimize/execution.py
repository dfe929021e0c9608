"""Stage 2: finds the fastest way to compute the same updates, by timing one setting at a time."""

import math
from operator import itemgetter

from nexus_bench.optimize.evaluator import MIN_GAIN
from nexus_bench.optimize.feasibility import BudgetFitter
from nexus_bench.optimize.space import format_recipe
from nexus_bench.optimize.trial_log import INFEASIBLE
from nexus_bench.spec.settings import Settings

# The settings that are tried, in order. An axis of another execution setting follows them.
_ORDER = ("parallelism", "checkpointing", "offload", "attention", "compile", "cuda_graph")
_MIN_COMPILED_RUN_S = 30.0  # compiling takes longer than it could save in a shorter run
_PHASE = "execution"


def list_execution_axes(fitter: BudgetFitter) -> list[str]:
    """Return the matrix's axes whose values all compute the same updates."""
    settings = fitter.space.listed[0]
    return [
        name
        for name in fitter.space.axes
        if len({s.reset_execution_settings() for s in fitter.space.list_variants(settings, name)})
        == 1
    ]


def find_fastest_execution(start: Settings, fitter: BudgetFitter) -> Settings:
    """Return the variant of `start` that finishes the run soonest, compile time included."""
    evaluator, best = fitter.evaluator, start
    (best_s,) = evaluator.time_steps([best], cold_compile=True)
    if math.isinf(best_s):
        return best
    log = evaluator.trial_log
    best_index = log.add_trial(_PHASE, best, "", best_s)
    for name in dict.fromkeys([*_ORDER, *list_execution_axes(fitter), "accumulation"]):
        if name not in fitter.space.axes and not _can_be_faster(name, best, best_s):
            continue
        challengers = []
        for variant, fitted in _fit_challengers(best, name, fitter).items():
            if fitted:
                challengers.append(fitted)
            else:
                log.add_trial(_PHASE, variant, INFEASIBLE)
        times = evaluator.time_steps(challengers, cold_compile=True)
        for step_s, challenger in sorted(zip(times, challengers, strict=True), key=itemgetter(0)):
            ratio = evaluator.bound_time_ratio(challenger, best, cold_compile=True)
            reason = explain_insufficient_gain(ratio, "step time", best)
            index = log.add_trial(_PHASE, challenger, reason, step_s)
            if not reason:
                log.set_reason(best_index, f"{format_recipe(challenger)} is faster")
                best, best_s, best_index = challenger, step_s, index
    return best


def explain_insufficient_gain(ratio: float, cost_name: str, incumbent: Settings) -> str:
    """Return why a variant with `ratio` times the cost of `incumbent` is rejected, or else ""."""
    if math.isinf(ratio):
        return f"its {cost_name} could not be measured"
    if ratio < 1 - MIN_GAIN:
        return ""
    return (
        f"its {cost_name} was up to {ratio:.3g}x that of {format_recipe(incumbent)}, and a change "
        f"must save {MIN_GAIN:.0%}"
    )


def is_memory_constrained(settings: Settings) -> bool:
    """Return whether `settings` trade time for memory, so that saving memory can save time."""
    return settings.accumulation > 1 or settings.checkpointing.name != "none" or settings.offload


def _can_be_faster(name: str, settings: Settings, step_s: float) -> bool:
    if name == "compile":
        return step_s * settings.steps >= _MIN_COMPILED_RUN_S
    return name not in ("checkpointing", "offload") or is_memory_constrained(settings)


def _fit_challengers(
    best: Settings, name: str, fitter: BudgetFitter
) -> dict[Settings, Settings | None]:
    """Map each variant of `best` in the setting `name` to its form that fits the budget, if any."""
    if name == "accumulation":
        counts = fitter.space.list_accumulations(best)
        larger = [variant for variant in counts if variant.accumulation > best.accumulation]
        if name not in fitter.space.axes:  # smaller micro-batches may stay in a CPU's cache
            larger = larger[:1] if best.device == "cpu" else []
        return {s: s if fitter.get_peak(s) <= fitter.budget else None for s in larger}
    variants = (variant for variant in fitter.space.list_variants(best, name) if variant != best)
    return {variant: fitter.fit_accumulation(variant) for variant in variants}
