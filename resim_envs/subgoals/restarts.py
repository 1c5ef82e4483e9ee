"""Restarts from rarely visited subgoals, after Go-Explore (Ecoffet et al., 2021) and, for learned cells, Latent
Go-Explore (Gallouédec and Dellandréa, 2023)."""

from typing import Any

import numpy as np

from resim_envs.curriculum import PRIMARY, History, Starts, Strategy
from resim_envs.state import Snapshot
from resim_envs.subgoals.explorer import Subgoals


class SubgoalRestarts(Strategy):
    """Starts episodes of at most `max_steps` steps at subgoals, with weights of `1 / (1 + visits)^2`.

    A restart counts as a visit, so a new subgoal gets most restarts until its count has reached the others'. The
    `PelletVectorEnv` of `subgoals` must store snapshots.
    """

    name = "restart"
    reads = (PRIMARY, name)
    restarts_inside_episodes = True

    def __init__(self, subgoals: Subgoals, max_steps: int = 100) -> None:
        if max_steps < 1:
            raise ValueError(f"max_steps is {max_steps}; a restarted episode needs at least 1 step")
        self._subgoals, self._max_steps = subgoals, max_steps

    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts:
        """Sample `count` subgoals with replacement. Their episodes get the task's full time limit."""
        snapshots = {i: each for i, each in enumerate(self._subgoals.partitions.snapshots) if each is not None}
        if not snapshots:
            raise ValueError(
                "the subgoals have no snapshots; wrap the curriculum in PelletVectorEnv(envs, subgoals, snapshots=True)"
            )
        weights = (1.0 + self._subgoals.pellets.visits[list(snapshots)]) ** -2
        indices = rng.choice(list(snapshots), count, p=weights / weights.sum())
        starts = Snapshot.concatenate([snapshots[index] for index in indices])
        return Starts(starts, max_steps=np.full(count, self._max_steps), reset_elapsed_steps=True)

    def get_snapshot(self) -> None:
        """Return None: the strategy has no state of its own, and `subgoals` is saved separately."""

    def set_snapshot(self, data: Any) -> None:
        """Do nothing; see `get_snapshot`."""
