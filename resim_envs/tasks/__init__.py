"""From flags to environments: ids, factories, wrappers, facts about known tasks, and the success criterion."""

from resim_envs.tasks.frame_task import preprocess_frames
from resim_envs.tasks.life_episodes import GameLog, WholeGames, read_lives
from resim_envs.tasks.memory import require_memory
from resim_envs.tasks.spaces import get_image_layout, is_goal_space, list_leaves, require_finite
from resim_envs.tasks.success import SuccessCriterion, compute_success_rate, read_success
from resim_envs.tasks.task import Task

__all__ = [
    "GameLog",
    "SuccessCriterion",
    "Task",
    "WholeGames",
    "compute_success_rate",
    "get_image_layout",
    "is_goal_space",
    "list_leaves",
    "preprocess_frames",
    "read_lives",
    "read_success",
    "require_finite",
    "require_memory",
]
