"""The wrappers that `Task` puts around an environment."""

from __future__ import annotations

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

MINIGRID_SYMBOL_COUNTS = (11, 6, 4)  # object types, colors, and door states or headings


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Repeats each action for `action_repeat` steps, or until the episode is done, and sums the rewards."""

    def __init__(self, env: gym.Env[Any, Any], action_repeat: int) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, action_repeat=action_repeat)
        gym.Wrapper.__init__(self, env)
        self.action_repeat = action_repeat

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Return the last step's results, with the sum of the rewards."""
        total_reward = 0.0
        for _ in range(self.action_repeat):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total_reward += float(reward)
            if terminated or truncated:
                break
        return observation, total_reward, terminated, truncated, info


class MiniGridSymbols(gym.ObservationWrapper[Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Returns MiniGrid's own view alone, in a `MultiDiscrete` space: its values are symbols and not pixels."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.ObservationWrapper.__init__(self, env)
        counts = np.broadcast_to(MINIGRID_SYMBOL_COUNTS, get_minigrid_view_shape(env) or ())
        self.observation_space = gym.spaces.MultiDiscrete(counts, np.uint8)

    def observation(self, observation: Any) -> Any:
        """Drop the heading and the mission text."""
        return observation["image"] if isinstance(observation, dict) else observation


def get_minigrid_view_shape(env: gym.Env[Any, Any]) -> tuple[int, ...] | None:
    """Return the shape of a MiniGrid environment's symbolic view; None if a wrapper replaced it or added to it."""
    space: Any = env.observation_space
    world: Any = env.unwrapped
    if isinstance(space, gym.spaces.Dict) and {"image"} <= set(space.keys()) <= {"image", "direction", "mission"}:
        space = space["image"]
    view_size = env.get_wrapper_attr("agent_view_size")
    is_symbolic = space.shape in ((view_size, view_size, 3), (world.width, world.height, 3))
    return space.shape if is_symbolic and space.dtype == np.uint8 else None
