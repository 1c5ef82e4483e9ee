"""The distance between states, computed from the efforts between each of them and the subgoals."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from resim_envs.learning.frames import Frames
from resim_envs.subgoals.effort import EffortModel


class EffortDistanceModule(nn.Module):
    """`EffortDistance` on tensors, for exported policies.

    Each frame is encoded once: the hidden layer is linear in the two encodings, so a frame's term in it is the same for
    every anchor.
    """

    projection: Tensor
    anchor_terms: Tensor
    center: Tensor
    target_efforts: Tensor
    target_norms: Tensor

    @torch.no_grad()
    def __init__(self, model: EffortModel, anchors: Tensor, targets: Tensor) -> None:
        super().__init__()
        self.model = model
        difference_weights, mean_weights = model.hidden.weight.chunk(2, dim=1)
        projection = torch.cat([mean_weights / 2 + difference_weights, mean_weights / 2 - difference_weights])
        self.register_buffer("projection", projection)
        self.register_buffer("anchor_terms", self._project_frames(anchors).flip(1) + model.hidden.bias)
        efforts = self._compute_efforts(targets)
        self.register_buffer("center", efforts.mean(1, keepdim=True))  # limits cancellation in the expanded square
        efforts -= self.center
        self.register_buffer("target_efforts", efforts.transpose(1, 2).contiguous())
        self.register_buffer("target_norms", efforts.square().sum(2)[:, None])

    def _project_frames(self, frames: Tensor) -> Tensor:
        """Return each frame's term in the hidden layer as origin and as destination: frames x 2 x units."""
        return nn.functional.linear(self.model.encode_frames(frames), self.projection).unflatten(1, (2, -1))

    def _compute_efforts(self, frames: Tensor) -> Tensor:
        """Return the efforts to and from every anchor: (anchors x 2) x frames x actions."""
        hidden = self.anchor_terms[:, :, None] + self._project_frames(frames).transpose(0, 1).contiguous()
        return nn.functional.linear(hidden.relu_(), self.model.output.weight).flatten(0, 1)  # the bias cancels

    def forward(self, frames: Tensor) -> Tensor:
        """Return the distances: frames x targets."""
        efforts = self._compute_efforts(frames) - self.center
        norms = self.target_norms + efforts.square().sum(2, keepdim=True)
        return torch.baddbmm(norms, efforts, self.target_efforts, alpha=-2).amax(0).clamp_min(0)


class EffortDistance:
    """Distances to fixed `targets`, relative to fixed `anchors`. Build a new one when either, or `model`, changes.

    d(s, x) is the maximum, over anchors r, of `|E(r, s) - E(r, x)|^2` and `|E(s, r) - E(x, r)|^2`.
    """

    def __init__(self, model: EffortModel, anchors: Frames, targets: Frames) -> None:
        self._device = model.device
        self.module = EffortDistanceModule(
            model, *(torch.as_tensor(x, device=self._device) for x in (anchors, targets))
        )

    def __call__(self, frames: Frames) -> NDArray[np.float32]:
        """Return the distances: frames x targets."""
        with torch.inference_mode():
            return self.module(torch.as_tensor(frames, device=self._device)).numpy(force=True)
