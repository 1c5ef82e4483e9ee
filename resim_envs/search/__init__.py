"""A search over snapshots for trajectories that reach a sparse reward, and demonstrations."""

from resim_envs.search.coverage import Coverage
from resim_envs.search.demonstrations import Demonstrations, load_demonstrations, read_action_repeat
from resim_envs.search.probe import ProbeResult, choose_action_repeat, probe_task
from resim_envs.search.recording import record_trajectory
from resim_envs.search.search import Search, SearchResult, run_search
from resim_envs.search.shortening import select_cloning_steps

__all__ = [
    "Coverage",
    "Demonstrations",
    "ProbeResult",
    "Search",
    "SearchResult",
    "choose_action_repeat",
    "load_demonstrations",
    "probe_task",
    "read_action_repeat",
    "record_trajectory",
    "run_search",
    "select_cloning_steps",
]
