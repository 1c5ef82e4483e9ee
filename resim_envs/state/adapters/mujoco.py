"""Environments that have a MuJoCo `model` and `data`, which the object graph saves."""

from __future__ import annotations

from typing import Any

from resim_envs.state.adapter import Adapter

MUJOCO_DISPLAY_PARAMETERS = frozenset({"width", "height", "max_geom", "visual_options"})


class Mujoco(Adapter):
    """Gymnasium's `MujocoEnv`, and any other environment with these two attributes."""

    ignored = frozenset(
        {"mujoco_renderer", "_model_names", "model_names", "fullpath", "width", "height", "camera_name", "camera_id"}
    )
    constants = frozenset({"observation_structure"})
    display_parameters = MUJOCO_DISPLAY_PARAMETERS
    has_mujoco_model = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # The robot of Franka's kitchen adds noise to what it observes.
        self.observes_exactly = self.is_stock and "franka" not in type(env).__module__

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, value in super().parameters().items() if name not in ("width", "height")}
