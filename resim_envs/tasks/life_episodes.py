"""Atari lives as training episodes, and full games as evaluation episodes and in logs."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

from resim_envs.tasks.success import SuccessCriterion, read_success

Mask = NDArray[np.bool_]
Info = dict[str, Any]
Transition = tuple[Any, SupportsFloat, bool, bool, Info]


def read_lives(info: Info, num_envs: int) -> list[int]:
    """Return each sub-environment's `info["lives"]`, or zeros unless the vector `info` has such integers."""
    lives = info.get("lives")
    if isinstance(lives, np.ndarray) and lives.ndim == 1 and lives.dtype.kind in "iu":
        return lives.tolist()
    return [0] * num_envs


class LifeEpisodes(gym.Wrapper[Any, Any, Any, Any]):
    """A lost life terminates the episode and sets `info["game_continues"]`; an unseeded `reset` continues the game."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._lives = 0
        self._paused: tuple[Any, Info] | None = None

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start the next life, or a new game."""
        paused, self._paused = self._paused, None
        frame, info = paused if paused and seed is None else self.env.reset(seed=seed, options=options)
        self._lives = info["lives"]
        return frame, info

    def step(self, action: Any) -> Transition:
        """Take a step, and terminate the episode if `info["lives"]` decreased."""
        frame, reward, terminated, truncated, info = self.env.step(action)
        if info["lives"] < self._lives and not (terminated or truncated):
            self._paused = frame.copy(), info
            terminated, info = True, {**info, "game_continues": True}
        self._lives = info["lives"]
        return frame, reward, terminated, truncated, info


class WholeGames(gym.Wrapper[Any, Any, Any, Any]):
    """The DQN agent's evaluation environment, in which a lost life does not end the episode.

    The observation has `frames`, the last `stack_size` frames; `age`, the steps of this life; and `idle_steps`, the
    steps of this life since its last reward.
    """

    def __init__(self, env: gym.Env[Any, Any], stack_size: int) -> None:
        super().__init__(gym.wrappers.FrameStackObservation(env, stack_size))
        counter = gym.spaces.Box(0, np.iinfo(np.int32).max, (), np.int32)
        self.observation_space = gym.spaces.Dict(frames=self.env.observation_space, age=counter, idle_steps=counter)
        self._age = self._idle_steps = 0

    def _add_counters(self, frames: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"frames": frames, "age": np.array(self._age, "i4"), "idle_steps": np.array(self._idle_steps, "i4")}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Start a game."""
        frames, info = self.env.reset(seed=seed, options=options)
        self._age = self._idle_steps = 0
        return self._add_counters(frames), info

    def step(self, action: Any) -> Transition:
        """Take a step, and start the next life if one was lost."""
        frames, reward, terminated, truncated, info = self.env.step(action)
        self._age, self._idle_steps = self._age + 1, 0 if reward else self._idle_steps + 1
        if info.get("game_continues") and not truncated:
            return self.reset()[0], reward, False, False, info
        return self._add_counters(frames), reward, terminated, truncated, info


class GameLog:
    """Sums a vector environment's rewards in float64, and passes each finished game to `add_episodes`.

    `add_episodes` takes returns, lengths, successes, and the role "primary" or "restart". A primary sub-environment's
    game spans the episodes that end with `info["game_continues"]`; any other game is one episode.
    """

    def __init__(self, is_primary: Mask, criterion: SuccessCriterion, add_episodes: Callable[..., None]) -> None:
        self._is_primary, self._criterion, self._add_episodes = is_primary, criterion, add_episodes
        self._totals = np.zeros((2, len(is_primary)))  # returns and lengths

    def record_step(self, rewards: NDArray[Any], terminated: Mask, done: Mask, info: Info) -> None:
        """Count a transition of every sub-environment. `done` marks those whose episode ends with it."""
        self._totals[0] += rewards
        self._totals[1] += 1
        if (is_over := done & ~(self._is_primary & info.get("game_continues", False))).any():
            successes = read_success(self._criterion, rewards, terminated, info)
            for role, mask in (("primary", is_over & self._is_primary), ("restart", is_over & ~self._is_primary)):
                if mask.any():
                    self._add_episodes(*self._totals[:, mask], successes[mask], role)
            self.discard_games(is_over)

    def discard_games(self, mask: Mask) -> None:
        """Clear the sums of the sub-environments in `mask`."""
        self._totals[:, mask] = 0

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of the running games."""
        return {"running": self._totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the sums from `state`."""
        self._totals = state["running"]
