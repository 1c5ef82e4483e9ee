"""What is particular to MuJoCo, Atari and MiniGrid."""

import subprocess
import sys

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.envs.toy_text import FrozenLakeEnv
from state.replay_assertions import (
    assert_replays,
    assert_same,
    is_different,
    make,
    pass_through_file,
    run_actions,
    sample_actions,
)

from resim_envs import SnapshotError, restore_state, save_state


def test_importing_loads_no_simulator_and_changes_no_class_of_gymnasium():
    code = """
import sys, gymnasium as gym
classes = [cls for module in (gym, gym.wrappers, gym.vector) for cls in vars(module).values() if isinstance(cls, type)]
before = [dict(vars(cls)) for cls in classes]
import resim_envs
assert before == [dict(vars(cls)) for cls in classes]
assert not {"mujoco", "ale_py", "minigrid", "torch", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("env_id", ["Ant-v5", "Humanoid-v5"])
def test_rewards_replay_with_contacts_active(env_id):
    env = make(env_id, terminate_when_unhealthy=False)
    env.reset(seed=0)
    while not (env.unwrapped.data.ncon and env.unwrapped.data.cfrc_ext.any()):
        env.step(np.ones(env.action_space.shape) * 0.4)
    snapshot, actions = save_state(env), sample_actions(env, 30)
    expected, second_env = run_actions(env, actions), make(env_id, terminate_when_unhealthy=False)
    restore_state(second_env, snapshot)
    assert_same(run_actions(second_env, actions), expected)


def test_changes_to_the_model_are_state():
    env = make("Hopper-v5")
    env.reset(seed=0)
    model = env.unwrapped.model
    model.body_mass[1] *= 2
    model.opt.gravity[2], model.opt.timestep = -3, 0.001
    snapshot, actions = save_state(env), sample_actions(env, 10)
    expected, second_env = run_actions(env, actions), make("Hopper-v5")
    restore_state(second_env, snapshot)
    assert second_env.unwrapped.model.opt.gravity[2] == -3
    assert_same(run_actions(second_env, actions), expected)


def test_a_random_lake_restores_only_into_the_same_map():
    lakes = [FrozenLakeEnv(desc=rows) for rows in (["SF", "FG"], ["SH", "FG"])]
    lakes[0].reset()
    with pytest.raises(SnapshotError, match="map="):
        restore_state(lakes[1], save_state(lakes[0]))


def test_taxi_returns_its_action_mask():
    env = make("Taxi-v4")
    info = env.reset(seed=3)[1]
    snapshot = save_state(env)
    env.reset(seed=4)
    assert_same(restore_state(env, snapshot)[1]["action_mask"], info["action_mask"])


def test_minigrid_objects_stay_one_object():
    env = make("MiniGrid-Unlock-v0")
    env.reset(seed=0)
    snapshot = save_state(env)
    env.unwrapped.door.is_open = True
    restore_state(env, snapshot)
    door = env.unwrapped.door
    assert not door.is_open
    assert env.unwrapped.grid.get(*door.cur_pos) is door


@pytest.fixture(scope="module", params=["Pong", "MontezumaRevenge"])
def game(request):
    return make(f"ALE/{request.param}-v5", render_mode="rgb_array")


def test_sticky_actions_replay_after_other_actions(game):
    game.reset(seed=0)
    for trial in range(25):
        run_actions(game, sample_actions(game, 3, seed=trial))
        snapshot, image, actions = save_state(game), game.render(), sample_actions(game, 4, seed=100 + trial)
        expected = run_actions(game, actions)
        run_actions(game, sample_actions(game, 2, seed=200 + trial))
        restore_state(game, snapshot)
        assert_same(game.render(), image)
        assert_same(run_actions(game, actions), expected)


def test_a_seed_branches_sticky_actions(game):
    game.reset(seed=0)
    run_actions(game, sample_actions(game, 30))
    snapshot, actions = save_state(game), [2, 3, 4, 5] * 8

    def branch(seed):
        restore_state(game, snapshot, seed=seed)
        return run_actions(game, actions)

    assert_same(branch(1), branch(1))
    assert is_different(branch(1), branch(2))


@pytest.mark.parametrize("name", ["Pong", "Seaquest"])
def test_the_first_save_finds_the_sticky_action_and_changes_nothing(name):
    env, control = (make(f"ALE/{name}-v5", repeat_action_probability=0.8, obs_type="ram") for _ in range(2))
    for each in (env, control):
        each.reset(seed=0)
        run_actions(each, sample_actions(each, 40))
    emulator = env.unwrapped.ale
    for trial in range(6):
        env.unwrapped.ale = emulator  # As if it had never been saved.
        vars(env).pop("_resim_stack", None)
        vars(env).pop("_resim_group", None)
        snapshot, actions = save_state(env), sample_actions(env, 5, seed=trial)
        expected = run_actions(control, actions)
        assert_same(run_actions(env, actions), expected)
        restore_state(env, snapshot)
        assert_same(run_actions(env, actions), expected)


@pytest.mark.parametrize(
    "options", [{"obs_type": "grayscale"}, {"obs_type": "ram"}, {"frameskip": (2, 5)}, {"continuous": True}]
)
def test_atari_options(options):
    env = make("ALE/Breakout-v5", **options)
    env.reset()
    save_state(env)
    assert_replays(env)


@pytest.mark.parametrize("grey", [True, False])
def test_atari_preprocessing(grey):
    pytest.importorskip("cv2")

    def build():
        env = make("ALE/SpaceInvaders-v5", frameskip=1)
        env = gym.wrappers.AtariPreprocessing(env, terminal_on_life_loss=True, grayscale_obs=grey)
        return gym.wrappers.FrameStackObservation(env, 4)

    assert_replays(build(), build())


@pytest.mark.parametrize("name", ["Tetris", "Qbert"])
def test_truncated_frames_replay_from_any_other_state(name):
    env, actions = make(f"ALE/{name}-v5"), [1, 2, 3] * 4
    env.reset(seed=1)
    saved = [(save_state(env), run_actions(env, actions)) for _ in range(2)]
    for snapshot, expected in [saved[0], saved[1], saved[1], saved[0]]:
        restore_state(env, saved[0][0])
        restore_state(env, snapshot)
        assert_same(run_actions(env, actions), expected)


def test_atari_sound_raises():
    env = make("ALE/Pong-v5", sound_obs=True)
    env.reset()
    with pytest.raises(SnapshotError, match="sound_obs"):
        save_state(env)


@pytest.mark.parametrize("name", ["Tetris", "Amidar", "Qbert"])
def test_first_frames_that_repaint_part_of_the_screen(name):
    env, control = (make(f"ALE/{name}-v5", frameskip=1) for _ in range(2))
    actions = sample_actions(env, 40)
    control.reset(seed=0)
    expected = run_actions(control, actions)
    env.reset(seed=0)
    run_actions(env, actions[:1])
    second = save_state(env)
    assert_same(run_actions(env, actions[1:]), expected[1:])
    env.reset(seed=0)
    for step, snapshot in enumerate([save_state(env), second]):
        run_actions(env, actions)
        restore_state(env, snapshot)
        assert_same(run_actions(env, actions[step:4]), expected[step:4])


def test_contacts_and_their_forces_are_restored():
    env = make("Hopper-v5", terminate_when_unhealthy=False)
    model, data, force = env.unwrapped.model, env.unwrapped.data, np.zeros(6)

    def read_contacts():
        forces = [(mujoco.mj_contactForce(model, data, index, force), force.copy())[1] for index in range(data.ncon)]
        return data.contact.geom.tolist(), data.contact.dist.copy(), forces

    env.reset(seed=0)
    saved = [(env.step(action), save_state(env), read_contacts())[1:] for action in sample_actions(env, 120)]
    assert sum(bool(contacts[0]) for _, contacts in saved) > 50
    for snapshot, contacts in saved[::-1]:
        restore_state(env, snapshot)
        assert_same(read_contacts(), contacts)


def test_integer_fields_and_solver_options_are_state(tmp_path):
    env = make("Hopper-v5", terminate_when_unhealthy=False)
    model = env.unwrapped.model
    env.reset(seed=0)
    snapshot, actions = pass_through_file(tmp_path)(save_state(env)), sample_actions(env, 40)
    expected = run_actions(env, actions)
    model.jnt_limited[:], model.geom_condim[:], model.geom_priority[0] = 0, 1, 1
    model.opt.integrator, model.opt.cone, model.opt.tolerance, model.opt.disableactuator = 0, 1, 0.01, 1
    restore_state(env, snapshot)
    assert_same(run_actions(env, actions), expected)


@pytest.mark.skipif(mujoco.mj_version() < 4_002_000, reason="IPC contact needs MuJoCo 4.2")
def test_flex_contact_replays(tmp_path):
    grid = 'type="grid" dim="2" count="3 3 1" radius=".005" mass=".1"'
    cloth = '<contact ipc="true"/><elasticity young="1e4" thickness=".01" elastic2d="stretch"/>'
    xml = f"""<mujoco><option timestep="0.01" integrator="discrete"/><worldbody>
        <flexcomp name="net" {grid} spacing=".1 .1 .1"><pin id="0 2 6 8"/>{cloth}</flexcomp>
        <flexcomp name="sheet" {grid} spacing=".04 .04 .04" pos=".02 .01 .02">{cloth}</flexcomp>
    </worldbody></mujoco>"""

    class Cloth(gym.Env):
        observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (42,), np.float64), gym.spaces.Discrete(1)

        def __init__(self):
            self.model = mujoco.MjModel.from_xml_string(xml)
            self.data = mujoco.MjData(self.model)

        def step(self, action):
            mujoco.mj_step(self.model, self.data, 2)
            return self._get_obs(), 0.0, False, False, {}

        def _get_obs(self):
            return self.data.qpos.copy()

    assert_replays(Cloth(), Cloth(), steps=10, through=pass_through_file(tmp_path))
