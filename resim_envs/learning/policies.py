"""A trained actor as a policy for evaluation, and as a module for export."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn


class ActorPolicy:
    """Maps a batch of raw observations to a batch of actions: the likeliest ones, or with a `temperature` sampled ones.

    `agent` is a module with a `normalizer`, an action `head` and a `memory`, which maps inputs and memory states to
    the head's outputs and the next states. Each row of the batch has its own memory state and RNG. Call `reset` for
    the rows that begin an episode.
    """

    def __init__(self, agent: Any, temperature: float = 0.0) -> None:
        self._agent, self._temperature, self._device = agent, temperature, next(agent.parameters()).device
        self._states: dict[int, Tensor] = {}
        self._rngs: dict[int, np.random.Generator] = {}

    def reset(self, indices: Any, seeds: Any) -> None:
        """Zero the memory of the rows `indices`, and seed their RNGs."""
        for index, seed in zip(np.ravel(indices).tolist(), np.ravel(seeds).tolist(), strict=True):
            self._states.pop(index, None)
            if self._temperature:
                self._rngs[index] = np.random.default_rng(
                    [seed, 1]
                )  # independent of an environment's RNG with this seed

    @torch.inference_mode()
    def __call__(self, observations: Any) -> NDArray[Any]:
        """Return an action for each observation."""
        agent, noise, (inputs, states) = self._agent, None, self._make_inputs(observations)
        rows = range(len(inputs))
        if agent.memory.state_size:
            states = torch.stack([self._states.get(row, states[row]) for row in rows])
        outputs, states = agent(inputs, states)
        if agent.memory.state_size:
            self._states = dict(enumerate(states))
        if self._temperature:
            self._rngs |= {row: np.random.default_rng(row) for row in rows if row not in self._rngs}
            noise = self._temperature * np.concatenate([agent.head.sample_noise(self._rngs[row], 1) for row in rows])
        return agent.head.convert_to_env(agent.head.select_actions(outputs.numpy(force=True), noise))

    @torch.inference_mode()
    def guide_search(self, observations: Any, rng: np.random.Generator) -> NDArray[Any]:
        """Return what `Search.run` expects of a guide: probabilities of `Discrete` actions, or else sampled actions."""
        agent, head = self._agent, self._agent.head
        outputs, _ = agent(*self._make_inputs(observations))
        if isinstance(head.space, spaces.Discrete):
            return outputs.softmax(1).numpy(force=True)
        return head.convert_to_env(head.select_actions(outputs.numpy(force=True), head.sample_noise(rng, len(outputs))))

    def _make_inputs(self, observations: Any) -> tuple[Tensor, Tensor]:
        """Return the networks' inputs, and zero memory states."""
        inputs = torch.from_numpy(self._agent.normalizer(observations)).to(self._device)
        return inputs, inputs.new_zeros(len(inputs), self._agent.memory.state_size, dtype=torch.float32)

    def make_export_module(self) -> tuple[nn.Module, tuple[Any, ...]]:
        """Return this policy in torch alone, and example inputs of two rows."""
        normalizer, state_size = self._agent.normalizer, self._agent.memory.state_size
        observations = _make_example_batch(normalizer.space, {leaf.path for leaf in normalizer.leaves})
        inputs = (observations, torch.zeros(2, state_size)) if state_size else (observations,)
        return _ExportedActor(copy.deepcopy(self._agent).requires_grad_(False), self._temperature), inputs


class _ExportedActor(nn.Module):
    """Maps a batch of raw observations to a batch of actions.

    A recurrent policy also takes the memory states, zero when an episode begins, and returns the next ones too.
    """

    def __init__(self, agent: Any, temperature: float = 0.0) -> None:
        super().__init__()
        self.agent, self.temperature = agent, temperature

    def forward(self, observations: Any, states: Tensor | None = None) -> Any:
        """Return an action for each observation."""
        agent = self.agent
        outputs, states = agent(agent.normalizer(observations, torch), states)
        noise = self.temperature * agent.head.sample_noise(None, outputs.shape[0]) if self.temperature else None
        actions = agent.head.convert_to_env(agent.head.select_actions(outputs, noise, torch), torch)
        return actions if states is None else (actions, states)


def _make_example_batch(space: Any, paths: set[tuple[str | int, ...]], path: tuple[str | int, ...] = ()) -> Any:
    """Return two observations as tensors, with None for the text that `paths` leaves out."""
    if isinstance(space, spaces.Dict):
        batches = {key: _make_example_batch(child, paths, (*path, key)) for key, child in space.items()}
        return {key: batch for key, batch in batches.items() if batch is not None}
    if isinstance(space, spaces.Tuple):
        return tuple(_make_example_batch(child, paths, (*path, index)) for index, child in enumerate(space))
    return torch.from_numpy(np.array([space.sample(), space.sample()])) if path in paths else None
