"""MiniGrid and BabyAI, whose state is a graph of small objects."""

from __future__ import annotations

from typing import Any

from resim_envs.state.adapter import Adapter


class MiniGrid(Adapter):
    """The grid, its objects, the rooms and the instructions, with every reference between them."""

    ignored = frozenset({"window", "clock", "render_size", "screen_size", "highlight", "tile_size", "agent_pov"})
    display_parameters = ignored
    has_slow_observation = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = self.is_stock

    def is_started(self) -> bool:
        return self.env.agent_dir is not None and self.env.agent_dir >= 0

    def reset_elapsed_steps(self) -> None:
        self.env.step_count = 0

    def observe(self, inner: Any) -> Any:
        return self.env.gen_obs()
