"""Curricula on tasks as users write them: any goal dtype and shape, sparse infos, options and changed parameters."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, SnapshotError, make_vec
from resim_envs.curriculum import Starts, Strategy

MODES = pytest.mark.parametrize("mode", list(AutoresetMode))


class CountingGoalEnv(gym.Env):
    """Every component of the achieved goal counts the steps from `offset`. An episode has three steps."""

    action_space = gym.spaces.Discrete(1)
    observation_space = gym.spaces.Discrete(4)

    def __init__(self, dtype, shape, offset):
        self.dtype, self.shape, self.offset = dtype, shape, offset
        self.step_count, self.desired_goal = 0, np.full(shape, offset + 5, dtype)

    @property
    def achieved_goal(self):
        return np.full(self.shape, self.offset + self.step_count, self.dtype)

    def set_goal(self, goal):
        self.desired_goal = goal

    def _get_obs(self):
        return self.step_count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count, self.desired_goal = 0, np.full(self.shape, self.offset + 5, self.dtype)
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return self.step_count, 0.0, self.step_count == 3, False, {}


class RingEnv(gym.Env):
    """Cycles through four states. Its info has the state's action mask, and `is_success` only on success."""

    observation_space = action_space = gym.spaces.Discrete(4)

    def __init__(self):
        self.position, self.difficulty = 0, 1.0

    def set_difficulty(self, difficulty):
        self.difficulty = difficulty

    def _get_obs(self):
        return self.position

    def _get_info(self):
        return {"action_mask": np.eye(4, dtype=np.int8)[self.position]}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = int(self.np_random.integers(4)) if options is None else options["position"]
        return self.position, self._get_info()

    def step(self, action):
        self.position = (self.position + 1) % 4
        return self.position, self.difficulty, False, False, self._get_info() | ({"is_success": True} if action else {})


def make_rings(algo, mode, num_envs=3, **options):
    inner = make_vec(lambda: gym.wrappers.TimeLimit(RingEnv(), 5), num_envs, autoreset_mode=mode, **options)
    envs = ResimulationVectorEnv(inner, algo)
    envs.reset(seed=0)
    return envs


def run_ring_steps(envs, step_count, actions=(0, 0, 0)):
    """Yield each step's observations, rewards and info, then those of the masked reset that DISABLED requires."""
    for _ in range(step_count):
        observations, rewards, terminated, truncated, info = envs.step(np.array(actions))
        yield observations, rewards, info
        if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and (terminated | truncated).any():
            observations, info = envs.reset(options={"reset_mask": terminated | truncated})
            yield observations, None, info | {"_resetting": terminated | truncated}


@pytest.mark.parametrize(
    ("dtype", "shape", "offset"),
    [
        (np.uint8, (2,), 250),
        (np.int64, (2,), 2**60),
        (np.float16, (2, 3), 0),
        (np.uint16, (2, 2), 0),
        (np.int8, (), -9),
    ],
)
def test_g_passes_goals_of_any_dtype_and_shape_exactly(dtype, shape, offset):
    inner = make_vec(lambda: CountingGoalEnv(dtype, shape, offset), 2, autoreset_mode="SameStep")
    envs = ResimulationVectorEnv(inner, {"g": 0.5}, self_refresh=False)
    envs.reset(seed=0)
    for _ in range(2):
        for _ in range(3):
            envs.step([0, 0])
        envs.update()
        envs.reset()
    history = envs.last_history
    achieved, desired = history.all_episodes.achieved_goal, history.all_episodes.desired_goal
    expected = np.array([np.full(shape, offset + 5, dtype), np.full(shape, offset + 3, dtype)])
    np.testing.assert_array_equal(desired, expected, strict=True)
    if offset < 2**53:
        np.testing.assert_allclose(history.goal_distance(achieved, desired), [2 * np.prod(shape) ** 0.5, 0])


@pytest.mark.parametrize("goal", [-1, 256, 0.5])
def test_a_goal_that_the_tasks_dtype_cannot_represent_raises(goal):
    class FixedGoal(Strategy):
        def choose(self, history, count, rng):
            return Starts(goals=[[goal]])

    envs = ResimulationVectorEnv(make_vec(lambda: CountingGoalEnv(np.uint8, (1,), 0), 2), {FixedGoal(): 0.5})
    envs.reset(seed=0)
    envs.step([0, 0])
    with pytest.raises(ValueError, match=f"dtype uint8, got the value {goal}"):
        envs.update()


@MODES
def test_an_episode_without_the_success_key_fails_once_the_task_has_reported_it(mode):
    envs = make_rings("none", mode)
    step_count = 6 if mode is AutoresetMode.NEXT_STEP else 5
    successes = [
        info["resim_episode"]["success"]
        for actions in ([0, 0, 0], [0, 1, 0], [0, 0, 0])
        for _, _, info in run_ring_steps(envs, step_count, actions)
        if "resim_episode" in info
    ]
    np.testing.assert_array_equal(successes, [[np.nan] * 3, [0, 1, 0], [0, 0, 0]])


@MODES
@pytest.mark.parametrize("vectorization_mode", ["sync", "async"])
def test_the_info_of_a_restart_belongs_to_its_observation(mode, vectorization_mode):
    envs = make_rings("uniform", mode, vectorization_mode=vectorization_mode)
    for observations, _, info in run_ring_steps(envs, 40):
        mask = info.get("_resetting", np.ones(3, bool))
        np.testing.assert_array_equal(info["_action_mask"], mask)
        np.testing.assert_array_equal(info["action_mask"].argmax(1)[mask], observations[mask])
    assert not info["from_task_reset"][1:].any()
    envs.close()


def test_a_masked_reset_passes_other_options_or_none():
    envs, mask = make_rings("none", AutoresetMode.DISABLED), np.array([True, False, True])
    envs.reset(options={"position": 2})
    assert envs.reset(options={"reset_mask": mask, "position": 3})[0].tolist() == [3, 2, 3]
    assert envs.reset(options={"reset_mask": mask})[0][1] == 2  # RingEnv raises KeyError for an empty dict


@pytest.mark.parametrize("method", ["set_attr", "call"])
def test_a_restart_does_not_revert_a_parameter_that_the_trainer_set(method):
    envs = make_rings("uniform", AutoresetMode.SAME_STEP)
    list(run_ring_steps(envs, 13))
    getattr(envs.unwrapped, method)("difficulty" if method == "set_attr" else "set_difficulty", 2.0)
    assert {reward for _, rewards, _ in run_ring_steps(envs, 20) for reward in rewards} == {2.0}


class GlobalCounterEnv(RingEnv):
    """Stores its state in a module global, which no snapshot reaches and no reset restores."""

    def step(self, action):
        global global_step_count
        global_step_count += 1
        return self.position, float(global_step_count), False, False, {}


global_step_count = 0


def test_only_a_curriculum_with_a_strategy_verifies_snapshots():
    envs = ResimulationVectorEnv(make_vec(GlobalCounterEnv, 3), "none")
    first_count = global_step_count
    envs.reset(seed=0)
    envs.step([0, 0, 0])
    envs.update()
    assert global_step_count == first_count + 3
    assert envs.last_history.all_episodes.first is None
    with pytest.raises(SnapshotError, match="GlobalCounterEnv"):
        ResimulationVectorEnv(make_vec(GlobalCounterEnv, 3), "s")


def test_a_curriculum_without_strategies_accepts_any_vector_environment():
    envs = ResimulationVectorEnv(gym.make_vec("CartPole-v1", 2, "vector_entry_point", max_episode_steps=3), "none")
    envs.reset(seed=0)
    info = [envs.step(np.zeros(2, int)) for _ in range(3)][-1][4]
    assert info["resim_episode"]["length"].tolist() == [3, 3]
