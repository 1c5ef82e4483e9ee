"""The data behind a run's TensorBoard plots: positions over time, and what a curriculum is doing."""

from collections import deque
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from numpy.typing import NDArray

from resim_envs.curriculum import PRIMARY, History, Starts, find_curriculum, scale_advantages
from resim_envs.runs.run import Run
from resim_envs.tasks import is_goal_space, list_leaves

MAX_EPISODES, GOALS_PER_ROLE, MAX_SWING_ENVS, MAX_POSITION_ENVS = 3000, 150, 6, 32


class EvenSample:
    """At most `max_length` evenly spaced items of a sequence whose length is not known in advance."""

    def __init__(self, max_length: int, stride: int = 1) -> None:
        self.items: list[Any] = []
        self.stride, self._max_length, self._count = stride, max_length, 0

    def offer(self, make_item: Callable[..., Any], *arguments: Any) -> None:
        """Count an item, and call `make_item(*arguments)` only if it is sampled."""
        if len(self.items) == self._max_length:
            self.items, self.stride = self.items[::3], 3 * self.stride  # a power of 2 would alias with time limits
        if self._count % self.stride == 0:
            self.items.append(make_item(*arguments))
        self._count += 1


class PositionLog:
    """Samples two coordinates of the achieved goal, or else of the observation, for `exploration/positions`.

    Of a `Dict` or `Tuple` observation it takes the first vector that a step changes, and so no fixed target.
    """

    def __init__(self, run: Run, space: gym.Space[Any], coordinates: tuple[int, int]) -> None:
        leaves = [leaf for leaf in list_leaves(space) if leaf.type == "vector" and leaf.size >= 2]
        leaves.sort(key=lambda leaf: (leaf.path != ("achieved_goal",), leaf.path == ("desired_goal",)))
        self._leaf: Any = next(iter(leaves), None)
        self._run, self._coordinates = run, list(coordinates)
        if self._leaf and not all(0 <= index < self._leaf.size for index in coordinates):
            raise ValueError(f"--plot-coordinates is {coordinates}; give two indices below {self._leaf.size}")
        self._visits, self._restarts = EvenSample(1500), EvenSample(1500)
        self._candidates = [leaf for leaf in leaves if leaf.size > max(coordinates) and not is_goal_space(space)]
        self._previous_values: list[Any] = []

    def add(self, observations: Any, is_restart: NDArray[np.bool_] | None = None, roles: Any = None) -> None:
        """Record a step's observations, if they have two coordinates. `is_restart` marks restored states."""
        if self._leaf is None:
            return
        if len(self._candidates) > 1 and not self._choose_leaf(observations):
            return
        self._visits.offer(self._make_points, observations, slice(None), roles)
        if is_restart is not None and is_restart.any():
            self._restarts.offer(self._make_points, observations, is_restart, None)

    def _choose_leaf(self, observations: Any) -> bool:
        """Choose the first candidate that differs from the previous step; return False if none does."""
        values = [np.array(leaf.select(observations)) for leaf in self._candidates]
        for leaf, value, previous in zip(self._candidates, values, self._previous_values, strict=False):
            if not np.array_equal(value, previous):
                self._leaf, self._candidates = leaf, []
                return True
        self._previous_values = values
        return False

    def _make_points(self, observations: Any, rows: Any, roles: Any) -> NDArray[np.float64]:
        """Return rows of the step, both coordinates, and whether the sub-environment is primary."""
        values = self._leaf.select(observations)
        positions = values.reshape(len(values), -1)[:, self._coordinates]
        points = np.empty((len(positions), 4))
        points[:, 0], points[:, 1:3], points[:, 3] = self._run.global_step, positions, roles is None or roles == PRIMARY
        return points[rows][:: 1 + (len(points) - 1) // MAX_POSITION_ENVS].copy()

    def log_plot(self) -> None:
        """Draw the positions, if there are any."""
        visits, restarts = (np.concatenate([np.zeros((0, 4)), *each.items]) for each in (self._visits, self._restarts))
        if len(visits):
            from resim_envs.runs.plots import plot_positions

            labels = [f"{'/'.join(map(str, self._leaf.path)) or 'observation'}[{i}]" for i in self._coordinates]
            image = plot_positions(visits, restarts, self._run.global_step, labels)
            self._run.log_image("exploration/positions", image)


class CurriculumPictures:
    """Logs `curriculum/goals`, `curriculum/success_by_goal` and `curriculum/swings`, each where it has a meaning.

    It only reads the curriculum, and has no state to save: after a resume its window of episodes fills again. Of goals
    with more than two coordinates, the first two are drawn.
    """

    def __init__(self, run: Run, envs: VectorEnv) -> None:
        """`envs` is a `ResimulationVectorEnv`, or a stack of vector wrappers around one."""
        self._run, self._envs = run, find_curriculum(envs)
        self._history: History | None = None
        self._plotted_history: History | None = None
        self._starts: dict[str, Starts] = {}
        self._previous_starts: dict[str, Starts] = {}
        self._batches: deque[tuple[NDArray[Any], ...]] = deque()
        self._episode_count = 0

    def update(self, final: bool = False) -> None:
        """Call after `envs.update` and `run.log_epoch`, and with `final=True` after the loop. Draws when it is due."""
        history = self._envs.last_history
        if history is None or history is self._plotted_history:
            return
        if history is not self._history:
            self._history, self._previous_starts, self._starts = history, self._starts, self._envs.last_starts
            if (episodes := history.all_episodes).desired_goal.size:
                self._batches.append((episodes.member, episodes.start, episodes.desired_goal, episodes.success))
                self._episode_count += len(episodes.member)
                while self._episode_count - len(self._batches[0][0]) >= MAX_EPISODES:
                    self._episode_count -= len(self._batches.popleft()[0])
        if final or self._run.plots_due:
            self._plotted_history = history
            if self._batches:
                self._draw_goals()
            self._draw_swings(history)

    def _draw_goals(self) -> None:
        from resim_envs.runs.plots import plot_goals, plot_success_by_goal

        indices, starts, goals, successes = (np.concatenate(parts) for parts in zip(*self._batches, strict=True))
        goals = np.pad(goals.reshape(len(goals), -1), ((0, 0), (0, 1)))[:, :2].astype(np.float64)
        roles, is_primary = self._envs.member_roles[indices], self._envs.primary[indices]
        if is_primary.any() and len(self._envs.roles) > 1:
            chosen = {role: goals[(roles == role) & (starts >= 0)][-GOALS_PER_ROLE:] for role in self._envs.roles[1:]}
            self._run.log_image("curriculum/goals", plot_goals(goals[is_primary], chosen))
        if not np.isnan(successes[is_primary]).all():
            image = plot_success_by_goal(goals[is_primary], successes[is_primary] == 1)
            self._run.log_image("curriculum/success_by_goal", image)

    def _draw_swings(self, history: History) -> None:
        from resim_envs.runs.plots import plot_swings

        # Starts that a strategy retained from an earlier epoch, or that began in one, are not on this curve.
        origins = {
            role: starts.origins[starts.origins[:, 0] >= 0]
            for role, starts in self._starts.items()
            if starts.origins is not None and starts is not self._previous_starts.get(role)
        }
        try:
            advantages = scale_advantages(history.advantages, history.is_transition) if origins else None
        except ValueError:
            return  # the trainer gave `update` no advantages, as no strategy needs them
        if advantages is not None:
            ranked = sorted((rank, index) for pairs in origins.values() for rank, index in enumerate(pairs[:, 1]))
            indices = list(dict.fromkeys([*(index for _, index in ranked), *history.members]))[:MAX_SWING_ENVS]
            columns = history.members.searchsorted(indices)
            image = plot_swings(advantages[:, columns], history.begins[:, columns], indices, origins)
            self._run.log_image("curriculum/swings", image)
