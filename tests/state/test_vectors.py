"""Vector environments: `make_vec`, sub-environments by index, and pending autoresets."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from state.replay_assertions import MODES, V, assert_same, is_different, make, run_actions, sample_actions

from resim_envs import Snapshot, SnapshotError, check_snapshots, make_vec, restore_state, save_state
from resim_envs.state import Restorable, members_of


def make_short_pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=4)


BUILDS = {
    "sync": lambda mode: make_vec(make_short_pendulum, 3, autoreset_mode=mode),
    "async": lambda mode: make_vec(make_short_pendulum, 3, autoreset_mode=mode, vectorization_mode="async"),
    "pipes": lambda mode: make_vec(
        make_short_pendulum, 3, autoreset_mode=mode, vectorization_mode="async", vector_kwargs={"shared_memory": False}
    ),
    "SyncVectorEnv": lambda mode: SyncVectorEnv([make_short_pendulum] * 3, autoreset_mode=mode),
    "AsyncVectorEnv": lambda mode: AsyncVectorEnv([lambda: Restorable(make_short_pendulum())] * 3, autoreset_mode=mode),
}


@pytest.fixture(params=BUILDS)
def build(request):
    made = []
    yield lambda mode=MODES[0]: made.append(BUILDS[request.param](mode)) or made[-1]
    for envs in made:
        envs.close()


@pytest.mark.parametrize("mode", MODES)
def test_it_steps_as_gymnasium_does_and_resumes_from_every_step(build, mode):
    envs, second_env, reference = (
        build(mode),
        build(mode),
        SyncVectorEnv([make_short_pendulum] * 3, autoreset_mode=mode),
    )
    actions = sample_actions(envs, 12)
    seen = [(envs.reset(seed=0)[0], save_state(envs))]
    reference.reset(seed=0)
    expected = [run_actions(reference, [action]) for action in actions]
    for action, results in zip(actions[:6], expected, strict=False):
        assert_same(run_actions(envs, [action]), results)
        seen.append((results[-1][0], save_state(envs)))
    for step, (observations, snapshot) in enumerate(seen):
        assert_same(restore_state(second_env, snapshot)[0], observations)
        assert_same(
            [run_actions(second_env, [action]) for action in actions[step : step + 5]], expected[step : step + 5]
        )


def test_restoring_a_sub_env_cancels_its_autoreset_and_leaves_the_others(build):
    envs, control = V.RecordEpisodeStatistics(build()), V.RecordEpisodeStatistics(build())
    actions = sample_actions(envs, 10)
    for each in (envs, control):
        each.reset(seed=0)
        run_actions(each, actions[:1])
    snapshot = save_state(envs, indices=0)
    run_actions(envs, actions[1:4])
    restore_state(envs, snapshot, indices=[1])
    results, expected = run_actions(envs, actions[4:]), run_actions(control, actions[1:])[3:]
    assert [result[3][1] for result in results[:3]] == [False, False, True]
    assert results[2][4]["episode"]["l"][1] == 3
    for result, unchanged in zip(results, expected, strict=True):
        assert_same([part[::2] for part in result[:4]], [part[::2] for part in unchanged[:4]])
    assert_same(results[4][4]["episode"]["r"][::2], expected[4][4]["episode"]["r"][::2])


def test_one_snapshot_goes_into_many_sub_envs(build):
    env, envs = make_short_pendulum(), build()
    observation = env.reset(seed=3)[0]
    snapshot, zeros = save_state(env), [np.zeros((3, 1), np.float32)] * 5
    assert_same(restore_state(envs, snapshot)[0], np.array([observation] * 3))
    assert len(np.unique(run_actions(envs, zeros)[-1][0], axis=0)) == 1
    restore_state(envs, snapshot, seed=0)
    assert len(np.unique(run_actions(envs, zeros)[-1][0], axis=0)) == 3


def test_an_error_leaves_the_sub_envs_working(build):
    envs = build()
    with pytest.raises(gym.error.ResetNeeded):
        save_state(envs)
    other = gym.make("CartPole-v1")
    other.reset()
    envs.reset(seed=0)
    before = save_state(envs)
    with pytest.raises(SnapshotError, match="CartPoleEnv"):
        restore_state(envs, Snapshot.concatenate([before[:2], save_state(other)]))
    assert save_state(envs) == before


@pytest.mark.parametrize("name", ["sync", "async"])
def test_a_masked_reset_leaves_options_and_statistics_alone(name):
    envs = V.RecordEpisodeStatistics(BUILDS[name](MODES[2]).unwrapped)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    options = {"reset_mask": np.array([True, False, False])}
    envs.env.reset(options=options)
    assert list(options) == ["reset_mask"]
    envs.reset(options=options)
    assert envs.episode_lengths.tolist() == [0, 1, 1]
    envs.close()


@pytest.mark.parametrize("mode", MODES)
def test_native_rows_pass_between_single_sync_and_native(mode):
    native = make_vec("SparseReacher-v0", 2, autoreset_mode=mode)
    assert not isinstance(native, SyncVectorEnv)
    sync = make_vec("SparseReacher-v0", 2, autoreset_mode=mode, vectorization_mode="sync", physics="compiled")
    native.reset(seed=0)
    observations = run_actions(native, sample_actions(native, 50))[-1][0]
    snapshot, actions = save_state(native), sample_actions(native, 3)
    assert_same(restore_state(gym.make("SparseReacher-v0"), snapshot[1])[0], observations[1])
    restore_state(sync, snapshot)
    assert_same([step[:4] for step in run_actions(sync, actions)], [step[:4] for step in run_actions(native, actions)])
    check_snapshots(native)


def test_sub_envs_of_a_native_environment_are_its_own_methods():
    envs = make_vec("SparseReacher-v0", 2)
    assert members_of(envs).save == envs.get_rows


def test_a_native_snapshot_does_not_follow_the_environment():
    envs = make_vec("SparseReacher-v0", 2)
    observations = envs.reset(seed=0)[0]
    snapshot = save_state(envs)
    assert is_different(run_actions(envs, sample_actions(envs, 3))[-1][0], observations)
    assert_same(restore_state(envs, snapshot)[0], observations)


def test_sub_envs_may_differ_until_they_must_swap_states():
    envs = SyncVectorEnv([lambda g=g: gym.make("Pendulum-v1", g=g) for g in (2.0, 9.0)])
    check_snapshots(envs)
    with pytest.raises(SnapshotError, match="g=2"):
        restore_state(envs, save_state(envs)[0], indices=1)
    with pytest.raises(SnapshotError, match="sub-environment 1"):
        members_of(envs, for_resimulation=True)


def test_vector_wrappers_must_match_unless_learned_state_is_preserved():
    normalized, bare = V.NormalizeReward(make_vec(make_short_pendulum, 2)), make_vec(make_short_pendulum, 2)
    observations = normalized.reset(seed=0)[0]
    with pytest.raises(SnapshotError, match=r"NormalizeReward.*learned=False"):
        restore_state(bare, save_state(normalized))
    assert_same(restore_state(bare, save_state(normalized), learned=False)[0], observations)


def test_custom_vector_wrappers():
    class Counting(gym.vector.VectorWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.counts = np.zeros(env.num_envs)

        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            self.counts += 1
            return observations, rewards + self.counts, *rest

    envs = Counting(make_vec(make_short_pendulum, 2))
    check_snapshots(envs)
    with pytest.raises(SnapshotError, match=r"Counting.*`counts`.*members_restored"):
        restore_state(envs, save_state(envs)[0], indices=0)
    envs.members_restored = lambda indices: envs.counts.put(indices, 0)
    restore_state(envs, save_state(envs)[0], indices=0)
    assert envs.counts[0] == 0 < envs.counts[1]


@pytest.mark.parametrize(
    "unreachable",
    [
        lambda: gym.make_vec("CartPole-v1", 2),
        lambda: make("ALE/Pong-v5") and gym.make_vec("ALE/Pong-v5", 1),
        lambda: AsyncVectorEnv([make_short_pendulum]),
        lambda: AsyncVectorEnv([lambda: gym.wrappers.TimeLimit(Restorable(make_short_pendulum()), 3)]),
        lambda: AsyncVectorEnv([lambda: Restorable(make_short_pendulum())], shared_memory=False),
    ],
)
def test_unreachable_sub_envs_raise_with_the_fix(unreachable):
    envs = unreachable()
    envs.reset(seed=0)
    with pytest.raises(SnapshotError, match=r"resim_envs\.make_vec"):
        save_state(envs)
    envs.close()


@pytest.mark.parametrize(
    "arguments",
    [
        *({"indices": bad} for bad in ([3], [0, 0], [], [0.5], "all", [[0]], [True, False])),
        *({"seed": bad} for bad in (-1, 0.5, "1", [1, 2], True)),
    ],
)
def test_bad_arguments_are_named(arguments):
    envs = make_vec(make_short_pendulum, 3)
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=next(iter(arguments))):
        restore_state(envs, save_state(envs)[0], **arguments)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: make_vec("CartPole-v1", 0), "num_envs"),
        (lambda: make_vec("CartPole-v1", 10**9), "limit"),
        (lambda: make_vec("CartPole-v1", 2, vectorization_mode="threads"), "threads"),
        (lambda: make_vec("CartPole-v1", 2, autoreset_mode="later"), "later"),
        (lambda: make_vec(make_short_pendulum(), 2), "id or a function"),
        (lambda: make_vec(lambda one=make_short_pendulum(): one, 2), "same environment"),  # noqa: B008
        (lambda: save_state("CartPole-v1"), "Gymnasium environment"),
        (lambda: restore_state(make_short_pendulum(), "state.snapshot"), "Snapshot.load"),
    ],
)
def test_bad_calls_are_named(call, named):
    with pytest.raises((ValueError, TypeError), match=named):
        call()


@pytest.mark.parametrize(
    "create_spec",
    [
        lambda: gym.make("SparseReacher-v0", max_episode_steps=3).spec,
        lambda: gym.wrappers.FrameStackObservation(gym.make("SparseReacher-v0"), 2).spec,
        lambda: gym.make_vec("Pendulum-v1", 2, g=3.0, max_episode_steps=3).spec,
    ],
)
def test_a_spec_gives_the_environment_that_gymnasium_gives(create_spec):
    envs, reference = make_vec(create_spec(), 2), gym.make_vec(create_spec(), 2, vectorization_mode="sync")
    assert_same(envs.reset(seed=0), reference.reset(seed=0))
    assert_same(run_actions(envs, sample_actions(envs, 5)), run_actions(reference, sample_actions(envs, 5)))


def test_infos_may_differ_in_type_and_shape_and_a_restore_returns_the_saved_one():
    class Reporting(gym.Wrapper):
        def step(self, action):
            info = {"cost": 0.5, "path": np.zeros(2)} if action else {"cost": 1, "path": np.zeros(3), "note": "a"}
            return *self.env.step(action)[:4], info

    envs = make_vec(lambda: Reporting(gym.make("CartPole-v1")), 2)
    envs.reset(seed=0)
    info = envs.step([0, 1])[4]
    assert (info["cost"].tolist(), [len(path) for path in info["path"]]) == ([1, 0.5], [3, 2])
    snapshot = save_state(envs)
    envs.step([1, 0])
    assert_same(restore_state(envs, snapshot)[1], info)
