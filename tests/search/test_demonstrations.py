import dataclasses
import json
from contextlib import closing

import gymnasium as gym
import minari
import numpy as np
import pytest

from resim_envs import Trajectory, record_trajectory, restore_state
from resim_envs.search import load_demonstrations, read_action_repeat, run_search
from resim_envs.state import Restorable
from resim_envs.tasks import Task

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CAR = Task("MountainCar-v0")
CONTINUOUS_CAR = Task("MountainCarContinuous-v0")


def push_discrete(observation):
    return 2 * int(observation[1] >= 0)


def push_continuous(observation):
    return np.array([0.9 * np.tanh(1000.0 * float(observation[1]) + 0.1)])


@pytest.fixture
def collect_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def collect(env, policy, seeds, options=None):
        with closing(minari.DataCollector(env)) as collector:
            for seed in seeds:
                observation, done = collector.reset(seed=seed, options=options)[0], False
                while not done:
                    observation, _, terminated, truncated, _ = collector.step(policy(observation))
                    done = terminated or truncated
            return tmp_path / "demo-v0", list(collector.create_dataset("demo-v0").iterate_episodes())

    return collect


def test_recorded_files_load_in_order_and_count_their_steps(tmp_path):
    recorded = [
        record_trajectory(CONTINUOUS_CAR.make_env(), push_continuous, seed, success_criterion="terminated")
        for seed in range(2)
    ]
    for index, trajectory in enumerate(recorded):
        trajectory.save(tmp_path / f"{index}.resim")
    (tmp_path / "._0.resim").write_bytes(b"an AppleDouble file")
    trajectories, step_count = load_demonstrations(tmp_path, CONTINUOUS_CAR)
    assert [each.success for each in trajectories] == [1, 1]
    assert step_count == sum(map(len, recorded))
    for actual, expected in zip(trajectories, recorded, strict=True):
        np.testing.assert_array_equal(actual.observations, expected.observations)
    assert len(load_demonstrations(tmp_path / "1.resim", CONTINUOUS_CAR).trajectories) == 1
    assert read_action_repeat(tmp_path) == 1


def test_search_trajectory_longer_than_the_time_limit_loads(tmp_path):
    task = Task("MountainCar-v0", {"max_episode_steps": 40}, action_repeat=2)
    options = {"success_criterion": "terminated", "max_episode_steps": 20, "action_repeat": 2}
    (trajectory,) = run_search(task.make_vector_env(4), 50_000, max_trajectories=1, **options).get_best_trajectories(1)
    assert len(trajectory) > 40
    trajectory.save(tmp_path / "0.resim")
    assert read_action_repeat(tmp_path) == 2
    assert len(load_demonstrations(tmp_path, task).trajectories[0]) == len(trajectory)
    with pytest.raises(ValueError, match=r"0\.resim .* needs --action-repeat 2, not 1"):
        load_demonstrations(tmp_path, dataclasses.replace(task, action_repeat=1))


def test_file_of_another_task_or_with_other_actions_raises_with_its_name(tmp_path):
    trajectory = record_trajectory(CAR.make_env(), push_discrete)
    trajectory.save(tmp_path / "good.resim")
    with pytest.raises(ValueError, match=r"good\.resim belongs to another task"):
        load_demonstrations(tmp_path, Task("Acrobot-v1"))
    actions = trajectory.actions.copy()
    actions[30] = 2 - actions[30]
    dataclasses.replace(trajectory, actions=actions).save(tmp_path / "wrong.resim")
    with pytest.raises(ValueError, match=r"wrong\.resim does not replay .* at step 31 the observation"):
        load_demonstrations(tmp_path, CAR)


def test_path_without_demonstrations_raises(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        load_demonstrations(tmp_path / "missing", CAR)
    with pytest.raises(ValueError, match="neither trajectory files"):
        load_demonstrations(tmp_path, CAR)
    (tmp_path / "empty.resim").touch()
    with pytest.raises(ValueError, match=r"empty\.resim is not a readable"):
        load_demonstrations(tmp_path, CAR)


@pytest.mark.parametrize("action_repeat", [1, 5])
def test_minari_episodes_get_snapshots_at_any_action_repeat(collect_dataset, action_repeat):
    options = {"low": -0.55, "high": -0.5}
    path, episodes = collect_dataset(CONTINUOUS_CAR.make_env(), push_continuous, [3, 2**63 + 1], options)
    task = dataclasses.replace(CONTINUOUS_CAR, action_repeat=action_repeat)
    assert read_action_repeat(path) is None
    trajectories, step_count = load_demonstrations(path, task)
    assert step_count == sum(map(len, episodes))
    env = Restorable(task.make_env())
    for trajectory, episode in zip(trajectories, episodes, strict=True):
        assert (trajectory.success, trajectory.action_repeat) == (1, action_repeat)
        assert trajectory.episode_return == pytest.approx(episode.rewards.sum())
        np.testing.assert_array_equal(trajectory.observations[:-1], episode.observations[:-1:action_repeat])
        np.testing.assert_allclose(trajectory.actions[0], episode.actions[:action_repeat].mean(axis=0))
        np.testing.assert_array_equal(restore_state(env, trajectory.snapshots[7])[0], trajectory.observations[7])


def test_minari_dataset_recorded_with_an_action_repeat_states_it(collect_dataset):
    task = dataclasses.replace(CAR, action_repeat=3)
    path, (episode,) = collect_dataset(task.make_env(), push_discrete, [0])
    assert read_action_repeat(path / "data") == 3
    np.testing.assert_array_equal(load_demonstrations(path, task).trajectories[0].actions, episode.actions)


def test_minari_dataset_of_raw_minigrid_observations_gives_the_tasks_observations(collect_dataset):
    task, actions = Task("MiniGrid-Empty-5x5-v0"), iter([2, 2, 1, 2, 2])
    env = gym.wrappers.FilterObservation(task.make_env().env, ["image", "direction"])
    path, (episode,) = collect_dataset(env, lambda _: next(actions), [0])
    (trajectory,) = load_demonstrations(path, task).trajectories
    assert isinstance(trajectory, Trajectory) and trajectory.success == 1
    np.testing.assert_array_equal(trajectory.observations, episode.observations["image"])
    with pytest.raises(ValueError, match=r"episode 0, does not replay .* at step 5 the reward"):
        load_demonstrations(path, Task("MiniGrid-Empty-6x6-v0"))


def test_minari_dataset_of_another_task_raises_with_the_episode(collect_dataset):
    path, _ = collect_dataset(CAR.make_env(), push_discrete, [0])
    with pytest.raises(ValueError, match=r"episode 0, .* not in the task's action space"):
        load_demonstrations(path, Task("CartPole-v1"))
    with pytest.raises(ValueError, match=r"episode 0, .* at step 50 the truncation"):
        load_demonstrations(path, Task("MountainCar-v0", {"max_episode_steps": 50}))


def test_minari_episode_without_a_seed_raises(collect_dataset):
    path, _ = collect_dataset(CAR.make_env(), push_discrete, [0, None], {"minari_autoseed": False})
    with pytest.raises(ValueError, match=r"episode 1, .* without a seed"):
        load_demonstrations(path, CAR)


def test_minari_dataset_never_imports_its_entry_point(collect_dataset, tmp_path, monkeypatch):
    path, _ = collect_dataset(CAR.make_env(), push_discrete, [0])
    (tmp_path / "named_by_dataset.py").write_text("open(__file__ + '.imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    metadata_file = path / "data" / "metadata.json"
    metadata = json.loads(metadata_file.read_text())
    metadata["env_spec"] = json.dumps(json.loads(metadata["env_spec"]) | {"entry_point": "named_by_dataset:Env"})
    metadata_file.write_text(json.dumps(metadata))
    assert load_demonstrations(path, CAR).trajectories[0].success == 1
    del metadata["action_space"]
    metadata_file.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="has no action_space"):
        load_demonstrations(path, CAR)
    assert not (tmp_path / "named_by_dataset.py.imported").exists()
