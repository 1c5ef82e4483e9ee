"""The table of facts about third-party environments. It contains no hyperparameter."""

from __future__ import annotations

import importlib
import importlib.util
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from resim_envs.tasks.success import SuccessCriterion


class Registrar(NamedTuple):
    """A package that registers environment ids when it is imported, or when its `function` is called."""

    id_pattern: str
    module: str
    requirement: str
    function: str | None = None


REGISTRARS = (
    Registrar(r"ALE/|\w+NoFrameskip-v\d", "ale_py", "resim-envs[atari]"),
    Registrar(r"MiniGrid-|BabyAI-", "minigrid", "resim-envs[minigrid]"),
    Registrar(r"Fetch|Hand|Adroit|PointMaze|AntMaze|Franka", "gymnasium_robotics", "resim-envs[robotics]"),
    Registrar(r"dm_control/", "shimmy", "shimmy dm_control"),
    Registrar(r"MinAtar/", "minatar.gym", "minatar", "register_envs"),
    Registrar(r"Meta-World/", "metaworld", "metaworld"),
    Registrar(r"Panda[A-Z]", "panda_gym", "panda-gym"),
    Registrar(r"(highway|merge|roundabout|parking|intersection|racetrack)[\w-]*-v\d", "highway_env", "highway-env"),
)


class TaskFacts(NamedTuple):
    """What an environment's class does not declare through Gymnasium's API."""

    success_criterion: SuccessCriterion = "info"
    get_time_limit: Callable[[Any], float] = lambda env: math.inf
    """Reads the limit of a step counter inside the unwrapped environment."""
    is_atari: bool = False
    is_minigrid: bool = False
    fine_control: bool = False
    """Whether success takes small, precise actions. Any task can declare it as `metadata["fine_control"]`."""


FACTS_BY_CLASS = {
    "gymnasium.MountainCarEnv": TaskFacts("terminated"),
    "gymnasium.Continuous_MountainCarEnv": TaskFacts("terminated"),
    "gymnasium.AcrobotEnv": TaskFacts("terminated"),
    "gymnasium.FrozenLakeEnv": TaskFacts("terminal_reward"),
    "gymnasium.TaxiEnv": TaskFacts("terminal_reward"),
    "minigrid.MiniGridEnv": TaskFacts("terminal_reward", lambda env: env.max_steps, is_minigrid=True),
    "ale_py.AtariEnv": TaskFacts(is_atari=True),
    "shimmy.DmControlCompatibilityV0": TaskFacts(get_time_limit=lambda env: getattr(env, "_step_limit", math.inf)),
    "metaworld.SawyerXYZEnv": TaskFacts(get_time_limit=lambda env: env.max_path_length),
    "resim_envs.SparseReacherEnv": TaskFacts(get_time_limit=lambda env: 50, fine_control=True),
}
"""By top-level package and class name. The facts apply to subclasses too."""

KWARGS_BY_ENTRY_POINT: dict[str, dict[str, Any]] = {
    "resim_envs.reacher.env:SparseReacherEnv": {"goal_dict": True},
}
"""Constructor arguments with which a task follows Gymnasium-Robotics' convention for goals."""


def register_extra(env_id: str) -> None:
    """Import the package that registers `env_id`, if it is a known one. Raises `ImportError` if that is missing."""
    for id_pattern, module_name, requirement, function in REGISTRARS:
        if env_id not in gym.registry and re.match(id_pattern, env_id):
            if not importlib.util.find_spec(module_name.partition(".")[0]):
                names = " ".join(f"'{name}'" for name in requirement.split())
                raise ImportError(f"{env_id} needs the package {module_name.partition('.')[0]}: pip install {names}")
            module = importlib.import_module(module_name)
            if function:
                getattr(module, function)()


def get_facts(env: gym.Env[Any, Any]) -> TaskFacts:
    """Return the facts about the class of `env.unwrapped`; the defaults for an unknown one."""
    names = (f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(env.unwrapped).__mro__)
    facts = next((FACTS_BY_CLASS[name] for name in names if name in FACTS_BY_CLASS), TaskFacts())
    return facts._replace(fine_control=bool(env.metadata.get("fine_control", facts.fine_control)))
