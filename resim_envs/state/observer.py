"""Computing the current observation of a stack again, without side effects."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from resim_envs.state.adapter import Adapter
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.layer_states import LayerStates
from resim_envs.state.probing import is_pass_through, make_observation_error, probe_observation
from resim_envs.state.tree_nodes import is_same_tree


def copy_observation(observation: Any) -> Any:
    """Return a deep copy, quickly for arrays and dicts of them."""
    if type(observation) is np.ndarray and observation.dtype != object:
        return observation.copy()
    if type(observation) is dict:
        return {key: copy_observation(value) for key, value in observation.items()}
    return observation if type(observation) in (int, str) else deepcopy(observation)


def compute_observation(
    states: LayerStates,
    adapters: Sequence[Adapter],
    inner: Any = None,
    restart: bool | None = None,
    strict: bool = False,
) -> Any:
    """Return the observation of the last of `adapters`, given `inner`, that of the layer below the first.

    `restart` is None unless the goal has just changed. With `strict`, an observation that depends on side effects of
    computing it, and so is not the one that was returned, raises `SnapshotError`.
    """
    for adapter in adapters:
        if adapter.observes_exactly:
            inner = adapter.observe(inner) if restart is None else adapter.observe_new_goal(inner, restart)
        elif adapter.changes_observation and not (adapter.passes_observation and is_pass_through(adapter)):
            inner = _observe_guarded(states, adapter, inner, restart, strict)
    return copy_observation(inner)


def _observe_guarded(states: LayerStates, adapter: Adapter, inner: Any, restart: bool | None, strict: bool) -> Any:
    """Run a layer's user-defined code, and undo what it does to the state."""
    if restart is not None and type(adapter).observe_new_goal is not Adapter.observe_new_goal:
        adapter.observe_new_goal(inner, restart)
    before = states.save()
    try:
        observation = copy_observation(adapter.observe(inner))
        is_repeatable = not strict or is_same_tree(before, states.save())
        if is_repeatable and adapter.needs_probe():
            observation, is_known = probe_observation(adapter, inner, observation)
            is_repeatable = is_known or is_same_tree(before, states.save())
    finally:
        if not is_same_tree(before, states.save()):
            states.load(*before, LoadOptions(), is_scanned=True)
    if not is_repeatable:
        raise make_observation_error(adapter, "computing it changes its state or samples random numbers")
    return observation
