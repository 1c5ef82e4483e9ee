"""The conformance check: replay from snapshots, and name the layer at which a replay diverges."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import gymnasium as gym
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from resim_envs.state.errors import SnapshotError
from resim_envs.state.functions import restore_state, save_state
from resim_envs.state.tree_nodes import is_same_tree
from resim_envs.state.verification import HIDDEN_STATE_ADVICE, RESULT_PARTS

Policy = Callable[[Any], Any]
_ROUNDS = 3


def check_snapshots(env: Any, policy: Policy | None = None, *, steps: int = 30, seed: int = 0) -> None:
    """Check that replays from snapshots of `env` are bit-exact: observations, rewards, flags and infos.

    It resets `env`, and three times over saves it, takes `steps` actions, takes others, restores it and takes the
    first again, through episode ends. Actions are `policy(observation)`, or random ones. Raises `SnapshotError`,
    naming the innermost layer that diverges by itself. `env` may be a vector environment.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, got {steps}")
    mismatch = _find_mismatch(env, policy, steps, seed)
    if mismatch is None:
        return
    faulty_layer = layer = env
    while (layer := _get_inner_layer(layer)) is not None:
        has_same_spaces = (layer.observation_space, layer.action_space) == (env.observation_space, env.action_space)
        try:
            inner_mismatch = _find_mismatch(layer, policy if has_same_spaces else None, steps, seed)
        except SnapshotError:
            continue
        if inner_mismatch is not None:
            faulty_layer, mismatch = layer, inner_mismatch
    raise SnapshotError(f"{type(faulty_layer).__name__} does not replay exactly: {mismatch}. {HIDDEN_STATE_ADVICE}")


def _get_inner_layer(env: Any) -> Any:
    if isinstance(env, gym.Wrapper | VectorWrapper):
        return env.env
    return env.envs[0] if isinstance(env, gym.vector.SyncVectorEnv) else None


def _find_mismatch(env: Any, policy: Policy | None, steps: int, seed: int) -> str | None:
    space = deepcopy(env.action_space)
    space.seed(seed)

    def sample_action(observation: Any) -> Any:
        return space.sample()

    observation = env.reset(seed=seed)[0]
    for _ in range(_ROUNDS):
        snapshot, observation = save_state(env), deepcopy(observation)
        actions, first, _ = _run_steps(env, observation, policy or sample_action, steps)
        _run_steps(env, None, sample_action, steps // 2 + 1)
        if not is_same_tree(restore_state(env, snapshot)[0], observation):
            return "the restored observation is not the one that was current"
        script = iter(actions)
        _, second, observation = _run_steps(env, observation, lambda _, script=script: next(script), steps)
        for step, results in enumerate(zip(first, second, strict=False)):
            for part, one, other in zip(RESULT_PARTS, *results, strict=True):
                if not is_same_tree(one, other):
                    return f"the {part} of step {step + 1} after a restore was {other!r:.200} instead of {one!r:.200}"
    return None


def _run_steps(env: Any, observation: Any, policy: Any, steps: int) -> tuple[list[Any], list[Any], Any]:
    """Return the actions, what each step returned, and the last observation. Episodes that end are reset."""
    actions, results = [], []
    for _ in range(steps):
        actions.append(deepcopy(policy(observation)))
        observation, reward, terminated, truncated, info = env.step(deepcopy(actions[-1]))
        results.append(deepcopy((observation, reward, terminated, truncated, _drop_wall_clock(info))))
        done = terminated | truncated
        if not isinstance(env, VectorEnv):
            observation = env.reset()[0] if done else observation
        elif env.metadata.get("autoreset_mode") is AutoresetMode.DISABLED and done.any():
            observation = env.reset(options={"reset_mask": done})[0]
    return actions, results, observation


def _drop_wall_clock(info: Any) -> Any:
    """Drop the wall-clock time from episode statistics, which no replay repeats."""
    if isinstance(info, list):
        return [_drop_wall_clock(one) for one in info]
    if not isinstance(info, dict):
        return info
    statistics = {"r", "l", "t"} <= info.keys()
    return {key: _drop_wall_clock(value) for key, value in info.items() if not (statistics and key == "t")}
