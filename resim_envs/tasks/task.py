"""`Task`: the flags that name an environment, and the only code that constructs it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, _find_spec
from gymnasium.vector import AutoresetMode, VectorEnv

from resim_envs.state import make_vec
from resim_envs.tasks.importing import import_object, import_user_module
from resim_envs.tasks.known_tasks import KWARGS_BY_ENTRY_POINT, TaskFacts, get_facts, register_extra
from resim_envs.tasks.memory import get_resident_bytes, require_memory
from resim_envs.tasks.spaces import is_goal_space, list_leaves
from resim_envs.tasks.success import SuccessCriterion
from resim_envs.tasks.wrappers import ActionRepeat, MiniGridSymbols, get_minigrid_view_shape

Env = gym.Env[Any, Any]
Wrapper = Callable[[Env], Env]
ATARI_KWARGS = {"frameskip": 1, "repeat_action_probability": 0.25, "full_action_space": True, "obs_type": "grayscale"}
ATARI_STACK_SIZE = 4
MAX_DECISIONS = 200
MAX_DEFAULT_REPEAT = 20  # a generous time limit says little about how fast the task's dynamics are
MAX_ACTION_REPEAT = 10_000
MEMORY_SAMPLE_SIZE = 8


class _Description(NamedTuple):
    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    time_limit: float
    facts: TaskFacts
    has_wrappers: bool


@dataclass(frozen=True)
class Task:
    """An environment as agents, the search and evaluation all see it.

    From the inside out it consists of: the environment (Atari with sticky actions, all 18 actions, and 84 x 84 grey
    frames 4 emulator frames apart); `wrappers`; `preprocess`; and the action repeat.
    """

    env_id: str | Callable[..., Env]
    """A registered id, one of an installed extra, `module:Id`, or a factory as `module:function` or as a callable."""
    env_kwargs: str | Mapping[str, Any] = "{}"
    """Its keyword arguments, or their JSON. `max_episode_steps` sets a time limit."""
    wrappers: Sequence[str | Wrapper] = ()
    """Each `module:Wrapper` or a callable, innermost first."""
    ends_on_success: bool = False
    """Whether termination means success. Known tasks do not need it."""
    action_repeat: int = 1
    """The simulator steps for which each action is repeated."""
    preprocess: Wrapper | None = None
    """Replaces the default, which stacks Atari's last 4 frames and reduces MiniGrid's observation to its view."""

    def __post_init__(self) -> None:
        if not 1 <= self.action_repeat <= MAX_ACTION_REPEAT:
            raise ValueError(f"--action-repeat is {self.action_repeat}; give a number from 1 to {MAX_ACTION_REPEAT:,}")

    @classmethod
    def from_args(cls, args: Any, preprocess: Wrapper | None = None) -> Task:
        """Return the task of an agent's `Args`, or of the `args` in a run's `config.json`."""
        values = args if isinstance(args, Mapping) else vars(args)
        names = ("env_id", "env_kwargs", "wrappers", "ends_on_success", "action_repeat")
        return cls(**{name: values[name] for name in names if name in values}, preprocess=preprocess)

    @property
    def observation_space(self) -> gym.Space[Any]:
        """One environment's observation space."""
        return self._description.observation_space

    @property
    def action_space(self) -> gym.Space[Any]:
        """One environment's action space."""
        return self._description.action_space

    @property
    def facts(self) -> TaskFacts:
        """What is known about the environment's class."""
        return self._description.facts

    @property
    def has_goals(self) -> bool:
        """Whether observations contain an achieved and a desired goal."""
        return is_goal_space(self.observation_space)

    @property
    def success_criterion(self) -> SuccessCriterion:
        """What makes an episode a success."""
        return "terminated" if self.ends_on_success else self.facts.success_criterion

    @property
    def max_episode_steps(self) -> int | None:
        """The most calls of `step` in an episode; None if the task declares no time limit."""
        time_limit = self._description.time_limit
        return math.ceil(time_limit / self.action_repeat) if time_limit < math.inf else None

    def choose_action_repeat(self, max_decisions: int = MAX_DECISIONS) -> int:
        """Return the least repeat that leaves an episode at most `max_decisions` actions, but at most 20.

        It is 1 without a time limit, and for discrete actions on symbols or images, where each step is a move.
        """
        time_limit, leaves = self._description.time_limit, list_leaves(self.observation_space)
        is_control_task = isinstance(self.action_space, gym.spaces.Box) or all(
            leaf.type == "vector" and leaf.space.dtype.kind == "f" for leaf in leaves
        )
        if not is_control_task or time_limit == math.inf:
            return 1
        return min(math.ceil(time_limit / max_decisions), MAX_DEFAULT_REPEAT)

    def make_env(self, render_mode: str | None = None) -> Env:
        """Return one environment. `render_mode` is passed on only if it is given."""
        return self._wrap(self._make_base_env(render_mode))

    def make_vector_env(
        self,
        num_envs: int,
        autoreset_mode: AutoresetMode | str = AutoresetMode.DISABLED,
        vectorization_mode: str | None = None,
    ) -> VectorEnv:
        """Return a `make_vec` of the task. Raises `MemoryError` first if `num_envs` environments would not fit."""
        options: dict[str, Any] = {"autoreset_mode": autoreset_mode, "vectorization_mode": vectorization_mode}
        if self._entry_point.startswith("resim_envs.") and not self._description.has_wrappers:
            return make_vec(self._source, num_envs, **options, **self._kwargs)  # a native vector environment
        if num_envs > 8 * MEMORY_SAMPLE_SIZE:
            require_memory(num_envs * self._env_bytes, f"{num_envs:,} environments", "--num-envs")
        return make_vec(self.make_env, num_envs, **options)

    @cached_property
    def _source(self) -> EnvSpec | Callable[..., Env]:
        if callable(self.env_id):
            return self.env_id
        module_name, _, name = self.env_id.rpartition(":")
        if module_name:
            module = import_user_module(module_name)
            if callable(factory := getattr(module, name, None)) and name not in gym.registry:
                return factory
        register_extra(name)
        return _find_spec(name)

    @cached_property
    def _kwargs(self) -> dict[str, Any]:
        try:
            kwargs = json.loads(self.env_kwargs) if isinstance(self.env_kwargs, str) else self.env_kwargs
        except json.JSONDecodeError:
            kwargs = None
        if not isinstance(kwargs, Mapping):
            raise ValueError(
                f"""--env-kwargs must be a JSON object such as '{{"tolerance": 0.002}}', got {self.env_kwargs}"""
            )
        return {**KWARGS_BY_ENTRY_POINT.get(self._entry_point, {}), **kwargs}

    @property
    def _entry_point(self) -> str:
        return str(self._source.entry_point) if isinstance(self._source, EnvSpec) else ""

    @property
    def _has_atari_frames(self) -> bool:
        return self._entry_point.startswith("ale_py.") and self._kwargs.get("obs_type") != "ram"

    def _make_base_env(self, render_mode: str | None) -> Env:
        kwargs: dict[str, Any] = self._kwargs | ({"render_mode": render_mode} if render_mode else {})
        if self._has_atari_frames:
            import ale_py

            ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
            env = gym.make(self._source, disable_env_checker=True, **ATARI_KWARGS | kwargs)  # type: ignore[arg-type]
            return gym.wrappers.AtariPreprocessing(env, noop_max=0)
        if isinstance(self._source, EnvSpec):
            try:
                return gym.make(self._source, **kwargs)
            except AssertionError as error:
                if self._entry_point.startswith("gymnasium_robotics."):
                    raise ImportError(
                        f"{self.env_id} does not build on this MuJoCo; pip install 'resim-envs[robotics]' installs "
                        "one on which it does"
                    ) from error
                raise
        time_limit = kwargs.pop("max_episode_steps", None)
        env = _require_env(self._source(**kwargs), f"--env-id {self.env_id}")
        return env if time_limit is None else gym.wrappers.TimeLimit(env, time_limit)

    def _wrap(self, env: Env) -> Env:
        for wrapper in [self.wrappers] if isinstance(self.wrappers, str) else self.wrappers:
            function = import_object(wrapper) if isinstance(wrapper, str) else wrapper
            env = _require_env(function(env), f"--wrappers {wrapper}")
        if self.preprocess:
            env = self.preprocess(env)
        elif self._has_atari_frames:
            env = gym.wrappers.FrameStackObservation(env, ATARI_STACK_SIZE)
        elif get_facts(env).is_minigrid and get_minigrid_view_shape(env):
            env = MiniGridSymbols(env)
        return env if self.action_repeat == 1 else ActionRepeat(env, self.action_repeat)

    @cached_property
    def _description(self) -> _Description:
        base_env = self._make_base_env(None)
        with closing(self._wrap(base_env)) as env:
            facts, layers = get_facts(env), _list_layers(env)
            limits = [layer._max_episode_steps for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)]
            time_limit = min([facts.get_time_limit(env.unwrapped), *limits])
            return _Description(env.observation_space, env.action_space, time_limit, facts, env is not base_env)

    @cached_property
    def _env_bytes(self) -> float:
        """The memory of one environment after a reset, without what the first one loads for all."""
        with ExitStack() as stack:
            resident_bytes = []
            for _ in range(MEMORY_SAMPLE_SIZE):
                stack.enter_context(self.make_env()).reset(seed=0)
                resident_bytes.append(get_resident_bytes())
        return (resident_bytes[-1] - resident_bytes[0]) / (MEMORY_SAMPLE_SIZE - 1)


def _list_layers(env: Env) -> Iterator[Env]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def _require_env(result: Any, source: str) -> Env:
    if not isinstance(result, gym.Env):
        raise TypeError(f"{source} must return a Gymnasium environment, got a {type(result).__name__}")
    return result
