"""Recording one episode as a `Trajectory`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import concatenate, create_empty_array

from resim_envs.state import Restorable, Snapshot, save_state
from resim_envs.state.trajectory import Trajectory
from resim_envs.tasks import SuccessCriterion, read_success

MAX_RECORDED_STEPS = 100_000


def stack_values(space: gym.Space[Any], values: list[Any]) -> Any:
    """Return `values` of `space` as one new batch."""
    batch: Any = create_empty_array(space, len(values))
    return concatenate(space, values, batch)


class TrajectoryRecorder:
    """Resets `env`, and collects the steps that the caller then takes in `self.env`."""

    def __init__(
        self, env: gym.Env[Any, Any], seed: int | None, options: dict[str, Any] | None, criterion: SuccessCriterion
    ) -> None:
        self.env = env if isinstance(env, Restorable) else Restorable(env)
        # An environment may return the same array object at every step, and so may a policy.
        self.observations = [deepcopy(self.env.reset(seed=seed, options=options)[0])]
        self._criterion = criterion
        self._snapshots: dict[int, Snapshot] = {}
        self._steps: list[tuple[Any, float, bool, float]] = []

    def save_snapshot(self) -> None:
        """Save the current state."""
        self._snapshots[len(self._steps)] = save_state(self.env)

    def add_step(self, action: Any, observation: Any, reward: float, terminated: bool, info: dict[str, Any]) -> None:
        """Append a step."""
        self.observations.append(deepcopy(observation))
        success = float(read_success(self._criterion, reward, terminated, info))
        self._steps.append((deepcopy(action), reward, terminated, success))

    def make_trajectory(self) -> Trajectory:
        """Return the steps so far."""
        if not self._steps:
            raise ValueError("a trajectory needs at least one step, but there is no action")
        env, (actions, rewards, terminated, successes) = self.env, zip(*self._steps, strict=True)
        space = env.action_space
        if isinstance(space, gym.spaces.Box) and np.asarray(actions).dtype == np.float64:
            space = gym.spaces.Box(-np.inf, np.inf, space.shape, np.float64)  # rounded actions would not replay
        return Trajectory(
            observations=stack_values(env.observation_space, self.observations),
            actions=stack_values(space, list(actions)),
            rewards=np.array(rewards),
            snapshots=Snapshot.concatenate(list(self._snapshots.values())),
            snapshot_steps=np.array(list(self._snapshots)),
            success=np.nan if np.isnan(successes).all() else successes[-1] == 1,
            terminated=terminated[-1],
            action_repeat=env.get_wrapper_attr("action_repeat") if env.has_wrapper_attr("action_repeat") else 1,
        )


def record_trajectory(
    env: gym.Env[Any, Any],
    policy_or_actions: Callable[[Any], Any] | Iterable[Any],
    seed: int | None = 0,
    *,
    options: dict[str, Any] | None = None,
    success_criterion: SuccessCriterion = "info",
    snapshot_interval: int = 1,
    max_steps: int = MAX_RECORDED_STEPS,
) -> Trajectory:
    """Run one episode from `env.reset(seed=seed, options=options)`, with a snapshot every `snapshot_interval` steps.

    `policy_or_actions` is a function from an observation to an action, or the actions themselves. The recording stops
    when the episode is done, when the actions run out, or after `max_steps`.
    """
    if not isinstance(env, gym.Env):
        raise TypeError(f"record_trajectory needs a single Gymnasium environment, got a {type(env).__name__}")
    if snapshot_interval < 1:
        raise ValueError(f"snapshot_interval must be at least 1, got {snapshot_interval}")
    recorder = TrajectoryRecorder(env, seed, options, success_criterion)
    action_source = (
        (policy_or_actions(recorder.observations[-1]) for _ in range(max_steps))
        if callable(policy_or_actions)
        else policy_or_actions
    )
    for step, action in zip(range(max_steps), action_source, strict=False):
        if step % snapshot_interval == 0:
            recorder.save_snapshot()
        observation, reward, terminated, truncated, info = recorder.env.step(deepcopy(action))
        recorder.add_step(action, observation, float(reward), terminated, info)
        if terminated or truncated:
            break
    return recorder.make_trajectory()
