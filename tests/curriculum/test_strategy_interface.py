"""What a user's strategy sees, what its starts do, and how its state is saved."""

import collections
import gc
import warnings
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
from curriculum.stepping import step_and_reset
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, Snapshot, make_vec, restore_state, save_state
from resim_envs.curriculum import Starts, Strategy, SwingEvents

# Some tests end before their first `update`.
pytestmark = pytest.mark.filterwarnings("ignore:update.. was never called")
MODES = pytest.mark.parametrize("mode", list(AutoresetMode))
POSITION, GOAL, ELAPSED_STEPS = range(3)
FIELDS = ("observations", "actions", "rewards", "achieved_goals")


class FunctionStrategy(Strategy):
    def __init__(self, function, **attributes):
        self.function = function
        vars(self).update(attributes)

    def choose(self, history, count, rng):
        return self.function(history)


def collect_episodes(envs, step_count, action=0):
    """Return the length and `from_task_reset` of each episode that the last sub-environment finishes."""
    episodes = []
    for _ in range(step_count):
        info = step_and_reset(envs, np.full(envs.action_space.shape, action))[4]
        if "resim_episode" in info and info["_resim_episode"][-1]:
            episodes.append((info["resim_episode"]["length"][-1], info["resim_episode"]["from_task_reset"][-1]))
    return episodes


@MODES
def test_a_history_contains_the_trajectories_of_the_roles_that_it_reads_across_a_resume(make_walks, mode, tmp_path):
    recorded = {}

    def record_fields(history):
        recorded.update({field: getattr(history, field) for field in (*FIELDS, "is_transition", "members")})

    def make_envs():
        strategy = FunctionStrategy(record_fields, **{f"needs_{field}": True for field in FIELDS})
        return make_walks(3, {strategy: 1 / 3}, mode=mode, self_refresh=False)

    envs, actions = make_envs(), np.random.default_rng(0).normal(size=(11, 3, 1))
    observations, rewards = [envs.reset(seed=0)[0]], []
    for step, action in enumerate(actions):
        if step == 6:
            save_state(envs).save(tmp_path / "envs")
            restore_state(envs := make_envs(), Snapshot.load(tmp_path / "envs"))
        observation, reward, *_ = step_and_reset(envs, action)
        observations.append(observation)
        rewards.append(reward)
    envs.update()
    expected_observations = np.array(observations)[:-1, :2]
    assert recorded["members"].tolist() == [0, 1]
    np.testing.assert_array_equal(recorded["observations"], expected_observations)
    np.testing.assert_array_equal(recorded["actions"], actions[:, :2])
    np.testing.assert_array_equal(recorded["rewards"], np.array(rewards)[:, :2])
    np.testing.assert_array_equal(recorded["achieved_goals"], expected_observations[..., [POSITION]])
    np.testing.assert_array_equal(recorded["is_transition"], expected_observations[..., ELAPSED_STEPS] < 4)


@pytest.mark.parametrize("vectorization_mode", [None, "async"])
def test_dict_observations_keep_their_structure(vectorization_mode):
    recorded = []
    strategy = FunctionStrategy(lambda history: recorded.append(history.observations), needs_observations=True)
    inner = make_vec("SparseReacher-exp0", 2, goal_dict=True, vectorization_mode=vectorization_mode)
    envs = ResimulationVectorEnv(inner, {strategy: 0.5})
    expected = [envs.reset(seed=0)[0], *(envs.step(np.ones((2, 2)))[0] for _ in range(3))][:-1]
    envs.update()
    envs.close()
    np.testing.assert_equal(recorded, [{key: np.array([row[key][:1] for row in expected]) for key in expected[0]}])


@pytest.mark.parametrize("field", FIELDS)
def test_an_undeclared_field_is_not_recorded_and_raises(make_walks, run_steps, field):
    envs = make_walks(2, {FunctionStrategy(lambda history: getattr(history, field), needs_steps=True): 0.5})
    envs.reset(seed=0)
    run_steps(envs, 3)
    assert envs.get_snapshot()["tape"]["values"] == []
    with pytest.raises(ValueError, match=f"set needs_{field} = True"):
        run_steps(envs, 1)


def test_a_strategy_without_needs_steps_costs_no_snapshot_at_each_step(make_walks, run_steps):
    envs = make_walks(2, {FunctionStrategy(lambda history: history.snapshots(0, 0), needs_rewards=True): 0.5})
    envs.reset(seed=0)
    run_steps(envs, 3)
    assert not any(map(len, envs.get_snapshot()["tape"]["states"]))
    with pytest.raises(ValueError, match="set needs_steps = True"):
        run_steps(envs, 1)


@MODES
@pytest.mark.parametrize("max_steps", [None, [2]])
def test_a_goal_alone_begins_with_a_new_task_reset_each_time(make_walks, mode, max_steps):
    envs = make_walks(2, {FunctionStrategy(lambda _: Starts(goals=[[7]], max_steps=max_steps)): 0.5}, mode=mode)
    envs.reset(seed=0)
    observations = np.array([step_and_reset(envs, np.ones((2, 1)))[0][1] for _ in range(30)])
    first_observations = observations[observations[:, ELAPSED_STEPS] == 0]
    assert len(set(first_observations[:, POSITION])) == len(first_observations) >= 6
    assert (first_observations[:, GOAL] == 7).all()
    assert (first_observations[:, POSITION] < 1).all()


@MODES
@pytest.mark.parametrize("env_id", ["SparseReacher-exp0", "Pendulum-v1"])
@pytest.mark.parametrize(("reset_elapsed_steps", "expected_length"), [(False, 10), (True, 50)])
def test_a_start_may_reset_the_elapsed_steps(mode, env_id, reset_elapsed_steps, expected_length):
    def choose_step_40(history):
        return Starts(history.snapshots(np.array([40]), np.array([0])), reset_elapsed_steps=reset_elapsed_steps)

    inner = make_vec(env_id, 2, autoreset_mode=mode, **{"max_episode_steps": 50} if env_id == "Pendulum-v1" else {})
    envs = ResimulationVectorEnv(inner, {FunctionStrategy(choose_step_40, needs_steps=True): 0.5}, self_refresh=False)
    envs.reset(seed=0)
    collect_episodes(envs, 45)
    envs.update()
    assert collect_episodes(envs, 110)[:3] == [(50, True), (expected_length, False), (expected_length, False)]


@MODES
@pytest.mark.parametrize("probability", [0.0, 0.5, 1.0])
def test_a_strategy_returns_episodes_to_the_task_reset(make_walks, mode, probability):
    def choose_first_states(history):
        return Starts(history.episodes.first[:1], [[7]], [2], task_reset_probability=probability)

    envs = make_walks(2, {FunctionStrategy(choose_first_states): 0.5}, mode=mode)
    envs.reset(seed=0)
    episodes = collect_episodes(envs, 400)[1:]
    assert set(episodes) <= {(4, True), (2, False)}
    assert np.mean([from_task_reset for _, from_task_reset in episodes]) == pytest.approx(probability, abs=0.12)


@MODES
def test_a_strategy_withdraws_its_starts(make_walks, mode):
    choices = [
        lambda history: Starts(history.episodes.first, max_steps=[1]),
        lambda _: Starts(task_reset_probability=1),
    ]
    envs = make_walks(
        2, {FunctionStrategy(lambda history: choices.pop(0)(history)): 0.5}, mode=mode, self_refresh=False
    )
    envs.reset(seed=0)
    for expected_episode in ((1, False), (4, True)):
        collect_episodes(envs, 5)
        envs.update()
        assert collect_episodes(envs, 20)[-2:] == [expected_episode] * 2


class Visit(NamedTuple):
    step: int
    state: Snapshot


class VisitCounter(Strategy):
    def __init__(self):
        self.counts, self.visits = collections.Counter(), collections.deque(maxlen=2)
        self.lengths = collections.defaultdict(list)

    def choose(self, history, count, rng):
        self.counts["calls"] += 1
        self.lengths[0] += history.episodes.lengths.tolist()
        self.visits.append(Visit(self.counts["calls"], history.episodes.first))
        return Starts(self.visits[0].state)


def test_a_strategys_state_survives_a_file_with_its_types(make_walks, run_steps, tmp_path):
    strategy, resumed_strategy = VisitCounter(), VisitCounter()
    envs, resumed_envs = make_walks(2, {strategy: 0.5}), make_walks(2, {resumed_strategy: 0.5})
    envs.reset(seed=0)
    run_steps(envs, 13)
    save_state(envs).save(tmp_path / "envs")
    restore_state(resumed_envs, Snapshot.load(tmp_path / "envs"))
    assert list(map(type, vars(resumed_strategy).values())) == list(map(type, vars(strategy).values()))
    assert [visit.step for visit in resumed_strategy.visits] == [2, 3]
    np.testing.assert_array_equal(run_steps(resumed_envs, 20), run_steps(envs, 20))
    assert (resumed_strategy.counts, resumed_strategy.lengths) == ({"calls": 8}, {0: [4] * 8})


def test_a_bound_method_keeps_its_object_through_a_seeded_reset(make_walks, run_steps):
    class Critic:
        call_count = 0

        def score_history(self, history):
            self.call_count += 1

    critic = Critic()
    envs = make_walks(2, {FunctionStrategy(critic.score_history): 0.5})
    envs.reset(seed=0)
    run_steps(envs, 8)
    assert critic.call_count == 2


def test_roles_are_distinguished_by_properties_not_names(make_walks):
    renamed_swings = SwingEvents(1)
    renamed_swings.name = "renamed"
    envs = make_walks(3, {FunctionStrategy(lambda _: None, name="s-like"): 1 / 3, renamed_swings: 1 / 3})
    assert envs.restarts_inside_episodes.tolist() == [False, False, True]


@MODES
def test_suspended_strategies_see_nothing_and_keep_their_state(make_walks, mode):
    strategy = VisitCounter()
    envs = make_walks(2, {strategy: 0.5}, mode=mode)
    envs.reset(seed=0)
    assert collect_episodes(envs, 10) == [(4, True), (4, False)]
    with envs.suspend_strategies():
        envs.reset(seed=1)
        assert collect_episodes(envs, 10) == [(4, True)] * 2
    assert (strategy.lengths[0], envs.steps_since_update) == ([4, 4], 0)
    assert envs.reset()[1]["from_task_reset"].tolist() == [True, False]


@pytest.mark.parametrize("trigger", ["close", "delete", "reset"])
def test_a_curriculum_warns_if_update_is_never_called(make_walks, run_steps, trigger):
    curricula = [make_walks(3, "s", history_limit=8)]
    curricula[0].reset(seed=0)
    run_steps(curricula[0], 8)
    action = {"close": lambda: curricula[0].close(), "delete": curricula.clear, "reset": lambda: curricula[0].reset()}
    with pytest.warns(RuntimeWarning, match=r"update\(\) was never called.*'s\+', 's-'"):
        action[trigger]()
        gc.collect()


@pytest.mark.parametrize("algo", ["s", "g", "none"])
def test_a_curriculum_that_is_updated_or_needs_no_update_does_not_warn(make_walks, run_steps, algo):
    envs = make_walks(3, algo)
    envs.reset(seed=0)
    run_steps(envs, 8)
    if algo == "s":
        envs.update(np.ones((8, 3)))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        envs.close()


def test_a_resumed_curriculum_that_was_updated_before_does_not_warn(make_walks, run_steps):
    envs, resumed_envs = make_walks(3, "s+"), make_walks(3, "s+")
    envs.reset(seed=0)
    run_steps(envs, 4)
    envs.update(np.ones((4, 3)))
    restore_state(resumed_envs, save_state(envs))
    run_steps(resumed_envs, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        resumed_envs.close()


def test_a_masked_reset_cancels_the_max_steps_of_the_interrupted_episode(make_walks):
    choices = [
        lambda history: Starts(history.episodes.first, max_steps=[3]),
        lambda _: Starts(task_reset_probability=1),
    ]
    envs = make_walks(2, {FunctionStrategy(lambda history: choices.pop(0)(history)): 0.5}, self_refresh=False)
    envs.reset(seed=0)
    for step_count in (4, 1):
        collect_episodes(envs, step_count)
        envs.update()
        envs.reset(options={"reset_mask": np.array([False, True])})
    assert collect_episodes(envs, 4) == [(4, True)]


def test_a_vector_wrapper_below_the_curriculum_transforms_recorded_observations():
    recorded = []
    strategy = FunctionStrategy(lambda history: recorded.append(history.observations), needs_observations=True)
    inner = gym.wrappers.vector.TransformObservation(make_vec("CartPole-v1", 2), lambda batch: batch * 2)
    envs = ResimulationVectorEnv(inner, {strategy: 0.5})
    expected = envs.reset(seed=0)[0]
    envs.step([0, 0])
    envs.update()
    np.testing.assert_array_equal(recorded, [[expected[:1]]])
