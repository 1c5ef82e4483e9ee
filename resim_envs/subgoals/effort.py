"""The effort model E(s, s'): how much more often than chance each action is taken on the way from s to s'."""

import copy
import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from resim_envs.learning import skip_compiler_import
from resim_envs.learning.cuda_graph import CudaGraphFunction
from resim_envs.learning.frames import FrameEncoder
from resim_envs.learning.ring_buffer import EpisodeRing
from resim_envs.subgoals.settings import SubgoalSettings

DISCOUNT = 0.99
MAX_GAP = 100
MONTE_CARLO_WEIGHT = 0.1
MONTE_CARLO_CLIP = 0.5
STANDARDIZED_SCALE = 0.25
FILTERS = (16, 16, 16)
UNITS = 128


class Standardizer(nn.Module):
    """Standardizes each pixel or entry by its mean and variance over all training batches.

    Constant entries vanish and rare values become large, so that unfamiliar states are distant from familiar ones.
    """

    mean: Tensor
    square: Tensor
    batches: Tensor

    def __init__(self, shape: tuple[int, ...], min_std: float) -> None:
        super().__init__()
        self._min_variance = min_std**2
        for name, size in (("mean", shape), ("square", shape), ("batches", ())):
            self.register_buffer(name, torch.zeros(size))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the standardized batch. In training mode, update the statistics first."""
        if self.training:
            self.batches += 1
            self.mean.lerp_(inputs.mean(0), 1 / self.batches)
            self.square.lerp_(inputs.square().mean(0), 1 / self.batches)
        inverse_std = (self.square - self.mean.square()).clamp_min(self._min_variance).rsqrt()
        return (inputs - self.mean) * (inverse_std * STANDARDIZED_SCALE)


class EffortModel(nn.Module):
    """One encoder for both states; the difference and the mean of their features feed one hidden layer.

    With `min_std`, the input is standardized, and that is the lower bound of each entry's standard deviation.
    """

    def __init__(
        self, space: gym.spaces.Box, action_count: int, min_std: float | None = None, convolutions: bool = True
    ) -> None:
        super().__init__()
        self.standardiser = None if min_std is None else Standardizer(space.shape, min_std)
        self.encoder = FrameEncoder(space, 1, FILTERS if convolutions else None, UNITS)
        self.hidden = nn.Linear(2 * self.encoder.output_size, UNITS)
        self.output = nn.Linear(UNITS, action_count)
        for layer in (*self.encoder.modules(), self.hidden):
            if isinstance(layer, nn.Conv2d | nn.Linear):
                # Torch's default initialization attenuates the signal, and a player covers only a few pixels.
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                nn.init.zeros_(layer.get_parameter("bias"))
        self.eval()

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.output.weight.device

    def encode_frames(self, frames: Tensor) -> Tensor:
        """Return the features of a batch of raw frames."""
        if self.standardiser:
            frames = self.standardiser(frames.float() * self.encoder.scale) / self.encoder.scale
        return self.encoder(frames)

    def forward(self, origins: Tensor, destinations: Tensor) -> Tensor:
        """Return the effort from each origin to its destination, with one column per action."""
        first, second = self.encode_frames(torch.cat([origins, destinations])).chunk(2)
        return self.output(self.hidden(torch.cat([first - second, (first + second) / 2], 1)).relu())


def compute_effort_returns(actions: NDArray[Any], gaps: NDArray[Any], action_count: int) -> NDArray[np.float32]:
    """Return, for each row and action j, the discounted sum of `1[a = j] - 1 / action_count` over `gaps` steps."""
    steps = np.arange(actions.shape[1])
    weights = (steps < gaps[:, None]) * DISCOUNT**steps
    bins = actions + action_count * np.arange(len(actions))[:, None]
    counts = np.bincount(bins.ravel(), weights.ravel(), len(actions) * action_count).reshape(-1, action_count)
    return (counts - counts.mean(1, keepdims=True)).astype(np.float32)


def compute_effort_loss(efforts: Tensor, one_step_targets: Tensor, monte_carlo_targets: Tensor) -> Tensor:
    """Return the weighted squared errors, summed over actions. The Huber loss clips the Monte Carlo error."""
    one_step = nn.functional.mse_loss(efforts, one_step_targets, reduction="sum")
    monte_carlo = 2 * nn.functional.huber_loss(efforts, monte_carlo_targets, reduction="sum", delta=MONTE_CARLO_CLIP)
    return one_step.lerp(monte_carlo, MONTE_CARLO_WEIGHT) / len(efforts)


class EffortLearner:
    """Trains an online copy of `model` on the episodes in `ring`. `model` is the target network.

    So `model` changes only every `effort_target_updates` updates, and in `update_target`.
    """

    def __init__(
        self, model: EffortModel, space: gym.spaces.Box, num_envs: int, settings: SubgoalSettings, seed: int
    ) -> None:
        self.model, self._settings = model, settings
        self.ring = EpisodeRing(space, num_envs, settings.effort_buffer_size, device=model.device)
        self._online = copy.deepcopy(model).train()
        adam = skip_compiler_import(torch.optim.Adam)
        self._optimizer = adam(self._online.parameters(), settings.effort_learning_rate, fused=True)
        self._take_gradient_step = CudaGraphFunction(self._minimize_loss, model.device, self._optimizer)
        self._rng = np.random.default_rng(seed)
        self.update_count = 0
        self.loss = math.nan

    def update(self) -> bool:
        """Take one gradient step. Return whether `model` changed."""
        ring, action_count = self.ring, self.model.output.out_features
        env_indices, positions, remaining = ring.sample_positions(self._settings.effort_batch_size, self._rng)
        gaps = self._rng.integers(1, np.minimum(remaining, MAX_GAP), endpoint=True)
        actions = ring.actions[ring.get_slots(env_indices[:, None], positions[:, None] + 1 + np.arange(MAX_GAP))]
        loss = self._take_gradient_step(
            ring.gather_frames(ring.get_slots(env_indices, np.stack([positions, positions + 1, positions + gaps]))),
            compute_effort_returns(actions[:, :1], gaps, action_count),
            np.float32(DISCOUNT) * (gaps[:, None] > 1),
            compute_effort_returns(actions, gaps, action_count),
        )
        self.update_count += 1
        if is_due := self.update_count % self._settings.effort_target_updates == 0:
            self.loss = loss.item()
            self.update_target()
        return is_due

    def _minimize_loss(self, frames: Tensor, rewards: Tensor, discounts: Tensor, returns: Tensor) -> Tensor:
        origins, successors, destinations = frames
        with torch.no_grad():
            one_step_targets = rewards + discounts * self.model(successors, destinations)
        loss = compute_effort_loss(self._online(origins, destinations), one_step_targets, returns)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def update_target(self) -> None:
        """Copy the online network into `model`."""
        self.model.load_state_dict(self._online.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """Return everything but `model`, as arrays and numbers."""
        moments = self._optimizer.state_dict()["state"]
        return {
            "ring": self.ring.state_dict(),
            "online": convert_to_arrays(self._online.state_dict()),
            "moments": {index: convert_to_arrays(tensors) for index, tensors in moments.items()},
            "progress": (self._rng, self.update_count, self.loss),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the ring, the online network, the optimizer and the RNG from `state`."""
        self.ring.load_state_dict(state["ring"])
        self._online.load_state_dict(convert_to_tensors(state["online"]))
        moments = {index: convert_to_tensors(arrays) for index, arrays in state["moments"].items()}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
        self._rng, self.update_count, self.loss = state["progress"]


def convert_to_arrays(tensors: dict[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Return named tensors as arrays."""
    return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}


def convert_to_tensors(arrays: dict[str, NDArray[Any]]) -> dict[str, Tensor]:
    """Return copies of named arrays as tensors."""
    return {name: torch.tensor(array) for name, array in arrays.items()}
