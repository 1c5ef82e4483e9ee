"""The pellet input of a trained policy, without the rest of `Subgoals`."""

import numpy as np
import torch
from torch import Tensor, nn

from resim_envs.subgoals.distance import EffortDistance
from resim_envs.subgoals.explorer import Subgoals


class PelletTracker(nn.Module):
    """Computes a policy's pellet input as `PelletWrapper` does, with the subgoals and their values fixed.

    It shares the effort model with `subgoals`, so it is valid until they take another step. It can be exported.
    """

    input_values: Tensor

    def __init__(self, subgoals: Subgoals) -> None:
        super().__init__()
        frames = np.stack(subgoals.partitions.frames)
        self.distance = EffortDistance(subgoals.model, frames, frames).module
        self.register_buffer("input_values", torch.tensor(subgoals.pellets.input_values, device=subgoals.model.device))
        self._check_frequency = subgoals.settings.check_frequency

    def forward(self, frames: Tensor, ages: Tensor, collected: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pellet inputs and the new `collected`, which is 1 for each pellet of an episode and otherwise 0.

        `ages` are the steps since each episode's start. Where that is 0, the given `collected` is ignored.
        """
        collected = collected * (ages != 0)[:, None]
        is_due = ages % self._check_frequency == 0
        if torch.compiler.is_exporting() or is_due.any():
            pellets = torch.arange(len(self.input_values), device=frames.device)
            entered = (self.distance(frames).argmin(1, keepdim=True) == pellets) & is_due[:, None]
            collected = collected.maximum(entered.float())
        return collected * self.input_values, collected
