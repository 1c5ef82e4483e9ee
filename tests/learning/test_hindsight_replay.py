import gymnasium as gym
import numpy as np
import pytest
from goal_tasks import Carry

from resim_envs.learning import HindsightReplay, ObservationNormalizer, Relabeling, SparseGoalReward, TransitionReplay
from resim_envs.tasks import Task

NORMALIZER = ObservationNormalizer(Carry().observation_space)
ACHIEVED, DESIRED = NORMALIZER.achieved_goal, NORMALIZER.desired_goal
TRUE_GOALS = {"future_fraction": 0, "random_fraction": 0, "trivial_keep_fraction": 1, "preferred_fraction": 0}
FUTURE_GOALS = TRUE_GOALS | {"future_fraction": 1}
FIRST = np.array([0])


def make_replay(size=400, env=None, time_limit=20, **settings):
    goal_reward = SparseGoalReward(env or Carry())
    return HindsightReplay(NORMALIZER, 2, 1, size, goal_reward, time_limit, Relabeling(**settings))


def make_rows(positions, goal, label):
    """Return an episode whose achieved goal moves along x. Columns 0 and 1 are `label` and the step."""
    rows = np.zeros((len(positions), 8))
    rows[:, 0], rows[:, 1] = label, np.arange(len(positions))
    rows[:, ACHIEVED.start], rows[:, DESIRED.start] = positions, goal
    return rows


def add_episode(replay, positions, goal, label=0, terminated=False, cost=0.0):
    rows = make_rows(positions, goal, label)
    replay.begin_episodes(FIRST, rows[:1])
    for step in range(1, len(rows)):
        is_terminal = np.array([terminated and step == len(rows) - 1])
        replay.add_steps(
            FIRST, rows[[step]], np.full((1, 2), step), np.zeros(1), is_terminal, {"cost": np.array([cost])}
        )


def sample(replay, count=2000):
    return replay.sample(count, np.random.default_rng(0))


def get_by_step(batch, field):
    return [np.unique(field[batch.observations[:, 1] == step]).item() for step in np.unique(batch.observations[:, 1])]


@pytest.mark.parametrize("size", [40, 400])
def test_transitions_and_future_goals_stay_within_an_episode_also_after_the_buffer_wraps(size):
    replay = make_replay(size, **FUTURE_GOALS)
    for label, length in enumerate([5, 2, 9, 1, 7, 6, 8]):
        add_episode(replay, 100 * label + np.arange(length), -1, label)
    batch = sample(replay)
    labels, steps = batch.observations[:, :2].T
    np.testing.assert_array_equal(batch.next_observations[:, :2].T, [labels, steps + 1])
    np.testing.assert_array_equal(batch.actions[:, 0], steps + 1)
    np.testing.assert_array_equal(batch.observations[:, DESIRED], batch.next_observations[:, DESIRED])
    goal_labels, goal_steps = np.divmod(batch.observations[:, DESIRED.start], 100)
    assert (goal_labels == labels).all() and (goal_steps > steps).all()
    np.testing.assert_array_equal(batch.rewards, goal_steps == steps + 1)
    assert set(labels) == ({4, 5, 6} if size == 40 else {0, 1, 2, 4, 5, 6})


def test_goals_come_from_each_source_in_its_fraction():
    replay = make_replay(4000, preferred_fraction=0)
    for label in range(100):
        add_episode(replay, 100 * label + np.arange(10), -1, label)
    batch = sample(replay, 5000)
    goals = batch.observations[:, DESIRED.start]
    assert np.mean(goals == -1) == pytest.approx(0.2, abs=0.02)
    assert np.mean(goals // 100 == batch.observations[:, 0]) == pytest.approx(0.6, abs=0.02)


def test_most_goals_that_an_untouched_object_meets_are_replaced():
    replay = make_replay(**FUTURE_GOALS | {"trivial_keep_fraction": 0.2})
    add_episode(replay, np.zeros(10), 5)
    assert sample(replay).rewards.mean() == pytest.approx(0.2, abs=0.03)


def test_half_of_a_sample_precedes_the_last_movement():
    replay = make_replay(**TRUE_GOALS | {"preferred_fraction": 0.5})
    add_episode(replay, [0, 0, 0, 0, *[1] * 17], 5)
    is_early = sample(replay).observations[:, 1] < 4
    assert is_early.reshape(4, -1).mean(1) == pytest.approx([0.5 + 0.5 * 4 / 20] * 4, abs=0.06)


def test_goal_discounts_count_the_steps_until_a_future_goal():
    replay = make_replay(**FUTURE_GOALS, gamma=0.5)
    add_episode(replay, [0, 1, 2, 3, 4], 9)
    batch = sample(replay)
    delays = batch.observations[:, replay._desired][:, 0] - batch.next_observations[:, replay._achieved][:, 0]
    assert set(delays) == {0, 1, 2, 3}
    np.testing.assert_allclose(batch.goal_discounts, 0.5**delays)


@pytest.mark.parametrize("settings", [{}, {"random_fraction": 1}, {"future_fraction": 1, "trivial_keep_fraction": 0}])
def test_true_random_and_replaced_goals_have_no_discount(settings):
    replay = make_replay(**TRUE_GOALS | settings)
    add_episode(replay, [0, 0, 0, 0], 9)
    assert not sample(replay).goal_discounts.any()


def test_termination_follows_the_relabeled_goal_where_the_true_goal_terminates():
    replay = make_replay(**TRUE_GOALS | {"random_fraction": 1})
    add_episode(replay, [0, 1, 2, 3], 3, terminated=True)
    batch = sample(replay)
    assert 0.2 < batch.terminated.mean() < 0.5
    np.testing.assert_allclose(batch.rewards * (1 - 0.95), batch.terminated, rtol=1e-6)


@pytest.mark.parametrize(("time_limit", "expected"), [(20, [False, False, True]), (3, [False] * 3)])
def test_a_failure_terminates_for_every_goal_but_the_time_limit_for_none(time_limit, expected):
    replay = make_replay(time_limit=time_limit, **FUTURE_GOALS)
    add_episode(replay, [0, 1, 2, 3], 9, terminated=True)
    batch = sample(replay)
    assert get_by_step(batch, batch.terminated) == expected


@pytest.mark.parametrize(("levels", "scale"), [((-1, 0), 1), ((0, 1), 1e-3), ((-0.1, 250), 1e4)])
def test_any_two_rewards_become_a_hit_and_the_remainder_is_stored_separately(levels, scale):
    replay = make_replay(env=Carry(scale, levels), **TRUE_GOALS)
    add_episode(replay, scale * np.array([0, 0.7, 0.9, 2]), scale, cost=3.0)
    batch = sample(replay)
    assert get_by_step(batch, batch.rewards) == [0, 1, 0]
    np.testing.assert_allclose(batch.extra_rewards, -3 / (levels[1] - levels[0]), rtol=1e-6)


def test_a_goal_that_info_vetoes_is_no_hit():
    class Vetoed(Carry):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.2) * (info["cost"] == 0)

    replay = make_replay(env=Vetoed(), **FUTURE_GOALS)
    for label in (0, 1):
        add_episode(replay, [0, 1], 5, label, cost=label)
    batch = sample(replay)
    np.testing.assert_array_equal(batch.rewards, 1 - batch.observations[:, 0])


@pytest.mark.parametrize(
    ("make_env", "expected"),
    [
        (Task("SparseReacher-exp2").make_env, True),
        (Task("PointMaze_UMaze-v3").make_env, True),
        (Task("PointMaze_UMazeDense-v3").make_env, False),
        (lambda: Carry(dense=True), False),
        (lambda: Carry(levels=(0, 0)), False),
        (lambda: gym.make("Pendulum-v1"), False),
    ],
)
def test_sparse_rewards_are_told_from_others(make_env, expected):
    with make_env() as env:
        assert SparseGoalReward(env).is_sparse is expected


def test_a_compute_reward_without_batches_is_reported():
    class Unbatched(Carry):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return float(np.linalg.norm(achieved_goal - desired_goal) < 0.2)

    with pytest.raises(ValueError, match="must take batches"):
        SparseGoalReward(Unbatched())


def test_trajectories_are_preferred_and_outlast_other_transitions():
    replay = TransitionReplay(NORMALIZER, 2, 1, 40)
    replay.add_trajectory(make_rows(np.arange(4), 0, -1), np.zeros((3, 2)), np.array([1.0, 2.0, 3.0]), True)
    for label in range(10):
        add_episode(replay, np.arange(10), 0, label)
    batch = sample(replay)
    is_trajectory = batch.observations[:, 0] == -1
    assert is_trajectory.mean() == pytest.approx(0.5 + 0.5 * 3 / 21, abs=0.03)
    np.testing.assert_array_equal(batch.rewards, is_trajectory * (batch.observations[:, 1] + 1))
    np.testing.assert_array_equal(batch.terminated, batch.rewards == 3)


def test_a_reward_that_is_not_finite_is_reported_as_the_tasks():
    with pytest.raises(FloatingPointError, match="the task returned nan in its reward"):
        make_replay().add_trajectory(make_rows([0, 1], 0, 0), np.zeros((1, 2)), np.array([np.nan]), False)


def test_idle_steps_count_from_the_last_movement_of_the_running_episode():
    replay, idle_counts = make_replay(), []
    for positions in ([0, 0, 0], [0, 1, 1, 1, 1], [1, 1], [1, 1, 2]):
        add_episode(replay, positions, 5)
        idle_counts += replay.count_idle_steps(FIRST).tolist()
    assert idle_counts == [2, 3, 1, 0]


def test_input_statistics_come_from_the_states_in_which_the_achieved_goal_moves():
    replay = make_replay()
    add_episode(replay, [0, 1, *[2] * 18], 5)
    rows, has_true_goal = replay.sample_observations(500, np.random.default_rng(0))
    assert set(rows[:, 1]) == {1, 2}
    assert set(rows[has_true_goal, DESIRED.start]) == {5} and set(rows[:, DESIRED.start]) == {1, 2, 5}
