"""The flags that runs share, and their form in `config.json`."""

import dataclasses
import json
import math
import os
import sys
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, EnumType
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

import gymnasium as gym
import numpy as np
from tyro.conf import Suppress as PythonOnly

from resim_envs.tasks import Task

MAX_SEED = 2**32 - 1
OBJECT_KEY = "__object__"
"""Marks the description of a Python object in `config.json`."""
INVOCATION_FLAGS = ("run_dir", "resume", "reseed")
"""The flags that describe one invocation and are not stored, so that a run can be moved."""


@dataclass
class RunArgs:
    """Base of a trainer's `Args`, which adds `env_id`, `total_timesteps` and custom flags.

    Fields store booleans, numbers, strings, None, or tuples of those; NumPy scalars, lists and paths are converted. Any
    other object is recorded by its class name. A subclass's `__post_init__` calls this one and checks single flags.
    """

    CHANGEABLE: ClassVar[tuple[str, ...]] = (
        *("total_timesteps", "target_return", "target_success", "eval_fraction", "plots", "plot_coordinates", "cuda"),
        *("track", "wandb_project_name", "wandb_entity", "capture_video", "checkpoint_seconds", "quiet", "threads"),
    )
    """The flags that may take another value when a run is resumed."""

    _explicit_names: PythonOnly[Any] = dataclasses.field(default=None, kw_only=True, repr=False, compare=False)
    exp_name: str | None = None
    """the experiment's name in the run's name; by default the agent's"""
    seed: int = 1
    """seed of every random number generator"""
    run_dir: str | None = None
    """the run's directory; by default runs/{env_id}__{exp_name}__{seed}__{unix seconds}"""
    resume: str | None = None
    """continue the run in this directory, with its flags; a larger --total-timesteps extends it"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "resim-envs"
    """the Weights & Biases project"""
    wandb_entity: str | None = None
    """the Weights & Biases team or user"""
    capture_video: bool = False
    """record an episode of the policy periodically, in the run's videos directory"""
    save_model: bool = True
    """write checkpoints; without them a run cannot be evaluated, and resumes from its start"""
    checkpoint_seconds: float = 30.0
    """the minimum seconds between checkpoints; there is also one at the end and on Ctrl-C or SIGTERM"""
    cuda: bool = False
    """learn on the GPU"""
    torch_deterministic: bool = True
    """make torch's GPU kernels deterministic"""
    quiet: bool = False
    """show no progress bar"""

    def __new__(cls, *values: Any, **keywords: Any) -> Self:
        args, names = super().__new__(cls), [*list_flags(cls)[: len(values)], *keywords]
        if "_explicit_names" in names:  # `dataclasses.replace` passes its changes, then the other fields in order
            names = [*names[: names.index("_explicit_names")], *(keywords["_explicit_names"] or ())]
        vars(args)["_explicit_names"] = tuple(names)
        return args

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_explicit_names":
            vars(self)["_explicit_names"] += (name,) * (name in vars(self))  # an assignment after `__init__`
            vars(self)[name] = _convert_value(value)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and math.isnan(value):
                raise ValueError(f"{format_flag(name)} is nan; give a number")
            if name in ("run_dir", "resume") and value == "":
                raise ValueError(f"{format_flag(name)} is empty; give a directory")
        if not 0 <= self.seed <= MAX_SEED:
            raise ValueError(f"--seed is {self.seed}; give a number from 0 to {MAX_SEED}")
        if self.checkpoint_seconds < 0:
            raise ValueError(f"--checkpoint-seconds is {self.checkpoint_seconds}; give 0 (every epoch) or more")

    def validate(self) -> None:
        """Override to check flags against each other. `resolve_args` calls it once all defaults are applied."""

    def reject_flags(self, names: str, condition: str) -> None:
        """In `validate`: raise `ValueError` if one of the space-separated fields was given a non-default value."""
        for name in names.split():
            if name in self._explicit_names and getattr(self, name) != getattr(type(self), name):
                raise ValueError(f"{format_flag(name)} has no effect {condition}; drop the flag")

    @staticmethod
    def get_format_1_flags(flags: dict[str, Any]) -> dict[str, Any]:
        """Override to return the values that stand for the flags that a `config.json` of format 1 lacks."""
        return {}


@dataclass
class AgentArgs(RunArgs):
    """Base of an agent's `Args`: the flags that `TrainingRun` reads."""

    env_id: str | PythonOnly[Callable[..., Any]] = "SparseReacher-exp2"
    """the task: a registered id, module:Id, or a factory as module:function"""
    env_kwargs: str | PythonOnly[dict] = "{}"
    """its keyword arguments, as JSON"""
    wrappers: tuple[str | PythonOnly[Callable[..., Any]], ...] = ()
    """its wrappers, each as module:name, innermost first"""
    ends_on_success: bool = False
    """whether a terminated episode is a success, as in MountainCar"""
    action_repeat: int = 1
    """simulator steps for which each action is repeated"""
    total_timesteps: int = 1_000_000
    """the maximum number of training steps, those of resimulation, a search and action replay included"""
    target_return: float | None = None
    """stop once evaluation confirms this mean return on 100 fresh episodes"""
    target_success: float | None = None
    """stop once it confirms this success rate"""
    eval_fraction: float = 0.2
    """the fraction of the time for periodic evaluation, or half near a target; 0 disables all evaluation"""
    threads: int = 1
    """torch's threads; more help only with large batches"""
    plots: Literal["auto", "always", "never"] = "auto"
    """TensorBoard's plots; auto omits them from a run that succeeds within 10 s, always draws at least 5"""
    plot_coordinates: tuple[int, int] = (0, 1)
    """the two indices of the achieved goal, or else of the first vector that steps change, that plots show"""
    reseed: int | None = None
    """with --resume: continue with new random numbers, for example to avoid a state in which the task raises"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(self, 1, 10**12, "total_timesteps")
        require_within(self, 1, 4096, "threads action_repeat")
        require_within(self, 0, 1, "target_success")
        require_within(self, 0, 0.9, "eval_fraction")
        require_within(self, 0, MAX_SEED, "reseed")
        if not self.eval_fraction and (self.target_return, self.target_success) != (None, None):
            raise ValueError("--target-return and --target-success need evaluation, but --eval-fraction is 0")
        # What a command line can express is stored in that form, so that `resim eval` can make the task again.
        wrappers = self.wrappers if isinstance(self.wrappers, tuple) else (self.wrappers,)
        vars(self).update(env_id=_get_import_path(self.env_id), wrappers=tuple(map(_get_import_path, wrappers)))
        if not isinstance(self.env_kwargs, str) and not has_object(kwargs := _to_json(self.env_kwargs)):
            vars(self)["env_kwargs"] = json.dumps(kwargs)

    def make_task(self) -> Task:
        """Return the task that these flags name."""
        return Task.from_args(self)

    def make_eval_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """Return one environment for evaluation and videos. Override it if the policy needs other than the task's."""
        return self.make_task().make_env(render_mode)

    def migrate_checkpoint(self, state: Any) -> dict[str, Any]:
        """Override to convert a format-1 checkpoint into a state for each name that `register_state` is given."""
        return dict(state)


Args = TypeVar("Args", bound=RunArgs)


def format_flag(name: str) -> str:
    """Return a field's name as users type it."""
    return "--" + name.replace("_", "-")


def list_flags(cls: Any) -> list[str]:
    """Return the names of the fields that users can give."""
    return [field.name for field in dataclasses.fields(cls) if field.init and field.name != "_explicit_names"]


def require_within(settings: object, low: float, high: float, names: str) -> None:
    """Raise `ValueError` unless each of the space-separated fields `names` is None, or lies from `low` to `high`."""
    for name in names.split():
        validate_range(format_flag(name) if isinstance(settings, RunArgs) else name, getattr(settings, name), low, high)


def validate_range(label: str, value: float | None, low: float, high: float) -> None:
    """Raise a `ValueError` that names `label`, unless `value` is None or lies from `low` to `high`."""
    if value is not None and not low <= value <= high:
        raise ValueError(f"{label} is {value}; give a number from {low:,.16g} to {high:,.16g}")


def to_config(args: RunArgs) -> dict[str, Any]:
    """Return the flags as JSON values."""
    return {name: None if name in INVOCATION_FLAGS else _to_json(getattr(args, name)) for name in list_flags(args)}


def from_config(cls: type[RunArgs], values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Invert `to_config`, omitting objects. Raises `ValueError`, naming `source`, for an unknown flag or wrong type."""
    hints, names, flags = typing.get_type_hints(cls), list_flags(cls), {}
    for name, value in values.items():
        if name not in names:
            raise ValueError(f"{source} has a flag {name!r:.60} that this agent lacks; is it another agent's run?")
        if not has_object(value):
            if not (casts := _cast_value(_convert_value(value), hints[name])):
                raise ValueError(f"{source} gives {format_flag(name)} the impossible value {value!r:.60}")
            flags[name] = casts[0]
    return flags


def has_object(config_value: Any) -> bool:
    """Return whether a value of `config.json` contains the description of a Python object."""
    return f'{{"{OBJECT_KEY}":' in json.dumps(config_value)


def require_same_run(args: RunArgs, saved: Mapping[str, Any]) -> None:
    """Raise `ValueError` if `args` differ from the `saved` flags in one that a resume cannot change."""
    for name, value in to_config(args).items():
        if name not in args.CHANGEABLE and saved.get(name, value) != value:
            advice = "pass that object again, from Python" if has_object(saved[name]) else "drop the flag"
            raise ValueError(f"cannot resume with {format_flag(name)} {value}: the run has {saved[name]}; {advice}")


def _convert_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_convert_value, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _to_json(value: Any) -> Any:
    if isinstance(value := _convert_value(value), tuple):
        return list(map(_to_json, value))
    if isinstance(value, Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: _to_json(item) for key, item in value.items()}
        return {OBJECT_KEY: "dict", "items": _to_json(list(value.items()))}
    named = value if hasattr(value, "__qualname__") else type(value)
    return {OBJECT_KEY: f"{named.__module__}.{named.__qualname__}"}


def _get_import_path(value: Any) -> Any:
    """Return `module:name` for a class or function that another process can import, and any other value as it is."""
    module, name = getattr(value, "__module__", "__main__"), getattr(value, "__qualname__", "")
    is_importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is value
    return f"{module}:{name}" if is_importable else value


def _cast_value(value: Any, hint: Any) -> list[Any]:
    """Return the values of type `hint` that a JSON value can stand for: none, or one for each member of a union."""
    origin, options = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return [cast for option in options for cast in _cast_value(value, option)]
    if origin in (tuple, list) and isinstance(value, tuple):
        items = [[cast for option in options or [Any] for cast in _cast_value(item, option)] for item in value]
        return [tuple(casts[0] for casts in items)] if all(items) else []
    if isinstance(origin, EnumType):
        return [member for name, member in origin.__members__.items() if name == value]  # type: ignore[var-annotated]
    if origin in (int, float) and type(value) in (int, float):
        return [value] if origin is float else [] if value % 1 else [int(value)]
    is_instance = (
        isinstance(origin, type) and origin is not Any and isinstance(value, str if origin is Path else origin)
    )
    return [value] * (is_instance or origin is Any or (origin is Literal and value in options))
