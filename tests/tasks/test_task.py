import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from resim_envs.tasks import Task, compute_success_rate, get_image_layout, list_leaves, read_success

USER_MODULE = """
import gymnasium as gym, numpy as np

class Counter(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1000, (1,)), gym.spaces.Discrete(2)
    def __init__(self, stride=1):
        self.stride = stride
    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}
    def step(self, action):
        self.count += self.stride
        return np.float32([self.count]), 1.0, False, False, {}

def double_rewards(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)

gym.register("MountainCarOfMine-v0", Counter, max_episode_steps=450)
"""


@pytest.fixture
def user_module(tmp_path, monkeypatch):
    (tmp_path / "my_counter.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_counter", None)
    gym.registry.pop("MountainCarOfMine-v0", None)


@pytest.mark.parametrize("env_id", ["my_counter:MountainCarOfMine-v0", "my_counter:Counter", "my_counter.py:Counter"])
def test_ids_factories_and_wrappers_come_from_the_working_directory(user_module, env_id):
    task = Task(env_id, '{"stride": 3, "max_episode_steps": 7}', ["my_counter:double_rewards"], action_repeat=4)
    envs = task.make_vector_env(2)
    envs.reset(seed=0)
    first, second = (envs.step(np.zeros(2, int)) for _ in range(2))
    assert (first[0].tolist(), first[1].tolist()) == ([[12], [12]], [8, 8])
    assert (second[0].tolist(), second[1].tolist(), second[3].all()) == ([[21], [21]], [6, 6], True)
    assert task.max_episode_steps == 2


def test_facts_follow_the_class_and_not_the_name(user_module):
    assert Task("my_counter:MountainCarOfMine-v0").success_criterion == "info"
    assert Task("gymnasium.envs.classic_control:MountainCarEnv").success_criterion == "terminated"
    assert Task("my_counter:MountainCarOfMine-v0").choose_action_repeat() == 3


@pytest.mark.parametrize(
    ("env_id", "module", "leaf_type", "shape", "time_limit", "repeat"),
    [
        ("MiniGrid-DoorKey-8x8-v0", "minigrid", "symbols", (7, 7, 3), 640, 1),
        ("ALE/Pong-v5", "ale_py", "image", (4, 84, 84), None, 1),
        ("MinAtar/Breakout-v1", "minatar", "image", (10, 10, 4), None, 1),
        ("dm_control/cartpole-swingup_sparse-v0", "dm_control", "vector", (3,), 1000, 5),
    ],
)
def test_ids_of_extras_need_no_prefix(env_id, module, leaf_type, shape, time_limit, repeat):
    pytest.importorskip(module)
    task = Task(env_id)
    leaf = list_leaves(task.observation_space)[0]
    assert (leaf.type, leaf.space.shape) == (leaf_type, shape)
    assert (task.max_episode_steps, task.choose_action_repeat()) == (time_limit, repeat)


def test_minigrids_own_wrappers_decide_between_symbols_and_pixels():
    pytest.importorskip("minigrid")
    for wrapper, expected in [("ImgObs", "symbols"), ("FullyObs", "symbols"), ("RGBImgPartialObs", "image")]:
        task = Task("MiniGrid-Empty-8x8-v0", wrappers=[f"minigrid.wrappers:{wrapper}Wrapper"])
        assert max(list_leaves(task.observation_space), key=lambda leaf: leaf.size).type == expected
        assert task.make_env().reset(seed=0)[0] in task.observation_space


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    with pytest.raises(ImportError, match=r"resim-envs\[robotics\]"):
        Task("PointMaze_Unregistered-v3").make_env()


def test_too_many_environments_raise_before_they_are_made(monkeypatch):
    made = []

    def make_large_env():
        made.append(env := gym.make("CartPole-v1"))
        env.payload = np.ones(5_000_000)
        return env

    monkeypatch.setattr("resim_envs.tasks.memory.get_memory_limit", lambda: 8e9)
    with pytest.raises(MemoryError, match="--num-envs"):
        Task(make_large_env).make_vector_env(1000)
    assert len(made) < 10


@pytest.mark.parametrize(
    ("shape", "high", "dtype", "expected"),
    [
        ((84, 84), 255, np.uint8, (1, 84, 84, 1)),
        ((4, 84, 84), 255, np.uint8, (4, 84, 84, 1)),
        ((48, 64, 3), 1, np.float32, (1, 48, 64, 3)),
        ((10, 10, 12), 1, np.bool_, (1, 10, 10, 12)),
        ((12, 10, 10), 1, np.bool_, (12, 10, 10, 1)),
        ((4, 32, 32, 3), 255, np.uint8, (4, 32, 32, 3)),
        ((4, 3, 32, 32), 255, np.uint8, (12, 32, 32, 1)),
        ((5, 3), 1, np.float32, None),
        ((20, 20), 7, np.float32, None),
    ],
)
def test_images_are_recognized_in_any_layout(shape, high, dtype, expected):
    layout = get_image_layout(spaces.Box(0, high, shape, dtype))
    assert (layout and layout.shape) == expected


def test_unsupported_spaces_are_named_and_text_is_ignored():
    assert [leaf.path for leaf in list_leaves(spaces.Dict(a=spaces.Text(5), b=spaces.Discrete(2)))] == [("b",)]
    with pytest.raises(ValueError, match="Sequence"):
        list_leaves(spaces.Sequence(spaces.Discrete(2)))


def test_success_is_read_where_the_mask_allows():
    terminated, rewards = np.array([True, True, False]), np.array([1.0, 0, 1])
    info = {"is_success": np.array([True, False, False]), "_is_success": np.array([True, False, True])}
    np.testing.assert_array_equal(read_success("info", rewards, terminated, info), [1, np.nan, 0])
    assert read_success("terminated", rewards, terminated, info).tolist() == [1, 1, 0]
    assert read_success("terminal_reward", rewards, terminated, info).tolist() == [1, 0, 0]
    assert read_success("info", 0.0, True, {"success": 1.0}) == 1
    assert compute_success_rate([1, np.nan, np.nan, 0]) == 0.25
    assert np.isnan(compute_success_rate([np.nan]))
