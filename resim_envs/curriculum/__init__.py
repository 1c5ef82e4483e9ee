"""Curricula that choose where episodes start, for any trainer and any environment that can be restored."""

from resim_envs.curriculum.algos import ALGOS, make_algo
from resim_envs.curriculum.env import ResimulationVectorEnv, find_curriculum
from resim_envs.curriculum.history import Episodes, History
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategies.achieved_goals import AchievedGoals
from resim_envs.curriculum.strategies.backward import BackwardCurriculum
from resim_envs.curriculum.strategies.rare_goals import RareGoalRestarts
from resim_envs.curriculum.strategies.swing_events import SwingEvents
from resim_envs.curriculum.strategies.time_cut import TimeCut
from resim_envs.curriculum.strategies.uniform_states import UniformStates
from resim_envs.curriculum.strategy import PRIMARY, Strategy
from resim_envs.curriculum.swings import Swings, find_swings, scale_advantages

__all__ = [
    "ALGOS",
    "PRIMARY",
    "AchievedGoals",
    "BackwardCurriculum",
    "Episodes",
    "History",
    "RareGoalRestarts",
    "ResimulationVectorEnv",
    "Starts",
    "Strategy",
    "SwingEvents",
    "Swings",
    "TimeCut",
    "UniformStates",
    "find_curriculum",
    "find_swings",
    "make_algo",
    "scale_advantages",
]
