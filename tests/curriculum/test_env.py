import gymnasium as gym
import numpy as np
import pytest
from curriculum.stepping import step_and_reset
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from resim_envs import ResimulationVectorEnv, Snapshot, make_vec, restore_state, save_state
from resim_envs.curriculum import Starts, Strategy, SwingEvents, make_algo

MODES = pytest.mark.parametrize("mode", list(AutoresetMode))
GOAL = [0.03, -0.04]


def make_reachers(algo="sg", mode=AutoresetMode.NEXT_STEP, num_envs=6, **options):
    return ResimulationVectorEnv(gym.make_vec("SparseReacher-exp2", num_envs, autoreset_mode=mode), algo, **options)


def run_epochs(envs, step_count, first_step=0, epoch_steps=35):
    """Step with actions and advantages that depend on the step index alone."""
    results = []
    for step in range(first_step, first_step + step_count):
        rng = np.random.default_rng(step)
        results.append(np.column_stack(step_and_reset(envs, rng.uniform(-1, 1, (envs.num_envs, 2)))[:4]))
        if (step + 1) % epoch_steps == 0:
            envs.update(rng.normal(size=(epoch_steps, envs.num_envs)))
    return np.array(results)


class FixedStarts(Strategy):
    def __init__(self, starts):
        self.starts = tuple(starts)

    def choose(self, history, count, rng):
        return Starts(*self.starts)


@pytest.fixture
def snapshot_at_step_44():
    env = gym.make("SparseReacher-exp2")
    env.reset(seed=99)
    for _ in range(44):
        env.step([0.1, 0.2])
    return save_state(env)


@MODES
@pytest.mark.parametrize(("max_steps", "length"), [(None, 6), ([4], 4), ([6], 6)])
def test_the_next_episode_uses_the_assignment(mode, snapshot_at_step_44, max_steps, length):
    envs = make_reachers(
        {FixedStarts(Starts(snapshot_at_step_44, [GOAL], max_steps)): 1 / 2}, mode, 2, self_refresh=False
    )
    envs.reset(seed=0)
    actions, spends_step_on_reset = np.full((2, 2), 0.1), mode is AutoresetMode.NEXT_STEP
    step_and_reset(envs, actions)
    envs.update()
    remaining_steps = [step_and_reset(envs, actions)[0][1, -1] for _ in range(48)]
    assert remaining_steps == list(range(48, 0, -1)), "update only assigns"
    expected = restore_state(gym.make("SparseReacher-exp2"), snapshot_at_step_44, goal=GOAL)[0]
    observations = step_and_reset(envs, actions)[0]
    for _ in range(3):
        if spends_step_on_reset:
            observations, rewards, terminated, truncated, info = step_and_reset(envs, actions)
            assert not (info["is_transition"][1] or rewards[1] or terminated[1] or truncated[1])
            assert "distance" not in info or not info["_distance"][1]
        np.testing.assert_array_equal(observations[1], expected)
        for step_count in range(1, length + 1):
            observations, _, terminated, truncated, info = step_and_reset(envs, actions)
            assert info["is_transition"][1]
            assert (terminated[1], truncated[1]) == (step_count == 6, step_count == length < 6)
        assert info["_resim_episode"].tolist() == [False, True]
        assert info["resim_episode"]["length"][1] == length
        assert info["resim_episode"]["return"][1] == pytest.approx(-0.02 * length)
        if mode is AutoresetMode.SAME_STEP:
            assert info["final_obs"][1][-1] == 6 - length
            assert info["final_info"]["_distance"].tolist() == [False, True]


@MODES
def test_primary_sub_envs_run_exactly_the_unaltered_task(mode):
    envs, reference_envs = make_reachers(make_algo("sg", swing_length=True), mode), make_reachers("none", mode)
    envs.reset(seed=3)
    reference_envs.reset(seed=3)
    actual, reference = run_epochs(envs, 200), run_epochs(reference_envs, 200)
    np.testing.assert_array_equal(actual[:, envs.primary], reference[:, envs.primary])
    assert all((actual[:, index] != reference[:, index]).any() for index in np.flatnonzero(~envs.primary))


@MODES
def test_native_and_sync_sub_envs_run_the_same_curriculum(mode):
    sync = gym.make_vec("SparseReacher-exp2", 6, "sync", {"autoreset_mode": mode}, physics="compiled")
    curricula = [
        ResimulationVectorEnv(sync, make_algo("sg", swing_length=True)),
        make_reachers(make_algo("sg", swing_length=True), mode),
    ]
    for envs in curricula:
        envs.reset(seed=3)
    np.testing.assert_array_equal(*(run_epochs(envs, 200) for envs in curricula))


@MODES
@pytest.mark.parametrize(("algo", "repeats"), [("sg", None), ("sg", 2), ("uniform", None)])
def test_a_saved_curriculum_continues_exactly(mode, algo, repeats, tmp_path):
    envs, second_envs = (
        make_reachers(make_algo(algo, swing_length=algo == "sg"), mode, repeats=repeats) for _ in range(2)
    )
    envs.reset(seed=1)
    run_epochs(envs, 123)
    save_state(envs).save(tmp_path / "envs")
    restore_state(second_envs, Snapshot.load(tmp_path / "envs"))
    np.testing.assert_array_equal(run_epochs(envs, 150, first_step=123), run_epochs(second_envs, 150, first_step=123))


def test_a_seeded_reset_clears_the_curriculum():
    used, new = make_reachers(), make_reachers()
    used.reset(seed=1)
    run_epochs(used, 120)
    np.testing.assert_array_equal(used.reset(seed=2)[0], new.reset(seed=2)[0])
    np.testing.assert_array_equal(run_epochs(used, 120), run_epochs(new, 120))


def test_repeats_branch_into_separate_rngs():
    envs = ResimulationVectorEnv(make_vec("FrozenLake-v1", 12, map_name="8x8"), "s+")
    envs.reset(seed=0)
    for _ in range(100):
        envs.step(np.ones(12, int))
    envs.update(np.ones((100, 12)))  # every swing begins at the first cell
    envs.reset()
    paths = np.array([envs.step(np.ones(12, int))[0] for _ in range(12)]).T[4:]
    assert len(np.unique(paths, axis=0)) == 8


def test_steps_that_are_no_transition_do_not_count(make_walks, run_steps):
    envs = make_walks(2, {SwingEvents(1): 1 / 2}, length=2, mode=AutoresetMode.NEXT_STEP)
    visited = run_steps(envs, 5, envs.reset(seed=0)[0])
    envs.update(np.tile([[1.0], [0.1], [1e9], [-1], [2]], 2))
    np.testing.assert_array_equal(envs.reset()[0][1], visited[4, 0])


def test_the_curriculum_works_under_gymnasiums_wrappers():
    wrappers = gym.wrappers.vector
    envs = wrappers.DictInfoToList(wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(make_reachers("g"))))
    envs.reset(seed=0)
    infos = [envs.step(np.full((6, 2), 0.1))[4] for _ in range(50)][-1]
    assert [info["role"] for info in infos] == ["primary"] * 2 + ["g"] * 4
    assert [info["resim_episode"]["return"] for info in infos] == pytest.approx(
        [info["episode"]["r"] for info in infos]
    )


def test_the_history_limit_stops_a_trainer_that_never_updates(make_walks, run_steps):
    envs = make_walks(6, "sg", history_limit=10)
    envs.reset(seed=0)
    run_steps(envs, 10)
    with pytest.raises(RuntimeError, match=r"10 steps have passed without update\(\)"):
        run_steps(envs, 1)
    envs.update(np.ones((10, 6)))
    run_steps(envs, 10)


def test_strategies_without_advantages_need_no_update_however_long_the_episodes(make_walks, run_steps):
    envs = make_walks(6, "uniform", length=25, history_limit=10)
    envs.reset(seed=0)
    run_steps(envs, 60)
    assert envs.last_starts.keys() == {"g", "uniform"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda envs: envs.update(np.zeros((6, 6))), r"shape \(7, 6\)"),
        (lambda envs: envs.update(np.zeros(42)), r"shape \(7, 6\)"),
        (lambda envs: envs.update(np.where(np.eye(7, 6, -3), np.nan, 0)), "nan in row 3, column 0"),
        (lambda envs: envs.update(), "needs advantages"),
        (lambda envs: envs.step(np.full((6, 2), np.nan)), "finite"),
        (lambda envs: envs.reset(seed=1, options={"goal": [np.nan, 0]}), "finite"),
        (lambda envs: envs.reset(options={"reset_mask": np.ones(5, bool)}), "6 booleans"),
    ],
)
def test_invalid_input_raises_and_changes_nothing(call, message):
    envs, control = make_reachers(), make_reachers()
    for curriculum in (envs, control):
        curriculum.reset(seed=0)
        run_epochs(curriculum, 77)
    with pytest.raises(ValueError, match=message):
        call(envs)
    np.testing.assert_array_equal(run_epochs(envs, 100, first_step=77), run_epochs(control, 100, first_step=77))


@pytest.mark.parametrize(
    ("make_envs", "message"),
    [
        (lambda: make_reachers("gs"), "unknown algo 'gs'"),
        (lambda: make_reachers("sg", num_envs=3), "num_envs=3 is too few.*num_envs=6"),
        (lambda: make_reachers({SwingEvents(1): 0.5, SwingEvents(-1): 0.5}), "no primary"),
        (lambda: make_reachers({SwingEvents(1): 0.2, SwingEvents(1): 0.2}), "unique name"),
        (lambda: make_reachers(repeats=0), "repeats"),
        (lambda: ResimulationVectorEnv(make_vec("CartPole-v1", 6), "sg"), "'g' needs a task with achieved_goal"),
    ],
)
def test_an_invalid_configuration_raises(make_envs, message):
    with pytest.raises(ValueError, match=message):
        make_envs()


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"goals": [[0, 0, 0]]}, "shape"), ({"goals": [[0, np.nan]]}, "NaN"), ({"max_steps": [0]}, "positive integer")],
)
def test_invalid_starts_raise_with_the_strategy_name(snapshot_at_step_44, fields, message):
    envs = make_reachers({FixedStarts(Starts(snapshot_at_step_44, **fields)): 1 / 2})
    envs.reset(seed=0)
    with pytest.raises(ValueError, match=f"'custom'.*{message}"):
        run_epochs(envs, 35)


def test_step_and_update_require_a_reset():
    with pytest.raises(ResetNeeded, match="first step"):
        make_reachers().step(np.zeros((6, 2)))
    with pytest.raises(ResetNeeded, match="first update"):
        make_reachers().update(np.zeros((0, 6)))
