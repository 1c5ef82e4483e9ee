"""From an actor's outputs to actions and their log probabilities, for each type of action space."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from resim_envs.tasks.spaces import get_symbol_ranges

Noise = Literal["fixed", "learned", "state"]
LABEL_SMOOTHING = 0.1
LOG_STD_RANGE = (-7.0, 2.0)


class CategoricalHead(nn.Module):
    """`Discrete`, `MultiDiscrete` and `MultiBinary` actions: a row of indices, one for each categorical choice.

    In both heads, `xp` is the array library (NumPy, or torch for an exported policy), and `noise` comes from
    `sample_noise`. Without noise, `select_actions` returns the likeliest actions.
    """

    def __init__(self, space: Any) -> None:
        super().__init__()
        self.space, (self.first, counts) = space, get_symbol_ranges(space)
        self.counts, self.output_size = counts.tolist(), int(counts.sum())
        self.vector_size, self.dtype_name = self.output_size, space.dtype.name
        self.slices = [
            slice(end - count, end) for count, end in zip(self.counts, counts.cumsum().tolist(), strict=True)
        ]

    def sample_noise(self, rng: np.random.Generator | None, row_count: int) -> Any:
        """Return Gumbel noise from `rng`, or else from torch's RNG."""
        shape = (row_count, self.output_size)
        return rng.gumbel(size=shape) if rng else -(-torch.rand(shape).log()).log()

    def select_actions(self, outputs: Any, noise: Any = None, xp: Any = np) -> Any:
        """Return an action for each row of logits."""
        scores = outputs if noise is None else outputs + noise
        return xp.concatenate([scores[:, choice].argmax(1)[:, None] for choice in self.slices], axis=1)

    def convert_to_env(self, actions: Any, xp: Any = np) -> Any:
        """Return the actions as a vector environment takes them."""
        actions = (actions + xp.asarray(self.first)).reshape(-1, *self.space.shape)
        return xp.asarray(actions, dtype=getattr(xp, self.dtype_name))

    def convert_from_env(self, actions: Any) -> Any:
        """Invert `convert_to_env`."""
        return np.reshape(actions, (-1, len(self.first))) - self.first

    def forward(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log probability, and the entropy."""
        log_probs = [logits.log_softmax(1) for logits in outputs.split(self.counts, 1)]
        joined = torch.cat(log_probs, 1)
        return (joined * self.encode_actions(actions)).sum(1), -(joined.exp() * joined).sum(1)

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Return the actions as `vector_size` network inputs."""
        indices = actions + actions.new_tensor([choice.start for choice in self.slices])
        return torch.zeros(len(actions), self.output_size, device=actions.device).scatter_(1, indices, 1.0)

    def compute_prediction_error(self, predictions: Tensor, actions: Tensor) -> Tensor:
        """Return the cross-entropy of `vector_size` logits that predict each action."""
        return -self(predictions, actions)[0]

    def compute_cloning_loss(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the mean cross-entropy of the actions, smoothed: an overconfident clone loops on unseen states."""
        choices = zip(outputs.split(self.counts, 1), actions.unbind(1), strict=True)
        return torch.stack(
            [nn.functional.cross_entropy(*each, label_smoothing=LABEL_SMOOTHING) for each in choices]
        ).sum()


class GaussianHead(nn.Module):
    """`Box` actions of any shape and dtype, with finite bounds mapped to -1 and 1. The mean is `scale * outputs`.

    The log standard deviation is `log_std`: fixed, learned, or with `noise="state"` shifted by as many more outputs.
    """

    def __init__(self, space: spaces.Box, scale: float = 1.0, noise: Noise = "learned", log_std: float = 0.0) -> None:
        super().__init__()
        self.space, self.scale, self.vector_size = space, scale, math.prod(space.shape)
        self.output_size = self.vector_size * (2 if noise == "state" else 1)
        self.log_std = nn.Parameter(torch.full((self.vector_size,), log_std), requires_grad=noise == "learned")
        self.is_integer = space.dtype.kind != "f"
        self.low, self.high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        is_bounded = np.maximum(np.abs(self.low), np.abs(self.high)) < 1e9
        self.center = np.where(is_bounded, self.high, 0) / 2 + np.where(is_bounded, self.low, 0) / 2
        self.radius = np.where(is_bounded, self.high - self.center + self.is_integer / 2, 1)
        self.center = self.center.clip(self.low, self.high)
        self.is_rescaled = bool(self.center.any() or (self.radius != 1).any())
        self.dtype_name = space.dtype.name

    def sample_noise(self, rng: np.random.Generator | None, row_count: int) -> Any:
        """Return normal noise from `rng`, or else from torch's RNG."""
        shape = (row_count, self.vector_size)
        return rng.standard_normal(shape, np.float32) if rng else torch.randn(shape)

    def select_actions(self, outputs: Any, noise: Any = None, xp: Any = np) -> Any:
        """Return an action for each row of outputs, not yet clipped."""
        means, log_std = self._split_outputs(outputs, self.log_std.numpy(force=True) if xp is np else self.log_std)
        return means if noise is None else means + noise * xp.exp(log_std)

    def convert_to_env(self, actions: Any, xp: Any = np) -> Any:
        """Return the actions within the space's bounds, in its shape and dtype."""
        if self.is_rescaled:
            actions = xp.asarray(self.center) + xp.asarray(self.radius) * actions
        actions = xp.maximum(actions.round() if self.is_integer else actions, xp.asarray(self.low))
        actions = xp.minimum(actions, xp.asarray(self.high)).reshape(-1, *self.space.shape)
        return xp.asarray(actions, dtype=getattr(xp, self.dtype_name))

    def convert_from_env(self, actions: Any) -> Any:
        """Invert `convert_to_env`."""
        offsets = np.reshape(actions, (-1, self.vector_size)) - self.center
        return (offsets / np.where(self.radius > 0, self.radius, 1)).astype(np.float32)

    def forward(self, outputs: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each action's log probability, and the entropy."""
        means, log_std = self._split_outputs(outputs, self.log_std)
        log_normalizer = log_std.sum(-1) + self.vector_size * math.log(2 * math.pi) / 2
        squares = ((actions - means) / log_std.exp()).square().sum(1)
        return torch.add(-log_normalizer, squares, alpha=-0.5), log_normalizer + self.vector_size / 2

    def encode_actions(self, actions: Tensor) -> Tensor:
        """Return the actions as `vector_size` network inputs."""
        return actions.clamp(-1, 1)

    def compute_prediction_error(self, predictions: Tensor, actions: Tensor) -> Tensor:
        """Return the mean squared error of `vector_size` values that predict each action."""
        return (predictions - self.encode_actions(actions)).square().mean(1)

    def compute_cloning_loss(self, outputs: Tensor, actions: Tensor) -> Tensor:
        """Return the actions' negative log likelihood at a standard deviation of 0.5, so cloning keeps the noise."""
        return 2 * (self._split_outputs(outputs, self.log_std)[0] - self.encode_actions(actions)).square().sum(1).mean()

    def _split_outputs(self, outputs: Any, log_std: Any) -> tuple[Any, Any]:
        if self.output_size == self.vector_size:
            return outputs * self.scale, log_std
        means, shifts = outputs[:, : self.vector_size], outputs[:, self.vector_size :]
        return means * self.scale, (log_std + shifts).clip(*LOG_STD_RANGE)


def make_action_head(space: Any, scale: float, noise: Noise, log_std: float) -> CategoricalHead | GaussianHead:
    """Return the head that suits an action space. The other arguments are `GaussianHead`'s."""
    if isinstance(space, spaces.Box):
        return GaussianHead(space, scale, noise, log_std)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return CategoricalHead(space)
    raise ValueError(f"actions must be Box, Discrete, MultiDiscrete or MultiBinary, got {space!r:.200}")
