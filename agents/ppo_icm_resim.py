"""PPO with a curiosity reward (ICM) and resimulation. See docs/ppo-icm-resim.md.

The methods are those of Niels Scholte, "Goal, mistake and success learning through resimulation" (2022).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from resim_envs import learning
from resim_envs.cli import run_agent_command
from resim_envs.learning import FeatureExtractor, ObservationNormalizer, Rollout, RunningMoments, make_mlp
from resim_envs.runs import TrainingRun, load_checkpoint, require_within, resolve_args
from resim_envs.tasks import Task, list_leaves, read_success, require_finite, require_memory

AGENT = "ppo_icm_resim"
CLONING_DECAY = 0.5 ** (1 / 25)  # of the cloning loss's weight, each epoch


@dataclass
class Args(learning.CurriculumArgs):
    """PPO with a search, ICM and resimulation. Most tasks need only --env-id and --target-success or --target-return.

    The defaults shown are those for the sparse reacher; others follow the task.
    """

    preset: Literal["fast", "thesis"] = "fast"
    """the defaults of the other flags"""
    num_steps: int = 50
    """steps of each sub-environment in an epoch"""
    restart_each_epoch: bool = True
    """reset every sub-environment when an epoch begins"""
    complete_episodes_only: bool = False
    """drop episodes that are unfinished at the epoch's end, instead of bootstrapping them"""

    goal_features: bool = True
    """give the networks the direction and the log distance to the goal"""
    observation_decay: float = 0.99
    """the weight that observation statistics keep each epoch"""
    width: int = 128
    """units in a hidden layer"""
    shared_layers: int = 0
    """hidden layers that actor and critic share"""
    actor_layers: int = 1
    """the actor's own hidden layers"""
    critic_layers: int = 2
    """the critic's own hidden layers"""
    activation: learning.Activation = "ReLU"
    """the non-linearity"""
    recurrent: bool = False
    """give actor and critic a memory: a GRU after the shared layers"""
    sequence_length: int = 32
    """the steps through which the GRU's gradient flows"""
    critic_gain: float = 0.0
    """the scale of the critic's first estimates; at 0, rare rewards stand out from the start"""
    action_scale: float = 0.3
    """the factor on the actor's mean; at 1, the action space's bounds are -1 and 1"""
    noise: learning.Noise = "fixed"
    """the action noise: scheduled, learned, or learned for each state"""
    log_std: float = -2.1
    """its log standard deviation at first"""
    final_log_std: float = -3.2
    """and, if fixed, after annealing"""
    temperature: float = 0.0
    """the trained policy's noise, as a fraction of that in training; at 0 it takes the likeliest actions"""

    optimizer: Literal["soap", "adam"] = "soap"
    """the optimizer of actor and critic; ICM's is Adam"""
    learning_rate: float = 4e-3
    """the step size of both"""
    beta2: float = 0.99
    """the decay of their second moments"""
    anneal_lr: bool = True
    """anneal the learning rate to a tenth"""
    anneal_steps: int = 200_000
    """the transitions over which the learning rate and the fixed noise anneal"""
    anneal_at_success: float | None = 0.7
    """count only transitions while the primary success rate is at least this"""
    gae_lambda: float = 0.7
    """the lambda of generalized advantage estimation"""
    reward_scale: float | None = 1.0
    """the factor on the task's reward; None standardizes it"""
    update_epochs: int = 2
    """passes over an epoch's data"""
    num_minibatches: int = 4
    """minibatches in a pass"""
    duplication: int = 1
    """how often each transition occurs in a pass"""
    norm_adv: bool = True
    """standardize the loss's advantages, and clip them to 3"""
    min_advantage_std: float = 1e-8
    """the least divisor in that, so that the critic's noise is not amplified in an epoch without rewards"""
    clip_coef: float = 0.2
    """the clipping range of PPO's probability ratio"""
    clip_vloss: bool = False
    """also clip the value's change to --clip-coef"""
    target_kl: float | None = None
    """skip an epoch's remaining passes once the approximate KL divergence exceeds this"""
    ent_coef: float = 0.0
    """the weight of the entropy bonus"""
    vf_coef: float = 0.5
    """the weight of the value loss"""
    max_grad_norm: float = 0.5
    """the norm to which gradients are clipped"""
    compile: bool = False
    """compile the loss with torch.compile; pays in runs of many minutes"""

    cloning_coef: float = 0.1
    """for explore and backward: the weight of the loss that clones trajectories"""
    cloning_updates: int = 40
    """the updates that clone each new trajectory; five times as many for the first"""
    self_imitation: bool = True
    """where layouts vary, also clone the policy's own successes; otherwise the cloning loss fades"""

    icm_weight: float = 0.05
    """w in the mix of task and curiosity reward, 1 - w : w; 0 turns ICM off"""
    icm_layers: int = 2
    """layers in each of ICM's four models, of 32 units"""
    icm_updates: int = 1
    """on how many of an epoch's minibatches ICM is trained"""
    icm_reward_on_s: bool = True
    """pay the curiosity reward in S episodes too"""
    icm_train_on_s: bool = True
    """train ICM on S episodes too"""
    icm_reward_in_swings: bool = True
    """count the curiosity reward in the advantages from which swing events are found"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(self, 1, 10**12, "anneal_steps")
        require_within(self, 1, 10**6, "num_steps update_epochs num_minibatches duplication icm_updates")
        require_within(self, 1, 4096, "width icm_layers sequence_length")
        require_within(self, 0, 64, "shared_layers actor_layers critic_layers")
        require_within(self, 0, 1, "gae_lambda icm_weight observation_decay anneal_at_success")
        require_within(self, 0, 1 - 1e-9, "beta2")
        require_within(self, -20, 5, "log_std final_log_std")
        require_within(self, 0, 1e6, "critic_gain ent_coef vf_coef learning_rate target_kl")
        require_within(self, 0, 1e6, "temperature cloning_coef cloning_updates")
        require_within(self, 1e-9, 1e9, "clip_coef max_grad_norm action_scale reward_scale min_advantage_std")

    def validate(self) -> None:
        """Check the flags against each other."""
        super().validate()
        if not self.has_algo("explore", "backward"):
            self.reject_flags("cloning_coef cloning_updates self_imitation", f"with --algo {self.algo}")
        if not self.recurrent:
            self.reject_flags("sequence_length", "without --recurrent")

    def migrate_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        """Convert a checkpoint of format 1."""
        agent = Agent(self, self.make_task())
        return learning.migrate_ppo_checkpoint(state, agent, Icm(self, agent), self)


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "thesis": {
        # Table 3.1 and section 3.3.
        "total_timesteps": 5000 * 18 * 250, "num_steps": 250, "complete_episodes_only": True,
        "goal_features": False, "observation_decay": 0.999, "width": 32, "activation": "ELU",
        "shared_layers": 5, "actor_layers": 0, "critic_layers": 2,
        "optimizer": "adam", "learning_rate": 2e-4, "beta2": 0.99999, "anneal_lr": False,
        "gamma": 0.99, "reward_scale": None, "clip_coef": 0.1, "vf_coef": 1.0,
        "update_epochs": 3, "num_minibatches": 18, "duplication": 20,
        "icm_weight": 0.1, "icm_layers": 3, "icm_updates": 54,
        # The thesis does not state these.
        "log_std": -1.9, "final_log_std": -1.9, "action_scale": 0.1, "critic_gain": 1.0, "norm_adv": False,
    },
}
GENERAL_DEFAULTS: dict[str, Any] = {  # what the fast preset changes, unless the task declares fine control
    "num_steps": 64, "width": 64, "actor_layers": 2, "action_scale": 1.0, "noise": "learned", "log_std": -0.5,
    "learning_rate": 1e-3, "anneal_steps": 500_000, "anneal_at_success": None, "gamma": 0.99, "gae_lambda": 0.95,
    "reward_scale": 0.1, "update_epochs": 4,
}
EXPLORE_DEFAULTS: dict[str, Any] = {  # and what changes further when learning begins with trajectories
    "num_envs": 16, "resim_share": 0.75, "width": 128, "log_std": -0.7, "gamma": 0.98, "reward_scale": 1.0,
    "ent_coef": 0.01, "vf_coef": 1.0, "max_grad_norm": 1.0, "icm_weight": 0.0,
    "num_steps": 32, "update_epochs": 8, "target_kl": 0.03,
}
VIEW_DEFAULTS: dict[str, Any] = {  # and last, for images and grids of symbols, whose advantages are noisier
    "num_steps": 64, "update_epochs": 4, "width": 128, "ent_coef": 0.01, "reward_scale": 1.0,
}
SCREEN_DEFAULTS: dict[str, Any] = {  # of explore, for images whose many features make each update move the policy far
    "learning_rate": 5e-4, "update_epochs": 2, "anneal_steps": 1_500_000, "gamma": 0.99, "min_advantage_std": 0.05,
    "cloning_updates": 120, "cloning_coef": 0.03, "ent_coef": 0.002,
}
MIN_SCREEN_SIZE = 64 * 64 * 3
# fmt: on


def get_task_defaults(args: Args) -> dict[str, Any]:
    """Return the defaults that follow from the task's spaces, its horizon and what it declares."""
    task = args.make_task()
    fits_in_epoch = task.facts.fine_control and (task.max_episode_steps or np.inf) <= args.num_steps
    defaults: dict[str, Any] = {} if fits_in_epoch else {"restart_each_epoch": False, "complete_episodes_only": False}
    if not task.has_goals:
        defaults |= {"algo": "s", "goal_features": False}
    defaults |= args.choose_exploration()
    if args.preset != "fast" or (task.facts.fine_control and not defaults.get("search_first")):
        return defaults
    # Where nothing has to be found, curiosity only pulls a good policy away: CartPole then never stays solved.
    icm_weight = 0.2 if task.success_criterion == "terminated" else args.icm_weight * task.has_goals
    defaults |= GENERAL_DEFAULTS | {"icm_weight": icm_weight}
    if explores := defaults.get("search_first"):
        defaults |= EXPLORE_DEFAULTS | {"restart_each_epoch": False}
    leaves = list_leaves(task.observation_space)
    if views := [leaf for leaf in leaves if leaf.type != "vector" and len(leaf.space.shape) > 1]:
        defaults |= VIEW_DEFAULTS | ({"min_advantage_std": 0.1} if explores else {"learning_rate": 2e-3})
        if explores and max(view.size for view in views) >= MIN_SCREEN_SIZE:
            defaults |= SCREEN_DEFAULTS
        if not isinstance(task.action_space, gym.spaces.Box):
            # A view rarely shows the full state, so a policy without noise loops. Noise costs steps, however.
            defaults["temperature"] = 1.0 if (task.max_episode_steps or 0) > 200 else 0.5
    return defaults


class Agent(nn.Module):
    """Actor and critic, with the statistics of their inputs."""

    def __init__(self, args: Args, task: Task) -> None:
        super().__init__()
        self.normalizer = ObservationNormalizer(task.observation_space, args.goal_features, args.observation_decay)
        self.head = learning.make_action_head(task.action_space, args.action_scale, args.noise, args.log_std)
        self.features = FeatureExtractor(self.normalizer.vector_size, self.normalizer.encoded_leaves)
        shared_sizes = [self.features.output_size] + [args.width] * args.shared_layers
        self.trunk = make_mlp(shared_sizes, args.activation)
        self.memory = learning.Memory(shared_sizes[-1], args.width if args.recurrent else 0)
        actor_sizes = [self.memory.output_size] + [args.width] * args.actor_layers + [self.head.output_size]
        critic_sizes = [self.memory.output_size] + [args.width] * args.critic_layers + [1]
        self.actor = make_mlp(actor_sizes, args.activation, output_gain=0.01)
        self.critic = make_mlp(critic_sizes, args.activation, output_gain=args.critic_gain)

    def encode(self, inputs: Tensor, states: Tensor, follows: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return what actor and critic read, and the next memory states."""
        return self.memory(self.trunk(self.features(inputs)), states, follows)

    def forward(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's outputs, and the next memory states."""
        hidden, states = self.encode(inputs, states)
        return self.actor(hidden), states


class Icm(nn.Module):
    """The intrinsic curiosity module (Pathak et al. 2017): its reward is its error in predicting the next state."""

    WIDTH = 32
    FORWARD_WEIGHT = 0.2  # in its loss; the rest is the error in predicting the action from the two states

    def __init__(self, args: Args, agent: Agent) -> None:
        super().__init__()
        self.encode_actions, self.compute_action_error = agent.head.encode_actions, agent.head.compute_prediction_error
        self.features = FeatureExtractor(agent.normalizer.state_size, agent.normalizer.encoded_leaves)
        hidden, action_size = [self.WIDTH] * (args.icm_layers - 1), agent.head.vector_size
        self.state_encoder = make_mlp([self.features.output_size, *hidden, self.WIDTH], args.activation, 1.0)
        self.action_encoder = make_mlp([action_size, *hidden, self.WIDTH], args.activation, 1.0)
        self.forward_model = make_mlp([2 * self.WIDTH, *hidden, self.WIDTH], args.activation, 1.0)
        self.inverse_model = make_mlp([2 * self.WIDTH, *hidden, action_size], args.activation, 1.0)

    def forward(self, inputs: Tensor, next_inputs: Tensor, actions: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return each transition's forward error, and the codes of its two states."""
        codes = self.state_encoder(self.features(torch.cat([inputs, next_inputs]))).chunk(2)
        predicted = self.forward_model(torch.cat([codes[0], self.action_encoder(self.encode_actions(actions))], 1))
        return (predicted - codes[1].detach()).square().mean(1) / 2, codes

    def compute_loss(self, batch: Batch) -> Tensor:
        """Return the mix of forward and inverse errors."""
        forward_errors, codes = self(batch.inputs, batch.next_inputs, batch.actions)
        inverse_errors = self.compute_action_error(self.inverse_model(torch.cat(codes, 1)), batch.actions)
        return (batch.trains_icm * torch.lerp(inverse_errors, forward_errors, self.FORWARD_WEIGHT)).mean()


class Batch(NamedTuple):
    """Transitions to learn from, one a row. Those of one sub-environment are consecutive."""

    inputs: Tensor
    next_inputs: Tensor
    memory_states: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor
    advantages: Tensor
    returns: Tensor
    follows: Tensor  # whether the previous row is the previous step of the same episode
    trains_icm: Tensor

    def select(self, rows: Tensor) -> Batch:
        """Return some of the rows."""
        return Batch(*(field.index_select(0, rows) for field in self))


def estimate_advantages(args: Args, rollout: Rollout, rewards: Any, values: Any, next_values: Any) -> Any:
    """Generalized advantage estimation. Every next value counts, except that of a terminal state."""
    advantages = rewards + args.gamma * next_values * ~rollout.terminated - values
    decay = args.gamma * args.gae_lambda * ~rollout.done
    for step in reversed(range(len(advantages) - 1)):
        advantages[step] += decay[step] * advantages[step + 1]
    return advantages


def iterate_minibatches(args: Args, batch: Batch, rng: np.random.Generator) -> Iterator[Batch]:
    """Yield one pass. A recurrent agent's minibatch consists of sequences, step after step."""
    size, length = len(batch.inputs), args.sequence_length if args.recurrent else 1
    sequence_count = -(-size // length)
    first_rows = rng.permutation(sequence_count * args.duplication) % sequence_count * length + rng.integers(length)
    rows = torch.from_numpy((first_rows + np.arange(length)[:, None]) % size).to(batch.inputs.device)
    for sequences in rows.tensor_split(min(args.num_minibatches, len(first_rows)), dim=1):
        minibatch = batch.select(sequences.flatten())
        yield minibatch._replace(follows=minibatch.follows.view(sequences.shape))


def compute_loss(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """Return PPO's loss on a minibatch, and its terms."""
    hidden, _ = agent.encode(batch.inputs, batch.memory_states, batch.follows)
    log_probs, entropy = agent.head(agent.actor(hidden), batch.actions)
    log_ratio = (log_probs - batch.log_probs).clamp_max(20)  # HER's relabeled actions could overflow the ratio
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    policy_loss = -torch.minimum(ratio * batch.advantages, clipped_ratio * batch.advantages).mean()

    values = agent.critic(hidden).squeeze(1)
    if args.clip_vloss:  # the worse of the value and the clipped value counts
        clipped = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        values = torch.where((values - batch.returns).abs() >= (clipped - batch.returns).abs(), values, clipped)
    value_loss = nn.functional.mse_loss(values, batch.returns)

    entropy = entropy.mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "log_ratio": log_ratio}


class Learner:
    """The networks, optimizers and reward statistics, and how a rollout changes them."""

    def __init__(self, args: Args, task: Task, device: torch.device, is_s: Any) -> None:
        self.args, self.device, self.is_s = args, device, is_s
        self.agent = Agent(args, task).to(device)
        self.icm = Icm(args, self.agent).to(device)
        adam_class = learning.skip_compiler_import(torch.optim.Adam)
        adam: Callable[..., torch.optim.Optimizer] = partial(adam_class, fused=True)
        options: dict[str, Any] = {"lr": args.learning_rate, "betas": (0.9, args.beta2)}
        self.optimizer = (learning.Soap if args.optimizer == "soap" else adam)(self.agent.parameters(), **options)
        self.icm_optimizer = adam(self.icm.parameters(), **options)
        self.task_rewards, self.icm_rewards = RunningMoments((), 0.9), RunningMoments((), 0.9)
        self.compute_loss = torch.compile(compute_loss) if args.compile else compute_loss
        self.cloning_buffer = learning.CloningBuffer()
        self.metrics: dict[str, float] = {}

    def to_tensor(self, array: Any) -> Tensor:
        """Move an array to the device, in single precision."""
        return torch.from_numpy(array.astype(np.float32) if array.dtype == np.float64 else array).to(self.device)

    def anneal(self, progress: float) -> None:
        """Set the learning rate and the fixed noise, `progress` of the way to their final values."""
        args = self.args
        learning_rate = args.learning_rate * (1 - 0.9 * progress * args.anneal_lr)
        for group in (*self.optimizer.param_groups, *self.icm_optimizer.param_groups):
            group["lr"] = self.metrics["charts/learning_rate"] = learning_rate
        if args.noise == "fixed" and isinstance(self.agent.head, learning.GaussianHead):
            self.agent.head.log_std.fill_(args.log_std + progress * (args.final_log_std - args.log_std))

    def mix_rewards(self, task_rewards: Any, icm_rewards: Any, update_statistics: bool) -> Any:
        """Mix the standardized rewards. With a reward scale, the mix keeps the task's own mean and unit."""
        args = self.args
        if update_statistics:
            self.task_rewards.update(task_rewards.ravel())
        if args.reward_scale is None:
            rewards, unit = self.task_rewards.standardize(task_rewards), np.ones(())
        else:
            rewards, unit = args.reward_scale * task_rewards, args.reward_scale * self.task_rewards.std
        if icm_rewards is None:
            return rewards
        if update_statistics:
            self.icm_rewards.update(icm_rewards.ravel())
            self.metrics["charts/icm_reward"] = float(icm_rewards.mean())
        weight = args.icm_weight * (args.icm_reward_on_s | ~self.is_s)
        return (1 - weight) * rewards + weight * unit * self.icm_rewards.standardize(icm_rewards)

    @torch.no_grad()
    def make_batch(self, rollout: Rollout, is_relabeled: bool = False) -> tuple[Batch, Any]:
        """Return a rollout's batch, and the raw advantages for the curriculum."""
        args, agent, shape = self.args, self.agent, rollout.rewards.shape
        inputs, next_inputs = (self.to_tensor(agent.normalizer.normalize(np.concatenate(rows))) for rows in rollout[:2])
        states, actions = (self.to_tensor(field).flatten(0, 1) for field in (rollout.memory_states, rollout.actions))
        hidden, next_states = agent.encode(inputs, states)
        log_probs, values = agent.head(agent.actor(hidden), actions)[0], agent.critic(hidden).squeeze(1)
        # The next value is the next step's, except where the episode or the rollout is truncated.
        is_last = np.arange(shape[0])[:, None] == shape[0] - 1
        rows, next_values = self.to_tensor(np.flatnonzero(rollout.truncated | is_last)), values.roll(-shape[1])
        next_values[rows] = agent.critic(agent.encode(next_inputs[rows], next_states[rows])[0]).squeeze(1)
        curiosity = self.icm(inputs, next_inputs, actions)[0].view(shape).numpy(force=True) if args.icm_weight else None
        rewards = self.mix_rewards(rollout.rewards, curiosity, update_statistics=not is_relabeled)
        estimates = [each.view(shape).numpy(force=True) for each in (values, next_values)]
        raw_advantages = estimate_advantages(args, rollout, rewards, *estimates)
        trains_icm = np.tile((args.icm_train_on_s | ~self.is_s) & (not is_relabeled), (shape[0], 1))
        follows = np.roll(~(rollout.done | is_last), 1, axis=0)
        advantages, *masks = (self.to_tensor(each.ravel()) for each in (raw_advantages, follows, trains_icm))
        batch = Batch(inputs, next_inputs, states, actions, log_probs, values, advantages, advantages + values, *masks)
        if args.icm_weight and not args.icm_reward_in_swings:
            rewards = self.mix_rewards(rollout.rewards, self.icm_rewards.mean, update_statistics=False)
            raw_advantages = estimate_advantages(args, rollout, rewards, *estimates)
        is_used = (rollout.find_episode_ends() < shape[0]) | (not (args.complete_episodes_only or is_relabeled))
        return batch.select(self.to_tensor(np.arange(len(inputs)).reshape(shape).T[is_used.T])), raw_advantages

    def take_step(self, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        """Take one step down the clipped gradient of `loss`."""
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], self.args.max_grad_norm, foreach=True)
        optimizer.step()

    def compute_cloning_loss(self, rng: np.random.Generator, batch_size: int) -> Tensor:
        """Return the policy's error in imitating a sample of the stored episodes, with an empty memory."""
        agent, (observations, actions) = self.agent, self.cloning_buffer.sample(rng, batch_size)
        states = torch.zeros(batch_size, agent.memory.state_size, device=self.device)
        outputs, _ = agent(self.to_tensor(agent.normalizer.normalize(observations)), states)
        return agent.head.compute_cloning_loss(outputs, self.to_tensor(actions))

    def update(self, batch: Batch, rng: np.random.Generator, cloning_coef: float = 0.0) -> None:
        """Improve the policy, the critic and ICM."""
        args, losses, remaining_icm_updates = self.args, {}, self.args.icm_updates if self.args.icm_weight else 0
        losses["explained_variance"] = 1 - batch.advantages.var() / batch.returns.var()
        if args.norm_adv:
            std, mean = torch.std_mean(batch.advantages)
            advantages = (batch.advantages - mean) / std.clamp_min(args.min_advantage_std)
            batch = batch._replace(advantages=advantages.clamp(-3, 3))
        for _ in range(args.update_epochs):
            for minibatch in iterate_minibatches(args, batch, rng):
                loss, terms = self.compute_loss(args, self.agent, minibatch)
                if cloning_coef:
                    losses["cloning_loss"] = self.compute_cloning_loss(rng, 64)
                    loss = loss + cloning_coef * losses["cloning_loss"]
                self.take_step(self.optimizer, loss)
                if (remaining_icm_updates := remaining_icm_updates - 1) >= 0:
                    losses["icm_loss"] = self.icm.compute_loss(minibatch)
                    self.take_step(self.icm_optimizer, losses["icm_loss"])
            log_ratio = terms.pop("log_ratio").detach()
            losses |= terms | {"approx_kl": (log_ratio.expm1() - log_ratio).mean()}
            if args.target_kl is not None and losses["approx_kl"] > args.target_kl:
                break
        losses["clipfrac"] = (log_ratio.expm1().abs() > args.clip_coef).float().mean()
        self.metrics |= {f"losses/{name}": value.item() for name, value in losses.items()}


class Trainer:
    """The environments and the learner of a run, and one epoch of it."""

    def __init__(self, args: Args, run: TrainingRun) -> None:
        self.args, self.run, task = args, run, run.task
        if (args.restart_each_epoch or args.complete_episodes_only) and (task.max_episode_steps or 0) > args.num_steps:
            raise ValueError(f"--num-steps {args.num_steps} is shorter than an episode, so none would ever end")
        row_bytes = args.duplication * 8 + 40 * sum(leaf.size + 10 for leaf in list_leaves(task.observation_space))
        require_memory(args.num_envs * args.num_steps * row_bytes, "an epoch", "--num-envs or --num-steps")
        self.envs = envs = args.make_curriculum(run, args.num_steps)
        self.goal_env = run.close_on_exit(task.make_env()) if args.algo == "her" else None
        self.learner = learner = Learner(args, task, run.device, envs.restarts_inside_episodes)
        self.agent, self.rng = learner.agent, np.random.default_rng(args.seed)
        self.policy = learning.ActorPolicy(self.agent, args.temperature)
        self.memory_states = np.zeros((args.num_envs, self.agent.memory.state_size), np.float32)
        self.counters = {"ppo_epochs": 0, "annealed_steps": 0, "cloning_coef": 0.0}
        observations, _ = envs.reset(seed=run.env_seed)
        names = ("agent", "icm", "optimizer", "icm_optimizer", "task_rewards", "icm_rewards")
        run.register_state(**{name: getattr(learner, name) for name in names}, normalizer=self.agent.normalizer)
        run.register_state(envs=envs, rng=self.rng, memory_states=self.memory_states, counters=self.counters)
        run.register_state(cloning_buffer=learner.cloning_buffer)
        self.exploration = learning.Exploration(args, run, envs, self.agent.normalizer)
        self.observations = self.agent.normalizer.flatten(run.restored_observations.get("envs", observations))

    @torch.inference_mode()
    def collect_rollout(self, step_count: int) -> Rollout:
        """Step every sub-environment `step_count` times with the current policy."""
        envs, normalizer, head, to_tensor = self.envs, self.agent.normalizer, self.agent.head, self.learner.to_tensor
        steps, rows, states = [], self.observations, self.memory_states
        for _ in range(step_count):
            outputs, next_states = self.agent(to_tensor(normalizer.normalize(rows)), to_tensor(states))
            actions = head.select_actions(outputs.numpy(force=True), head.sample_noise(self.rng, envs.num_envs))
            observations, rewards, terminated, truncated, info = envs.step(head.convert_to_env(actions))
            next_rows = normalizer.flatten(observations)
            successes = read_success(envs.success_criterion, rewards, terminated, info)
            terminated = self.exploration.end_attempts(rewards, terminated, truncated, info)
            steps.append((rows, next_rows, states, actions, rewards, terminated, truncated, successes, info))
            rows, states = next_rows, next_states.numpy(force=True)
            if (done := info.get("_resim_episode")) is not None:
                observations, _ = envs.reset(options={"reset_mask": done})
                rows, states = normalizer.flatten(observations), states * ~done[:, None]
            self.run.record_step(observations, info)
        rollout = Rollout(*map(np.array, zip(*steps, strict=True)))
        require_finite(rollout.rewards, "reward")
        self.observations, self.memory_states[:] = rows, states
        return rollout

    def run_search_epoch(self) -> None:
        """Search with the policy as a guide, and clone the new trajectories."""
        args, learner, agent = self.args, self.learner, self.agent
        for trajectory, is_unaided in self.exploration.search(partial(self.policy.guide_search, rng=self.rng)):
            factor = 5 if not learner.cloning_buffer else 0.25 if is_unaided else 1
            observations = agent.normalizer.flatten(trajectory.observations)[:-1]
            learner.cloning_buffer.add(observations, agent.head.convert_from_env(trajectory.actions))
            for _ in range(int(factor * args.cloning_updates)):
                learner.take_step(learner.optimizer, learner.compute_cloning_loss(self.rng, 128))
            self.counters["cloning_coef"] = args.cloning_coef
        policy = self.policy if learner.cloning_buffer else None
        self.run.end_epoch(0, policy=policy, search_steps=self.exploration.take_step_count())

    def run_epoch(self, step_count: int) -> None:
        """Collect a rollout, learn from it, and let the curriculum choose new starts."""
        args, envs, learner, counters = self.args, self.envs, self.learner, self.counters
        normalizer, exploration, replayed_steps = self.agent.normalizer, self.exploration, envs.replayed_steps
        learner.anneal(min(1.0, counters["annealed_steps"] / args.anneal_steps))
        if (args.restart_each_epoch and counters["ppo_epochs"]) or (args.search_first and not counters["ppo_epochs"]):
            self.observations, self.memory_states[:] = normalizer.flatten(envs.reset()[0]), 0
        rollout = self.collect_rollout(step_count)
        rewards = exploration.convert_rewards(rollout.rewards, rollout.successes, rollout.terminated)
        batch, advantages = learner.make_batch(rollout._replace(rewards=rewards))
        envs.update(advantages)
        exploration.review_progress()
        if self.goal_env:
            relabeled, _ = learner.make_batch(learning.relabel_rollout(rollout, self.goal_env, normalizer), True)
            batch = Batch(*map(torch.cat, zip(batch, relabeled, strict=True)))
        if learner.cloning_buffer and args.self_imitation and exploration.layouts_vary:
            learner.cloning_buffer.add_successes(rollout)
        elif exploration.has_complete_trajectory:
            counters["cloning_coef"] *= CLONING_DECAY if counters["cloning_coef"] > 1e-4 else 0
        if (counters["ppo_epochs"] or args.search_first) and len(batch.inputs) > 1:  # the first gathers statistics
            learner.update(batch, self.rng, counters["cloning_coef"])
        if not args.search_first:  # a search sets the statistics once, as changing them would undo the cloning
            normalizer.update(np.concatenate(rollout.observations), np.tile(envs.primary, step_count))
        counters["ppo_epochs"] += 1
        if args.anneal_at_success is None or self.run.episodes.recent.reached(None, args.anneal_at_success):
            counters["annealed_steps"] += rollout.rewards.size
        self.run.end_epoch(
            rollout.rewards.size * args.action_repeat,
            learner.metrics,
            policy=self.policy,
            search_steps=exploration.take_step_count(),
            replay_steps=envs.replayed_steps - replayed_steps,
        )


def train(args: Args, epoch_callback: Callable[[dict[str, float]], Any] | None = None) -> dict[str, Any]:
    """Train until the budget is spent, a target is confirmed or `epoch_callback` returns True; return the metrics."""
    args = resolve_args(args, PRESETS, get_task_defaults)
    steps_per_row = args.num_envs * args.action_repeat
    step_count = max(1, min(args.num_steps, (args.total_timesteps - args.probe_steps) // steps_per_row))
    with TrainingRun(args, AGENT, epoch_callback, min_epoch_steps=step_count * steps_per_row) as run:
        trainer = Trainer(args, run)
        while not run.should_stop:
            if trainer.exploration.is_searching:
                trainer.run_search_epoch()
            else:
                trainer.run_epoch(step_count)
        return run.finish(trainer.policy)


def load_policy(run_dir: str, **overrides: Any) -> learning.ActorPolicy:
    """Return a run's policy: from a batch of `make_eval_env`'s observations to a batch of actions."""
    args, state = load_checkpoint(Args, run_dir, AGENT, exclude=("envs", "search"), **overrides)
    agent = Agent(args, args.make_task())
    agent.load_state_dict(state["agent"])
    agent.normalizer.load_state_dict(state["normalizer"])
    return learning.ActorPolicy(agent, args.temperature)


def load_export_module(run_dir: str, **overrides: Any) -> tuple[nn.Module, tuple[Any, ...]]:
    """Return a run's policy as a module, with example inputs."""
    return load_policy(run_dir, **overrides).make_export_module()


def make_eval_env(args: dict[str, Any], render_mode: str | None = None) -> gym.Env[Any, Any]:
    """Return one environment of a run's task, as its policy sees it."""
    return Task.from_args(args).make_env(render_mode)


def main(argv: Sequence[str] | None = None) -> None:
    """Train with the flags of the command line, or with `--evaluate RUN` or `--export RUN` use a run's policy."""
    run_agent_command(__name__, argv)


if __name__ == "__main__":
    main()
