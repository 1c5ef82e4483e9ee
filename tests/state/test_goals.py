"""`set_goal`, and restarts with a new goal."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as W
from state.corridor import Corridor
from state.replay_assertions import V, assert_same, is_different, make, run_actions, sample_actions

from resim_envs import SnapshotError, make_vec, restore_state, save_state, set_goal
from resim_envs.state import members_of

TASKS = [
    *("FetchReach-v4", "FetchPickAndPlaceDense-v4", "HandReach-v3", "HandManipulateBlockRotateZ-v1"),
    *("PointMaze_UMazeDense-v3", "AntMaze_UMaze-v4", "AntMaze_UMaze-v5", "SparseReacher-v0", "custom"),
]


def make_goal_task(name):
    if name == "custom":
        return Corridor()
    return make(name, **({"goal_dict": True} if name == "SparseReacher-v0" else {}))


@pytest.mark.parametrize("name", TASKS)
def test_a_goal_shows_in_observation_and_reward(name):
    env = make_goal_task(name)
    goal = env.reset(seed=1)[0]["desired_goal"]
    env.reset(seed=2)
    before = run_actions(env, sample_actions(env, 2))[-1][0]
    snapshot, actions = save_state(env), sample_actions(env, 3, seed=1)
    control = run_actions(env, actions)
    restore_state(env, snapshot)
    assert is_different(goal, before["desired_goal"])
    assert_same(set_goal(env, goal), {**before, "desired_goal": goal})
    for (observation, reward, *_, info), unchanged in zip(run_actions(env, actions), control, strict=True):
        assert_same(observation["desired_goal"], goal)
        assert_same(observation["achieved_goal"], unchanged[0]["achieved_goal"])
        assert reward == pytest.approx(env.unwrapped.compute_reward(observation["achieved_goal"], goal, info))
    assert_same(restore_state(env, snapshot)[0], before)


@pytest.mark.parametrize("name", TASKS)
def test_a_bad_goal_changes_nothing(name):
    env = make_goal_task(name)
    goal = env.reset(seed=1)[0]["desired_goal"]
    before = save_state(env)
    for bad in (np.append(goal, 0), goal[None], goal * np.nan, goal + np.inf, "there", None):
        with pytest.raises(ValueError, match="a goal must"):
            set_goal(env, bad)
    assert save_state(env) == before


@pytest.mark.parametrize("name", TASKS)
def test_sub_envs_report_goals_and_distances_in_batches(name):
    envs = make_vec(lambda: make_goal_task(name), 2)
    sub_envs = members_of(envs)
    assert sub_envs.has_goals
    observations = envs.reset(seed=0)[0]
    achieved, desired = sub_envs.achieved_goals(slice(None)), sub_envs.desired_goals(slice(None))
    np.testing.assert_allclose([achieved, desired], [observations["achieved_goal"], observations["desired_goal"]], 1e-6)
    distances = sub_envs.goal_distance(achieved, desired)
    assert distances.shape == (2,)
    assert (sub_envs.goal_distance(desired, desired) < distances).all()
    assert sub_envs.desired_goals(np.array([], np.intp)).shape == (0, *desired.shape[1:])


@pytest.mark.parametrize("name", ["PointMaze_UMaze-v3", "AntMaze_UMaze-v5", "FetchReach-v4"])
def test_the_marker_in_the_image_follows_the_goal(name):
    env = make(name)
    goal = env.reset(seed=1)[0]["desired_goal"] + 0.25
    set_goal(env, goal)
    task = env.unwrapped
    getattr(task, "_render_callback", lambda: None)()  # What a image does first; drawing it needs OpenGL.
    marker = task.data.site("target0" if name.startswith("Fetch") else "target").xpos
    np.testing.assert_allclose(marker[: len(goal)], goal)


def test_goals_raise_where_they_are_unsupported():
    env = gym.make("CartPole-v1")
    env.reset()
    with pytest.raises(SnapshotError, match="no goals"):
        set_goal(env, [0.0])
    env = Corridor()
    with pytest.raises(gym.error.ResetNeeded):
        set_goal(env, [1])
    env.reset()
    with pytest.raises(ValueError, match="integers"):
        set_goal(env, [0.5])


def read_goals(frames):
    return frames[..., 1].tolist()


def test_a_switch_changes_the_newest_frame_and_a_restart_all():
    env = W.FrameStackObservation(W.FlattenObservation(Corridor()), 3)
    old = read_goals(env.reset(seed=0)[0])[0]
    run_actions(env, [1, 1])
    snapshot = save_state(env)
    assert read_goals(set_goal(env, [7])) == [old, old, 7]
    assert read_goals(env.step(1)[0]) == [old, 7, 7]
    assert read_goals(restore_state(env, snapshot, goal=[8])[0]) == [8, 8, 8]
    assert read_goals(env.step(1)[0]) == [8, 8, 8]


def test_a_delayed_observation_shows_a_switch_late_and_nothing_old_after_a_restart():
    env = W.DelayObservation(W.FlattenObservation(Corridor()), 2)
    env.reset(seed=0)
    save_state(env)
    old = read_goals(run_actions(env, [1, 1, 1])[-1][0])
    snapshot = save_state(env)
    assert [read_goals(set_goal(env, [7])), *(read_goals(step[0]) for step in run_actions(env, [1, 1]))] == [
        old,
        old,
        7,
    ]
    observed = [restore_state(env, snapshot, goal=[8])[0], *(step[0] for step in run_actions(env, [1, 1]))]
    assert read_goals(np.array(observed)) == [0, 0, 8]


@pytest.mark.parametrize("vector", [False, True])
def test_a_switch_updates_no_statistics(vector):
    env = make_vec("SparseReacher-v0", 2) if vector else gym.make("SparseReacher-v0")
    env = (V if vector else W).NormalizeObservation(env)
    env.reset(seed=0)
    observation, count = run_actions(env, sample_actions(env, 5))[-1][0], env.obs_rms.count
    assert is_different(set_goal(env, [0.05, 0.05]), observation)
    assert env.obs_rms.count == count


@pytest.mark.parametrize("how", [None, "sync", "async"])
def test_goals_of_some_sub_envs(how):
    envs = make_vec("SparseReacher-v0", 3, vectorization_mode=how, goal_dict=True)
    before = envs.reset(seed=0)[0]["desired_goal"]
    expected = np.array([[0.125, 0], before[1], [0, 0.125]], before.dtype)
    assert_same(set_goal(envs, expected[[2, 0]], indices=[2, 0])["desired_goal"], expected)
    assert_same(envs.step(np.zeros((3, 2), np.float32))[0]["desired_goal"], expected)
    envs.close()


@pytest.mark.parametrize("how", ["sync", "async"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_switch_after_the_last_step_keeps_the_autoreset(how, mode):
    envs = make_vec(lambda: W.TimeLimit(Corridor(), 2), 2, vectorization_mode=how, autoreset_mode=mode)
    envs.reset(seed=0)
    run_actions(envs, [np.array([1, 1])] * 2)
    set_goal(envs, [5])
    assert envs.step(np.array([1, 1]))[0]["achieved_goal"].ravel().tolist() == [mode == "SameStep"] * 2
    envs.close()
