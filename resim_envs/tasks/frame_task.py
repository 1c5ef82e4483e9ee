"""The DQN agent's preprocessing: every observation is one array, a *frame*."""

from functools import partial
from typing import Any

import gymnasium as gym

from resim_envs.tasks.known_tasks import get_facts
from resim_envs.tasks.life_episodes import LifeEpisodes
from resim_envs.tasks.minigrid_view import MiniGridView
from resim_envs.tasks.task import Env, Task


def make_task(
    env_id: str, layout_seed: int | None = None, life_ends_episode: bool = True, render_mode: str | None = None
) -> Env:
    """Return one environment of `Task(env_id)`, preprocessed by `preprocess_frames`."""
    preprocess = partial(preprocess_frames, layout_seed=layout_seed, life_ends_episode=life_ends_episode)
    return Task(env_id, preprocess=preprocess).make_env(render_mode)


def preprocess_frames(
    env: Env, layout_seed: int | None = None, life_ends_episode: bool = True, max_episode_steps: int | None = None
) -> Env:
    """A `Task.preprocess` after which the observation is a `Box`, and `Discrete` actions start at 0.

    Atari gives single frames, and MiniGrid its full grid as bits, unless a wrapper replaced its observation. Any other
    observation that is no `Box` is flattened. With `layout_seed`, every episode is reset with that seed.
    """
    facts, actions = get_facts(env), env.action_space
    if facts.is_atari and layout_seed is not None:
        raise ValueError(
            f"a layout seed of {layout_seed} would repeat Atari's sticky actions in every episode; omit it"
        )
    if facts.is_atari and life_ends_episode:
        env = LifeEpisodes(env)
    if facts.is_minigrid and env.observation_space is env.unwrapped.observation_space:
        env = MiniGridView(env)
    if not isinstance(env.observation_space, gym.spaces.Box):
        env = gym.wrappers.FlattenObservation(env)
    if isinstance(actions, gym.spaces.Discrete) and actions.start:
        env = ZeroBasedActions(env)
    if layout_seed is not None:
        env = FixedLayout(env, layout_seed)
    return gym.wrappers.TimeLimit(env, max_episode_steps) if max_episode_steps else env


class FixedLayout(gym.Wrapper[Any, Any, Any, Any]):
    """Resets with the same seed every time."""

    def __init__(self, env: Env, seed: int) -> None:
        super().__init__(env)
        self._layout_seed = seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset with the constructor's seed, and ignore `seed`."""
        return self.env.reset(seed=self._layout_seed, options=options)


class ZeroBasedActions(gym.ActionWrapper[Any, Any, Any]):
    """Shifts a `Discrete` action space so that it starts at 0."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._first_action = int(env.action_space.start)
        self.action_space = gym.spaces.Discrete(env.action_space.n)

    def action(self, action: Any) -> Any:
        """Return the wrapped environment's action."""
        return action + self._first_action
