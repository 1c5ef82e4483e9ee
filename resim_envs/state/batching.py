"""Observations and infos of several sub-environments as one batch."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import NDArray


def batch_observations(space: gym.Space[Any], observations: Any) -> Any:
    """Return observations of `space` as one new batch."""
    if type(space) is gym.spaces.Box:  # Gymnasium's functions take several times as long.
        return np.array(observations, space.dtype).reshape(len(observations), *space.shape)
    if type(space) is gym.spaces.Dict:
        return {
            key: batch_observations(part, [item[key] for item in observations]) for key, part in space.spaces.items()
        }
    batch: Any = create_empty_array(space, len(observations))
    return concatenate(space, observations, batch)


def add_info(infos: dict[str, Any], info: dict[str, Any], index: int, num_envs: int) -> dict[str, Any]:
    """Add the info of one sub-environment to a vector info, as Gymnasium does, but without losing a value or raising.

    An entry's array is widened if the dtypes differ between sub-environments, and has dtype object if the shapes do.
    """
    for key, value in info.items():
        column, mask_key = infos.get(key), f"_{key}"
        if column is None:
            column, infos[mask_key] = _create_column(key, value, num_envs), np.zeros(num_envs, np.bool_)
        if type(column) is dict and isinstance(value, dict):
            add_info(column, value, index, num_envs)
        else:
            if type(column) is dict or not (column.dtype == type(value) and column.ndim == 1):
                column = widen_column(column, infos[mask_key], _create_column(key, value, 1))
            column[index] = value
        infos[key], infos[mask_key][index] = column, True
    return infos


def _create_column(key: str, value: Any, num_envs: int) -> Any:
    if key != "final_obs":
        if type(value) in (bool, int, float) or isinstance(value, np.number):
            return np.zeros(num_envs, type(value))
        if isinstance(value, np.ndarray):
            return np.zeros((num_envs, *value.shape), value.dtype)
        if isinstance(value, dict):
            return {}
    return np.full(num_envs, None, object)


def widen_column(column: Any, mask: NDArray[np.bool_], other: Any) -> NDArray[Any]:
    """Return an entry of a vector info, with `mask`, in a form that can also store the rows of the entry `other`."""
    if isinstance(column, np.ndarray) and isinstance(other, np.ndarray) and column.shape[1:] == other.shape[1:]:
        if column.dtype == other.dtype or column.dtype == object:
            return column
        if column.dtype.kind in "biufc" and other.dtype.kind in "biufc":
            return column.astype(np.result_type(column, other))
    widened = np.full(len(mask), None, object)
    for index in np.flatnonzero(mask).tolist():
        widened[index] = get_info_row(column, index)
    return widened


def get_info_row(column: Any, index: int) -> Any:
    """Return one sub-environment's value of an entry of a vector info."""
    if not isinstance(column, dict):
        return column[index]
    return {key: get_info_row(column[key], index) for key in column if f"_{key}" in column and column[f"_{key}"][index]}
