import gymnasium as gym
import numpy as np
import pytest
from goal_tasks import Carry, CarryWithSetGoal
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, make_vec, restore_state, save_state
from resim_envs.curriculum import RareGoalRestarts, make_algo


def make_envs(cls=Carry, mode=AutoresetMode.SAME_STEP, strategy=None, **kwargs):
    envs = make_vec(lambda: gym.wrappers.TimeLimit(cls(**kwargs), 20), 4, autoreset_mode=mode)
    return ResimulationVectorEnv(envs, {strategy or RareGoalRestarts(): 0.75})


def run_steps(envs, count, policy=None, seed=0):
    """Return the observations and infos of `count` steps after a reset, by default with random actions."""
    rng, (observations, _), steps = np.random.default_rng(seed), envs.reset(seed=seed), []
    for _ in range(count):
        observations, *_, info = envs.step(policy(observations) if policy else rng.uniform(-1, 1, (4, 2)))
        steps.append((observations, info))
    return steps


def compute_move_fraction(steps):
    goals = np.array([observations["achieved_goal"] for observations, _ in steps])
    is_inside = np.array([~info.get("_resim_episode", np.zeros(4, bool)) for _, info in steps[1:]])
    return np.diff(goals, axis=0).any(2)[is_inside].mean()


def compute_restart_fraction(steps):
    return np.mean([~info["from_task_reset"][1:] for _, info in steps])


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_restarts_multiply_the_steps_that_move_an_object_at_any_scale(scale):
    envs = make_envs(reach=0.15, scale=scale)
    steps = run_steps(envs, 300)[100:]
    control = run_steps(ResimulationVectorEnv(envs.env, "none"), 300)
    assert compute_move_fraction(steps) > 2.5 * compute_move_fraction(control)
    assert compute_restart_fraction(steps) > 0.6
    assert all(info["from_task_reset"][0] for _, info in steps)


def test_restarts_back_off_where_the_achieved_goal_moves_anyway():
    assert compute_restart_fraction(run_steps(make_envs(), 200)[100:]) < 0.15


def test_restarts_back_off_where_episodes_succeed():
    def carry_to_goal(observations):
        offset = observations["observation"][:, 2:]
        is_grasped = np.linalg.norm(offset, axis=1, keepdims=True) < 0.15
        return (4 * np.where(is_grasped, observations["desired_goal"] - observations["achieved_goal"], offset)).clip(
            -1, 1
        )

    assert compute_restart_fraction(run_steps(make_envs(reach=0.15), 100, carry_to_goal)) < 0.05


def test_restarts_continue_while_the_goal_is_out_of_reach_and_lead_toward_it():
    class DistantGoal(Carry):
        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.hand, self.box, self.goal = np.array([[-2.0, -2.0], [-2.0, -2.0], [2.0, 2.0]])
            return self._get_obs(), {}

    steps = run_steps(make_envs(DistantGoal), 400)
    distances = np.array([np.linalg.norm(each["achieved_goal"] - 2, axis=1) for each, _ in steps])
    assert compute_restart_fraction(steps[100:]) > 0.5
    assert distances[:, 1:].min() < distances[:, 0].min() - 1


def test_a_restart_gets_the_goal_of_another_reset_where_goals_can_be_set():
    envs = make_envs(CarryWithSetGoal, reach=0.3)
    steps = run_steps(envs, 100)
    goals = {tuple(goal) for observations, _ in steps for goal in observations["desired_goal"]}
    starts = envs.last_starts["rare-goals"]
    assert {tuple(goal) for goal in starts.goals} <= goals
    assert (restore_state(envs.env, starts.snapshots[:4])[0]["desired_goal"] != starts.goals[:4]).any()
    assert starts.max_steps.tolist() == [10] * 12


def test_the_archive_is_bounded():
    run_steps(make_envs(strategy=(strategy := RareGoalRestarts(max_cells=5, snapshots_per_cell=2))), 60)
    assert len(strategy.visits) == 5
    assert [len(snapshots) for snapshots in strategy._snapshots.values() if len(snapshots) > 2] == []


@pytest.mark.parametrize("mode", [AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP])
def test_a_saved_curriculum_continues_exactly_in_another_instance(mode, tmp_path):
    envs, second_envs = (make_envs(mode=mode, reach=0.3) for _ in range(2))
    run_steps(envs, 73)
    (snapshot := save_state(envs)).save(tmp_path / "state")
    second_envs.reset(seed=5)
    restore_state(second_envs, type(snapshot).load(tmp_path / "state"))
    for actions in np.random.default_rng(1).uniform(-1, 1, (40, 4, 2)):
        np.testing.assert_equal(envs.step(actions)[0], second_envs.step(actions)[0])
    assert envs.strategies["rare-goals"].visits == second_envs.strategies["rare-goals"].visits != {}


def test_the_algo_takes_keyword_arguments_and_validates_them():
    (strategy,) = make_algo("rare-goals", strategy_kwargs='{"lead_steps": 2}')
    assert strategy.lead_steps == 2
    with pytest.raises(ValueError, match="length_fraction must be in"):
        RareGoalRestarts(length_fraction=0)


def test_a_task_without_goals_is_reported():
    envs = ResimulationVectorEnv(make_vec("Pendulum-v1", 3, max_episode_steps=2), "rare-goals")
    envs.reset(seed=0)
    with pytest.raises(ValueError, match="needs observations with achieved_goal"):
        for _ in range(2):
            envs.step(np.zeros((3, 1)))
