"""Stepping environments and comparing what they return, independently of the package's checks."""

import copy
import importlib.util

import gymnasium as gym
import mujoco
import numpy as np
import pytest

from resim_envs import Snapshot, restore_state, save_state

for _package in ("ale_py", "minigrid", "gymnasium_robotics"):
    if importlib.util.find_spec(_package):
        importlib.import_module(_package)

MODES = list(gym.vector.AutoresetMode)
V = gym.wrappers.vector


def make(env_id, **kwargs):
    if env_id not in gym.registry:
        pytest.skip(f"the package of {env_id} is not installed")
    if env_id.startswith(("Fetch", "HandReach", "HandManipulate", "Franka")) and mujoco.mj_version() >= 3_012_000:
        pytest.skip("Fetch, the Shadow hand and the kitchen need mujoco<3.12")
    return gym.make(env_id, **kwargs)


def sample_actions(env, count, seed=0):
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    return [space.sample() for _ in range(count)]


def run_actions(env, actions):
    """Return copies of what each step returns, and of the resets that follow endings."""
    results = []
    for action in actions:
        result = env.step(action)
        results.append(copy.deepcopy(result))
        done = np.logical_or(result[2], result[3])
        if isinstance(env, gym.Env):
            if done:
                results.append(copy.deepcopy(env.reset()))
        elif env.metadata["autoreset_mode"] is gym.vector.AutoresetMode.DISABLED and done.any():
            results.append(copy.deepcopy(env.reset(options={"reset_mask": done})))
    return results


def to_comparable(value):
    """Return a form of `value` that is equal only for equal bits. Episode statistics lose their wall-clock time."""
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items() if not (key == "t" and "l" in value)}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):
        return [to_comparable(item) for item in value]
    if isinstance(value, np.ndarray | np.generic | float) or (isinstance(value, int) and abs(value) < 2**63):
        value = np.asarray(value)
        return value.dtype.str, value.shape, value.tobytes()
    return value


def assert_same(first, second):
    # Compared outside the assert, because pytest would spend minutes on a diff of screens.
    is_equal = to_comparable(first) == to_comparable(second)
    assert is_equal, f"{first!r:.600}\n!=\n{second!r:.600}"


def is_different(first, second):
    return to_comparable(first) != to_comparable(second)


def get_batch_item(space, batch, index):
    return list(gym.vector.utils.iterate(space, batch))[index]


def pass_through_file(directory):
    def save_and_load(snapshot):
        snapshot.save(directory / "state")
        return Snapshot.load(directory / "state")

    return save_and_load


def assert_replays(env, second_env=None, steps=30, through=lambda snapshot: snapshot):
    """Save in mid-episode, run two action sequences, and replay the first in `env` and the never reset `second_env`."""
    env.reset(seed=1)
    if "DelayObservation" in str(env):  # It discards what it returns, unless a snapshot has been taken before.
        save_state(env)
    observation = run_actions(env, sample_actions(env, 7, seed=1))[-1][0]
    snapshot, actions = through(save_state(env)), sample_actions(env, steps, seed=2)
    expected = run_actions(env, actions)
    run_actions(env, sample_actions(env, 5, seed=3))
    for target in [env] if second_env is None else [env, second_env]:
        assert_same(restore_state(target, snapshot)[0], observation)
        assert_same(run_actions(target, actions), expected)
