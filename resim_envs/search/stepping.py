"""Counted steps, saves and restores of a vector environment in any autoreset mode."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import create_empty_array, iterate
from numpy.typing import NDArray

from resim_envs.search.recording import stack_values
from resim_envs.state import members_of
from resim_envs.tasks import SuccessCriterion, read_success, require_finite

MAX_SEED = 2**31


class StepResult(NamedTuple):
    """The results of one step. `observations` are the final ones where an episode is done."""

    observations: Any
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    successes: NDArray[np.float64]
    info: dict[str, Any]


class Simulator:
    """Steps `envs` with `actions`. The caller restores or resets each one that is done before the next step."""

    def __init__(self, envs: VectorEnv, success_criterion: SuccessCriterion, action_repeat: int) -> None:
        self.sub_envs, self.envs = members_of(envs), envs
        self.success_criterion, self.action_repeat = success_criterion, action_repeat
        self.actions: Any = create_empty_array(envs.single_action_space, envs.num_envs)
        self.observations: Any = None
        self.step_count = 0
        self.replayed_steps = 0

    @cached_property
    def uses_action_replay(self) -> bool:
        """Whether a restore costs the steps since the episode's reset."""
        return self.sub_envs.uses_action_replay()

    def step(self) -> StepResult:
        """Step every sub-environment."""
        self.observations, rewards, terminated, truncated, info = self.envs.step(self.actions.copy())
        self.step_count += self.envs.num_envs * self.action_repeat
        require_finite(rewards, "reward")
        observations = self.observations
        if "final_obs" in info:
            rows = zip(iterate(self.envs.observation_space, observations), info["final_obs"], strict=True)
            final_rows = [row if final is None else final for row, final in rows]
            observations = stack_values(self.envs.single_observation_space, final_rows)
        successes = read_success(self.success_criterion, rewards, terminated, info)
        return StepResult(observations, rewards, terminated, truncated, successes, info)

    def reset(self, indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        """Reset the sub-environments at `indices` with new seeds, and return the info."""
        mask = np.zeros(self.envs.num_envs, np.bool_)
        mask[indices] = True
        seeds: Any = rng.integers(MAX_SEED, size=len(mask)).tolist()
        self.observations, info = self.envs.reset(seed=seeds, options=None if mask.all() else {"reset_mask": mask})
        return info

    def save(self, indices: Sequence[int]) -> list[Any]:
        """Return one record for each of `indices`."""
        records = self.sub_envs.save(np.array(indices, np.intp))
        return list(records) if records.ndim == 1 else [row.copy() for row in records]

    def restore(self, indices: Sequence[int], records: Sequence[Any], seeds: Any = None) -> None:
        """Restore `records`. Without `seeds`, the same actions then give the same steps again."""
        replayed_before = self.sub_envs.replayed_steps
        self.observations, _ = self.sub_envs.restore(np.array(indices, np.intp), stack_records(records), seeds, None)
        replayed = self.sub_envs.replayed_steps - replayed_before
        self.replayed_steps += replayed
        self.step_count += replayed

    def reset_elapsed_steps(self, indices: Sequence[int]) -> None:
        """Give the episodes at `indices` their full time limit again."""
        self.observations = self.sub_envs.reset_elapsed_steps(np.array(indices, np.intp))

    def copy_observations(self) -> Any:
        """Return the current observations in arrays that later steps do not overwrite."""
        return deepcopy(self.observations)


def stack_records(records: Sequence[Any]) -> NDArray[Any]:
    """Return single records as the batch that `SubEnvAccess` takes."""
    return np.array(records) if isinstance(records[0], np.ndarray) else np.fromiter(records, object, len(records))
