"""Gymnasium's wrappers whose observation depends on earlier steps."""

from __future__ import annotations

from collections import deque
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.wrappers.utils import create_zero_array

from resim_envs.state.adapters.wrappers import WrapperAdapter
from resim_envs.state.batching import batch_observations
from resim_envs.state.probing import make_observation_error


class TimeAware(WrapperAdapter):
    """`TimeAwareObservation`, whose functions are made from its arguments."""

    ignored = frozenset({"_time_preprocess_func", "_append_data_func", "_obs_postprocess_func"})
    observes_elapsed_steps = True

    def reset_elapsed_steps(self) -> None:
        self.env.timesteps = 0


class FrameStack(WrapperAdapter):
    """`FrameStackObservation`."""

    ignored = frozenset({"stacked_obs"})

    def observe(self, inner: Any) -> Any:
        return batch_observations(self.env.env.observation_space, self.env.obs_queue)

    def observe_new_goal(self, inner: Any, restart: bool) -> Any:
        env, frame = self.env, deepcopy(inner)
        if restart:
            if env.padding_type == "reset":
                env.padding_value = frame
            env.obs_queue.extend([env.padding_value] * env.stack_size)
        env.obs_queue[-1] = frame
        return self.observe(inner)


class _RecallingQueue(deque[Any]):
    """The queue of a `DelayObservation`, which also stores the observation that it has returned last."""

    recalled: tuple[Any, ...] = ()

    def popleft(self) -> Any:
        self.recalled = (super().popleft(),)
        return self.recalled[0]

    def clear(self) -> None:
        super().clear()
        self.recalled = (None,)


class Delay(WrapperAdapter):
    """`DelayObservation`, which discards what it returns. A new goal shows once the delay has passed."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        if not isinstance(queue := env.observation_queue, _RecallingQueue):
            elapsed_steps = self.get_elapsed_steps()
            is_padding = len(queue) < env.delay or (elapsed_steps is not None and elapsed_steps < env.delay)
            self.set_queue(queue, (None,) * is_padding)

    def set_queue(self, observations: Any, recalled: tuple[Any, ...]) -> None:
        """Replace the queue. `recalled` has the last observation, or None for the padding; it is empty if unknown."""
        self.env.observation_queue = _RecallingQueue(observations)
        self.env.observation_queue.recalled = recalled

    def check_observable(self) -> None:
        if self.env.delay and not self.env.observation_queue.recalled:
            cause = "it has discarded it; take the first snapshot right after reset(), or try again after one more step"
            raise make_observation_error(self, cause)

    def observe(self, inner: Any) -> Any:
        if not self.env.delay:
            return inner
        self.check_observable()
        (observation,) = self.env.observation_queue.recalled
        return create_zero_array(self.env.observation_space) if observation is None else observation

    def observe_new_goal(self, inner: Any, restart: bool) -> Any:
        queue = self.env.observation_queue
        if restart or not queue:
            queue.clear()
            return self.env.observation(deepcopy(inner))
        queue[-1] = deepcopy(inner)
        return self.observe(inner)


class MaxAndSkip(WrapperAdapter):
    """`MaxAndSkipObservation`, which returns the inner observation after a reset, else its buffer's maximum."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = False

    def observe(self, inner: Any) -> Any:
        buffer, elapsed_steps = self.env._obs_buffer, self.get_elapsed_steps()
        if np.array_equal(buffer[1], inner) or elapsed_steps:
            return buffer.max(axis=0)
        if elapsed_steps is None and buffer.any() and not self._is_at_start():
            raise make_observation_error(self, "it is unknown whether its last call was reset()")
        return inner

    def _is_at_start(self) -> bool:
        ale = getattr(self.env.unwrapped, "ale", None)
        return ale is not None and not ale.game_over()

    def observe_new_goal(self, inner: Any, restart: bool) -> Any:
        self.env._obs_buffer[:] = inner
        return inner


class AtariPreprocessing(WrapperAdapter):
    """`AtariPreprocessing`, whose first buffer already contains the pooled screen."""

    def observe(self, inner: Any) -> Any:
        return self.env._get_obs()
