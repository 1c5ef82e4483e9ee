"""Gymnasium's classic control tasks."""

from __future__ import annotations

from typing import Any

import numpy as np

from resim_envs.state.adapter import Adapter


class ClassicControl(Adapter):
    """Pendulum and Acrobot, which have a method for their observation."""

    ignored = frozenset({"screen", "clock", "surf", "isopen", "screen_width", "screen_height", "screen_dim"})

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = self.is_stock

    def is_started(self) -> bool:
        return getattr(self.env, "state", None) is not None


class StateObservation(ClassicControl):
    """CartPole and the mountain cars, whose observation is their state, unless a subclass makes another."""

    def observe(self, inner: Any) -> Any:
        if not self.is_stock and not self.needs_probe():
            return super().observe(inner)
        return np.array(self.env.state, np.float32)

    def needs_probe(self) -> bool:
        return self.observer_name is None
