"""Parts that any agent may use: normalizers, network parts, action heads, policies, rollouts and SOAP."""

from resim_envs.learning.action_heads import CategoricalHead, GaussianHead, Noise, make_action_head
from resim_envs.learning.cloning_buffer import CloningBuffer
from resim_envs.learning.cuda_graph import CudaGraphFunction
from resim_envs.learning.curriculum_args import CurriculumArgs
from resim_envs.learning.exploration import Exploration
from resim_envs.learning.frames import FrameEncoder, check_discrete_spaces, get_frame_layout
from resim_envs.learning.hindsight_replay import HindsightReplay, Relabeling, TransitionReplay, Transitions
from resim_envs.learning.loop_breaker import LOOP_HISTORY_LENGTH, select_loop_free_actions
from resim_envs.learning.migration import migrate_ppo_checkpoint
from resim_envs.learning.networks import (
    NATURE_CONVOLUTIONS,
    Activation,
    Cnn,
    FeatureExtractor,
    Memory,
    make_linear,
    make_mlp,
)
from resim_envs.learning.normalizers import ObservationNormalizer, RunningMoments
from resim_envs.learning.policies import ActorPolicy
from resim_envs.learning.replay_buffer import ReplayBatch
from resim_envs.learning.restart_probe import choose_restarts
from resim_envs.learning.rollout import Rollout, compute_goal_rewards, relabel_rollout
from resim_envs.learning.soap import Soap, skip_compiler_import
from resim_envs.learning.sparse_goal_reward import SparseGoalReward

__all__ = [
    "LOOP_HISTORY_LENGTH",
    "NATURE_CONVOLUTIONS",
    "Activation",
    "ActorPolicy",
    "CategoricalHead",
    "CloningBuffer",
    "Cnn",
    "CudaGraphFunction",
    "CurriculumArgs",
    "Exploration",
    "FeatureExtractor",
    "FrameEncoder",
    "GaussianHead",
    "HindsightReplay",
    "Memory",
    "Noise",
    "ObservationNormalizer",
    "Relabeling",
    "ReplayBatch",
    "Rollout",
    "RunningMoments",
    "Soap",
    "SparseGoalReward",
    "TransitionReplay",
    "Transitions",
    "check_discrete_spaces",
    "choose_restarts",
    "compute_goal_rewards",
    "get_frame_layout",
    "make_action_head",
    "make_linear",
    "make_mlp",
    "migrate_ppo_checkpoint",
    "relabel_rollout",
    "select_loop_free_actions",
    "skip_compiler_import",
]
