"""Wrappers of vector environments. Their state belongs to the environment as a whole."""

from __future__ import annotations

import functools
import time
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import vector
from numpy.typing import NDArray

from resim_envs.state import format_1
from resim_envs.state.adapter import Adapter
from resim_envs.state.adapters.wrappers import convert_arrays, is_array_conversion, normalize_frozen
from resim_envs.state.autoreset import Mask
from resim_envs.state.code_usage import get_code_usage
from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.graph.object_graph import ObjectGraph
from resim_envs.state.rng import Brancher


class VectorWrapperAdapter(Adapter):
    """Any vector wrapper: all that is reachable from its attributes, and what its `get_snapshot` returns."""

    per_sub_env: frozenset[str] = frozenset()
    """The attributes with an entry for each sub-environment that `notify_restored` takes care of."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._is_from_gymnasium = type(env).__module__.startswith("gymnasium.")
        self._converts = is_array_conversion(env)
        self.stateful = not self._is_from_gymnasium or type(self) is not VectorWrapperAdapter

    @functools.cached_property
    def _graph(self) -> ObjectGraph:
        """This package's wrappers return all their state from `get_snapshot`, so their graph is empty."""
        if self.is_stock and self.saves_itself:
            return ObjectGraph({})
        names = self.excluded_names | get_code_usage([self.env]).unsampled_space_names | {"env"}
        return ObjectGraph({"0": self.env}, lambda env: names if env is self.env else None)

    def save_all(self) -> tuple[Any, ...]:
        """Return the wrapper's name and state."""
        self.check_savable()
        state = self._graph.save()
        if state.topology.opaque_indices and not self.saves_itself:
            name = state.topology.nodes[state.topology.opaque_indices[0]].name
            raise SnapshotError(
                f"cannot save {self.name}, which contains a {name}; add get_snapshot() and set_snapshot(data)"
            )
        return self.name, deepcopy(self.env.get_snapshot() if self.saves_itself else self.save()), state

    def load_all(self, saved: tuple[Any, ...], brancher: Brancher | None) -> None:
        """Restore what `save_all` returned."""
        data = deepcopy(saved[1])
        if len(saved) == 3:
            self._graph.load(saved[2], LoadOptions(brancher, env_classes=[type(self.env)]))
        elif not self.saves_itself:
            format_1.load_layer(self, data, brancher)
            return
        self.env.set_snapshot(data) if self.saves_itself else self.load(data, None)

    def check_partial_restore(self) -> None:
        """Raise for a wrapper that has state for each sub-environment and cannot be told that one was restored."""
        if not self.stateful or hasattr(self.env, "members_restored"):
            return
        for name, value in vars(self.env).items():
            batched = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)
            if batched and len(value) == self.env.num_envs and name not in self.per_sub_env | self.excluded_names:
                raise SnapshotError(
                    f"cannot restore single sub-environments through {self.name}, whose attribute `{name}` has an "
                    "entry for each; give it a method members_restored(indices) that starts those entries afresh"
                )

    def notify_restored(self, indices: NDArray[np.intp], done: Mask) -> None:
        """Tell the wrapper that sub-environments were restored without its own state."""
        if hasattr(self.env, "members_restored"):
            self.env.members_restored(indices)

    def observe(self, inner: Any) -> Any:
        if self._converts:
            return convert_arrays(self.env, inner)
        if not callable(getattr(self.env, "observations", None)):
            if self.env.single_observation_space.shape != self.env.env.single_observation_space.shape:
                raise SnapshotError(f"{self.name} changes observations; move that to a method observations(inner)")
            return inner
        if self._is_from_gymnasium:
            return self.env.observations(inner)
        before = self._graph.save()
        observations = deepcopy(self.env.observations(inner))
        self._graph.load(before, LoadOptions(env_classes=[type(self.env)]))
        return observations

    def pass_info(self, info: Any) -> Any:
        """Return an info as the wrapper hands it on."""
        return self.env._convert_info_to_list(info) if isinstance(self.env, vector.DictInfoToList) else info


def _get_pending_resets(wrapper: Any, done: Mask) -> Mask:
    """Return which of the restored sub-environments spend their next step on a reset."""
    return done & (wrapper._autoreset_mode is not AutoresetMode.SAME_STEP)


class EpisodeStatistics(VectorWrapperAdapter):
    """`RecordEpisodeStatistics`: a restored sub-environment's episode counts from where it resumed."""

    ignored = frozenset({"episode_start_times"})
    per_sub_env = frozenset({"episode_returns", "episode_lengths", "prev_dones"})

    def load(self, data: Any, rng: np.random.Generator | None) -> None:
        self.env.episode_start_times[:] = time.perf_counter()

    def notify_restored(self, indices: NDArray[np.intp], done: Mask) -> None:
        env = self.env
        env.episode_returns[indices] = env.episode_lengths[indices] = 0
        env.episode_start_times[indices] = time.perf_counter()
        env.prev_dones = env.prev_dones.copy()  # It is also a mask in an info that the caller still references.
        env.prev_dones[indices] = _get_pending_resets(env, done)
        super().notify_restored(indices, done)


class ObservationNormalizer(VectorWrapperAdapter):
    """`NormalizeObservation`."""

    normalizes = True
    ignored = frozenset({"_update_running_mean"})

    def observe(self, inner: Any) -> Any:
        return normalize_frozen(self.env, self.env.observations, inner)


class RewardNormalizer(VectorWrapperAdapter):
    """`NormalizeReward`: a restored sub-environment's discounted return starts afresh."""

    normalizes = True
    ignored = frozenset({"_update_running_mean"})
    per_sub_env = frozenset({"accumulated_reward", "_prev_dones"})

    def notify_restored(self, indices: NDArray[np.intp], done: Mask) -> None:
        self.env.accumulated_reward[indices] = 0
        self.env._prev_dones[indices] = _get_pending_resets(self.env, done)
        super().notify_restored(indices, done)
