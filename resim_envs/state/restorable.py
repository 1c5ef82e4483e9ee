"""The outermost wrapper of a sub-environment, through which snapshots reach it, also in another process."""

from __future__ import annotations

import contextlib
from typing import Any

import gymnasium as gym

from resim_envs.state.adapter import STACK_ATTRIBUTE, list_layers
from resim_envs.state.adapter_stack import Stack, call_stack_in_worker, get_stack
from resim_envs.state.code_usage import get_code_usage
from resim_envs.state.global_rngs import GlobalRngs
from resim_envs.state.layer_states import SUB_ENV_TASKS
from resim_envs.state.registry import has_stock_adapter
from resim_envs.state.verification import Verifier

ECHO = "resim_envs.echo"
"""A reset option that resets nothing. It makes a worker publish the observation of a state that was just restored."""
Info = dict[str, Any]


class Restorable(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Records the current observation and info, and the actions of an engine that needs action replay.

    It must be the outermost wrapper, and be added before the first reset. `make_vec` adds it to every sub-environment.
    A task that samples from a global RNG gets a private state of it, which `reset(seed=...)` seeds.
    """

    def __init__(self, env: gym.Env[Any, Any], *, verifier: Verifier | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)
        self.last_observation: Any = None
        self.last_info: Info = {}
        self.episode_ended = False
        # The rest is set from outside, by name, so the names must not hide those of inner layers.
        self.resim_verifier = verifier or Verifier.from_spec(env, type(self))
        self.resim_interceptor: Stack | None = None
        self.resim_rngs: GlobalRngs | None = None
        self.resim_seeds_resets = False
        self.resim_index = 0
        self.resim_arguments: Any = ()
        self.resim_autoresets = False
        self.resim_skips_reset = False
        self.resim_keeps_final_goals = False
        self.resim_final_goals: Any = None
        layers = list_layers(env)
        with contextlib.suppress(Exception):  # Only a snapshot may fail, which repeats this analysis.
            rng_names = get_code_usage(layers[::-1]).global_rng_names
            if rng_names and not any(isinstance(layer, Restorable) for layer in layers):
                self.resim_rngs = GlobalRngs(rng_names, is_private=True)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset the environment."""
        skips, self.resim_skips_reset = self.resim_skips_reset and seed is None and options is None, False
        if skips or (options is not None and ECHO in options):
            return self.last_observation, {}
        if self.last_observation is None and not has_stock_adapter(self.unwrapped):
            if seed is not None and self.resim_rngs is not None:
                self.resim_rngs.seed(seed)  # Otherwise saving them would take a seed from the caller's RNG.
            with contextlib.suppress(Exception):  # Only a snapshot may fail for a task that cannot be saved.
                get_stack(self).begin_first_log()
        if self.resim_interceptor is None:
            result = self.resim_reset(seed, options or None)
        else:
            result = self.resim_interceptor.run_reset(seed, options or None)
        (self.last_observation, self.last_info), self.episode_ended = result, False
        return result

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Info]:
        """Step the environment."""
        if self.episode_ended and self.resim_autoresets:
            # A worker's own pending autoreset cannot be set from outside, so a restored one is carried out here.
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        if self.resim_interceptor is not None:
            result = self.resim_interceptor.run_step(action)
        else:
            result = self.env.step(action) if self.resim_rngs is None else self.resim_step(action)
        self.last_observation, _, terminated, truncated, self.last_info = result
        self.episode_ended, self.resim_final_goals = bool(terminated or truncated), None
        if self.episode_ended and self.resim_keeps_final_goals:
            stack = get_stack(self)
            self.resim_final_goals = stack.get_achieved_goal(), stack.get_desired_goal()
        return result

    def close(self) -> None:
        """Close the environment, and the scratch instance that rechecks its snapshots."""
        if self.resim_verifier is not None:
            self.resim_verifier.close()
        super().close()

    def get_wrapper_attr(self, name: str) -> Any:
        """Return an attribute of some layer. If it is a method, no restart reverts the parameters that it sets."""
        value = super().get_wrapper_attr(name)
        if callable(value) and not hasattr(type(self), name) and (stack := vars(self).get(STACK_ATTRIBUTE)):
            stack.begin_watch()
        return value

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of some layer. No restart reverts it, unless it is state that `step` writes."""
        if name.startswith("resim_"):
            return super().set_wrapper_attr(name, value, force=force)
        stack = get_stack(self)
        stack.signature  # noqa: B018 - it has the constructor's arguments, so it is computed before they change
        stack.begin_watch()
        is_set = super().set_wrapper_attr(name, value, force=force)
        stack.pin_attribute(name)
        return is_set

    def resim_reset(self, seed: int | None, options: Info | None) -> tuple[Any, Info]:
        """Reset the inner layers, with their private RNG states, and record nothing."""
        if seed is None and self.resim_seeds_resets:
            seed = int.from_bytes(self.np_random.bytes(4))
        if self.resim_rngs is None:
            return self.env.reset(seed=seed, options=options)
        if seed is not None:
            self.resim_rngs.seed(seed)
        return self.resim_rngs.call(self.env.reset, seed=seed, options=options)

    def resim_step(self, action: Any) -> Any:
        """Step the inner layers likewise."""
        return self.env.step(action) if self.resim_rngs is None else self.resim_rngs.call(self.env.step, action)

    def resim_serve(self, method: str, requests: dict[int, Any]) -> tuple[Any, Exception | None]:
        """Return the result of `call_stack_in_worker` if `requests` has this index."""
        arguments, self.resim_arguments = requests.get(self.resim_index) or self.resim_arguments, ()
        return call_stack_in_worker(self, method, arguments) if self.resim_index in requests else (None, None)


def make_restorable(env: gym.Env[Any, Any], verifier: Verifier) -> Restorable:
    """Return `env` as a sub-environment of a vector environment."""
    task = list_layers(env)[-1]
    SUB_ENV_TASKS[id(task)] = task
    if not isinstance(env, Restorable):
        return Restorable(env, verifier=verifier)
    env.resim_verifier = verifier
    return env
