"""From observations of any space to rows of network inputs, with running statistics."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from resim_envs.tasks.spaces import is_goal_space, list_leaves, require_finite

Array = NDArray[Any]
INPUT_CLIP = 5.0
OUTLIER_STDS = 20.0
# In units of the goals' spread: the distance below which the direction fades, and below which its log levels off.
DIRECTION_FADE_DISTANCE, LOG_DISTANCE_OFFSET = 0.15, 0.02
DIRECTION_SCALE = 1.5


class RunningMoments:
    """The mean and variance of all samples so far. Each `update` multiplies the older samples' weight by `decay`."""

    def __init__(self, shape: tuple[int, ...], decay: float = 1.0) -> None:
        self.decay, self.count = decay, 0.0
        self.mean, self.variance = np.zeros(shape), np.ones(shape)

    @property
    def std(self) -> Array:
        """The standard deviation, and 1 where the samples do not vary."""
        std = np.sqrt(self.variance)
        return np.where(std > 1e-8 + 1e-6 * np.abs(self.mean), std, 1.0)

    def update(self, samples: Array) -> None:
        """Add samples along axis 0. Their order does not matter."""
        if not len(samples):
            return
        weights = np.full(len(samples), 1 / len(samples))  # a product is several times faster than `mean(axis=0)`
        mean = weights @ samples
        variance = weights @ np.square(samples - mean)
        self.count = self.decay * self.count + len(samples)
        fraction, shift = len(samples) / self.count, mean - self.mean
        self.variance = (1 - fraction) * (self.variance + fraction * shift**2) + fraction * variance
        self.mean = self.mean + fraction * shift

    def clip_outliers(self, samples: Array) -> Array:
        """Return the samples, without values far from both the statistics so far and the bulk of this batch."""
        radius = OUTLIER_STDS * self.std
        if not len(samples) or (self.count and (np.abs(samples - self.mean) <= radius).all()):
            return samples
        trimmed_count = min(1 + len(samples) // 100, (len(samples) - 1) // 2)
        low, high = np.sort(samples, axis=0)[[trimmed_count, -1 - trimmed_count]]
        low, high = low - 3 * (high - low), high + 3 * (high - low)
        if self.count:
            low, high = np.minimum(low, self.mean - radius), np.maximum(high, self.mean + radius)
        return samples.clip(low, high)

    def standardize(self, samples: Array) -> Array:
        """Return the samples less the mean, in units of the standard deviation."""
        return (samples - self.mean) / self.std

    def state_dict(self) -> dict[str, Any]:
        """Return `count`, `mean` and `variance`."""
        return {"count": self.count, "mean": np.array(self.mean), "variance": np.array(self.variance)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `count`, `mean` and `variance` from `state`."""
        if np.shape(state["mean"]) != np.shape(self.mean) or np.shape(state["variance"]) != np.shape(self.mean):
            raise ValueError(f"the statistics have shape {np.shape(state['mean'])}, expected {np.shape(self.mean)}")
        self.count, self.mean, self.variance = state["count"], np.array(state["mean"]), np.array(state["variance"])


class ObservationNormalizer:
    """Flattens batches of observations to raw rows, and normalizes those to inputs. Only `update` changes it.

    The first `state_size` inputs are z: the standardized vectors, and for a goal task the desired goal and the
    achieved less the desired one. With `goal_features`, let e be that difference in units of the spread of the task's
    goals. Then follow the direction `u = 1.5 e / (|e| + 0.15)`, `log(|e| + 0.02) + 1`, and all products of u and z,
    which makes `vector_size` inputs. Last come the symbols and pixels of `encoded_leaves`, unchanged.

    `xp` is the array library: NumPy, or torch for an exported policy.
    """

    def __init__(self, space: spaces.Space[Any], goal_features: bool = False, decay: float = 1.0) -> None:
        self.space, leaves = space, {leaf.path: leaf for leaf in list_leaves(space)}
        has_goals = is_goal_space(space) and leaves["desired_goal",].type != "image"
        goals = [leaves.pop((key,)) for key in ("desired_goal", "achieved_goal")] if has_goals else []
        if goal_features and not goals:
            raise ValueError("goal features need achieved_goal and desired_goal vectors; pass --no-goal-features")
        vectors = [leaf for leaf in leaves.values() if leaf.type == "vector"] + goals
        self.encoded_leaves = [leaf for leaf in leaves.values() if leaf.type != "vector"]
        self.leaves = vectors + self.encoded_leaves
        self.state_size, self.goal_size = sum(leaf.size for leaf in vectors), goals[0].size if goals else 0
        self.vector_size = self.state_size + goal_features * (self.goal_size * (1 + self.state_size) + 1)
        self.desired_goal = slice(self.state_size - 2 * self.goal_size, self.state_size - self.goal_size)
        self.achieved_goal = slice(self.desired_goal.stop, self.state_size)
        dtype = np.result_type(*(leaf.space.dtype for leaf in self.leaves))
        self._dtype = np.promote_types(dtype, np.float32 if vectors or dtype.itemsize > 1 else np.uint8).name
        self._moments, self._goal_moments = (RunningMoments((n,), decay) for n in (self.state_size, self.goal_size))
        self._derive_scales()

    def __call__(self, observations: Any, xp: Any = np) -> Any:
        """Return the inputs for a batch of observations."""
        return self.normalize(self.flatten(observations, xp), xp)

    def flatten(self, observations: Any, xp: Any = np) -> Any:
        """Return a new raw row for each observation. Raises `FloatingPointError` for a NaN or an infinity."""
        parts = []
        for leaf in self.leaves:
            if leaf.path and isinstance(observations, np.ndarray):
                raise ValueError(f"this policy takes observations with the key {leaf.path[0]!r}, got an array")
            part = xp.asarray(leaf.select(observations), dtype=getattr(xp, self._dtype))
            if part.shape[1:] != leaf.space.shape or not part.ndim:
                raise ValueError(f"expected a batch of observations of shape {leaf.space.shape}, got {part.shape}")
            parts.append(part if part.ndim == 2 else part.reshape(-1, leaf.size))
        rows = xp.concatenate(parts, axis=1)
        if xp is np:
            require_finite(rows, "observation")
        return rows

    def normalize(self, rows: Any, xp: Any = np) -> Any:
        """Return the inputs for raw rows."""
        if not self.state_size:
            return xp.asarray(rows, dtype=xp.float32 if rows.dtype == xp.float64 else None)
        state = self._select_state(rows, xp)
        standardized = (state - xp.asarray(self._moments.mean)) * xp.asarray(self._scales)
        parts = [standardized := xp.asarray(standardized.clip(-INPUT_CLIP, INPUT_CLIP), dtype=xp.float32)]
        if self.vector_size > self.state_size:
            offset = xp.asarray((state[:, self.achieved_goal] * self._goal_scale).clip(-1e6, 1e6), dtype=xp.float32)
            distance = xp.sqrt((offset * offset).sum(1))[:, None]
            direction = offset * (DIRECTION_SCALE / (distance + DIRECTION_FADE_DISTANCE))
            products = (direction[:, :, None] * standardized[:, None]).reshape(-1, self.goal_size * self.state_size)
            parts += [direction, xp.log(distance + LOG_DISTANCE_OFFSET) + 1, products]
        if self.encoded_leaves:
            parts.append(xp.asarray(rows[:, self.state_size :], dtype=xp.float32))
        return xp.concatenate(parts, axis=1) if len(parts) > 1 else standardized

    def get_goals(self, rows: Array) -> tuple[Array, Array]:
        """Return the achieved and the desired goals of raw rows, in the task's shape and dtype."""
        space: Any = self.space["desired_goal"]  # type: ignore[index]
        goals = (rows[:, columns].reshape(-1, *space.shape) for columns in (self.achieved_goal, self.desired_goal))
        achieved, desired = (each.astype(space.dtype) for each in goals)
        return achieved, desired

    def update(self, rows: Array, has_task_goal: Any = slice(None)) -> None:
        """Add raw rows to the statistics. `has_task_goal` selects those whose goals the task itself chose."""
        state = self._moments.clip_outliers(self._select_state(rows, np).astype(np.float64))
        self._moments.update(state)
        self._goal_moments.update(state[has_task_goal, self.desired_goal])
        self._derive_scales()

    def state_dict(self) -> dict[str, Any]:
        """Return the statistics of observations and goals."""
        return {"observations": self._moments.state_dict(), "goals": self._goal_moments.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the statistics from `state`."""
        self._moments.load_state_dict(state["observations"])
        self._goal_moments.load_state_dict(state["goals"])
        self._derive_scales()

    def _select_state(self, rows: Any, xp: Any) -> Any:
        if not self.goal_size:
            return rows[:, : self.state_size]
        offset = rows[:, self.achieved_goal] - rows[:, self.desired_goal]
        return xp.concatenate([rows[:, : self.achieved_goal.start], offset], axis=1)

    def _derive_scales(self) -> None:
        std = self._moments.std
        self._scales, self._goal_scale = 1 / std, 1.0
        if self.goal_size:
            # A task with one fixed goal has no spread; the spread of the offset then sets the unit.
            spread = math.sqrt(self._goal_moments.variance.mean())
            self._goal_scale = 1 / (spread if spread > 1e-6 else float(std[self.achieved_goal].mean()))
