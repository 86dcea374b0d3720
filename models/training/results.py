"""The content of result.json."""

import json
import math
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from statistics import fmean, stdev

from torch import Tensor

PACKAGES = ("gnnsparse", "torch", "pytorch-lightning", "numpy", "scipy", "pandas", "ogb")


@dataclass(frozen=True)
class Metric:
    key: str  # in result.json
    label: str  # in printed output and plots
    is_maximized: bool = True
    is_fraction: bool = True  # displayed as a percentage

    def format_score(self, score: float, decimals: int = 2) -> str:
        return f"{score:.{decimals}%}" if self.is_fraction else f"{score:.{decimals + 2}g}"

    def find_best(self, scores: Tensor) -> tuple[float, int]:
        """Return the best of `scores` and its first index. NaN counts as the worst score, which is infinite."""
        sign = 1 if self.is_maximized else -1
        value, index = (sign * scores).masked_fill(scores.isnan(), -math.inf).max(dim=0)
        return sign * float(value), int(index)


@dataclass(frozen=True)
class Run:
    """One seed's scores at its best validation epoch (counted from 1), and its speed."""

    seed: int
    best_epoch: int
    valid: float
    test: float
    seconds_per_epoch: float
    warm_up_seconds: float
    training_seconds_per_epoch: float | None = None  # without the evaluation; None if both run as one step


@dataclass(frozen=True)
class Result:
    """The means over the runs, followed by the settings, data and versions that produced them."""

    metric: str
    test: float
    test_std: float
    valid: float
    baseline: float  # the test score of a trivial predictor
    seconds_per_epoch: float
    training_seconds_per_epoch: float | None
    settings: Mapping[str, object]
    data: Sequence[str]
    versions: Mapping[str, str]
    runs: Sequence[Run]

    @classmethod
    def from_runs(
        cls, metric: Metric, runs: Sequence[Run], baseline: float, settings: Mapping[str, object], data: Sequence[str]
    ) -> "Result":
        test_scores = [run.test for run in runs]
        training_seconds = [run.training_seconds_per_epoch for run in runs if run.training_seconds_per_epoch]
        return cls(
            metric=metric.key,
            test=fmean(test_scores),
            test_std=stdev(test_scores) if len(runs) > 1 else 0.0,
            valid=fmean(run.valid for run in runs),
            baseline=baseline,
            seconds_per_epoch=fmean(run.seconds_per_epoch for run in runs),
            training_seconds_per_epoch=fmean(training_seconds) if training_seconds else None,
            settings=settings,
            data=data,
            versions=_get_versions(),
            runs=runs,
        )

    def format_summary(self, metric: Metric, baseline_name: str) -> str:
        deviation = metric.format_score(self.test_std).removesuffix("%")
        over_runs = f" +/- {deviation} over {len(self.runs)} runs" if len(self.runs) > 1 else ""
        seconds = self.training_seconds_per_epoch
        training = f", {1000 * seconds:.1f} of them training" if seconds else ""
        return (
            f"Test {metric.label} {metric.format_score(self.test)}{over_runs}, "
            f"validation {metric.format_score(self.valid)}, {1000 * self.seconds_per_epoch:.1f} ms per epoch"
            f"{training}; {baseline_name} scores {metric.format_score(self.baseline)}"
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, default=str) + "\n"


def _get_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
