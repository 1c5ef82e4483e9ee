"""The sparse reacher of Scholte's thesis, on MuJoCo or on compiled dynamics."""

import gymnasium as gym

from resim_envs.reacher.parameters import DIFFICULTIES


def register_envs() -> None:
    """Register `SparseReacher-v0` and an alias for each difficulty. The simulators load when one is made."""
    for suffix, options in {"v0": {}, **{name: {"difficulty": name} for name in DIFFICULTIES}}.items():
        gym.register(
            f"SparseReacher-{suffix}",
            entry_point="resim_envs.reacher.env:SparseReacherEnv",
            vector_entry_point="resim_envs.reacher.vector:SparseReacherVectorEnv",
            reward_threshold=24.0,
            # The environment makes both checks itself, and the two wrappers would cost a tenth of a step.
            order_enforce=False,
            disable_env_checker=True,
            kwargs=options,
        )
