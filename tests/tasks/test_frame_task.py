import gymnasium as gym
import numpy as np
import pytest

import resim_envs
from resim_envs.subgoals import make_task
from resim_envs.tasks import Task
from resim_envs.tasks.frame_task import preprocess_frames
from resim_envs.tasks.life_episodes import GameLog, WholeGames

LEFT, RIGHT, FORWARD, PICK_UP, TOGGLE = 0, 1, 2, 3, 5
TO_KEY = [FORWARD, FORWARD, LEFT, FORWARD, PICK_UP]
TO_DOOR = [*[FORWARD] * 3, LEFT, *[FORWARD] * 5, RIGHT, TOGGLE]
TO_GOAL = [*[FORWARD] * 3, RIGHT, *[FORWARD] * 9]


def make_game_log(is_primary):
    games = []

    def add_episodes(returns, lengths, successes, role):
        games.extend([*game, role] for game in zip(returns, lengths, successes, strict=True))

    return GameLog(np.array(is_primary), "info", add_episodes), games


@pytest.mark.filterwarnings("error")
def test_minigrid_keeps_its_layout_and_distinguishes_every_stage_of_a_solution():
    pytest.importorskip("minigrid")
    env = make_task("MiniGrid-DoorKey-16x16-v0", layout_seed=0)
    first, _ = env.reset(seed=5)
    steps = [env.step(action) for action in TO_KEY + TO_DOOR + TO_GOAL]
    assert [step[4]["is_success"] for step in steps] == [False] * (len(steps) - 1) + [True]
    assert all(step[0] in env.observation_space for step in steps)
    assert len({step[0].tobytes() for step in steps}) == len(steps)
    assert (env.reset(seed=6)[0] == first).all()


def test_a_users_minigrid_observation_is_not_replaced():
    pytest.importorskip("minigrid")
    wrappers = ["minigrid.wrappers:RGBImgPartialObsWrapper", "minigrid.wrappers:ImgObsWrapper"]
    env = Task("MiniGrid-Empty-5x5-v0", wrappers=wrappers, preprocess=preprocess_frames).make_env()
    assert env.reset(seed=0)[0].shape == (56, 56, 3)


def test_discrete_observations_become_one_hot_and_actions_start_at_0():
    shifted = gym.wrappers.TransformAction(
        gym.make("FrozenLake-v1", is_slippery=False), lambda action: action - 5, gym.spaces.Discrete(4, start=5)
    )
    env = preprocess_frames(shifted)
    env.reset(seed=0)
    assert env.action_space == gym.spaces.Discrete(4)
    assert env.step(1)[0].tolist() == np.eye(16)[4].tolist()


def test_a_lost_life_ends_the_episode_but_not_the_game_or_its_return():
    pytest.importorskip("ale_py")
    envs = resim_envs.make_vec(lambda: make_task("ALE/MontezumaRevenge-v5"), 1, autoreset_mode="Disabled")
    assert (envs.single_observation_space.shape, envs.single_action_space.n) == ((84, 84), 18)
    envs.reset(seed=0)
    (log, games), lives, step_count = make_game_log([True]), [], 0
    while 0 not in lives:
        _, _, terminated, _, info = envs.step(np.array([4]))  # walks off the platform
        log.record_step(np.array([2.0**31]), terminated, terminated, info)
        step_count += 1
        if terminated[0]:
            lives += info["lives"].tolist()
            envs.reset(options={"reset_mask": terminated})
    assert lives == [5, 4, 3, 2, 1, 0]
    assert [game[:2] for game in games] == [[step_count * 2**31, step_count]]

    env = WholeGames(make_task("ALE/MontezumaRevenge-v5"), stack_size=4)
    env.reset(seed=0)
    steps = [env.step(4) for _ in range(step_count)]
    assert [step[2] for step in steps] == [False] * (step_count - 1) + [True]
    assert sum(step[0]["age"] == 0 for step in steps) == 5


def test_idle_steps_count_from_the_last_reward():
    rewards = iter([0, 0, -1, 0])
    env = WholeGames(gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda _: next(rewards)), stack_size=1)
    env.reset(seed=0)
    assert [env.step(0)[0]["idle_steps"] for _ in range(4)] == [1, 2, 0, 1]


@pytest.mark.parametrize("key", ["is_success", "success"])
def test_restarted_episodes_are_logged_under_their_own_role(key):
    log, games = make_game_log([True, False])
    done = np.array([True, True])
    log.record_step(np.array([1.0, 100.0]), done, done, {key: np.array([False, True])})
    assert games == [[1, 1, 0, "primary"], [100, 1, 1, "restart"]]
