import gc
import tracemalloc
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from search.sparse_tasks import (
    CoinCorridor,
    CombinationLock,
    DeepSea,
    LeverMaze,
    LeverRoom,
    make_lever_maze,
    make_lever_room,
)

from resim_envs import make_vec, restore_state
from resim_envs.search import Search, choose_action_repeat, probe_task, run_search, select_cloning_steps
from resim_envs.state import Restorable
from resim_envs.state.storage import read_tree, write_tree
from resim_envs.state.trajectory import list_arrays, map_batch
from resim_envs.tasks import Task

SHORTEST_MAZE_PATH = 72


def find_trajectory(factory, max_steps, num_envs=8, **options):
    with closing(make_vec(factory, num_envs)) as envs:
        search = run_search(envs, max_steps, max_trajectories=1, **options)
        assert search.first_finding_step is not None
        return search, search.get_best_trajectories(1)[0]


def assert_replays(trajectory, env):
    env = Restorable(env)
    env.reset(seed=12345)
    observations = [restore_state(env, trajectory.snapshots[0])[0]]
    for action, expected_reward in zip(trajectory.actions, trajectory.rewards, strict=True):
        assert env.action_space.contains(action)
        observation, reward, *_ = env.step(action)
        observations.append(observation)
        assert reward == expected_reward
    for step, observation in enumerate(observations):
        np.testing.assert_equal(observation, map_batch(lambda array, step=step: array[step], trajectory.observations))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"view": "vector"},
        {"view": "vector", "noisy": True},
        {"view": "vector", "traps": True},
        {"view": "discrete", "actions": "offset"},
        {"view": "multi_discrete", "noisy": True},
        {"view": "multi_binary", "actions": "multi_binary"},
        {"view": "tuple"},
        {"view": "dict"},
        {"view": "grid", "actions": "multi_discrete"},
        {"view": "image"},
        {"view": "padded_image"},
        {"view": "float_image"},
    ],
    ids=lambda kwargs: "-".join(map(str, kwargs.values())),
)
def test_finds_a_short_path_through_a_maze_in_any_space(kwargs):
    search, trajectory = find_trajectory(partial(make_lever_maze, **kwargs), 12_000)
    assert (search.cell_type, trajectory.success, trajectory.terminated) == ("symbols", 1, True)
    assert len(trajectory) <= 1.2 * SHORTEST_MAZE_PATH
    assert_replays(trajectory, make_lever_maze(**kwargs))


@pytest.mark.parametrize(
    ("kwargs", "cell_type"), [({}, "views"), ({"noisy": True, "traps": True}, "views"), ({"image": True}, "symbols")]
)
def test_finds_a_lever_and_a_goal_with_continuous_actions(kwargs, cell_type):
    search, trajectory = find_trajectory(partial(make_lever_room, **kwargs), 40_000)
    assert (search.cell_type, trajectory.success) == (cell_type, 1)
    assert len(trajectory) <= 200
    assert_replays(trajectory, make_lever_room(**kwargs))


def test_stochastic_maze_with_noise_and_dead_ends_gives_a_trajectory_that_replays():
    kwargs = {"noisy": True, "slippery": True, "traps": True}
    _, trajectory = find_trajectory(partial(make_lever_maze, **kwargs), 60_000)
    assert trajectory.success == 1
    assert_replays(trajectory, make_lever_maze(**kwargs))


def test_feature_that_looks_like_noise_counts_once_actions_move_it():
    class NoisySensors(gym.ObservationWrapper):
        def observation(self, observation):
            return (observation + self.np_random.normal(0, 0.01, observation.shape)).astype(np.float32)

    search, trajectory = find_trajectory(lambda: NoisySensors(make_lever_room()), 30_000)
    assert trajectory.success == 1
    assert "observation[4]" in search.get_coverage().names


def test_clock_becomes_part_of_the_cells_when_the_search_runs_out_of_them():
    search, trajectory = find_trajectory(CombinationLock, 6000)
    assert search.exhausted_count == 1
    assert trajectory.actions.tolist() == [step**3 % 7 % 4 for step in range(25)]


def test_atari_frames_become_pixel_cells_and_a_trajectory_replays_with_sticky_actions():
    task = Task("ALE/Breakout-v5")
    with closing(task.make_vector_env(2)) as envs:
        search = run_search(envs, 900)
        (trajectory,) = search.get_best_trajectories(1)
    assert search.cell_type == "pixels"
    assert trajectory.episode_return >= 1
    assert_replays(trajectory, task.make_env())


def test_minigrid_gets_one_trajectory_for_each_layout():
    task = Task("MiniGrid-DoorKey-6x6-v0")
    options = {"success_criterion": task.success_criterion, "max_episode_steps": task.max_episode_steps}
    search = run_search(task.make_vector_env(4), 10_000, max_trajectories=3, **options)
    trajectories = search.get_best_trajectories()
    assert search.layouts_vary and search.layout_count >= 3
    assert [each.success for each in trajectories] == [1, 1, 1]
    assert list(map(len, trajectories)) == sorted(map(len, trajectories))
    assert_replays(trajectories[0], task.make_env())


@pytest.mark.parametrize(
    ("num_envs", "options"),
    [
        (1, {"autoreset_mode": AutoresetMode.DISABLED}),
        (3, {"autoreset_mode": AutoresetMode.SAME_STEP}),
        (3, {"autoreset_mode": AutoresetMode.NEXT_STEP}),
    ],
)
def test_runs_in_every_autoreset_mode(num_envs, options):
    envs = make_vec(make_lever_maze, num_envs, **options)
    (trajectory,) = run_search(envs, 10_000, max_trajectories=1).get_best_trajectories()
    assert_replays(trajectory, make_lever_maze())
    assert trajectory.success == 1


def test_worker_processes_give_the_same_trajectory():
    trajectories = []
    for mode in ("sync", "async"):
        with closing(make_vec("FrozenLake-v1", 2, vectorization_mode=mode)) as envs:
            search = run_search(envs, 3000, max_trajectories=1, success_criterion="terminal_reward")
            trajectories += search.get_best_trajectories(1)
    assert trajectories[0].success == 1
    np.testing.assert_array_equal(trajectories[0].observations, trajectories[1].observations)


def test_runs_on_the_native_reacher():
    task = Task("SparseReacher-exp2")
    search = run_search(task.make_vector_env(16), 30_000, max_trajectories=1, max_episode_steps=50)
    trajectory = search.get_best_trajectories(1)[0]
    assert trajectory.success == 1
    distance = np.linalg.norm(
        trajectory.observations["achieved_goal"][-1] - trajectory.observations["desired_goal"][-1]
    )
    assert distance < 0.02


@pytest.mark.parametrize("max_episode_steps", [None, 20])
def test_time_limit_does_not_bind_the_search_for_success(max_episode_steps):
    factory = lambda: gym.wrappers.TimeLimit(LeverMaze(), 20)  # noqa: E731
    _, trajectory = find_trajectory(factory, 20_000, max_episode_steps=max_episode_steps)
    assert trajectory.success == 1 and len(trajectory) >= SHORTEST_MAZE_PATH


@pytest.mark.parametrize(("time_limit", "expected_return"), [(30, 2), (60, 3)])
def test_without_success_it_seeks_the_best_return_within_the_time_limit(time_limit, expected_return):
    envs = make_vec(lambda: gym.wrappers.TimeLimit(CoinCorridor(), time_limit), 4)
    search = run_search(envs, 8000, max_episode_steps=time_limit)
    trajectory = search.get_best_trajectories(1)[0]
    assert not search.seeks_success and np.isnan(trajectory.success)
    assert search.best_return == trajectory.episode_return == expected_return
    assert len(trajectory) <= time_limit


@pytest.mark.parametrize("improves_returns", [True, False])
def test_first_result_is_the_first_reward_unless_it_improves_returns(improves_returns):
    envs = make_vec(lambda: gym.wrappers.TimeLimit(CoinCorridor(), 60), 4)
    (result,) = Search(envs, max_episode_steps=60, improves_returns=improves_returns).run(8000)
    assert (result.trajectory.episode_return > 1) == improves_returns


def test_dense_costs_give_a_complete_episode():
    (trajectory,) = run_search(make_vec("Pendulum-v1", 4), 2000, max_episode_steps=200).get_best_trajectories()
    assert len(trajectory) == 200 and trajectory.episode_return < 0


def make_room_with_image_and_velocity():
    env = make_lever_room(image=True)
    space = gym.spaces.Dict(image=env.observation_space, velocity=gym.spaces.Box(-1, 1, (2,), np.float64))
    return gym.wrappers.TransformObservation(
        env, lambda image: {"image": image, "velocity": env.unwrapped.velocity.copy()}, space
    )


def test_real_values_beside_an_image_do_not_split_its_cells():
    search = run_search(make_vec(make_room_with_image_and_velocity, 8), 2000)
    assert search.cell_type == "pixels" and 30 < search.state_count < 700


def test_pixel_cells_that_run_out_become_finer_without_a_new_reset(monkeypatch):
    monkeypatch.setattr(LeverRoom, "_is_blocked", lambda self, x, y: not (3.9 < x < 5.1 and 7.9 < y < 9.1))
    search = run_search(make_vec(make_room_with_image_and_velocity, 8), 3900)
    assert (search.cell_type, search.layout_count, search.exhausted_count) == ("pixels", 1, 0)


def test_termination_under_a_constant_cost_is_a_goal():
    _, trajectory = find_trajectory("MountainCar-v0", 20_000)
    assert trajectory.terminated and trajectory.observations[-1, 0] >= 0.5


def test_step_count_is_the_number_of_simulator_steps(monkeypatch):
    envs, calls, step = make_vec(lambda: gym.wrappers.TimeLimit(CoinCorridor(), 60), 4), [], CoinCorridor.step
    monkeypatch.setattr(CoinCorridor, "step", lambda self, action: calls.append(self) or step(self, action))
    assert run_search(envs, 1002).step_count == 1000
    assert (
        sum(calls.count(env.unwrapped) for env in envs.envs) == 1000
    )  # the rest verified snapshots on other instances


def test_step_count_includes_action_replay(monkeypatch):
    from gymnasium.envs.box2d import LunarLander

    search, calls = Search(make_vec("LunarLander-v3", 2)), []
    step, reset = LunarLander.step, LunarLander.reset  # its `reset` calls `step` once
    monkeypatch.setattr(LunarLander, "step", lambda self, action: calls.append(self) or step(self, action))
    monkeypatch.setattr(LunarLander, "reset", lambda self, **kwargs: (reset(self, **kwargs), calls.pop())[0])
    first_count = search.step_count
    search.run(1500)
    assert search.step_count - first_count == len(calls)
    assert 0.1 < search.replayed_steps / search.step_count < 0.7


def test_cell_fn_defines_the_cells():
    def get_cell(observation):
        return int(observation[0]), int(observation[1]), observation[4]

    search, trajectory = find_trajectory(partial(make_lever_room, noisy=True), 40_000, cell_fn=get_cell)
    assert (search.cell_type, trajectory.success) == ("custom", 1)
    with pytest.raises(TypeError, match=r"cell_fn must return .* got \{"):
        run_search(make_vec(make_lever_room, 2), 1000, cell_fn=lambda observation: {"x": observation[0]})


def test_guide_that_solves_the_task_is_reported_as_unaided():
    search = Search(make_vec("MountainCar-v0", 4), success_criterion="terminated", max_episode_steps=200)
    (result,) = search.run(2000, lambda observations: np.eye(3)[2 * (observations[:, 1] >= 0)])
    assert result.is_unaided and result.trajectory.success == 1
    with pytest.raises(ValueError, match=r"action probabilities of shape \(4, 3\)"):
        search.run(2000, lambda observations: np.zeros(4))


@pytest.mark.parametrize("actions", ["discrete", "offset", "multi_discrete", "multi_binary", "box"])
def test_useless_guide_does_not_stop_the_search(actions):
    envs = make_vec(partial(make_lever_maze, view="tuple", actions=actions), 8)
    outputs = np.eye(4)[[0] * 8] if actions in ("discrete", "offset") else np.zeros((8, 2), envs.action_space.dtype)
    result = Search(envs).run(100_000, lambda _: outputs)[0]
    assert result.trajectory.success == 1 and not result.is_unaided


@pytest.mark.parametrize(
    ("factory", "checkpoint_steps"),
    [("MountainCar-v0", (300, 2600)), (partial(make_lever_maze, view="dict"), (900, 1900))],
    ids=["views", "symbols"],
)
def test_resumed_search_equals_an_uninterrupted_one(factory, checkpoint_steps, tmp_path):
    def run_until(search, step_count):
        while search.step_count < step_count:
            search.run(step_count - search.step_count)
        return search

    reference = run_until(Search(make_vec(factory, 4), seed=3), 6000)
    search = Search(make_vec(factory, 4), seed=3)
    for step_count in checkpoint_steps:
        write_tree(tmp_path / "state", "test", 1, run_until(search, step_count).state_dict())
        search = Search(make_vec(factory, 4), seed=4)
        search.load_state_dict(read_tree(tmp_path / "state", "test", 1))
    run_until(search, 6000)
    assert (search.state_count, search.first_finding_step) == (reference.state_count, reference.first_finding_step)
    assert reference.first_finding_step is not None
    for actual, expected in zip(search.get_best_trajectories(), reference.get_best_trajectories(), strict=True):
        np.testing.assert_equal(list_arrays(actual.observations), list_arrays(expected.observations))
    with pytest.raises(ValueError, match="num_envs=4, but this one has 2"):
        Search(make_vec(factory, 2)).load_state_dict(search.state_dict())


def test_memory_stays_under_the_cap(monkeypatch):
    monkeypatch.setattr(LeverRoom, "_is_blocked", lambda self, x, y: x > 6)  # no goal, and no bound on the states
    max_bytes = 600_000
    search = Search(make_vec(make_lever_room, 8), max_bytes=max_bytes)
    search.run(200)
    tracemalloc.start()
    try:
        search.run(4000)
        gc.collect()
        used_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert search.state_count > 900  # they would take over 1 MB
    assert used_bytes < max_bytes


@pytest.mark.parametrize(("factory", "max_bytes"), [(make_lever_maze, 650_000), (make_lever_room, 3_000_000)])
def test_search_succeeds_while_it_evicts_states(factory, max_bytes):
    _, trajectory = find_trajectory(factory, 60_000, max_bytes=max_bytes)
    assert_replays(trajectory, factory())


def test_bad_inputs_raise_errors_that_name_the_cause():
    with pytest.raises(MemoryError, match="max_bytes=100 is too small"):
        run_search(make_vec(make_lever_room, 2), 1000, max_bytes=100)
    with pytest.raises(FloatingPointError, match="nan in its reward"):
        Search(make_vec(lambda: gym.wrappers.TransformReward(make_lever_room(), lambda _: np.nan), 2))
    with pytest.raises(TypeError, match="expected a vector environment"):
        Search(make_lever_room())


class ReplacedReward(gym.Wrapper):
    def __init__(self, env, get_reward):
        super().__init__(env)
        self.get_reward = get_reward

    def step(self, action):
        observation, _, terminated, truncated, _ = self.env.step(action)
        return observation, self.get_reward(observation, action), terminated, truncated, {}


def make_room_with_reward(get_reward):
    return ReplacedReward(make_lever_room(), get_reward)


def test_binary_observations_are_symbols_even_if_no_move_can_be_undone():
    search = run_search(make_vec(DeepSea, 8), 3000, max_trajectories=1)
    assert search.cell_type == "symbols" and search.best_return == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("env_id", "is_sparse", "reports_success"),
    [
        ("MountainCar-v0", True, False),
        ("CartPole-v1", False, False),
        ("Pendulum-v1", False, False),
        (make_lever_room, True, True),
        (partial(make_room_with_reward, lambda observation, action: -np.square(action).sum()), True, False),
        (partial(make_room_with_reward, lambda observation, action: -float(observation[1] > 9)), True, False),
        (partial(make_room_with_reward, lambda observation, action: -np.abs(observation).sum()), False, False),
        (partial(make_room_with_reward, lambda observation, action: float(action[0] > 0)), False, False),
    ],
)
def test_probe_tells_sparse_tasks_from_others(env_id, is_sparse, reports_success):
    result = probe_task(make_vec(env_id, 2), 400)
    assert (result.is_sparse, result.reports_success) == (is_sparse, reports_success)
    assert result.step_count == 400 if is_sparse else result.step_count < 400


@pytest.mark.parametrize("seed", range(3))
def test_actions_are_repeated_in_control_tasks_but_not_in_grid_worlds(seed):
    assert choose_action_repeat(Task("Acrobot-v1"), seed=seed) == (3, 144)
    assert choose_action_repeat(Task(LeverMaze, {"max_episode_steps": 500}), seed=seed) == (1, 144)
    assert choose_action_repeat(Task(LeverRoom, {"max_episode_steps": 500}), seed=seed) == (3, 0)


def test_cloning_steps_are_the_last_from_each_observation():
    assert select_cloning_steps(np.array([0, 1, 2, 1, 3, 3, 4])).tolist() == [0, 2, 3, 5]
    assert select_cloning_steps({"a": np.array([0, 0, 0]), "b": np.array([1, 2, 1])}, 3).tolist() == [1, 2]
