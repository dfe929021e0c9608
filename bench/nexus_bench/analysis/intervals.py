"""Point estimates with 95% confidence intervals.

Metrics are positive and are compared by ratio, so an interval is a Student's t interval on the
logarithms. The interval of a/b is then exactly the reciprocal of the interval of b/a. A value that
can be zero or negative, such as a custom loss, has no logarithm and is compared by difference.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from statistics import fmean
from typing import Self, TypeVar

from scipy.special import stdtr, stdtrit

CONFIDENCE = 0.95
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2
_POWER = 0.8
_NEGLIGIBLE_CHANGE = 0.001
MIN_SCALE = 1e-12  # replaces a scale of 0, so that any change exceeds every tolerance

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Estimate:
    """A positive value with a log-normal error. The defaults describe an exact value."""

    value: float
    standard_error: float | None = 0.0  # of log(value); None if it is unknown
    degrees_of_freedom: float = math.inf
    replicate_count: int = 1
    # A censored replicate leaves the interval unbounded on that side.
    open_above: bool = False
    open_below: bool = False

    @staticmethod
    def from_samples(samples: Collection[float]) -> "Estimate":
        """Estimate the mean of independent `samples`: geometric if all are positive."""
        count = len(samples)
        if min(samples) <= 0:
            return SignedEstimate.from_samples(samples)
        if count == 1:
            return Estimate(fmean(samples), standard_error=None)
        # Dividing by one sample makes equal samples give exactly that value and zero variance.
        origin = min(samples)
        mean_log, error = _compute_mean_and_standard_error(
            [math.log(sample / origin) for sample in samples]
        )
        return Estimate(origin * math.exp(mean_log), error, count - 1, count)

    @property
    def interval(self) -> tuple[float, float] | None:
        """The two-sided 95% confidence interval, or None if the error is unknown."""
        if self.standard_error is None:
            return None
        factor = math.exp(self._half_width)
        return (
            0.0 if self.open_below else self.value / factor,
            math.inf if self.open_above else self.value * factor,
        )

    @property
    def upper_limit(self) -> float:
        """The one-sided 95% upper confidence limit. It is infinite where there is no interval."""
        if self.standard_error is None or self.open_above:
            return math.inf
        return self._add_margin(
            self.standard_error * float(stdtrit(self.degrees_of_freedom, CONFIDENCE))
        )

    def _add_margin(self, margin: float) -> float:
        return self.value * math.exp(margin)

    @property
    def is_bound(self) -> bool:
        """Whether a replicate is censored, so that `value` is only a bound."""
        return self.open_above or self.open_below

    @property
    def is_negligible(self) -> bool:
        """Whether a ratio is within 0.1% of 1, so that it decides nothing even if significant."""
        return abs(self.value - 1) < _NEGLIGIBLE_CHANGE and not self.is_bound

    @property
    def is_below_one(self) -> bool:
        return self.interval is not None and self.interval[1] < 1

    @property
    def is_above_one(self) -> bool:
        return self.interval is not None and self.interval[0] > 1

    @property
    def p_above_one(self) -> float:
        """The one-sided p-value against a true value of 1."""
        if self.standard_error is None:
            return 1.0
        if not self.standard_error:
            return 0.0 if self.value > 1 else 1.0
        return float(stdtr(self.degrees_of_freedom, -self._effect_size / self.standard_error))

    @property
    def p_two_sided(self) -> float:
        """The two-sided p-value against a true value of 1."""
        if not self.standard_error:
            return 1.0 if self.standard_error is None or self.value == 1 else 0.0
        return 2 * float(
            stdtr(self.degrees_of_freedom, -abs(self._effect_size) / self.standard_error)
        )

    @property
    def _half_width(self) -> float:
        return (self.standard_error or 0.0) * _get_t_quantile(self.degrees_of_freedom)

    @property
    def _effect_size(self) -> float:
        """The distance of `value` from 1, on the scale of `standard_error`."""
        return math.log(self.value)

    def invert(self) -> Self:
        """Return the reciprocal."""
        value = 1 / self.value if self.value else math.inf
        return replace(self, value=value, open_above=self.open_below, open_below=self.open_above)

    def __mul__(self, other: "Estimate") -> "Estimate":
        """Multiply independent estimates, with Welch-Satterthwaite degrees of freedom."""
        errors = [
            (factor.standard_error, factor.degrees_of_freedom)
            for factor in (self, other)
            if factor.standard_error
        ]
        variance = sum(error**2 for error, _ in errors)
        dof = variance**2 / sum(error**4 / df for error, df in errors) if errors else math.inf
        is_unknown = self.standard_error is None or other.standard_error is None
        return Estimate(
            self.value * other.value,
            None if is_unknown else math.sqrt(variance),
            dof,
            self.replicate_count if self.replicate_count > 1 else other.replicate_count,
            self.open_above or other.open_above,
            self.open_below or other.open_below,
        )

    def __truediv__(self, other: "Estimate") -> "Estimate":
        return replace(self * other.invert(), value=self.value / other.value)

    def __pow__(self, exponent: float) -> Self:
        return replace(
            self,
            value=self.value**exponent,
            standard_error=self.standard_error and self.standard_error * exponent,
        )

    def predict_for_replicates(self, replicate_count: int) -> Self:
        """Return the interval that contains a new experiment's interval with 80% probability."""
        if not self.standard_error:
            return self
        dof = replicate_count - 1
        power_factor = 1 + stdtrit(dof, _POWER) / _get_t_quantile(dof)
        error = (
            self.standard_error
            * math.sqrt(self.replicate_count / replicate_count)
            * float(power_factor)
        )
        return replace(
            self, standard_error=error, degrees_of_freedom=dof, replicate_count=replicate_count
        )


@dataclass(frozen=True)
class SignedEstimate(Estimate):
    """An arithmetic mean. `standard_error` is that of the value, so products are invalid."""

    @staticmethod
    def from_samples(samples: Collection[float]) -> "SignedEstimate":
        count, origin = len(samples), min(samples)
        if count == 1:
            return SignedEstimate(origin, standard_error=None)
        mean, error = _compute_mean_and_standard_error([sample - origin for sample in samples])
        return SignedEstimate(origin + mean, error, count - 1, count)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.standard_error is None:
            return None
        return self.value - self._half_width, self.value + self._half_width

    def _add_margin(self, margin: float) -> float:
        return self.value + margin

    @property
    def _effect_size(self) -> float:
        return self.value - 1


@dataclass(frozen=True, kw_only=True)
class RelativeChange(SignedEstimate):
    """The substitute for a/b when a value is not positive: 1 + (a - b)/|b|.

    It is below 1 whenever a is less than b, whatever their signs.
    """

    difference: SignedEstimate

    @staticmethod
    def from_difference(
        difference: SignedEstimate, reference: Collection[float]
    ) -> "RelativeChange":
        """Scale `difference` by the mean magnitude of the `reference` samples."""
        scale = fmean(map(abs, reference)) or MIN_SCALE
        value = 1 + difference.value / scale
        error = difference.standard_error and difference.standard_error / scale
        dof, replicate_count = difference.degrees_of_freedom, difference.replicate_count
        return RelativeChange(value, error, dof, replicate_count, difference=difference)


def pair_by_key(
    numerators: Mapping[_Key, float], denominators: Mapping[_Key, float]
) -> list[tuple[float, float]]:
    """Return the pair of values for each key that both mappings have."""
    return [(value, denominators[key]) for key, value in numerators.items() if key in denominators]


def select_samples(
    numerators: Mapping[_Key, float], denominators: Mapping[_Key, float]
) -> tuple[list[float], list[float], bool]:
    """Return the two samples behind a ratio, and whether they are paired.

    They are unpaired, and complete, if too few keys match.
    """
    matched = pair_by_key(numerators, denominators)
    if len(matched) < min(2, len(numerators), len(denominators)):
        return list(numerators.values()), list(denominators.values()), False
    return [a for a, _ in matched], [b for _, b in matched], True


def estimate_ratio(
    numerators: Mapping[_Key, float], denominators: Mapping[_Key, float]
) -> Estimate:
    """Estimate a ratio of means. Pairing by key cancels the noise that a pair shares."""
    first, second, is_paired = select_samples(numerators, denominators)
    if min(first + second) <= 0:
        difference = _estimate_difference(first, second, is_paired)
        return RelativeChange.from_difference(difference, second)
    if is_paired:
        return Estimate.from_samples([a / b for a, b in zip(first, second, strict=True)])
    return Estimate.from_samples(first) / Estimate.from_samples(second)


def _estimate_difference(
    first: list[float], second: list[float], is_paired: bool
) -> SignedEstimate:
    if is_paired:
        return SignedEstimate.from_samples([a - b for a, b in zip(first, second, strict=True)])
    a, b = SignedEstimate.from_samples(first), SignedEstimate.from_samples(second)
    combined = a * b  # the errors of a difference add as those of a product's logarithms do
    return SignedEstimate(
        a.value - b.value,
        combined.standard_error,
        combined.degrees_of_freedom,
        combined.replicate_count,
    )


def _compute_mean_and_standard_error(samples: list[float]) -> tuple[float, float]:
    count, mean = len(samples), fmean(samples)
    variance = math.fsum((sample - mean) ** 2 for sample in samples) / (count - 1)
    return mean, math.sqrt(variance / count)


@lru_cache
def _get_t_quantile(dof: float) -> float:
    return float(stdtrit(dof, _UPPER_QUANTILE))
