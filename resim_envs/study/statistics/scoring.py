"""The settings that say how a run is scored, and when it counts as solved."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from resim_envs.study.name_validation import require_known

SCORE_TYPES = ("return", "success")


@dataclasses.dataclass(frozen=True)
class Scoring:
    """What a study or the command line sets. None is a setting that follows from the run.

    `score` is `return`, `success` or a column of progress.csv. A run solves if it reaches `threshold`, and its final
    score is above `floor`. `window` is the number of episodes that a score is averaged over. `score_range` is the pair
    of scores that are normalized to 0 and 1.
    """

    threshold: float | None = None
    floor: float | None = None
    score: str | None = None
    window: int | None = None
    score_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name, value in (("threshold", self.threshold), ("floor", self.floor)):
            if value is not None and not _is_finite_number(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        if self.window is not None and (type(self.window) is not int or not 1 <= self.window <= 10**9):
            raise ValueError(f"window must be an integer number of episodes, at least 1, not {self.window!r}")
        if not isinstance(self.score, str | None):
            raise ValueError(f"score must be return, success or a column of progress.csv, not {self.score!r}")
        match self.score_range:
            case None:
                pass
            case [low, high] if _is_finite_number(low) and _is_finite_number(high) and low < high:
                pass
            case _:
                raise ValueError(f"score_range must be [LOW, HIGH] with LOW < HIGH, not {self.score_range!r}")


def parse_scoring(settings: Mapping[str, Any]) -> Scoring:
    """Return `settings` as a `Scoring`. Raises `ValueError` for an unknown or invalid one."""
    for name in settings:
        require_known(name, (field.name for field in dataclasses.fields(Scoring)), "report setting")
    return Scoring(**settings)


def override_scoring(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> Scoring:
    """Return `settings` with `overrides`. Values on the scale of one type of score do not carry over to another."""
    score = parse_scoring(settings).score or "return"
    if get_score_type(overrides.get("score") or score) != get_score_type(score):
        settings = {"window": settings.get("window")}
    return parse_scoring({**settings, **overrides})


def get_score_type(metric: str) -> str:
    """Return what the column `metric` measures, whether in training or in evaluation."""
    return metric.removeprefix("eval_").removeprefix("primary_")


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300
