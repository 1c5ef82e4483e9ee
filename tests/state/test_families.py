"""Every supported family, bare and under wrappers, alone and as a sub-environment of a vector environment."""

import pickle
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as W
from state.replay_assertions import (
    MODES,
    V,
    assert_replays,
    assert_same,
    get_batch_item,
    make,
    pass_through_file,
    run_actions,
    sample_actions,
)

from resim_envs import ResimulationVectorEnv, restore_state, save_state
from resim_envs.curriculum import Starts, Strategy

pytestmark = pytest.mark.filterwarnings("ignore")

FAMILIES = (
    *("gymnasium.envs.classic_control", "gymnasium.envs.toy_text", "gymnasium.envs.mujoco"),
    *("minigrid.envs", "gymnasium_robotics.envs.adroit_hand"),
)
GAMES = [
    *("MontezumaRevenge", "Pong", "Breakout", "Qbert", "Seaquest"),
    *("SpaceInvaders", "MsPacman", "Pitfall", "Tetris", "Enduro"),
]
ROBOTS = [
    *("FetchReach-v4", "FetchPush-v4", "FetchSlide-v4", "FetchPickAndPlace-v4", "HandReach-v3"),
    *("HandManipulateBlock-v1", "HandManipulateEgg_ContinuousTouchSensors-v1", "HandManipulatePen-v1"),
    *("HandManipulateBlock_BooleanTouchSensors-v1", "PointMaze_UMaze-v3", "PointMaze_Medium_Diverse_GR-v3"),
    *("AntMaze_UMaze-v3", "AntMaze_UMaze-v4", "AntMaze_UMaze-v5"),
]
# These do not build: Pusher-v4 needs mujoco 2, and MiniGrid's wheel lacks the patterns of its WFC levels.
IDS = [
    name
    for name, spec in gym.registry.items()
    if str(spec.entry_point).startswith(FAMILIES) and name != "Pusher-v4" and "WFC" not in name and "Sparse" not in name
]
GRID_IDS = [name for name in IDS if name.startswith(("MiniGrid", "BabyAI"))]
IDS = [name for name in IDS if name not in GRID_IDS] + GRID_IDS[::5]  # Most grids differ only in their layout.
IDS += [*(f"ALE/{game}-v5" for game in GAMES), *ROBOTS, "SparseReacher-v0"]


def add_wrappers(env):
    if isinstance(env.observation_space, gym.spaces.Dict) and "mission" in env.observation_space.spaces:
        env = W.FilterObservation(env, ["image", "direction"])
    env = W.StickyAction(W.TimeLimit(env, 13), 0.3)
    if not isinstance(env.observation_space, gym.spaces.Box):
        env = W.FlattenObservation(env)
    env = W.FrameStackObservation(W.DelayObservation(env, 1), 2)
    if np.prod(env.observation_space.shape) < 10_000:
        env = W.NormalizeObservation(env)
    return W.RecordEpisodeStatistics(W.NormalizeReward(env))


class Fixed(Strategy):
    def __init__(self, snapshot):
        self.snapshot = snapshot

    def choose(self, history, count, rng):
        return Starts(self.snapshot)


def check_time_limit(env):
    env = W.TimeLimit(env, 6)
    env.reset()
    actions = sample_actions(env, 6)
    if any(env.step(action)[2] for action in actions[:2]):
        return
    snapshot = save_state(env)
    for _ in range(2):
        restore_state(env, snapshot)
        for step, action in enumerate(actions[2:], 1):
            _, _, terminated, truncated, _ = env.step(action)
            assert truncated == (step == 4)
            if terminated:
                break


def check_sub_envs(pair, mode):
    """Restoring sub-environment 0 does not affect sub-environment 1, and an assigned state begins the next episode."""
    inner = gym.vector.SyncVectorEnv([lambda env=env: W.TimeLimit(env, 5) for env in pair], autoreset_mode=mode)
    envs = V.RecordEpisodeStatistics(inner)
    observations, actions = envs.reset()[0], sample_actions(envs, 8)
    start = save_state(envs)

    def select_second_env(results):
        steps = [result for result in results if len(result) == 5]
        episodes = [[info["episode"][key][1] for key in "rl"] for *_, a, b, info in steps if a[1] or b[1]]
        return [(get_batch_item(envs.observation_space, step[0], 1), step[1][1]) for step in steps], episodes

    control = run_actions(envs, actions)
    restore_state(envs, start)
    disturbed = run_actions(envs, actions[:2])
    restore_state(envs, start[1], indices=[0], seed=0)
    if mode is not gym.vector.AutoresetMode.DISABLED:  # There Gymnasium's own masked reset clears all statistics.
        assert_same(select_second_env(disturbed + run_actions(envs, actions[2:])), select_second_env(control))

    curriculum = ResimulationVectorEnv(inner, {Fixed(start[0]): 0.5})
    curriculum.reset()
    run_actions(curriculum, actions[:6])  # The strategy chooses when the first primary episode ends.
    results = run_actions(curriculum, actions[:7])
    end = next(index for index, result in enumerate(results) if len(result) == 5 and (result[2][1] or result[3][1]))
    first = results[end if mode is gym.vector.AutoresetMode.SAME_STEP else end + 1][0]
    assert_same(
        get_batch_item(envs.observation_space, first, 1), get_batch_item(envs.observation_space, observations, 0)
    )


@pytest.mark.parametrize("env_id", IDS)
def test_snapshots_are_exact(env_id, tmp_path):
    env, second_env, through = make(env_id), make(env_id), pass_through_file(tmp_path)
    is_grid = env_id.startswith(("MiniGrid", "BabyAI"))
    assert_replays(env, second_env, through=through)
    assert_replays(add_wrappers(env), add_wrappers(second_env), steps=10 if is_grid else 30, through=through)
    check_time_limit(env)
    check_sub_envs([env, second_env], MODES[IDS.index(env_id) % 3])
    if not is_grid or env_id.startswith("MiniGrid"):
        assert_same(env.reset(seed=5)[0], make(env_id).reset(seed=5)[0])


SUBPROCESS_REPLAY_SCRIPT = """
import pickle, sys
from state.replay_assertions import pass_through_file, make, run_actions
from resim_envs import Snapshot, restore_state
results = {}
for env_id, (path, actions) in pickle.load(sys.stdin.buffer).items():
    env = make(env_id)
    results[env_id] = restore_state(env, Snapshot.load(path))[0], run_actions(env, actions)
pickle.dump(results, open(sys.argv[1], "wb"))
"""


@pytest.mark.parametrize("robots", [[], ["FetchPush-v4", "HandManipulateBlock-v1"]], ids=["others", "Fetch"])
def test_snapshots_replay_in_another_process(robots, tmp_path, pytestconfig):
    others = ["CartPole-v1", "Taxi-v4", "Ant-v5", "ALE/Pong-v5", "BabyAI-BossLevel-v0", "AntMaze_UMaze-v5"]
    jobs, expected = {}, {}
    for number, env_id in enumerate(robots or [name for name in others if name in gym.registry]):
        env = make(env_id)
        env.reset(seed=0)
        observation = run_actions(env, sample_actions(env, 20))[-1][0]
        save_state(env).save(tmp_path / str(number))
        jobs[env_id] = tmp_path / str(number), sample_actions(env, 30, seed=1)
        expected[env_id] = observation, run_actions(env, jobs[env_id][1])
    command = [sys.executable, "-c", SUBPROCESS_REPLAY_SCRIPT, tmp_path / "results"]
    subprocess.run(command, input=pickle.dumps(jobs), cwd=pytestconfig.rootpath / "tests", check=True)
    assert_same(pickle.loads((tmp_path / "results").read_bytes()), expected)
