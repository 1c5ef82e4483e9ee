"""The base class of the strategies, which choose starts for `ResimulationVectorEnv`."""

from __future__ import annotations

import copy
import functools
import inspect
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from resim_envs.curriculum.history import History
from resim_envs.curriculum.starts import Starts

PRIMARY = "primary"


class Strategy(ABC):
    """Chooses where the sub-environments of one role start their episodes.

    Per-step data is recorded only for the `needs_*` attributes that a strategy sets.
    """

    name: str = "custom"
    """The role of its sub-environments, as `info["role"]` reports it."""
    reads: tuple[str, ...] = (PRIMARY,)
    """The roles whose episodes and steps its history contains. Roles that the curriculum lacks are ignored."""
    restarts_inside_episodes: bool = False
    """Whether its starts lie inside earlier episodes. Trainers may treat such sub-environments differently."""
    chooses_per_episode: bool = False
    """Whether it chooses at every full reset and after each of its own episodes, even with `self_refresh=False`."""
    needs_goals: bool = False
    """Whether it requires a goal task."""
    needs_steps: bool = False
    """Whether it calls `history.snapshots`, which costs a snapshot of every read sub-environment at every step."""
    needs_advantages: bool = False
    """Whether it waits for `update(advantages)`. This implies `needs_steps`."""
    needs_observations: bool = False
    """Whether it reads `history.observations`."""
    needs_actions: bool = False
    """Whether it reads `history.actions`."""
    needs_rewards: bool = False
    """Whether it reads `history.rewards`."""
    needs_achieved_goals: bool = False
    """Whether it reads `history.achieved_goals`. This implies `needs_goals`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Strategies are keys of the mapping to their shares, and `@dataclass` would make them unhashable.
        cls.__hash__ = vars(cls).get("__hash__") or object.__hash__  # type: ignore[method-assign]

    @abstractmethod
    def choose(self, history: History, count: int, rng: np.random.Generator) -> Starts | None:
        """Return about `count` starts, or None to keep the current ones.

        `history` covers the steps since the previous call, and is valid only during this call. The snapshots and arrays
        that it returns may be stored. Sample from `rng` alone, so that runs repeat and resume exactly.
        """

    def get_snapshot(self) -> Any:
        """Return the strategy's state, as serializable data and snapshots. By default, a copy of its attributes.

        Attributes that are functions or bound methods are parameters: they are neither saved nor restored.
        """
        return copy.deepcopy({name: value for name, value in vars(self).items() if not _is_function(value)})

    def set_snapshot(self, data: Any) -> None:
        """Restore the state that `get_snapshot` returned."""
        attributes = {name: value for name, value in vars(self).items() if _is_function(value)} | copy.deepcopy(data)
        vars(self).clear()
        vars(self).update(attributes)

    def reset_state(self, initial_state: Any) -> None:
        """Handle `reset(seed=...)`. By default, restore `initial_state`, saved when the curriculum was constructed."""
        self.set_snapshot(initial_state)


def validate_ranges(*parameters: tuple[str, float, float, float]) -> None:
    """Raise `ValueError` unless `minimum <= value <= maximum` for each `(name, value, minimum, maximum)`."""
    for name, value, minimum, maximum in parameters:
        if not minimum <= value <= maximum:
            raise ValueError(f"{name} must be in [{minimum:g}, {maximum:g}], got {value!r}")


def _is_function(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial)
