from collections import Counter

import numpy as np
import pytest

from resim_envs.curriculum import AchievedGoals, Starts, Strategy, SwingEvents, TimeCut, UniformStates, make_algo

POSITION, GOAL, ELAPSED_STEPS = range(3)


@pytest.mark.parametrize(
    ("algo", "counts"),
    [
        ("none", {}),
        ("g", {"g": 12}),
        ("sg+", {"g": 6, "s+": 6}),
        ("sg-", {"g": 6, "s-": 6}),
        ("sg", {"g": 6, "s+": 3, "s-": 3}),
        ("s+", {"s+": 12}),
        ("s-", {"s-": 12}),
        ("s", {"s+": 6, "s-": 6}),
        ("uniform", {"g": 6, "uniform": 6}),
    ],
)
@pytest.mark.parametrize("scale", [1, 2])
def test_the_shares_match_the_thesis(make_walks, algo, counts, scale):
    envs = make_walks(18 * scale, algo)
    expected = {role: count * scale for role, count in ({"primary": 18 - sum(counts.values())} | counts).items()}
    assert Counter(envs.reset(seed=0)[1]["role"]) == expected
    assert envs.primary.sum() == expected["primary"]


def test_g_pairs_primary_first_states_with_their_last_achieved_goals_evenly(make_walks, run_steps):
    envs = make_walks(10, {AchievedGoals(): 0.7})
    first = envs.reset(seed=0)[0][:3, POSITION]
    last = first + 4 * np.array([1, 2, 3])
    run_steps(envs, 4)
    starts = envs.reset()[0][3:]
    sources = [first.tolist().index(position) for position in starts[:, POSITION]]
    assert sorted(Counter(sources).values()) == [2, 2, 3]
    np.testing.assert_allclose(starts[:, GOAL], last[sources])
    assert not starts[:, ELAPSED_STEPS].any()


def test_g_takes_different_episodes_of_one_sub_env_and_reads_no_other_role(make_walks, run_steps):
    envs = make_walks(3, "g", self_refresh=False)
    observations = envs.reset(seed=0)[0]
    for _ in range(3):
        visited = run_steps(envs, 8, observations)
        envs.update()
        observations = envs.reset()[0]
        assert set(observations[1:, POSITION]) == {visited[0, 0, POSITION], visited[4, 0, POSITION]}


def test_s_restarts_the_greatest_swings_of_primary_and_g_episodes_and_never_reads_its_own_episodes(
    make_walks, run_steps
):
    envs = make_walks(8, {AchievedGoals(): 1 / 4, SwingEvents(1): 1 / 4, SwingEvents(-1): 1 / 4})
    visited = run_steps(envs, 4, envs.reset(seed=0)[0])
    advantages = [
        [+1.5, -0.1, +1.0, +1.0],  # primary: +2 from step 2; its other +1.5 would be second, but has one start only
        [-1.0, -1.0, -1.0, +0.5],  # primary: -3 from step 0
        [-0.5, +0.7, +0.7, -0.2],  # G: +1.4 from step 1
        [+0.3, +0.3, +0.3, -1.2],  # G: -1.2 from step 3
        *[[9, 9, -9, -9]] * 4,  # S
    ]
    envs.update(np.transpose(advantages))
    np.testing.assert_array_equal(envs.reset()[0][4:], visited[[2, 1, 0, 3], [0, 2, 1, 3]])


def test_s_clips_outliers_so_that_a_long_swing_beats_one_spike(make_walks, run_steps):
    envs = make_walks(3, {SwingEvents(1): 1 / 3}, length=60)
    visited = run_steps(envs, 60, envs.reset(seed=0)[0])
    advantages = np.zeros((60, 3))
    advantages[5, 0], advantages[20:25, 1] = 100, 10
    envs.update(advantages)
    np.testing.assert_array_equal(envs.reset()[0][2], visited[20, 1])


@pytest.mark.parametrize("first_step", [1, 4, 6])
def test_s_finds_swings_in_episodes_longer_than_an_epoch(make_walks, run_steps, first_step):
    envs = make_walks(2, {SwingEvents(1): 1 / 2}, length=9, history_limit=3)
    advantages = np.full((9, 2), -1.0)
    advantages[first_step : first_step + 3] = 1
    visited = [envs.reset(seed=0)[0]]
    for epoch in np.split(advantages, 3):
        visited.extend(run_steps(envs, 3))
        assert not envs.last_starts
        envs.update(epoch)
    np.testing.assert_array_equal(envs.reset()[0][1], visited[first_step][0])


def test_swing_length_truncates_after_the_event(make_walks, run_steps):
    envs = make_walks(3, make_algo("s+", swing_length=True), length=6)
    envs.reset(seed=0)
    run_steps(envs, 6)
    envs.update(np.tile([[-1.0], [1], [1], [-1], [-1], [-1]], 3))
    envs.reset()
    steps = [envs.step(np.ones((3, 1))) for _ in range(4)]
    assert [step[3][1] for step in steps] == [False, True, False, True]
    assert steps[1][4]["final_obs"][1][ELAPSED_STEPS] == 3


def test_uniform_samples_every_step_equally_often_without_advantages(make_walks, run_steps):
    envs = make_walks(2, {UniformStates(): 1 / 2})
    envs.reset(seed=0)
    elapsed_steps = []
    for _ in range(300):
        run_steps(envs, 4)
        elapsed_steps.append(envs.reset()[0][1, ELAPSED_STEPS])
    assert np.abs(np.bincount(np.array(elapsed_steps, int)) - 75).max() < 25


def test_the_time_cut_allows_the_steps_of_the_latest_success(make_walks):
    envs = make_walks(2, {TimeCut(): 1 / 2})
    first = envs.reset(seed=0)[0][0]
    for action in [1] * 4 + [-1] * 4:  # a success, then a failure
        envs.step(np.full((2, 1), action))
    assert envs.last_starts["cut"].max_steps.tolist() == [4]
    np.testing.assert_array_equal(envs.reset()[0][1], first)


class NumberedGoals(Strategy):
    """Gives its starts the goals 0, 1, 2 ... and records their outcomes."""

    def __init__(self):
        self.count, self.outcomes = 0, []

    def choose(self, history, count, rng):
        outcomes = history.outcomes
        self.outcomes += zip(outcomes.start, outcomes.desired_goal[:, 0], outcomes.returns, strict=True)
        self.count += count
        return Starts(history.episodes.first[np.zeros(count, int)], np.arange(self.count - count, self.count)[:, None])


def test_a_strategy_sees_the_outcomes_of_its_starts_until_a_seeded_reset(make_walks, run_steps):
    strategy = NumberedGoals()
    envs = make_walks(3, {strategy: 2 / 3})
    envs.reset(seed=0)
    run_steps(envs, 12)
    assert strategy.outcomes == [(0, 0, 8), (1, 1, 12), (2, 2, 8), (3, 3, 12)]
    envs.reset(seed=0)
    assert (strategy.count, strategy.outcomes, envs.last_starts) == (0, [], {})


@pytest.mark.parametrize(("repeats", "goals"), [(None, [0] * 6), (1, [0, 1, 2, 3, 4, 5]), (3, [0, 0, 0, 1, 1, 1])])
def test_repeats_is_the_number_of_episodes_from_each_start(make_walks, run_steps, repeats, goals):
    envs = make_walks(2, {NumberedGoals(): 1 / 2}, repeats=repeats, self_refresh=False)
    envs.reset(seed=0)
    run_steps(envs, 24)
    envs.update()
    assert run_steps(envs, 20, envs.reset()[0])[::4, 1, GOAL].tolist() == goals
