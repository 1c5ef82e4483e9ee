"""Gymnasium's three autoreset modes, for every vector environment of this package."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import iterate
from numpy.typing import NDArray

from resim_envs.state.batching import widen_column

Mask = NDArray[np.bool_]
Info = dict[str, Any]
Step = tuple[Any, NDArray[np.float64], Mask, Mask, Info]


class AutoresetVectorEnv(VectorEnv):
    """A vector environment that subclasses complete with `_step_sub_envs` and `_reset_sub_envs`.

    `_ended` marks the envs whose episode is over and not yet reset. Subclasses update it, as episode state.
    """

    _ended: Mask
    _started = False
    _restored_next = 0  # how many done sub-environments a curriculum restores right after the next step

    def _set_autoreset_mode(self, mode: AutoresetMode | str) -> None:
        self.autoreset_mode = AutoresetMode(mode)
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}

    def _step_sub_envs(self, actions: Any, any_done: bool) -> Step:
        """Step the envs that are not done, and mark those that become done. The others' reward and flags are zero."""
        raise NotImplementedError

    def _reset_sub_envs(self, mask: Mask, seed: Any, options: Info | None, info: Info) -> Any:
        """Reset the masked envs, clear their marks, add their infos to `info`, and return every observation."""
        raise NotImplementedError

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset all envs, or those of `options["reset_mask"]`. `options` is not modified."""
        mask, options = split_reset_mask(options, self.num_envs)
        if not self._started and not mask.all():
            raise ResetNeeded("the first reset() must cover every sub-environment, but reset_mask leaves some out")
        info: Info = {}
        observations = self._reset_sub_envs(mask, seed, options, info)
        self._started = True
        return observations, info

    def step(self, actions: Any) -> Step:
        """Step every sub-environment, and reset those whose episodes end as the autoreset mode says."""
        if not self._started:
            raise ResetNeeded("call reset() before the first step()")
        if np.count_nonzero(self._ended):
            return self._step_with_pending_resets(actions)
        result = self._step_sub_envs(actions, False)
        if self.autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(self._ended):
            return self._reset_in_same_step(result)
        return result

    def _step_with_pending_resets(self, actions: Any) -> Step:
        pending, restored, self._restored_next = self._ended.copy(), self._restored_next, 0
        if self.autoreset_mode is not AutoresetMode.NEXT_STEP:
            raise ResetNeeded(
                f"the episodes of sub-environments {np.flatnonzero(pending)[:10].tolist()} have ended; "
                "reset them with options={'reset_mask': mask} before the next step()"
            )
        observations, rewards, terminated, truncated, info = self._step_sub_envs(actions, True)
        if restored != np.count_nonzero(pending):
            observations = self._reset_sub_envs(pending, None, None, info)
        return observations, rewards, terminated, truncated, info

    def _reset_in_same_step(self, result: Step) -> Step:
        observations, rewards, terminated, truncated, info = result
        done = self._ended.copy()
        info = move_to_final(self.observation_space, observations, info, done)
        return self._reset_sub_envs(done, None, None, info), rewards, terminated, truncated, info


def split_reset_mask(options: Info | None, num_envs: int) -> tuple[Mask, Info | None]:
    """Return the sub-environments that a `reset` call covers, and a copy of its other options."""
    if options is None or "reset_mask" not in options:
        return np.ones(num_envs, np.bool_), options
    others = dict(options)
    mask = np.asarray(others.pop("reset_mask"))
    if mask.dtype != np.bool_ or mask.shape != (num_envs,):
        raise ValueError(f"reset_mask must be {num_envs} booleans, got {mask.dtype} of shape {mask.shape}")
    return mask, others or None


def move_to_final(space: Any, observations: Any, info: Info, done: Mask) -> Info:
    """Return `info` with the entries of the `done` envs under `final_info`, and their observations as `final_obs`."""
    final = np.empty(len(done), object)
    if isinstance(observations, np.ndarray):
        final[done] = np.fromiter(observations[done], object)
    else:
        for index, observation in enumerate(iterate(space, observations)):
            if done[index]:
                final[index] = observation
    return {
        **select_info(info, ~done),
        "final_obs": final,
        "_final_obs": done.copy(),
        "final_info": select_info(info, done),
        "_final_info": done.copy(),
    }


def select_info(info: Info, selected_mask: Mask) -> Info:
    """Return the part of a vector info that belongs to the masked sub-environments; the others' entries are blank."""
    selected: Info = {}
    for key, values in info.items():
        if f"_{key}" in info and np.count_nonzero(mask := info[f"_{key}"] & selected_mask):
            if isinstance(values, dict):
                selected[key] = select_info(values, mask)
            else:
                selected[key] = np.full_like(values, None if values.dtype == object else 0)
                selected[key][mask] = values[mask]
            selected[f"_{key}"] = mask
    return selected


def merge_info(info: Info, other: Info) -> None:
    """Overlay one vector info with the entries of another. The arrays in `info` are replaced, not written to."""
    for key, values in other.items():
        if (mask := other.get(f"_{key}")) is None:
            continue
        if key not in info:
            info[key], info[f"_{key}"] = values, mask
            continue
        if isinstance(values, dict) and isinstance(info[key], dict):
            merge_info(merged := info[key].copy(), values)
        else:
            merged = widen_column(info[key], info[f"_{key}"], values).copy()
            merged[mask] = (widen_column(values, mask, merged) if merged.dtype == object else values)[mask]
        info[key], info[f"_{key}"] = merged, info[f"_{key}"] | mask
