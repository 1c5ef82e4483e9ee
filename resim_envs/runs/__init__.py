"""A run's directory, and all that agents share around their training loop. It imports torch only on demand."""

from resim_envs.runs.checkpoint import SavedRun, load_checkpoint, load_run
from resim_envs.runs.command_line import parse_args, resolve_args
from resim_envs.runs.episode_statistics import RecentEpisodes
from resim_envs.runs.errors import exit_on_error
from resim_envs.runs.evaluation import EVALUATION_SEED, Evaluation, Policy, evaluate
from resim_envs.runs.flags import AgentArgs, PythonOnly, RunArgs, require_within
from resim_envs.runs.image_logging import CurriculumPictures
from resim_envs.runs.run import Run
from resim_envs.runs.training_run import EpochCallback, TrainingRun
from resim_envs.runs.video import TrainingVideos, record_video

__all__ = [
    "EVALUATION_SEED",
    "AgentArgs",
    "CurriculumPictures",
    "EpochCallback",
    "Evaluation",
    "Policy",
    "PythonOnly",
    "RecentEpisodes",
    "Run",
    "RunArgs",
    "SavedRun",
    "TrainingRun",
    "TrainingVideos",
    "evaluate",
    "exit_on_error",
    "load_checkpoint",
    "load_run",
    "parse_args",
    "record_video",
    "require_within",
    "resolve_args",
]
