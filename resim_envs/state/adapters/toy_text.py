"""Gymnasium's toy text tasks."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from resim_envs.state.adapter import Adapter


class ToyText(Adapter):
    """What they share: tables that never change, and sprites that are loaded at the first image."""

    constants = frozenset({"P", "desc", "initial_state_distrib", "_cliff", "locs", "locs_colors"})
    ignored = frozenset({"window", "window_surface", "screen", "clock"})

    def __init__(self, env: Any) -> None:
        self.ignored |= {name for name in vars(env) if name.endswith(("_img", "_imgs", "_images", "_horiz", "_vert"))}
        super().__init__(env)
        self.observes_exactly = self.is_stock


class Table(ToyText):
    """FrozenLake and CliffWalking, whose observation is the number of their state."""

    def parameters(self) -> dict[str, Any]:
        # A random lake has the same arguments as any other, and another map.
        layout = {"map": self.env.desc} if self.is_stock and hasattr(self.env, "desc") else {}
        return {**super().parameters(), **layout}

    def collect_parameters(self, dynamic_names: Collection[str]) -> dict[str, Any]:
        # The tables follow from the arguments, which an environment without a spec does not show.
        parameters = super().collect_parameters(dynamic_names)
        table_arguments = ("map_name", "is_slippery", "success_rate", "reward_schedule") if self.is_stock else ()
        return {name: value for name, value in parameters.items() if name not in table_arguments}

    def is_started(self) -> bool:
        return hasattr(self.env, "s")

    def observe(self, inner: Any) -> Any:
        return int(self.env.s) if self.needs_probe() else super().observe(inner)

    def needs_probe(self) -> bool:
        return self.observer_name is None


class Taxi(Table):
    """Taxi, whose policies need the mask of allowed actions."""

    def info(self) -> dict[str, Any]:
        return {"action_mask": self.env.action_mask(self.env.s)}


class Blackjack(ToyText):
    """Blackjack."""

    def is_started(self) -> bool:
        return hasattr(self.env, "player")
