"""Simulators that have no state calls of their own, or no adapter for their state."""

import gymnasium as gym
import numpy as np
import pytest
from state.replay_assertions import assert_replays, assert_same, make, pass_through_file, run_actions, sample_actions

from resim_envs import ResimulationVectorEnv, make_vec
from resim_envs.state import members_of

pytestmark = pytest.mark.filterwarnings("ignore")
TASKS = {
    "Box2D": ["LunarLander-v3", "BipedalWalker-v3"],
    "shimmy": ["dm_control/cartpole-swingup-v0", "dm_control/walker-walk-v0"],
    "minatar.gym": ["MinAtar/Breakout-v1", "MinAtar/Seaquest-v1"],
    "highway_env": ["merge-v1", "parking-v0"],
    "metaworld": ["reach-v3", "push-v3"],
    "panda_gym": ["PandaReach-v3", "PandaPush-v3"],
    "gymnasium_robotics": ["FrankaKitchen-v1"],
}
PACKAGES = {name: package for package, names in TASKS.items() for name in names}


class DropRandomAction(gym.Wrapper):
    """highway-env's reset reports an action that it samples from an unseeded space."""

    def reset(self, **arguments):
        return self.env.reset(**arguments)[0], {}


def make_task(name, max_episode_steps=25):
    package = pytest.importorskip(PACKAGES[name])
    if name.startswith("MinAtar") and name not in gym.registry:
        package.register_envs()
    if package.__name__ == "metaworld":
        return gym.make("Meta-World/MT1", env_name=name, seed=0, max_episode_steps=max_episode_steps)
    if package.__name__ == "highway_env":
        return DropRandomAction(make(name, max_episode_steps=9, config={"simulation_frequency": 5}))
    return make(name, max_episode_steps=max_episode_steps)


@pytest.fixture(autouse=True)
def disable_rendering(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "disable")


@pytest.mark.parametrize("name", PACKAGES)
def test_60_steps_replay_from_a_file_in_the_same_and_in_a_new_instance(name, tmp_path):
    envs, second_envs = (make_vec(lambda: make_task(name), 1) for _ in range(2))
    assert_replays(envs, second_envs, steps=60, through=pass_through_file(tmp_path))


@pytest.mark.parametrize(
    "name", ["dm_control/cartpole-swingup-v0", "MinAtar/Breakout-v1", "reach-v3", "FrankaKitchen-v1"]
)
def test_the_observation_is_known_without_a_restorable(name):
    assert_replays(make_task(name), make_task(name), steps=3)


@pytest.mark.parametrize("name", ["LunarLander-v3", "dm_control/cartpole-swingup-v0", "reach-v3"])
def test_a_curriculum_restarts_in_visited_states(name):
    envs = ResimulationVectorEnv(make_vec(lambda: gym.wrappers.FlattenObservation(make_task(name, 6)), 3), "s")
    visited = [envs.reset(seed=0)[0][0]]
    for epoch in range(3):
        visited += [result[0][0] for result in run_actions(envs, sample_actions(envs, 9, epoch))]
        envs.update(np.random.default_rng(epoch).normal(size=(9, 3)))
    assert all(any(np.array_equal(start, state) for state in visited) for start in envs.reset()[0][1:])


@pytest.mark.parametrize(
    ("name", "attribute"), [("dm_control/cartpole-swingup-v0", "_step_count"), ("reach-v3", "curr_path_length")]
)
def test_a_restart_can_reset_the_simulators_own_step_counter(name, attribute):
    envs, index = make_vec(lambda: make_task(name), 1), np.arange(1)
    envs.reset(seed=0)
    observations, sub_envs = run_actions(envs, sample_actions(envs, 3))[-1][0], members_of(envs)
    restored = sub_envs.restore(index, sub_envs.save(index), None, None, reset_elapsed_steps=True)[0]
    assert_same(restored, observations)
    assert getattr(envs.envs[0].unwrapped, attribute) == 0
