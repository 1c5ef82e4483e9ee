"""`ResimulationVectorEnv` over third-party and user-defined environments."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers as W
from state.corridor import Corridor
from state.replay_assertions import (
    MODES,
    V,
    assert_same,
    get_batch_item,
    is_different,
    make,
    run_actions,
    sample_actions,
)

from resim_envs import ResimulationVectorEnv, Snapshot, SnapshotError, make_vec, restore_state, save_state
from resim_envs.curriculum import Starts, Strategy

SAME_STEP = gym.vector.AutoresetMode.SAME_STEP
SPACES = {
    "box": lambda: gym.make("Pendulum-v1"),
    "discrete": lambda: gym.make("Taxi-v4"),
    "tuple": lambda: gym.make("Blackjack-v1"),
    "dict and text": lambda: make("MiniGrid-DoorKey-5x5-v0"),
    "image": lambda: W.FrameStackObservation(make("ALE/Pong-v5"), 2),
    "goals": lambda: make("PointMaze_UMaze-v3"),
}


def train(envs, curriculum, epochs, seed):
    results = []
    for epoch in range(epochs):
        results += run_actions(envs, sample_actions(envs, 9, seed + epoch))
        curriculum.update(np.random.default_rng(seed + epoch).normal(size=(9, envs.num_envs)))
    return results


@pytest.mark.parametrize(("space", "mode"), [(space, MODES[n % 3]) for n, space in enumerate(SPACES)])
def test_s_restarts_in_states_that_primary_sub_envs_saw(space, mode):
    envs = ResimulationVectorEnv(make_vec(lambda: W.TimeLimit(SPACES[space](), 6), 2, autoreset_mode=mode), "s+")
    seen = [envs.reset(seed=0)[0], *(result[0] for result in train(envs, envs, 2, 0))]
    start = get_batch_item(envs.observation_space, envs.reset()[0], 1)
    assert envs.last_starts
    assert any(not is_different(get_batch_item(envs.observation_space, batch, 0), start) for batch in seen)


class Assign(Strategy):
    def __init__(self, max_steps):
        self.max_steps = max_steps

    def choose(self, history, count, rng):
        self.finals = history.all_episodes.achieved_goal
        limit = None if self.max_steps is None else np.array([self.max_steps])
        return Starts(history.all_episodes.first[:1], np.array([[7]]), limit)


@pytest.mark.parametrize("max_steps", [None, 2])
@pytest.mark.parametrize("vectorization", ["sync", "async", "gymnasium"])
@pytest.mark.parametrize("mode", MODES)
def test_the_next_episode_has_the_assigned_goal(mode, vectorization, max_steps):
    def build():
        return W.FrameStackObservation(W.FlattenObservation(W.TimeLimit(Corridor(), 4)), 2)

    strategy = Assign(max_steps)
    if vectorization == "gymnasium":
        inner = gym.vector.SyncVectorEnv([build] * 2, autoreset_mode=mode)
    else:
        inner = make_vec(build, 2, autoreset_mode=mode, vectorization_mode=vectorization)
    envs = ResimulationVectorEnv(inner, {strategy: 0.5})
    envs.reset(seed=0)
    results = run_actions(envs, [np.array([1, 1])] * 14)
    assert strategy.finals[-1] in (4, 2)
    assert 4 in strategy.finals
    assert results[3 if mode is SAME_STEP else 4][0][1].tolist() == [[0, 7, 0]] * 2
    assert all(result[0][0, -1, 1] >= 20 for result in results)
    lengths = [step[4]["resim_episode"]["length"][1] for step in results if len(step) == 5 and step[3][1]]
    assert lengths[:2] == [4, max_steps or 4]
    envs.close()


@pytest.mark.parametrize("vectorization", ["sync", "async"])
@pytest.mark.parametrize("mode", MODES)
def test_training_resumes_exactly_from_a_file(mode, vectorization, tmp_path):
    def build():
        def make_task():
            return W.StickyAction(W.FlattenObservation(W.TimeLimit(Corridor(), 5)), 0.3)

        curriculum = ResimulationVectorEnv(
            make_vec(make_task, 4, autoreset_mode=mode, vectorization_mode=vectorization), "sg+"
        )
        return V.NormalizeReward(V.RecordEpisodeStatistics(curriculum)), curriculum

    first, second = build(), build()
    first[0].reset(seed=0)
    train(*first, 2, 0)
    for steps in range(1, 4):
        run_actions(first[0], sample_actions(first[0], steps))
        first[1].update(np.zeros((steps, 4)))
        save_state(first[0]).save(tmp_path / "state")
        restore_state(second[0], Snapshot.load(tmp_path / "state"))
        assert_same(train(*second, 1, steps), train(*first, 1, steps))
    for envs, _ in (first, second):
        envs.close()


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_vec("Pendulum-v1", 2, wrappers=[W.NormalizeReward]),
        lambda: V.NormalizeObservation(make_vec("Pendulum-v1", 2)),
    ],
)
def test_normalizers_below_raise_with_advice(build):
    with pytest.raises(SnapshotError, match=r"Normalize\w+ lies below.*belong above"):
        ResimulationVectorEnv(build(), "s+")


def test_a_snapshot_of_other_roles_changes_nothing():
    saved, target = (ResimulationVectorEnv(make_vec("Pendulum-v1", 4), algo) for algo in ("s+", "s-"))
    saved.reset(seed=0)
    observations = target.reset(seed=1)[0]
    with pytest.raises(ValueError, match="other roles"):
        restore_state(target, save_state(saved))
    assert_same(restore_state(target, save_state(target))[0], observations)


def test_a_sub_env_that_is_about_to_be_restored_is_not_reset_first():
    resets = []

    class Counted(Corridor):
        def reset(self, **arguments):
            resets.append(self)
            return super().reset(**arguments)

    inner = make_vec(lambda: W.TimeLimit(Counted(), 3), 2)
    envs = ResimulationVectorEnv(inner, "g")
    envs.reset(seed=0)
    results = run_actions(envs, [np.ones(2, np.int64)] * 12)
    assert [resets.count(each.unwrapped) for each in inner.envs] == [4, 1]
    assert [result[0]["desired_goal"][1, 0] for result in results[3:]] == [3] * 9
    assert envs.reset(seed=0)[0]["desired_goal"][1, 0] >= 20
