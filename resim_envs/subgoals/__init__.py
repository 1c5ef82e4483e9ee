"""Exploration Effort Partitioning: learned subgoals, pellets for reaching them, and restarts from them."""

from resim_envs.learning.replay_buffer import NO_PELLET, Replay
from resim_envs.subgoals.distance import EffortDistance
from resim_envs.subgoals.explorer import Subgoals
from resim_envs.subgoals.pellet_tracker import PelletTracker
from resim_envs.subgoals.restarts import SubgoalRestarts
from resim_envs.subgoals.settings import SubgoalSettings
from resim_envs.subgoals.visualization import SubgoalLogger, decision_table, gallery
from resim_envs.subgoals.wrappers import PelletVectorEnv, PelletWrapper
from resim_envs.tasks.frame_task import make_task

__all__ = [
    "NO_PELLET",
    "EffortDistance",
    "PelletTracker",
    "PelletVectorEnv",
    "PelletWrapper",
    "Replay",
    "SubgoalLogger",
    "SubgoalRestarts",
    "SubgoalSettings",
    "Subgoals",
    "decision_table",
    "gallery",
    "make_task",
]
