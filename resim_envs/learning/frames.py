"""The encoder of the DQN agent and of the effort model. A frame is one observation: an image or a vector."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from resim_envs.learning.networks import NATURE_CONVOLUTIONS, Cnn
from resim_envs.tasks.spaces import ImageLayout, get_image_layout

Frames = NDArray[Any]
EnvIndices = NDArray[np.intp]
MIN_FRAME_SIDE = 36
"""The pixels a side that `NATURE_CONVOLUTIONS` need. Smaller images are encoded as vectors."""


def get_frame_layout(space: gym.spaces.Box) -> ImageLayout | None:
    """Return the layout of frames that are images large enough for `NATURE_CONVOLUTIONS`, or else None."""
    layout = get_image_layout(gym.spaces.Box(0, 255, space.shape, np.uint8) if space.dtype == np.uint8 else space)
    return layout if layout and min(layout.shape[1:3]) >= MIN_FRAME_SIDE else None


def check_discrete_spaces(
    observation_space: gym.Space[Any], action_space: gym.Space[Any]
) -> tuple[gym.spaces.Box, int]:
    """Return the observation space and the action count. Raises `TypeError` unless they are `Box` and `Discrete`."""
    if not isinstance(action_space, gym.spaces.Discrete) or action_space.start != 0:
        raise TypeError(f"the action space is {action_space}, but this method needs Discrete actions that start at 0")
    if not isinstance(observation_space, gym.spaces.Box):
        raise TypeError(
            f"the observation space is {observation_space!s:.200}, but this method needs a Box; "
            "wrap the environment in gymnasium.wrappers.FlattenObservation"
        )
    return observation_space, int(action_space.n)


class FrameEncoder(nn.Module):
    """Maps stacks of `stack_size` raw frames to `output_size` features.

    Images get the Nature CNN with `filters`, and vectors one layer of `units`, as do images if `filters` is None.
    Pixels and unsigned integers are multiplied by `scale`, which maps them to [0, 1].
    """

    def __init__(self, space: gym.spaces.Box, stack_size: int, filters: tuple[int, ...] | None, units: int) -> None:
        super().__init__()
        layout = get_frame_layout(space)
        is_scaled = space.high.dtype.kind == "u" or (layout and filters)
        self.scale = 1 / max(1, int(space.high.max())) if is_scaled else 1.0
        self.cnn = None
        if layout and filters:
            stack_space = gym.spaces.Box(0, 1, (stack_size * layout.shape[0], *layout.shape[1:]))
            convolutions = [(count, *rest) for count, (_, *rest) in zip(filters, NATURE_CONVOLUTIONS, strict=True)]
            self.cnn = Cnn(stack_space, convolutions)  # type: ignore[arg-type]
            self.cnn.scale, self.output_size = self.scale, self.cnn.output_size
        else:
            self.linear, self.output_size = nn.Linear(stack_size * math.prod(space.shape), units), units
        self.register_load_state_dict_pre_hook(_rename_format_1_keys)

    def forward(self, frames: Tensor) -> Tensor:
        """Return a row of features for each stack."""
        if self.cnn:
            return self.cnn(frames if frames.dtype.itemsize == 1 else frames.float())
        return self.linear(frames.reshape(-1, self.linear.in_features).float() * self.scale).relu()


def _rename_format_1_keys(encoder: FrameEncoder, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """In format 1 the encoder is an `nn.Sequential`, so its keys begin with the layer's index."""
    for key in [key for key in state if key.startswith(prefix) and key[len(prefix)].isdigit()]:
        index, name = key.removeprefix(prefix).split(".")
        state[prefix + (f"cnn.layers.{index}.{name}" if encoder.cnn else f"linear.{name}")] = state.pop(key)
