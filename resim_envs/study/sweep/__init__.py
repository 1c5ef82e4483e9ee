"""`resim sweep`: run a study's jobs, on this machine or on a cluster."""

from resim_envs.study.sweep.command import main

__all__ = ["main"]
