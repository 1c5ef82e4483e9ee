import copy

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

from resim_envs import restore_state, save_state

NUM_ENVS = 5
ACTIONS = np.random.default_rng(0).uniform(-1.2, 1.2, (130, NUM_ENVS, 2)).astype(np.float32)


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple) or getattr(first, "dtype", None) == np.dtype(object):
        for pair in zip(first, second, strict=True):
            assert_same(*pair)
    else:
        assert data_equivalence(first, second, exact=True), (first, second)


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize(("physics", "goal_dict"), [("compiled", False), ("compiled", True), ("mujoco", False)])
def test_native_equals_sync_over_single_environments(mode, physics, goal_dict):
    options = {"physics": physics, "goal_dict": goal_dict, "tolerance": 0.1}
    native = gym.make_vec("SparseReacher-exp2", NUM_ENVS, autoreset_mode=mode, **options)
    sync = gym.make_vec("SparseReacher-exp2", NUM_ENVS, "sync", {"autoreset_mode": mode}, **options)
    assert (native.observation_space, native.action_space) == (sync.observation_space, sync.action_space)
    assert_same(native.reset(seed=11), sync.reset(seed=11))
    for step, actions in enumerate(ACTIONS):
        result = native.step(actions)
        assert_same(result, sync.step(actions))
        mask, seed = result[2] & (mode is AutoresetMode.DISABLED), None
        if step == 60:  # from here on, episodes end at different times
            mask, seed = np.arange(NUM_ENVS) % 2 == 0, [7, 8, None, 9, 10]
        if mask.any():
            assert_same(*(envs.reset(seed=seed, options={"reset_mask": mask}) for envs in (native, sync)))


@pytest.mark.parametrize("disturb", ["reset", "restore"])
def test_changing_one_sub_env_leaves_the_others_and_their_statistics(disturb):
    results = []
    for disturbed in (False, True):
        envs = gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("SparseReacher-v0", NUM_ENVS))
        envs.reset(seed=0)
        snapshot, steps = save_state(envs, indices=[0]), []
        for step, actions in enumerate(ACTIONS[:50]):
            if disturbed and step == 20 and disturb == "restore":
                restore_state(envs, snapshot, indices=[2])
            elif disturbed and step == 20:
                options = {"reset_mask": np.arange(NUM_ENVS) == 2}
                envs.unwrapped.reset(options=options)
                assert "reset_mask" in options
            observations, rewards, _, _, info = envs.step(actions)
            steps.append(np.column_stack([observations, rewards]))
        results.append((np.stack(steps, axis=1), info["episode"]["r"], info["episode"]["l"]))
    for control, changed in zip(*results, strict=True):
        np.testing.assert_array_equal(np.delete(control, 2, 0), np.delete(changed, 2, 0))
        assert not np.array_equal(control[2], changed[2])


def test_each_sub_env_can_get_a_different_goal():
    envs, goals = gym.make_vec("SparseReacher-v0", NUM_ENVS, goal_dict=True), np.linspace([0, 0.1], [0.1, 0], NUM_ENVS)
    np.testing.assert_array_equal(envs.reset(seed=0, options={"goal": goals})[0]["desired_goal"], goals)
    observations, _ = envs.reset(options={"goal": -goals, "reset_mask": np.arange(NUM_ENVS) == 3})
    goals[3] *= -1
    np.testing.assert_array_equal(observations["desired_goal"], goals)


def test_results_share_no_memory_with_later_steps():
    envs = gym.make_vec("SparseReacher-v0", NUM_ENVS, goal_dict=True)
    envs.reset(seed=0)
    result = envs.step(ACTIONS[0])
    expected = copy.deepcopy(result)
    envs.step(ACTIONS[1])
    assert_same(result, expected)


def test_a_copy_continues_identically():
    envs = gym.make_vec("SparseReacher-v0", NUM_ENVS, autoreset_mode="SameStep")
    envs.reset(seed=0)
    assert_same(*([each.step(actions) for actions in ACTIONS] for each in (copy.deepcopy(envs), envs)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: envs.step(np.zeros((NUM_ENVS - 1, 2))), r"shape \(5, 2\)"),
        (lambda envs: envs.step(np.vstack([np.zeros((NUM_ENVS - 1, 2)), [0, np.nan]])), "finite"),
        (lambda envs: envs.reset(seed=[1, 2]), "each of the 5"),
        (lambda envs: envs.reset(seed=[1, 2, 3, 4, -5]), "seed"),
        (lambda envs: envs.reset(seed=1, options={"goal": np.zeros((2, 2))}), "shape"),
        (lambda envs: envs.reset(options={"reset_mask": [1, 0, 0, 0, 0]}), "booleans"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(call, message):
    envs = gym.make_vec("SparseReacher-v0", NUM_ENVS)
    envs.reset(seed=0)
    before = save_state(envs)
    with pytest.raises(ValueError, match=message):
        call(envs)
    assert save_state(envs) == before


def test_sub_envs_must_be_reset_before_they_step():
    envs = gym.make_vec("SparseReacher-v0", NUM_ENVS, autoreset_mode=AutoresetMode.DISABLED)
    with pytest.raises(ResetNeeded, match="first step"):
        envs.step(ACTIONS[0])
    with pytest.raises(ResetNeeded, match="every sub-environment"):
        envs.reset(options={"reset_mask": np.arange(NUM_ENVS) == 0})
    envs.reset(seed=0)
    for actions in ACTIONS[:50]:
        envs.step(actions)
    with pytest.raises(ResetNeeded, match="have ended"):
        envs.step(ACTIONS[0])


@pytest.mark.parametrize("count", [0, 2**40, 2.5])
def test_an_impossible_size_raises(count):
    with pytest.raises(ValueError, match="num_envs"):
        gym.make_vec("SparseReacher-v0", count)
