"""Pellets as Gymnasium wrappers, for one environment and for a vector of them."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray

from resim_envs.learning.frames import EnvIndices, Frames, check_discrete_spaces
from resim_envs.learning.replay_buffer import NO_PELLET
from resim_envs.state import Snapshot, members_of, save_state
from resim_envs.state.autoreset import Info, Step, split_reset_mask
from resim_envs.subgoals.explorer import Subgoals

Observation = dict[str, NDArray[Any]]


def _make_observation_space(
    subgoals: Subgoals, observation_space: gym.Space[Any], action_space: gym.Space[Any], num_envs: int
) -> gym.Space[Any]:
    """Return the wrapped observation space, after checking that `subgoals` was made for this environment."""
    space, action_count = check_discrete_spaces(observation_space, action_space)
    actual = num_envs, space.shape, space.dtype.name, action_count
    expected = subgoals.num_envs, subgoals.space.shape, subgoals.space.dtype.name, subgoals.action_count
    if actual != expected:
        raise ValueError(
            f"the environment's num_envs, observation shape, dtype and action count are {actual}, but those of the "
            f"Subgoals are {expected}; construct it from this environment's spaces"
        )
    settings = subgoals.settings
    pellets = gym.spaces.Box(0, max(1.0, settings.pellet_scale), (settings.max_subgoals,))
    return gym.spaces.Dict(observation=space, pellets=pellets)


def _clip_rewards(subgoals: Subgoals, rewards: Any) -> Any:
    return np.minimum(np.maximum(rewards, -1.0), 1.0) if subgoals.settings.clip_rewards else rewards


class PelletWrapper(gym.Wrapper[Observation, Any, Any, Any]):
    """Adds pellets to the reward, and the collected ones to the observation: `{"observation", "pellets"}`.

    `info["task_reward"]` is the unmodified reward, and `info["pellet"]` the subgoal whose partition was entered for
    the first time in the episode, or -1. With `snapshots`, each subgoal stores a snapshot of `env`.
    """

    def __init__(self, env: gym.Env[Any, Any], subgoals: Subgoals | None = None, snapshots: bool = False) -> None:
        super().__init__(env)
        self.subgoals = Subgoals(env.observation_space, env.action_space) if subgoals is None else subgoals
        self.observation_space = _make_observation_space(self.subgoals, env.observation_space, env.action_space, 1)
        self._snapshots, self._env_indices = snapshots, np.zeros(1, np.intp)

    def _save_snapshot(self, env_index: int) -> Snapshot | None:
        return save_state(self.env) if self._snapshots else None

    def _add_pellet_inputs(self, frame: Any) -> Observation:
        return {"observation": frame, "pellets": self.subgoals.pellets.get_inputs()[0]}

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Observation, Info]:
        """Start an episode with no pellet collected. The subgoals and their visit counts persist, also with `seed`."""
        frame, info = self.env.reset(seed=seed, options=options)
        pellet = self.subgoals.begin(self._env_indices, np.asarray(frame)[None], self._save_snapshot)
        return self._add_pellet_inputs(frame), {**info, "pellet": int(pellet[0])}

    def step(self, action: Any) -> tuple[Observation, SupportsFloat, bool, bool, Info]:
        """Take a step, and pay a pellet if it is due."""
        frame, reward, terminated, truncated, info = self.env.step(action)
        done = np.array([terminated or truncated])
        pellet, pellet_rewards = self.subgoals.advance(
            self._env_indices, np.asarray(frame)[None], np.ravel(action), done, self._save_snapshot
        )
        info = {**info, "pellet": int(pellet[0]), "task_reward": reward}
        return (
            self._add_pellet_inputs(frame),
            float(_clip_rewards(self.subgoals, reward) + pellet_rewards[0]),
            terminated,
            truncated,
            info,
        )


class PelletVectorEnv(VectorWrapper):
    """`PelletWrapper` for a vector environment in any autoreset mode. All sub-environments share the subgoals.

    It belongs outside a `ResimulationVectorEnv`. `snapshots` needs restorable sub-environments, such as those of
    `resim_envs.make_vec`. Under SAME_STEP, `info["final_obs"]` has pellets too, and `info["pellet"]` is the step's.
    """

    def __init__(self, envs: VectorEnv, subgoals: Subgoals | None = None, snapshots: bool = False) -> None:
        super().__init__(envs)
        spaces = envs.single_observation_space, envs.single_action_space
        self.subgoals = Subgoals(*spaces, envs.num_envs) if subgoals is None else subgoals
        self.single_observation_space = _make_observation_space(self.subgoals, *spaces, envs.num_envs)
        self.observation_space = batch_space(self.single_observation_space, envs.num_envs)
        self._mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._states = members_of(envs) if snapshots else None
        self._resetting = np.zeros(envs.num_envs, np.bool_)

    def _save_snapshot(self, env_index: int) -> Snapshot | None:
        if self._states is None:
            return None
        return self._states.to_snapshot(self._states.save(np.array([env_index])).copy())

    def _begin_episodes(self, env_indices: EnvIndices, frames: Frames, pellets: NDArray[np.intp]) -> None:
        if len(env_indices):
            pellets[env_indices] = self.subgoals.begin(env_indices, frames[env_indices], self._save_snapshot)

    def _add_pellet_inputs(self, frames: Frames) -> Observation:
        return {"observation": frames, "pellets": self.subgoals.pellets.get_inputs()}

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Observation, Info]:
        """Reset all sub-environments, or those in `options["reset_mask"]`. The subgoals persist."""
        mask, _ = split_reset_mask(options, self.num_envs)
        frames, info = self.env.reset(seed=seed, options=None if options is None else dict(options))
        pellets = np.full(self.num_envs, NO_PELLET)
        self._begin_episodes(mask.nonzero()[0], frames, pellets)
        self._resetting[mask] = False
        return self._add_pellet_inputs(frames), {**info, "pellet": pellets, "_pellet": mask.copy()}

    def step(self, actions: Any) -> Step:
        """Step every sub-environment, and pay the pellets that are due."""
        frames, rewards, terminated, truncated, info = self.env.step(actions)
        done, stepped = terminated | truncated, ~self._resetting
        pellets, pellet_rewards = np.full(self.num_envs, NO_PELLET), np.zeros(self.num_envs)
        next_frames = frames
        if was_reset := self._mode is AutoresetMode.SAME_STEP and done.any():
            next_frames = frames.copy()
            next_frames[done] = np.stack(info["final_obs"][done])
        if len(env_indices := stepped.nonzero()[0]):
            pellets[env_indices], pellet_rewards[env_indices] = self.subgoals.advance(
                env_indices,
                next_frames[env_indices],
                np.asarray(actions)[env_indices],
                done[env_indices],
                self._save_snapshot,
            )
        info = {**info, "pellet": pellets, "task_reward": rewards, "_task_reward": stepped}
        info["_pellet"] = np.ones(self.num_envs, np.bool_)
        if was_reset:
            info["final_obs"] = self._make_final_observations(next_frames, done)
            self._begin_episodes(done.nonzero()[0], frames, pellets.copy())
        elif self._mode is AutoresetMode.NEXT_STEP:
            self._begin_episodes(self._resetting.nonzero()[0], frames, pellets)
            self._resetting = done
        return (
            self._add_pellet_inputs(frames),
            _clip_rewards(self.subgoals, rewards) + pellet_rewards,
            terminated,
            truncated,
            info,
        )

    def _make_final_observations(self, frames: Frames, done: NDArray[np.bool_]) -> NDArray[np.object_]:
        final, batch = np.empty(self.num_envs, object), self._add_pellet_inputs(frames)
        for env_index in done.nonzero()[0]:
            final[env_index] = {key: values[env_index] for key, values in batch.items()}
        return final

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the wrapper and of the subgoals, without that of the wrapped environment."""
        return {"subgoals": self.subgoals.state_dict(), "resetting": self._resetting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the wrapper and the subgoals from `state`."""
        self.subgoals.load_state_dict(state["subgoals"])
        self._resetting = state["resetting"]
