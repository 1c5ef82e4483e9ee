"""Network parts: perceptrons, convolutional networks, symbol embeddings and memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from resim_envs.tasks.spaces import Leaf, get_image_layout, get_symbol_ranges

Activation = Literal["ReLU", "ELU", "Tanh"]
Convolution = tuple[int, int, int]
"""Output channels, kernel size and stride."""

NATURE_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
SMALL_CONVOLUTIONS = {64: ((16, 8, 4), (32, 4, 2)), 16: ((16, 4, 2), (32, 3, 2)), 0: ((16, 3, 1),)}
"""By the least side of the images that they serve."""
MAX_FEATURE_SIDE = 12
MAX_CHUNK_VALUES = 2**22  # a much larger array is mapped anew each time, and its page faults double the CPU's time
CELL_EMBEDDING_SIZE = 8
MAX_EMBEDDING_SIZE = 32
MAX_SYMBOLS = 10_000_000


def make_linear(input_size: int, output_size: int, gain: float = math.sqrt(2)) -> nn.Linear:
    """Return a linear layer with orthogonal weights of scale `gain`, and a zero bias."""
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_mlp(sizes: Sequence[int], activation: Activation, output_gain: float | None = None) -> nn.Sequential:
    """Return linear layers of these sizes, each followed by `activation`. A single size gives the identity.

    With `output_gain`, the last layer is an output: it has weights of that scale, and no activation.
    """
    hidden_sizes = sizes if output_gain is None else sizes[:-1]
    layers = []
    for input_size, output_size in itertools.pairwise(hidden_sizes):
        layers += [make_linear(input_size, output_size), getattr(nn, activation)()]
    return nn.Sequential(*layers, *([] if output_gain is None else [make_linear(sizes[-2], sizes[-1], output_gain)]))


class Cnn(nn.Module):
    """Convolutions with ReLU, from a batch of images of `space` (flat or not) to `output_size` features.

    Channels may come first or last. By default the convolutions are small ones that suit the image's size;
    `NATURE_CONVOLUTIONS` are those of Mnih et al. (2015).
    """

    def __init__(self, space: Any, convolutions: Sequence[Convolution] | None = None) -> None:
        super().__init__()
        if (layout := get_image_layout(space)) is None:
            raise ValueError(f"a convolutional network needs an image, got {space!r:.200}")
        self.shape, self.scale = layout.shape, 1 / float(space.high.max())
        channels, sides = layout.channels, np.array(layout.shape[1:3])
        pending = list(convolutions or next(each for side, each in SMALL_CONVOLUTIONS.items() if sides.min() >= side))
        self.layers = nn.Sequential()
        while pending:
            output_channels, kernel_size, stride = pending.pop(0)
            self.layers.extend([nn.Conv2d(channels, output_channels, kernel_size, stride), nn.ReLU()])
            channels, sides = output_channels, (sides - kernel_size) // stride + 1
            if not (pending or convolutions) and sides.min() > MAX_FEATURE_SIDE + 1:
                pending.append((32, 3, 2))
        if sides.min() < 1:
            raise ValueError(f"images of shape {space.shape} are too small for the convolutions {convolutions}")
        self.output_size = channels * int(sides.prod())

    def forward(self, images: Tensor) -> Tensor:
        """Return a row of features for each image."""
        if torch.compiler.is_compiling() or not images.is_cpu or images.numel() <= MAX_CHUNK_VALUES:
            return self._convolve(images)
        return torch.cat([*map(self._convolve, images.chunk(math.ceil(images.numel() / MAX_CHUNK_VALUES)))])

    def _convolve(self, images: Tensor) -> Tensor:
        # Channels last in memory is the layout in which the CPU's convolutions are fastest.
        images = images.reshape(-1, *self.shape).permute(0, 2, 3, 1, 4).flatten(3)
        images = images.to(torch.float32, memory_format=torch.contiguous_format, copy=True).mul_(self.scale)
        return self.layers(images.permute(0, 3, 1, 2)).flatten(1)


class SymbolEmbedding(nn.Module):
    """A learned vector for each symbol. The cells of a grid share one table, and a cell sums its channels' vectors."""

    offsets: Tensor

    def __init__(self, space: Any) -> None:
        super().__init__()
        first, counts = get_symbol_ranges(space)
        self.is_grid = len(space.shape) > 1
        if self.is_grid:
            channel_count = space.shape[-1] if len(space.shape) > 2 else 1
            last = (first + counts).reshape(-1, channel_count).max(0)
            first = first.reshape(-1, channel_count).min(0)
            counts = last - first
        if counts.sum() > MAX_SYMBOLS:
            raise ValueError(f"{space!r:.100} has {counts.sum():,} symbols; the limit is {MAX_SYMBOLS:,}")
        self.register_buffer("offsets", torch.from_numpy(counts.cumsum() - counts - first), persistent=False)
        size = CELL_EMBEDDING_SIZE if self.is_grid else min(int(counts.max()), MAX_EMBEDDING_SIZE)
        self.table = nn.Parameter(torch.randn(int(counts.sum()), size) * (0.3 if self.is_grid else 1))
        self.output_size = size * (math.prod(space.shape) // len(counts) if self.is_grid else len(counts))

    def forward(self, symbols: Tensor) -> Tensor:
        """Return a row of features for each row of symbols."""
        indices = symbols.reshape(-1, len(self.offsets)).long() + self.offsets
        if self.is_grid and len(self.table) <= 128:  # a product has a much faster gradient than a lookup
            vectors = self.table.new_zeros(indices.shape[0], len(self.table)).scatter(1, indices, 1.0) @ self.table
        else:
            vectors = nn.functional.embedding(indices, self.table)
            vectors = vectors.sum(1) if self.is_grid else vectors
        return vectors.reshape(-1, self.output_size)


class FeatureExtractor(nn.Module):
    """From an `ObservationNormalizer`'s rows to features: their first `vector_size` values, then its other leaves'."""

    def __init__(self, vector_size: int, leaves: Sequence[Leaf]) -> None:
        super().__init__()
        self.vector_size, self.leaf_sizes = vector_size, [leaf.size for leaf in leaves]
        encoders = [Cnn(leaf.space) if leaf.type == "image" else SymbolEmbedding(leaf.space) for leaf in leaves]
        self.encoders = nn.ModuleList(encoders)
        self.output_size = vector_size + sum(encoder.output_size for encoder in encoders)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return a row of features for each row of inputs."""
        if not self.leaf_sizes:
            return inputs if inputs.shape[1] == self.vector_size else inputs[:, : self.vector_size]
        parts = inputs[:, -sum(self.leaf_sizes) :].split(self.leaf_sizes, 1)
        features = [encoder(part) for encoder, part in zip(self.encoders, parts, strict=True)]
        features += [inputs[:, : self.vector_size]] if self.vector_size else []
        return torch.cat(features, 1) if len(features) > 1 else features[0]


class Memory(nn.Module):
    """A GRU whose state is appended to its input. With `state_size` 0 it changes nothing."""

    def __init__(self, input_size: int, state_size: int) -> None:
        super().__init__()
        self.state_size, self.output_size = state_size, input_size + state_size
        self.cell = nn.GRUCell(input_size, state_size) if state_size else None

    def forward(self, features: Tensor, states: Tensor, follows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return each row's extended features, and its state after the step.

        `states` are the rows' stored states before their steps. With `follows`, of shape (steps, sequences), the rows
        are sequences, step after step, and a row that it marks continues from the previous step's computed state.
        """
        if self.cell is None:
            return features, states
        if follows is None:
            states = self.cell(features, states)
        else:
            steps = zip(features.chunk(len(follows)), states.chunk(len(follows)), follows[..., None], strict=True)
            computed = [states[: follows.shape[1]]]
            for step_features, stored, mask in steps:
                computed.append(self.cell(step_features, torch.where(mask, computed[-1], stored)))
            states = torch.cat(computed[1:])
        return torch.cat([features, states], 1), states
