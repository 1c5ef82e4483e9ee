"""Giving an episode its full time limit again."""

import numpy as np
import pytest
from state.replay_assertions import make

from resim_envs import make_vec
from resim_envs.state import members_of

TIME_LIMITS = {"MountainCar-v0": 200, "MiniGrid-Empty-5x5-v0": 100, "SparseReacher-v0": 50}


def count_remaining_steps(envs):
    actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
    return next(step for step in range(1, 2000) if np.any(envs.step(actions)[2:4], axis=0)[0])


@pytest.mark.parametrize("env_id", TIME_LIMITS)
def test_the_time_limit_starts_again(env_id):
    make(env_id)
    envs, indices = make_vec(env_id, 1), np.arange(1)
    sub_envs, actions = members_of(envs), np.zeros(envs.action_space.shape, envs.action_space.dtype)
    envs.reset(seed=0)
    for _ in range(7):
        envs.step(actions)
    records = sub_envs.save(indices).copy()
    sub_envs.reset_elapsed_steps(indices)
    assert count_remaining_steps(envs) == TIME_LIMITS[env_id]
    sub_envs.restore(indices, records, None, None, reset_elapsed_steps=True)
    assert count_remaining_steps(envs) == TIME_LIMITS[env_id]
    sub_envs.restore(indices, records, None, None)
    assert count_remaining_steps(envs) == TIME_LIMITS[env_id] - 7
