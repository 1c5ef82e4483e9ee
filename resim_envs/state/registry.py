"""Which adapter serves which class. Libraries' classes are listed by name, so that none has to be imported."""

from __future__ import annotations

import importlib
from typing import Any

from resim_envs.state.adapter import Adapter, is_library_class, is_transparent_wrapper

_STATELESS = (
    *("PassiveEnvChecker", "OrderEnforcing", "RepeatAction", "TransformAction", "DiscretizeAction", "TransformReward"),
    *("TransformObservation", "DiscretizeObservation", "ArrayConversion", "AddWhiteNoise", "ObstructView"),
)
_META_WORLD_WRAPPERS = ("AutoTerminateOnSuccessWrapper", "RandomTaskSelectWrapper", "PseudoRandomTaskSelectWrapper")
# (package, class name) -> "file in adapters/.adapter". The first match along a layer's MRO wins.
_SHIPPED = {
    ("resim_envs", "Restorable"): "wrappers.Tracker",
    **{("gymnasium", name): "wrappers.Stateless" for name in _STATELESS},
    **{("gymnasium", name): "wrappers.FrameRecorder" for name in ("RenderCollection", "RecordVideo", "HumanRendering")},
    ("gymnasium", "Wrapper"): "wrappers.WrapperAdapter",
    ("gymnasium", "RecordEpisodeStatistics"): "wrappers.EpisodeStatistics",
    ("gymnasium", "NormalizeObservation"): "wrappers.ObservationNormalizer",
    ("gymnasium", "NormalizeReward"): "wrappers.RewardNormalizer",
    ("gymnasium", "TimeAwareObservation"): "frames.TimeAware",
    ("gymnasium", "FrameStackObservation"): "frames.FrameStack",
    ("gymnasium", "DelayObservation"): "frames.Delay",
    ("gymnasium", "MaxAndSkipObservation"): "frames.MaxAndSkip",
    ("gymnasium", "AtariPreprocessing"): "frames.AtariPreprocessing",
    ("stable_baselines3", "Monitor"): "wrappers.Monitor",
    ("gymnasium", "CartPoleEnv"): "classic_control.StateObservation",
    ("gymnasium", "MountainCarEnv"): "classic_control.StateObservation",
    ("gymnasium", "Continuous_MountainCarEnv"): "classic_control.StateObservation",
    ("gymnasium", "PendulumEnv"): "classic_control.ClassicControl",
    ("gymnasium", "AcrobotEnv"): "classic_control.ClassicControl",
    ("gymnasium", "FrozenLakeEnv"): "toy_text.Table",
    ("gymnasium", "CliffWalkingEnv"): "toy_text.Table",
    ("gymnasium", "TaxiEnv"): "toy_text.Taxi",
    ("gymnasium", "BlackjackEnv"): "toy_text.Blackjack",
    ("gymnasium", "MujocoEnv"): "mujoco.Mujoco",
    ("gymnasium_robotics", "MujocoRobotEnv"): "robotics.Robot",
    ("gymnasium_robotics", "MujocoManipulateEnv"): "robotics.Manipulate",
    ("gymnasium_robotics", "PointMazeEnv"): "robotics.Maze",
    ("gymnasium_robotics", "AntMazeEnv"): "robotics.Maze",
    ("gymnasium_robotics", "KitchenEnv"): "robotics.Kitchen",
    ("minigrid", "MiniGridEnv"): "minigrid.MiniGrid",
    ("ale_py", "AtariEnv"): "ale.Atari",
    ("shimmy", "DmControlCompatibilityV0"): "third_party.DmControl",
    ("metaworld", "SawyerXYZEnv"): "third_party.MetaWorld",
    **{("metaworld", name): "wrappers.PassThrough" for name in _META_WORLD_WRAPPERS},
    ("highway_env", "AbstractEnv"): "third_party.Highway",
    ("minatar", "BaseEnv"): "third_party.MinAtar",
}
_SHIPPED_VECTOR = {
    "VectorWrapper": "vector_wrappers.VectorWrapperAdapter",
    "RecordEpisodeStatistics": "vector_wrappers.EpisodeStatistics",
    "NormalizeObservation": "vector_wrappers.ObservationNormalizer",
    "NormalizeReward": "vector_wrappers.RewardNormalizer",
}
_registered: dict[type, type[Adapter]] = {}


def register_adapter(layer_class: type, adapter: type[Adapter]) -> None:
    """Serve `layer_class` and its subclasses with `adapter`. Call it before their first snapshot, in every process."""
    if not isinstance(layer_class, type) or not (isinstance(adapter, type) and issubclass(adapter, Adapter)):
        raise TypeError(f"register_adapter takes a class and a subclass of Adapter, got {layer_class!r}, {adapter!r}")
    _registered[layer_class] = adapter


def is_native(env: Any) -> bool:
    """Return whether an environment, or its class, is a `NativeTask`."""
    return hasattr(env, "get_rows") and hasattr(env, "set_rows")


def has_stock_adapter(task: Any) -> bool:
    """Return whether `task` is a library's class for which this package has, and tests, an adapter."""
    return is_library_class(type(task)) and (is_native(task) or any(map(_get_shipped_name, type(task).__mro__)))


def create_adapter(layer: Any) -> Adapter:
    """Return a new adapter for one environment or wrapper."""
    for cls in type(layer).__mro__:
        if cls in _registered:
            return _registered[cls](layer)
        if name := _get_shipped_name(cls):
            is_task = name == "wrappers.WrapperAdapter" and not is_transparent_wrapper(type(layer))
            return Adapter(layer) if is_task else _import_adapter(name)(layer)
    if is_native(layer):
        return _import_adapter("native.Native")(layer)
    if [type(vars(layer).get(name)).__name__ for name in ("model", "data")] == ["MjModel", "MjData"]:
        return _import_adapter("mujoco.Mujoco")(layer)
    return Adapter(layer)


def _get_shipped_name(cls: type) -> str | None:
    if cls.__module__.startswith(("gymnasium.vector.", "gymnasium.wrappers.vector.")):
        return _SHIPPED_VECTOR.get(cls.__name__)
    return _SHIPPED.get((cls.__module__.partition(".")[0], cls.__name__))


def _import_adapter(name: str) -> type[Adapter]:
    module, _, adapter = name.partition(".")
    return getattr(importlib.import_module(f"resim_envs.state.adapters.{module}"), adapter)
