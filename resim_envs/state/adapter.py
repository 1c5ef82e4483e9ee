"""What the package knows about one layer of an environment: the base class of all adapters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from numpy.typing import NDArray

from resim_envs.state.bytecode import get_assigned_names
from resim_envs.state.classes import cache_per_class, get_module
from resim_envs.state.errors import SnapshotError
from resim_envs.state.parameters import (
    describe_parameters,
    drop_defaults,
    format_value,
    get_constructor_defaults,
    is_display_parameter,
    is_task_parameter,
    read_parameter_attributes,
)

STACK_ATTRIBUTE = "_resim_stack"
"""The attribute in which an environment stores its adapters."""
NON_STATE_NAMES = frozenset(
    {"spec", "_cached_spec", "metadata", "_metadata", "render_mode", "closed", "__orig_class__"}
    | {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "_resim_group", STACK_ATTRIBUTE}
)
RESTORABLE_ADVICE = "before reset(), wrap the outermost layer in resim_envs.state.Restorable, as make_vec does"
_CAMERA_PARAMETERS = frozenset({"render_mode", "camera_id", "camera_name", "default_camera_config"})
_LIBRARIES = ("gymnasium.", "gymnasium_robotics.", "ale_py.", "minigrid.", "resim_envs.")
_OBSERVERS = ("_get_obs", "_get_ob", "get_obs", "_get_observation", "get_observation", "_observe", "_obs")


def is_library_class(cls: Any) -> bool:
    """Return whether `cls` is defined by one of the libraries whose behavior the adapters know."""
    return f"{get_module(cls)}.".startswith(_LIBRARIES)


@cache_per_class
def is_transparent_wrapper(cls: type) -> bool:
    """Return whether `cls` is a wrapper of one fixed environment. One that exchanges it counts as a task."""
    user_classes = (base for base in cls.__mro__ if not is_library_class(base))
    return issubclass(cls, gym.Wrapper) and not any("env" in get_assigned_names(base, False) for base in user_classes)


def list_layers(env: Any) -> list[Any]:
    """Return `env` and the layers below it, outermost first."""
    layers = [env]
    while is_transparent_wrapper(type(layers[-1])):
        layers.append(layers[-1].env)
    return layers


def compute_euclidean_distance(achieved: Any, desired: Any, goal_ndim: int = 1) -> NDArray[Any]:
    """Return the distances between goals whose values lie along the last `goal_ndim` axes."""
    differences = np.subtract(achieved, desired, dtype=np.float64)
    return np.sqrt(np.square(differences).sum(axis=tuple(range(-goal_ndim, 0))))


def _takes_no_arguments(function: Any) -> bool:
    if not callable(function):
        return False
    parameters = inspect.signature(function).parameters.values()
    return all(
        item.default is not item.empty or item.kind in (item.VAR_POSITIONAL, item.VAR_KEYWORD) for item in parameters
    )


class Adapter:
    """Serves one layer, `env`: an environment or a wrapper.

    All that is reachable from the layer's attributes is saved, apart from those named in `ignored`. A subclass adds
    the state that attributes do not show with `save` and `load`, and is put to use by `register_adapter`.
    """

    ignored: frozenset[str] = frozenset()
    """Attributes that are not state, or whose state `save` covers."""
    learned: frozenset[str] = frozenset()
    """Attributes that outlive episodes, and that `restore_state(..., learned=False)` leaves alone."""
    constants: frozenset[str] = frozenset()
    """Attributes that the library's class never changes. They are saved for users' subclasses, which may."""
    display_parameters: frozenset[str] = frozenset()
    """Parameters of the constructor that decide only how the task is rendered."""
    stateful = True
    """Whether the layer has episode state. Only such layers decide whether a snapshot is compatible."""
    is_recorder = False
    """Whether the layer only records what passes through it."""
    normalizes = False
    """Whether observations or rewards depend on the learned attributes."""
    observes_exactly = False
    """Whether `observe` is known to repeat the last observation, without side effects."""
    has_slow_observation = False
    """Whether `observe` costs much of a step, so that a record rather stores an observation that is at hand."""
    observes_elapsed_steps = False
    """Whether the observation shows the episode's elapsed steps."""
    changes_observation = True
    """Whether the layer's observation may differ from that of the layer below."""
    passes_observation = False
    """Whether the observation is that of the layer below, unless a subclass's `step` or `reset` changes it."""
    is_tracker = False
    """Whether the layer is a `Restorable`."""
    has_mujoco_model = False
    """Whether the layer has the attributes `model` and `data`."""
    has_state_outside_row = False
    """Whether a native task has state that its row does not contain."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.name = type(env).__name__
        self.is_stock = is_library_class(type(env))
        self.saves_itself = hasattr(env, "get_snapshot")
        display_names = filter(is_display_parameter, get_constructor_defaults(type(env)) if not self.is_stock else ())
        self.excluded_names = NON_STATE_NAMES.union(
            self.ignored, display_names, self.constants if self.is_stock else ()
        )

    # What subclasses override.

    def save(self) -> Any:
        """Return the state that attributes do not show, as serializable data that the layer will not modify."""
        return None

    def load(self, data: Any, rng: np.random.Generator | None) -> None:
        """Restore what `save` returned, without modifying `data`. Given `rng`, seed hidden RNGs from it."""

    def check_savable(self) -> None:
        """Raise `SnapshotError` if the layer is configured in a way that cannot be saved."""
        if self.saves_itself != hasattr(self.env, "set_snapshot"):
            raise SnapshotError(f"{self.name} defines only one of get_snapshot() and set_snapshot(data); add the other")

    def resume(self) -> None:
        """Called after a restore that preserved the learned attributes."""

    def finish_restore(self, observation: Any, done: bool) -> None:
        """Called on every wrapper after a restore, with the stack's observation and whether its episode is done."""

    def get_elapsed_steps(self) -> int | None:
        """Return the steps since the last reset according to a `TimeLimit` at or below the layer, or None."""
        time_limits = (layer for layer in list_layers(self.env) if isinstance(layer, gym.wrappers.TimeLimit))
        return next((layer._elapsed_steps for layer in time_limits), None)

    def reset_elapsed_steps(self) -> None:
        """Set the layer's count of the episode's steps to zero."""
        if isinstance(self.env, gym.wrappers.TimeLimit):
            vars(self.env)["_elapsed_steps"] = 0

    def is_started(self) -> bool:
        """Return False if the layer is known never to have been reset."""
        return True

    def is_done(self) -> bool:
        """Return True if the layer is known to be at the end of an episode."""
        return False

    def check_observable(self) -> None:
        """Raise if `observe` would, for a layer that otherwise observes exactly."""

    def parameters(self) -> dict[str, Any]:
        """Return the settings that a snapshot must match, in addition to the attributes named as parameters."""
        constructor = inspect.signature(type(self.env).__init__)
        defaults = {name: format_value(item.default) for name, item in constructor.parameters.items()}
        arguments = getattr(self.env.spec, "kwargs", {})
        changed = {
            name: value
            for name, value in arguments.items()
            if name not in _CAMERA_PARAMETERS and format_value(value) != defaults.get(name)
        }
        return {**changed, "shapes": [self.env.observation_space.shape, self.env.action_space.shape]}

    def collect_parameters(self, dynamic_names: Collection[str]) -> dict[str, Any]:
        """Return all that a snapshot must match. `dynamic_names` are the attributes that episodes write."""
        parameters = self.parameters()
        attributes = read_parameter_attributes(self.env, dynamic_names)
        if self.is_stock:
            attributes |= {name: vars(self.env)[name] for name in self.constants & vars(self.env).keys()}
        names = filter(is_task_parameter, (parameters | attributes).keys() - self.display_parameters)
        return drop_defaults(type(self.env), {name: (parameters | attributes)[name] for name in names})

    def describe(self, dynamic_names: Collection[str] | None) -> str:
        """Return the text by which a snapshot recognizes this layer: that of format 1 if `dynamic_names` is None."""
        parameters = self.parameters() if dynamic_names is None else self.collect_parameters(dynamic_names)
        return describe_parameters(self.name, parameters)

    def observe(self, inner: Any) -> Any:
        """Return the layer's current observation. `inner` is that of the layer below, or None if there is none."""
        if self.observer_name is None:
            raise SnapshotError(
                f"cannot tell the current observation of {self.name}: give it a method _get_obs(), or, "
                f"{RESTORABLE_ADVICE}"
            )
        return getattr(self.env, self.observer_name)()

    @functools.cached_property
    def observer_name(self) -> str | None:
        """The layer's method that computes its observation, if it has one."""
        return next((name for name in _OBSERVERS if _takes_no_arguments(getattr(self.env, name, None))), None)

    def observe_new_goal(self, inner: Any, restart: bool) -> Any:
        """Like `observe`, after the goal was changed. On a `restart`, discard all that shows the old goal."""
        return self.observe(inner)

    def needs_probe(self) -> bool:
        """Return whether `observe` ignores what a subclass's `step` or `reset` may do to the observation."""
        return False

    def info(self) -> dict[str, Any]:
        """Return the part of an info that follows from the state alone."""
        return {}

    # Goals, for the innermost layer. The defaults follow the protocol for user-defined tasks.

    def has_goals(self) -> bool:
        """Return whether the goal methods work. It is known before the first reset."""
        return hasattr(self.env, "set_goal")

    def achieved_goal(self) -> NDArray[Any]:
        """Return the goal that the current state achieves."""
        return self._read_goal("achieved_goal")

    def desired_goal(self) -> NDArray[Any]:
        """Return the current goal."""
        return self._read_goal("desired_goal")

    def set_goal(self, goal: NDArray[Any]) -> None:
        """Make `goal`, a validated array that the layer may store, the current goal."""
        self.env.set_goal(goal)

    def goal_distance(self, achieved: NDArray[Any], desired: NDArray[Any]) -> NDArray[Any]:
        """Return the distances between two batches of goals."""
        if hasattr(self.env, "goal_distance"):
            return self.env.goal_distance(achieved, desired)
        return compute_euclidean_distance(achieved, desired, self._goal_ndim)

    @functools.cached_property
    def _goal_ndim(self) -> int:
        return self.desired_goal().ndim

    def _read_goal(self, name: str) -> NDArray[Any]:
        if not hasattr(type(self.env), name) and not hasattr(self.env, name):
            if getattr(self.env, "_np_random", None) is None:
                raise ResetNeeded(f"{self.name} has no {name} yet; call reset() first")
            raise SnapshotError(f"{self.name} has set_goal but no {name}; add it as a property")
        goal = getattr(self.env, name)
        return np.array(goal() if callable(goal) else goal)

    def require_started(self) -> None:
        """Raise `ResetNeeded` unless the layer has a state."""
        if not self.is_started():
            raise ResetNeeded(f"{type(self.env.unwrapped).__name__} has no state yet; call reset() first")
