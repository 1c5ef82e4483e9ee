"""The success criterion, shared by curricula, the search, training logs and evaluation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

SuccessCriterion = Literal["info", "terminated", "terminal_reward"]
"""What makes an episode a success, judged on its last step.

- `info`: `info["is_success"]` or `info["success"]` is true.
- `terminated`: the episode terminated, as in MountainCar.
- `terminal_reward`: it terminated with a positive reward, as in MiniGrid and FrozenLake.
"""
SUCCESS_KEYS = ("is_success", "success")


def read_success(
    criterion: SuccessCriterion, rewards: ArrayLike, terminated: ArrayLike, info: Mapping[str, Any]
) -> NDArray[np.float64]:
    """Return 1 where a step meets `criterion`, 0 where it does not, and NaN where `info` has no success key.

    The arguments are the results of one `step`, of a single or a vector environment in any autoreset mode. The result
    has the shape of `terminated`.
    """
    terminated = np.asarray(terminated, np.bool_)
    if criterion == "terminated":
        return terminated.astype(np.float64)
    if criterion == "terminal_reward":
        return np.asarray(terminated & (np.asarray(rewards) > 0), np.float64)
    success = _read_success_keys(info, terminated.shape)
    if "final_info" in info:
        success = np.where(info["_final_info"], _read_success_keys(info["final_info"], terminated.shape), success)
    return success


def compute_success_rate(successes: ArrayLike) -> float:
    """Return the fraction of episodes that succeeded, or NaN if no episode reported an outcome.

    A task may set its success key only on success, so a NaN among reported outcomes is a failure.
    """
    successes = np.asarray(successes, np.float64)
    return math.nan if np.isnan(successes).all() else float(np.count_nonzero(successes == 1) / successes.size)


def _read_success_keys(info: Mapping[str, Any], shape: tuple[int, ...]) -> NDArray[np.float64]:
    success: Any = None
    for key in reversed(SUCCESS_KEYS):
        if key in info:
            # A vector environment's `info[key]` is valid only where `info["_" + key]` is true.
            values = np.asarray(info[key], np.bool_).reshape(shape)
            success = np.where(info.get("_" + key, True), values, np.nan if success is None else success)
    return np.full(shape, np.nan) if success is None else success
