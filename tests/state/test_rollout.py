"""`rollout_actions`."""

import gymnasium as gym
import numpy as np
import pytest
from state.replay_assertions import MODES, assert_same, is_different, make

from resim_envs import make_vec, restore_state, rollout_actions, save_state


@pytest.mark.parametrize("mode", MODES)
def test_each_column_is_an_episode_from_the_snapshot_and_is_masked_after_its_end(mode):
    env, envs = gym.make("CartPole-v1"), make_vec("CartPole-v1", 3, autoreset_mode=mode)
    env.reset(seed=0)
    snapshot, actions = save_state(env), np.stack([np.ones(14, int), np.zeros(14, int), np.arange(14) % 2], 1)
    rollout = rollout_actions(envs, snapshot, actions)
    assert rollout.mask.sum(0).tolist() == rollout.rewards.sum(0).tolist() == [8, 11, 14]
    assert np.argwhere(rollout.terminated).tolist() == [[7, 0], [10, 1]]
    for index, length in enumerate(rollout.mask.sum(0)):
        restore_state(env, snapshot)
        expected = [env.step(action)[0] for action in actions[:length, index]]
        assert_same(rollout.observations[:, index], np.array(expected + expected[-1:] * (14 - length)))


def test_rngs_branch_unless_asked_not_to():
    env, envs = gym.make("FrozenLake8x8-v1"), make_vec("FrozenLake8x8-v1", 4)
    env.reset(seed=0)
    snapshot, actions = save_state(env), np.full((12, 4), 3)
    future = [env.step(3)[0] for _ in range(12)]
    assert rollout_actions(envs, snapshot, actions, branch_rng=False).observations.T.tolist() == [future] * 4
    first, second = (rollout_actions(envs, snapshot, actions, seed=1).observations for _ in range(2))
    assert_same(first, second)
    assert len(np.unique(first, axis=1).T) == 4
    assert is_different(*(rollout_actions(envs, snapshot, actions).observations for _ in range(2)))


def test_dict_observations_and_a_snapshot_of_a_finished_episode():
    envs = make_vec(lambda: make("MiniGrid-Empty-5x5-v0", max_steps=2), 2)
    envs.reset(seed=0)
    rollout = rollout_actions(envs, save_state(envs), np.zeros((2, 2), int))
    assert (rollout.observations["image"].shape, rollout.truncated[1].all()) == ((2, 2, 7, 7, 3), True)
    assert not rollout_actions(envs, save_state(envs), np.zeros((3, 2), int)).mask.any()


@pytest.mark.parametrize("shape", [(2,), (5, 3), (0, 2), (5, 2, 1)])
def test_a_wrong_shape_is_named(shape):
    envs = make_vec("CartPole-v1", 2)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=r"shape \(horizon, 2\)"):
        rollout_actions(envs, save_state(envs), np.zeros(shape, int))
