"""`make_algo`: combinations, users' classes with arguments, and arguments that would have no effect."""

import dataclasses
import subprocess
import sys

import pytest

from resim_envs import ResimulationVectorEnv, make_vec
from resim_envs.curriculum import Strategy, UniformStates, make_algo


@dataclasses.dataclass
class Windowed(Strategy):
    name = "windowed"
    window: int = 1

    def choose(self, history, count, rng):
        return None


class Scaled(Strategy):
    name = "scaled"

    def __init__(self, scale):
        self.scale = scale

    def choose(self, history, count, rng):
        return None


class Incomplete(Strategy):
    pass


def get_shares(*arguments, **options):
    return {strategy.name: share for strategy, share in make_algo(*arguments, **options).items()}


@pytest.mark.parametrize(
    ("algo", "options", "expected"),
    [
        (f"s, {__name__}:Windowed", {"share": 0.8}, {"s+": 0.2, "s-": 0.2, "windowed": 0.4}),
        (["g", Windowed(), UniformStates], {"share": 0.6}, {"g": 0.2, "windowed": 0.2, "uniform": 0.2}),
        ({"s": 0.2, Windowed(): 0.1}, {}, {"s+": 0.1, "s-": 0.1, "windowed": 0.1}),
        ("g,sg+", {"share": 0.8}, {"g": 0.6, "s+": 0.2}),
        (Windowed, {"share": 0.5, "time_cut": 0.2}, {"windowed": 0.4, "cut": 0.1}),
        ("uniform", {"has_goals": False}, {"uniform": 2 / 3}),
        ("g,recent", {"aliases": {"recent": Windowed}}, {"g": 1 / 3, "windowed": 1 / 3}),
        ("her", {"aliases": {"her": "none"}}, {}),
    ],
)
def test_items_divide_the_share(algo, options, expected):
    assert get_shares(algo, **options) == pytest.approx(expected)


@pytest.mark.parametrize("strategy_kwargs", ['{"window": 7, "scale": 0.5}', {"window": 7, "scale": 0.5}])
def test_each_class_receives_the_arguments_that_it_accepts(strategy_kwargs):
    windowed, scaled = make_algo(f"{__name__}:Windowed,{__name__}:Scaled", strategy_kwargs=strategy_kwargs)
    assert (windowed.window, scaled.scale) == (7, 0.5)


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("g", {"swing_length": True}, "swing_length has no effect with the algo 'g'"),
        (Windowed, {"swing_length": True}, "swing_length has no effect with the algo 'windowed'"),
        ("none", {"share": 0.5}, "share of 0.5 has no effect"),
        ({"g": 0.5}, {"share": 0.5}, "mapping that gives the shares"),
        (Windowed, {"time_cut": 1}, "leaves no sub-environment"),
        ("sg", {"strategy_kwargs": {"window": 2}}, r"\['window'\] have no effect"),
        (Windowed(), {"strategy_kwargs": {"window": 2}}, r"\['window'\] have no effect"),
        (Windowed, {"strategy_kwargs": {"windw": 2}}, r"\['windw'\] are no parameters of Windowed\(window\)"),
        (Scaled, {}, r"Scaled\(scale\): missing a required argument: 'scale'"),
        (Windowed, {"strategy_kwargs": "{window: 2}"}, "not valid JSON"),
        (Windowed, {"strategy_kwargs": "[2]"}, "must be an object"),
        (Incomplete, {}, "must define choose"),
        ("her,g", {"aliases": {"her": "none"}}, "'her' cannot be combined"),
        ("hre", {"aliases": {"her": "none"}}, "unknown algo 'hre'; choose one of none, .* her, or module:Class"),
        ("json:loads", {}, "no subclass of"),
        ("sg", {"share": 1}, "between 0 and 1"),
        ("sg", {"share": float("nan")}, "between 0 and 1"),
        ("sg", {"time_cut": -1}, r"time_cut must be in \[0, 1\]"),
    ],
)
def test_an_invalid_or_ineffective_argument_raises(algo, options, message):
    with pytest.raises(ValueError, match=message):
        make_algo(algo, **options)


def test_uniform_runs_on_a_task_without_goals():
    envs = ResimulationVectorEnv(make_vec("CartPole-v1", 3, max_episode_steps=5), "uniform")
    envs.reset(seed=0)
    from_task_reset = [envs.step([0, 0, 0])[4]["from_task_reset"] for _ in range(8)]
    assert envs.member_roles.tolist() == ["primary", "uniform", "uniform"]
    assert from_task_reset[-1].tolist() == [True, False, False]


def test_importing_the_curriculum_does_not_import_numba():
    subprocess.run(
        [sys.executable, "-c", "import sys, resim_envs.curriculum; sys.exit('numba' in sys.modules)"], check=True
    )
