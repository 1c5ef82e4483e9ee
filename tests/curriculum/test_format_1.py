"""Curricula that version 0.1 saved in mid-run open, and continue as they did there. Never regenerate the files."""

from pathlib import Path

import numpy as np
import pytest

from resim_envs import ResimulationVectorEnv, Snapshot, make_vec, restore_state
from resim_envs.curriculum import Starts, Strategy, SwingEvents, make_algo

FIXTURES = Path(__file__).parents[1] / "fixtures" / "curricula"
SAVED_STEP, CONTINUED_STEPS, EPOCH_STEPS = 112, 120, 35


class LongestEpisodes(Strategy):
    """Restarts the longest episodes so far, for one more step at each call."""

    name = "longest"

    def __init__(self):
        self.calls, self.lengths, self.first_states = {"count": 0}, np.empty(0, np.int64), []

    def choose(self, history, count, rng):
        self.calls["count"] += 1
        lengths = np.concatenate([self.lengths, history.episodes.lengths])
        first_states = [*self.first_states, *history.episodes.first]
        order = np.argsort(-lengths - rng.random(len(lengths)))[:count]
        self.lengths, self.first_states = lengths[order], [first_states[index] for index in order]
        if not len(order):
            return None
        return Starts(Snapshot.concatenate(self.first_states), max_steps=np.full(len(order), self.calls["count"]))


def make_curriculum(name):
    env_id, num_envs, mode, algo, options = {
        "sg": ("SparseReacher-exp2", 6, "NextStep", make_algo("sg", swing_length=True), {"repeats": 2}),
        "uniform": ("SparseReacher-exp2", 3, "SameStep", "uniform", {}),
        "cut": ("CartPole-v1", 2, "NextStep", make_algo("none", share=0.5, time_cut=1), {"ends_on_success": True}),
        "custom": ("CartPole-v1", 3, "SameStep", {LongestEpisodes(): 1 / 3, SwingEvents(-1): 1 / 3}, {}),
        "none": ("CartPole-v1", 2, "NextStep", "none", {}),
    }[name]
    return ResimulationVectorEnv(make_vec(env_id, num_envs, autoreset_mode=mode), algo, **options)


def run_steps(envs, steps):
    """Return the first observation component, reward and done flag of each step. Inputs depend on the step alone."""
    results = []
    for step in steps:
        rng = np.random.default_rng(step)
        shape = envs.action_space.shape
        actions = rng.uniform(-1, 1, shape) if len(shape) == 2 else rng.integers(2, size=shape)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        results.append([observations[:, 0], rewards, terminated | truncated])
        if (step + 1) % EPOCH_STEPS == 0:
            envs.update(rng.normal(size=(EPOCH_STEPS, envs.num_envs)))
    return np.array(results, np.float32)


@pytest.mark.parametrize("name", ["sg", "uniform", "cut", "custom", "none"])
def test_a_curriculum_of_format_1_continues_as_recorded(name):
    envs = make_curriculum(name)
    restore_state(envs, Snapshot.load(FIXTURES / f"{name}.resim"))
    actual = run_steps(envs, range(SAVED_STEP, SAVED_STEP + CONTINUED_STEPS))
    np.testing.assert_allclose(actual, np.load(FIXTURES / "continuations.npz")[name], atol=1e-5)
