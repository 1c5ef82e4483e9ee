"""Stepping a vector environment in any autoreset mode."""

from gymnasium.vector import AutoresetMode


def step_and_reset(envs, actions):
    """Take one step, and the masked reset that the DISABLED mode requires."""
    observations, rewards, terminated, truncated, info = envs.step(actions)
    if envs.metadata["autoreset_mode"] is AutoresetMode.DISABLED and (terminated | truncated).any():
        observations = envs.reset(options={"reset_mask": terminated | truncated})[0]
    return observations, rewards, terminated, truncated, info
