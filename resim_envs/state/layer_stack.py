"""The layers of one environment: their adapters, their signature, and what can be read from them."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

from resim_envs.state import format_1
from resim_envs.state.adapter import Adapter, list_layers
from resim_envs.state.code_usage import get_code_usage
from resim_envs.state.global_rngs import GlobalRngs
from resim_envs.state.layer_states import LayerStates
from resim_envs.state.observer import compute_observation
from resim_envs.state.parameters import describe_parameters
from resim_envs.state.record import Signature
from resim_envs.state.registry import create_adapter, is_native


class LayerStack:
    """An environment and its wrappers. `adapters` has one adapter for each layer, innermost first."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.restorable: Any = env if hasattr(type(env), "resim_serve") else None
        """The outermost layer, if it is a `Restorable`."""
        self.verifier: Any = self.restorable and env.resim_verifier
        """The `Verifier` of `restorable`, if there is a factory for scratch instances."""
        self._bind_layers()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _bind_layers(self) -> None:
        self._layers = list_layers(self.env)
        self.adapters = [create_adapter(layer) for layer in reversed(self._layers)]
        self.base, self._wrappers = self.adapters[0], self.adapters[1:]
        self.usage = get_code_usage([item.env for item in self.adapters if not (item.is_tracker or item.is_recorder)])
        self.stateful = [adapter for adapter in self.adapters if adapter.stateful]
        self.in_rows = is_native(self.base.env) and len(self.stateful) == 1 and not self.base.has_state_outside_row
        self._is_normalized = any(adapter.normalizes for adapter in self.adapters)
        self._observes_exactly = all(adapter.observes_exactly for adapter in self.adapters)
        self._start_checks = [item for item in self.adapters if type(item).is_started is not Adapter.is_started]
        self._restore_hooks = [
            item for item in self._wrappers if type(item).finish_restore is not Adapter.finish_restore
        ]
        trackers = [index for index, adapter in enumerate(self.adapters) if adapter.is_tracker]
        self._tracker: Any = self.adapters[trackers[-1]].env if trackers else None
        """The outermost `Restorable`."""
        self._above_tracker = self.adapters[trackers[-1] + 1 :] if trackers else self.adapters
        self._rng_owner = self.adapters[trackers[0]].env if trackers else None
        vars(self).pop("states", None)

    def update_layers(self) -> None:
        """Create the adapters again if a layer has been exchanged."""
        layer = self.env
        for expected in self._layers[1:]:
            if (layer := layer.env) is not expected:
                vars(self).pop("signature", None)
                self._bind_layers()
                break

    @functools.cached_property
    def states(self) -> LayerStates:
        """The object graph backend."""
        if self._rng_owner is not None:
            return LayerStates(self.adapters, self.usage, self._rng_owner.resim_rngs)
        names = self.usage.global_rng_names
        return LayerStates(self.adapters, self.usage, GlobalRngs(names, is_private=False) if names else None)

    @functools.cached_property
    def signature(self) -> Signature:
        """What records must match. Parameters that change after it is first computed are state."""
        dynamic_names = self.usage.code.episode_writes.written
        layers = tuple(adapter.describe(dynamic_names) for adapter in self.stateful)
        viewers = [adapter for adapter in self._wrappers if adapter.changes_observation]
        view = tuple(describe_parameters(adapter.name, adapter.parameters()) for adapter in viewers)
        return Signature(layers, self.verifier and self.verifier.factory_arguments, view)

    def get_facts(self) -> dict[str, Any]:
        """Return what a vector environment must know about a sub-environment. It neither saves nor verifies."""
        return {
            "signature": self.signature,
            "in_rows": self.in_rows,
            "has_goals": self.base.has_goals(),
            "normalizers": [adapter.name for adapter in self.adapters if adapter.normalizes],
        }

    def describe_format_1(self) -> tuple[str, ...]:
        """Return the description of the layers that a record of format 1 must have."""
        return tuple(adapter.describe(None) for adapter in format_1.list_saved_layers(self.adapters))

    def is_started(self) -> bool:
        """Return whether the environment has been reset or restored, as far as its layers show."""
        return all(adapter.is_started() for adapter in self._start_checks)

    def isolate_global_rngs(self, names: Collection[str]) -> None:
        """Give the environment private states of these global RNGs, too."""
        rngs = self._rng_owner and self._rng_owner.resim_rngs
        if self._rng_owner is not None and (missing := set(names) - set(rngs.names if rngs else ())):
            rngs = GlobalRngs(missing.union(rngs.names if rngs else ()), is_private=True)
            self._rng_owner.resim_rngs = self.states.global_rngs = rngs

    def observe(self, restart: bool | None = None, strict: bool = False) -> Any:
        """Compute the current observation. With `strict`, begin with the one that a `Restorable` has recorded."""
        if strict and self._tracker is not None:
            if not self._above_tracker:
                return self._tracker.last_observation
            return compute_observation(self.states, self._above_tracker, self._tracker.last_observation, None, True)
        return compute_observation(self.states, self.adapters, None, restart, strict)

    def get_last_observation(self) -> Any:
        """Return the observation that the `Restorable` has recorded."""
        return self._tracker.last_observation

    def check_rows(self, rows: NDArray[Any]) -> None:
        """Raise `ValueError` unless `rows` are valid states of the native task."""
        self.base.env.check_rows(rows)

    def get_achieved_goal(self) -> NDArray[Any]:
        """Return the goal that the current state achieves."""
        return self.base.achieved_goal()

    def get_desired_goal(self) -> NDArray[Any]:
        """Return the current goal."""
        return self.base.desired_goal()

    def get_final_goals(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the goals, achieved and desired, that `Restorable` recorded if the last step ended an episode."""
        return self.env.resim_final_goals or (self.get_achieved_goal(), self.get_desired_goal())

    def compute_goal_distance(self, achieved: NDArray[Any], desired: NDArray[Any]) -> NDArray[Any]:
        """Return the distances between two batches of goals."""
        return self.base.goal_distance(achieved, desired)
