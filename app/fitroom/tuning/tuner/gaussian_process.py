"""Predicts the speed of untried settings from the trials so far.

The model is a Gaussian process over the logarithm of measured speed divided by the planner's
estimate. Each setting has an effect of its own, and a few pairs have a joint effect, so a trial
that changes two settings gives information about both.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Point = tuple[int, ...]  # for each axis, the index of its value
Floats = NDArray[np.float64]

LOAD_NOISE = 0.02  # the assumed spread between loads of the same settings, until it is measured
_LEVEL = 1.0  # how wrong the planner may be about the machine as a whole
_UNEXPLAINED = 0.012  # the standard deviation of the error that is particular to one combination
_TREND = 0.9  # the share of a setting's error that all its non-zero values have in common


@dataclass(frozen=True)
class Axis:
    """One setting that the tuner varies, with its values and the prior on its effect."""

    name: str
    values: tuple[Hashable, ...]
    prior_std: float  # by what share the planner is typically wrong about this setting's effect
    ordered: bool = False  # neighbouring values behave alike
    half_way: float | None = None  # if index 0 means off: the index that has half the effect
    needs: str | None = None  # the axis that must be on for this one to matter
    with_others: tuple[tuple[str, float], ...] = ()  # the prior_std of each joint effect

    def kernel(self) -> Floats:
        """Return the covariance of the planner's errors for each pair of values."""
        places = np.arange(len(self.values), dtype=np.float64)
        if not self.ordered:
            return np.eye(len(places))
        reach = max(len(places) / 2.5, 1.0)
        near = np.exp(-0.5 * (np.subtract.outer(places, places) / reach) ** 2)
        if self.half_way is None:
            return near
        # There is no error when the setting is off, and the error grows with the setting's value.
        saturation = np.concatenate(([0], places[1:] / (places[1:] + self.half_way)))
        growth = np.outer(saturation, saturation) / saturation[-1] ** 2
        return np.asarray(growth * 2 * (_TREND + (1 - _TREND) * near))


class GaussianProcess:
    """The posterior over the planner's error at each point."""

    def __init__(self, axes: Sequence[Axis], errors: Mapping[Point, Sequence[float]]) -> None:
        """Fit to `errors`: the log of measured over estimated speed, for each load of a point."""
        self._axes = axes
        self._tried = np.array(list(errors))
        means = np.array([np.mean(values) for values in errors.values()])
        noise = np.diag([LOAD_NOISE**2 / len(values) for values in errors.values()])
        self._level = float(means[0])
        self._inverse = np.linalg.inv(self._covariance(self._tried[:, None], self._tried) + noise)
        self._weights = self._inverse @ (means - self._level)

    def predict_relative(self, points: Sequence[Point], base: Point) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation of each point's error minus that of `base`."""
        both = np.array([base, *points])
        to_tried = self._covariance(both[:, None], self._tried)
        apart = to_tried[1:] - to_tried[0]
        own = self._covariance(both, both)
        to_base = self._covariance(both, both[0])
        variance = (own + own[0] - 2 * to_base)[1:] - ((apart @ self._inverse) * apart).sum(axis=1)
        return apart @ self._weights, np.sqrt(np.maximum(variance, 1e-12))

    def _covariance(self, left: NDArray[np.int64], right: NDArray[np.int64]) -> Floats:
        """Return the covariances of points, paired as numpy broadcasts the two arrays."""
        alike = {
            axis.name: axis.kernel()[left[..., place], right[..., place]]
            for place, axis in enumerate(self._axes)
        }
        total = _LEVEL + _UNEXPLAINED**2 * (left == right).all(axis=-1)
        for axis in self._axes:
            # Halved, because a prior_std is that of the difference between two values.
            total += axis.prior_std**2 / 2 * alike[axis.name]
            for other, prior_std in axis.with_others:
                if other in alike:
                    total += prior_std**2 / 4 * alike[axis.name] * alike[other]
        return np.asarray(total)


def expected_gain(mean: float, spread: float) -> float:
    """Return the mean of the positive part of a normal distribution."""
    z = mean / spread
    below = (1 + math.erf(z / math.sqrt(2))) / 2
    density = math.exp(-z * z / 2) / math.sqrt(math.tau)
    return mean * below + spread * density
