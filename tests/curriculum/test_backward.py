"""`BackwardCurriculum` in a step loop, without `update`."""

from itertools import groupby

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, Snapshot, make_vec, record_trajectory, restore_state, save_state
from resim_envs.curriculum import BackwardCurriculum

LEFT, DOWN, RIGHT = range(3)
PATH_ACTIONS = {0: DOWN, 4: DOWN, 8: RIGHT, 9: DOWN, 13: RIGHT, 14: RIGHT}
TASK = {"id": "FrozenLake-v1", "is_slippery": False}


def make_envs(mode=AutoresetMode.SAME_STEP, **options):
    trajectory = record_trajectory(gym.make(**TASK), PATH_ACTIONS.get, success_criterion="terminal_reward")
    strategy = BackwardCurriculum(trajectory, frontier_step=0.1, required_successes=2, **options)
    inner = make_vec(lambda: gym.make(**TASK), 3, autoreset_mode=mode)
    return ResimulationVectorEnv(inner, {strategy: 2 / 3}, success_criterion="terminal_reward"), strategy


def run_policy(envs, strategy, observations, step_count, known_cells=PATH_ACTIONS):
    """Follow the path in `known_cells` and move left elsewhere. Return each step's frontier and observations."""
    frontiers, all_observations = [], []
    for _ in range(step_count):
        actions = [PATH_ACTIONS[cell] if cell in known_cells else LEFT for cell in observations]
        observations = envs.step(np.array(actions))[0]
        frontiers.append(strategy.frontiers[0])
        all_observations.append(observations)
    return frontiers, all_observations


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_the_frontier_moves_to_the_first_step_and_then_episodes_begin_with_the_task_reset(mode):
    envs, strategy = make_envs(mode)
    observations = envs.reset(seed=0)[0]
    assert observations.tolist() == [0, 14, 14]
    frontiers, _ = run_policy(envs, strategy, observations, 100)
    assert frontiers == sorted(frontiers, reverse=True)
    assert (frontiers[-1], strategy.is_complete.tolist()) == (0, [True])
    assert envs.reset()[1]["from_task_reset"].all()


def test_the_frontier_hovers_at_the_first_state_from_which_the_policy_fails():
    envs, strategy = make_envs()
    frontiers, _ = run_policy(envs, strategy, envs.reset(seed=0)[0], 200, known_cells=(13, 14))
    assert (min(frontiers), strategy.is_complete.tolist()) == (list(PATH_ACTIONS).index(9), [False])
    assert set(frontiers[50:]) == {list(PATH_ACTIONS).index(cell) for cell in (9, 13)}


def test_the_frontier_returns_to_the_end_when_the_policy_forgets_the_path():
    envs, strategy = make_envs()
    frontiers, observations = run_policy(envs, strategy, envs.reset(seed=0)[0], 12)
    later_frontiers, _ = run_policy(envs, strategy, observations[-1], 800, known_cells=())
    assert frontiers[-1] <= 2 and later_frontiers[-1] == len(PATH_ACTIONS) - 1


@pytest.mark.parametrize(("rehearsal_distance", "expected_cells"), [(200, {0}), (2, {0, 4, 8, 9, 13, 14})])
def test_states_far_after_the_frontier_are_rehearsed(rehearsal_distance, expected_cells):
    envs, strategy = make_envs(rehearsal_distance=rehearsal_distance)
    observations = envs.reset(seed=0)[0]
    while strategy.frontiers[0]:
        observations = run_policy(envs, strategy, observations, 1)[1][0]
    assert {int(cell) for _ in range(50) for cell in envs.reset()[0][1:]} == expected_cells


def test_a_resumed_curriculum_continues_exactly(tmp_path):
    (envs, strategy), (resumed_envs, resumed_strategy) = make_envs(), make_envs()
    run_policy(envs, strategy, envs.reset(seed=0)[0], 7)
    save_state(envs).save(tmp_path / "envs")
    observations = restore_state(resumed_envs, Snapshot.load(tmp_path / "envs"))[0]
    np.testing.assert_equal(
        run_policy(resumed_envs, resumed_strategy, observations, 40), run_policy(envs, strategy, observations, 40)
    )


class Corridor(gym.Env):
    """Action 1 advances, and action 0 returns to the start. Two positions pay, once each."""

    observation_space, action_space = gym.spaces.Discrete(1000), gym.spaces.Discrete(2)
    REWARDS = {100: 1.0, 250: 3.0}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.farthest_position = 0, 0
        return 0, {}

    def step(self, action):
        self.position = self.position + 1 if action else 0
        reward = self.REWARDS.get(self.position, 0.0) * (self.position > self.farthest_position)
        self.farthest_position = max(self.farthest_position, self.position)
        return self.position, reward, False, False, {}


def make_corridor_envs(**options):
    def make_env():
        return gym.wrappers.TimeLimit(Corridor(), 400)

    strategy = BackwardCurriculum(record_trajectory(make_env(), [1] * 250), required_successes=1, **options)
    return ResimulationVectorEnv(make_vec(make_env, 2, autoreset_mode="Disabled"), {strategy: 0.5}), strategy


def run_attempts(envs, strategy, attempt_count, failing_position=None):
    """Return the start, the frontier and the length of restarts that are truncated at a reward or a failure."""
    attempts = []
    for _ in range(attempt_count):
        observations, is_done, length = envs.reset(seed=None if attempts else 0)[0], False, 0
        start, frontier = observations[1], strategy.frontiers[0]
        while not is_done:
            actions = (observations != failing_position).astype(int)
            observations, rewards, _, truncated, _ = envs.step(actions)
            envs.truncate_restarts((rewards > 0) | (actions == 0))
            assert not truncated[0]  # a primary episode has no max_steps
            is_done, length = truncated[1], length + 1
        attempts.append((start, frontier, length))
    return attempts


def test_rewards_that_are_far_apart_are_learned_one_after_another():
    envs, strategy = make_corridor_envs(rehearsal_distance=1000)
    attempts = run_attempts(envs, strategy, 30)
    frontiers = [frontier for frontier, _ in groupby(frontier for _, frontier, _ in attempts)]
    assert frontiers == [*range(90, -1, -10), *range(235, 99, -15), 0]
    assert strategy.has_stages and strategy.is_complete.all()
    assert all(start + length == (101 if start < 100 else 251) for start, _, length in attempts)


def test_a_restart_that_is_truncated_before_its_reward_has_failed():
    envs, strategy = make_corridor_envs()
    assert min(frontier for _, frontier, _ in run_attempts(envs, strategy, 40, failing_position=59)) == 50
