"""Demonstrations from `Trajectory` files and Minari datasets, checked by replaying them in the task."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from resim_envs.search.minari_files import MinariEpisode, MinariFiles, find_minari_files
from resim_envs.search.recording import TrajectoryRecorder
from resim_envs.search.stepping import Simulator
from resim_envs.state import SnapshotError
from resim_envs.state.trajectory import Trajectory, map_batch
from resim_envs.tasks import Task

MAX_DEMONSTRATION_STEPS = 1_000_000
TOLERANCE = 1e-4  # relative and absolute


class Demonstrations(NamedTuple):
    """What `load_demonstrations` returns."""

    trajectories: list[Trajectory]
    step_count: int
    """The simulator steps that replaying them took."""


def read_action_repeat(path: str | os.PathLike[str]) -> int | None:
    """Return the action repeat that the demonstrations at `path` need, or None if they can be loaded with any."""
    if files := find_minari_files(Path(path)):
        return files.action_repeat if files.action_repeat > 1 else None
    return Trajectory.load(_list_trajectory_files(Path(path))[0]).action_repeat


def load_demonstrations(path: str | os.PathLike[str], task: Task) -> Demonstrations:
    """Return the demonstrations in a `Trajectory` file, a directory of them, or a Minari dataset's directory.

    Each is replayed in `task`. One that does not replay, or belongs to another task, raises a `ValueError` that names
    it. No code that a file names is run.
    """
    if files := find_minari_files(Path(path)):
        return _load_minari_dataset(files, task)
    trajectories = {file: Trajectory.load(file) for file in _list_trajectory_files(Path(path))}
    _require_step_limit(path, sum(map(len, trajectories.values())))
    with closing(task.make_vector_env(1)) as envs:
        simulator = Simulator(envs, task.success_criterion, task.action_repeat)
        simulator.reset([0], np.random.default_rng(0))
        for file, trajectory in trajectories.items():
            with _name_errors(str(file)):
                _verify_trajectory(simulator, trajectory)
    return Demonstrations(list(trajectories.values()), simulator.step_count)


def _list_trajectory_files(path: Path) -> list[Path]:
    if not path.exists():
        raise FileNotFoundError(f"there are no demonstrations at {path}: no such file or directory")
    files = sorted(file for file in path.glob("*.resim") if not file.name.startswith(".")) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} contains neither trajectory files (*.resim) nor a Minari dataset (metadata.json)")
    return files


def _require_step_limit(path: str | os.PathLike[str], step_count: int) -> None:
    if not 0 < step_count <= MAX_DEMONSTRATION_STEPS:
        raise ValueError(f"{path} contains {step_count:,} steps; demonstrations need 1 to {MAX_DEMONSTRATION_STEPS:,}")


class _ReplayError(Exception):
    """A demonstration differs from what the task does."""


@contextmanager
def _name_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SnapshotError as error:
        raise ValueError(f"the demonstration {name} belongs to another task: {error}") from None
    except _ReplayError as error:
        raise ValueError(
            f"the demonstration {name} does not replay in this task: {error}. Check that --env-id, --env-kwargs and "
            "--wrappers are those that it was recorded with"
        ) from None


def _verify_trajectory(simulator: Simulator, trajectory: Trajectory) -> None:
    if trajectory.action_repeat != simulator.action_repeat:
        raise _ReplayError(f"it needs --action-repeat {trajectory.action_repeat}, not {simulator.action_repeat}")
    records = simulator.sub_envs.to_records(trajectory.snapshots)
    records_by_step = dict(zip(trajectory.snapshot_steps.tolist(), records, strict=True))
    if not records_by_step:
        raise _ReplayError("it has no snapshot")
    if trajectory.actions.shape[1:] != simulator.actions.shape[1:]:
        raise _ReplayError(f"its actions have shape {trajectory.actions.shape[1:]}, not {simulator.actions.shape[1:]}")

    def find_step_difference(step: int, is_restored: bool) -> str | None:
        if is_restored:
            simulator.restore([0], [records_by_step[step]])
        simulator.actions = trajectory.actions[step : step + 1]
        observations, rewards, terminated, truncated, _, _ = simulator.step()
        is_last = step == len(trajectory) - 1
        return _find_difference(
            observation=(observations, map_batch(lambda array: array[step + 1 : step + 2], trajectory.observations)),
            reward=(rewards[0], trajectory.rewards[step]),
            termination=(terminated[0], is_last and trajectory.terminated),
            truncation=(truncated[0] and not is_last, False),
        )

    first_step = min(records_by_step)
    for step in range(first_step, len(trajectory)):
        difference = find_step_difference(step, step == first_step)
        if difference and step in records_by_step:
            # The search saves a state whenever it gives an episode its full time limit again.
            difference = find_step_difference(step, True)
        if difference:
            raise _ReplayError(f"at step {step + 1} {difference}")


def _load_minari_dataset(files: MinariFiles, task: Task) -> Demonstrations:
    _require_step_limit(files.directory, files.step_count)
    trajectories = []
    with closing(task.make_env()) as env:
        for episode in files.read_episodes():
            with _name_errors(f"{files.directory}, episode {episode.index},"):
                if files.action_repeat not in (1, task.action_repeat):
                    raise _ReplayError(f"it needs --action-repeat {files.action_repeat}, not {task.action_repeat}")
                trajectories.append(_replay_episode(env, task, episode, task.action_repeat // files.action_repeat))
    return Demonstrations(trajectories, files.step_count * files.action_repeat)


def _replay_episode(env: gym.Env[Any, Any], task: Task, episode: MinariEpisode, group_size: int) -> Trajectory:
    """Replay `episode` exactly, and record each `group_size` of its steps as one step, with their mean action."""
    if episode.seed is None:
        raise _ReplayError("it was recorded without a seed")
    space = env.action_space
    is_continuous = isinstance(space, gym.spaces.Box) and space.dtype.kind == "f"
    if np.shape(episode.actions)[1:] != space.shape or not (is_continuous or all(map(space.contains, episode.actions))):
        raise _ReplayError(f"its actions are not in the task's action space, {space}")
    recorder = TrajectoryRecorder(env, episode.seed, episode.options, task.success_criterion)
    # Observations are comparable unless the task preprocesses those that were recorded, or the dataset compresses them.
    is_comparable = episode.observations is not None and _list_shapes(recorder.observations[0]) == [
        shape[1:] for shape in _list_shapes(episode.observations)
    ]

    def require_observation(step: int, observation: Any, **others: tuple[Any, Any]) -> None:
        if is_comparable:
            others = {"observation": (observation, map_batch(lambda array: array[step], episode.observations))} | others
        if difference := _find_difference(**others):
            raise _ReplayError(f"{f'at step {step}' if step else f'after reset(seed={episode.seed})'} {difference}")

    require_observation(0, recorder.observations[0])
    for start in range(0, len(episode.actions), group_size):
        recorder.save_snapshot()
        actions, total_reward = episode.actions[start : start + group_size], 0.0
        with _divide_action_repeat(env, group_size):
            for step, action in enumerate(actions, start):
                observation, reward, terminated, truncated, info = recorder.env.step(action)
                total_reward += float(reward)
                require_observation(
                    step + 1,
                    observation,
                    reward=(reward, episode.rewards[step]),
                    termination=(terminated, episode.terminations[step]),
                    truncation=(truncated and step + 1 < len(episode.actions), False),
                )
        action = actions.mean(axis=0) if is_continuous else actions[len(actions) // 2]
        recorder.add_step(action, observation, total_reward, terminated, info)
    return recorder.make_trajectory()


@contextmanager
def _divide_action_repeat(env: gym.Env[Any, Any], divisor: int) -> Iterator[None]:
    """Change the repeat of the `ActionRepeat` wrapper `env` for some steps. Snapshots have to contain the task's."""
    if divisor == 1:
        yield
        return
    action_repeat = env.get_wrapper_attr("action_repeat")
    env.set_wrapper_attr("action_repeat", action_repeat // divisor)
    try:
        yield
    finally:
        env.set_wrapper_attr("action_repeat", action_repeat)


def _list_values(value: Any) -> list[Any]:
    """Return the numeric arrays of an observation or a batch, with dictionaries in the order of their keys."""
    if isinstance(value, dict):
        return [array for key in sorted(value) for array in _list_values(value[key])]
    if isinstance(value, tuple):
        return [array for part in value for array in _list_values(part)]
    return [array] if (array := np.asarray(value)).dtype.kind in "biuf" else []


def _list_shapes(value: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in _list_values(value)]


def _find_difference(**pairs: tuple[Any, Any]) -> str | None:
    """Describe the first (actual, recorded) pair whose values differ."""
    for name, (actual, recorded) in pairs.items():
        if _list_shapes(actual) != _list_shapes(recorded):
            return f"the {name} has shapes {_list_shapes(actual)}, but {_list_shapes(recorded)} were recorded"
        for actual_array, recorded_array in zip(_list_values(actual), _list_values(recorded), strict=True):
            if (differs := ~np.isclose(actual_array, recorded_array, TOLERANCE, TOLERANCE)).any():
                return f"the {name} has {actual_array[differs][0]} where {recorded_array[differs][0]} was recorded"
    return None
