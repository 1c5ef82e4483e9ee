"""SAC with hindsight relabeling and resimulation. See docs/sac-her-resim.md.

It builds on soft actor-critic (Haarnoja et al. 2018) and hindsight experience replay (Andrychowicz et al. 2017).
"""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import create_empty_array
from torch import Tensor, nn

from resim_envs import learning
from resim_envs.cli import run_agent_command
from resim_envs.curriculum import RareGoalRestarts
from resim_envs.learning import FeatureExtractor, ObservationNormalizer, SparseGoalReward, Transitions, make_linear
from resim_envs.runs import PythonOnly, TrainingRun, load_checkpoint, require_within, resolve_args
from resim_envs.tasks import Task

AGENT = "sac_her_resim"
LOG_STD_RANGE = (-5.0, 0.25)
GOAL_TASK_DECISIONS = 50  # actions are repeated so that an episode of a sparse goal task has at most this many
SEARCH_REPEAT, MAX_SEARCH_DECISIONS = 4, 200  # another sparse task gets this repeat, within those two limits
MAX_GOAL_FEATURES = 600  # they number the goal's size times the observation's
MAX_DEFAULT_BUFFER_BYTES = 4 * 10**9
UPDATES_PER_SAMPLE = 4  # one sample of the replay buffer, with its targets, serves this many updates
EVAL_STEP_COST = 0.25  # in training steps, most of whose time goes to their updates


@dataclass
class Args(learning.CurriculumArgs):
    """SAC with hindsight relabeling and resimulation. The defaults shown are those for sparse goal tasks."""

    algo: str | PythonOnly[Any] = "rare-goals"
    """rare-goals, none, g, explore, backward, or module:Class; combine them with commas"""
    total_timesteps: int = 300_000
    """the maximum number of training steps, those of restarts, a search and action replay included"""
    num_envs: int = 4
    """the number of sub-environments"""
    repeats: int | None = 1
    """episodes run from each chosen start; None repeats it until the strategy chooses again"""
    restart_timeout: int = 6
    """a restart of rare-goals ends after this many steps in which the achieved goal does not move"""
    num_steps: int = 25
    """steps of each sub-environment in an epoch"""
    gamma: float = 0.95
    """the discount"""

    buffer_size: int = 1_000_000
    """the observations that the replay buffer stores; by default at most 4 GB of them"""
    learning_starts: int = 1000
    """the transitions before the first update"""
    updates_per_step: float | None = None
    """the critics' updates for each transition; by default 0.5 (ordinary SAC: 1) times the action repeat, at most 2"""
    batch_size: int = 256
    """transitions in an update; by default 64 for images"""
    hindsight: bool = True
    """relabel goals; needs a compute_reward of two values"""
    future_fraction: float = 0.6
    """the probability of a goal that the episode achieved later"""
    random_fraction: float = 0.2
    """the probability of a goal that any episode achieved; the rest keep their true goal"""
    trivial_keep_fraction: float = 0.2
    """the probability that a new goal stays which is met both before and after the step"""
    preferred_fraction: float = 0.5
    """the fraction of a batch from trajectories, and from before the achieved goal last moved"""
    probability_critic: bool = True
    """predict the discounted probability of meeting the goal, instead of the return"""
    lower_bound: float = 0.5
    """its target for a goal that the episode achieved k steps later is at least this times gamma ** k"""

    goal_features: bool = True
    """give the networks the direction and the log distance to the goal"""
    width: int = 128
    """units in a hidden layer"""
    depth: int = 2
    """hidden layers of the actor, and of each critic"""
    num_critics: int = 2
    """critics, of which the lowest estimate makes the target"""
    optimizer: Literal["soap", "adam"] = "soap"
    """the optimizer of actor and critics"""
    learning_rate: float = 2e-3
    """the step size of both"""
    weight_decay: float = 0.1
    """their weights shrink by this times the learning rate for each update of the critics"""
    policy_frequency: int = 2
    """the critics' updates for each one of the actor"""
    tau: float = 0.2
    """the step of the target networks toward the critics, after every 4 updates"""
    average_rate: float = 0.02
    """the step of the evaluated policy toward the actor, after every 4 updates"""
    alpha: float = 0.05
    """the first weight of the entropy, which is then tuned to an entropy of -1 for each action value"""
    action_penalty: float = 0.05
    """the weight of the mean squared action in the actor's loss"""
    noise_correlation: float = 0.5
    """the correlation of the action noise from step to step"""
    random_action_fraction: float = 0.2
    """the probability of a uniformly random action"""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(self, 1, 10**10, "buffer_size learning_starts")
        require_within(self, 1, 10**5, "num_steps restart_timeout batch_size policy_frequency")
        require_within(self, 1, 4096, "width")
        require_within(self, 1, 64, "depth num_critics")
        require_within(self, 0, 1000, "action_penalty learning_rate")
        require_within(self, 0, 10, "weight_decay")
        require_within(self, 1e-6, 100, "updates_per_step alpha")
        require_within(self, 1e-6, 1, "tau average_rate")
        require_within(self, 0, 1, "future_fraction random_fraction trivial_keep_fraction preferred_fraction")
        require_within(self, 0, 1, "noise_correlation random_action_fraction lower_bound")

    def validate(self) -> None:
        """Check the flags against each other."""
        super().validate()
        if any(strategy.needs_advantages for strategy in self.make_strategies(has_goals=True)):
            raise ValueError(f"--algo {self.algo} needs advantages, which SAC lacks; use resim train")
        if self.future_fraction + self.random_fraction > 1:
            raise ValueError(f"--future-fraction and --random-fraction {self.random_fraction} add up to more than 1")
        if not self.hindsight:
            self.reject_flags("future_fraction random_fraction trivial_keep_fraction", "without --hindsight")
        elif self.gamma == 1:
            raise ValueError("--hindsight needs a --gamma below 1")
        if not self.probability_critic:
            self.reject_flags("lower_bound", "without --probability-critic")
        elif not self.hindsight:
            raise ValueError("--probability-critic needs --hindsight; --future-fraction 0 relabels less")

    def make_task(self) -> Task:
        """Return the task. Raises `ValueError` unless its actions are a `Box`."""
        task = super().make_task()
        if not isinstance(task.action_space, gym.spaces.Box):
            raise ValueError(f"SAC needs Box actions, but {self.env_id} has {task.action_space}; use resim train")
        return task


# fmt: off
ORDINARY_DEFAULTS: dict[str, Any] = {  # what changes unless the task has goals and a sparse reward
    "algo": "none", "hindsight": False, "probability_critic": False, "gamma": 0.99, "tau": 0.04,
    "action_penalty": 0.0, "random_action_fraction": 0.0, "weight_decay": 0.0,
}
TRAJECTORY_DEFAULTS: dict[str, Any] = {  # and what changes when learning begins with trajectories
    "learning_starts": 200, "tau": 0.2, "batch_size": 128,
    "alpha": 0.002,  # a larger entropy bonus would outweigh a single sparse reward
}
# fmt: on


def get_task_defaults(args: Args) -> dict[str, Any]:
    """Return the defaults that follow from the task's spaces, its horizon and the values of its reward."""
    task = args.make_task()
    with replace(task, action_repeat=1).make_env() as env:
        goal_reward = SparseGoalReward(env)
    if hindsight := args.hindsight and goal_reward.is_sparse:
        defaults: dict[str, Any] = {"action_repeat": task.choose_action_repeat(GOAL_TASK_DECISIONS)}
        defaults |= args.choose_exploration(GOAL_TASK_DECISIONS) | learning.choose_restarts(args, task)
    else:
        decisions = np.clip((task.max_episode_steps or 0) // SEARCH_REPEAT, GOAL_TASK_DECISIONS, MAX_SEARCH_DECISIONS)
        defaults = ORDINARY_DEFAULTS | args.choose_exploration(int(decisions))
        repeat = args.action_repeat if "action_repeat" in args._explicit_names else defaults.get("action_repeat", 1)
        defaults["gamma"] = max(Args.gamma, defaults["gamma"] ** repeat)
    if defaults.get("search_first"):
        defaults |= TRAJECTORY_DEFAULTS
    normalizer = ObservationNormalizer(task.observation_space)
    if any(leaf.type == "image" for leaf in normalizer.encoded_leaves):
        defaults = defaults | {"batch_size": 64}
    row_bytes = normalizer.flatten(create_empty_array(task.observation_space, 1)).nbytes
    return defaults | {
        "buffer_size": min(Args.buffer_size, MAX_DEFAULT_BUFFER_BYTES // row_bytes),
        "goal_features": 0 < normalizer.goal_size * normalizer.state_size <= MAX_GOAL_FEATURES,
        "probe_steps": defaults.get("probe_steps", 0) + goal_reward.step_count * (1 + hindsight),  # and `make_replay`
    }


class Actor(nn.Module):
    """A Gaussian policy that tanh squashes to actions between -1 and 1, with the statistics of its inputs."""

    def __init__(self, args: Args, task: Task, normalizer: ObservationNormalizer) -> None:
        super().__init__()
        self.normalizer, self.memory = normalizer, learning.Memory(0, 0)
        self.head = learning.GaussianHead(cast(gym.spaces.Box, task.action_space), noise="fixed", log_std=-1.0)
        features = FeatureExtractor(normalizer.vector_size, normalizer.encoded_leaves)
        self.network, sizes = nn.Sequential(features), [features.output_size, *[args.width] * args.depth]
        for input_size, output_size in itertools.pairwise(sizes):
            self.network.extend([make_linear(input_size, output_size, gain=0.6), nn.ReLU(inplace=True)])
        self.network.append(make_linear(args.width, 2 * self.head.vector_size, gain=0.06))

    def compute_distribution(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the Gaussian's means and log standard deviations."""
        (means, spreads), (low, high) = self.network(inputs).chunk(2, 1), LOG_STD_RANGE
        return means, low + (high - low) * torch.sigmoid(spreads + 1.5)

    def sample_actions(self, inputs: Tensor, needs_log_probs: bool = True) -> tuple[Tensor, Any]:
        """Return reparameterized actions, and their log probabilities."""
        means, log_stds = self.compute_distribution(inputs)
        noise = torch.randn_like(means)
        actions = torch.tanh(torch.addcmul(means, log_stds.exp(), noise))
        if not needs_log_probs:
            return actions, None
        log_densities = -(noise.square() + math.log(2 * math.pi)) / 2 - log_stds
        return actions, (log_densities - torch.log(1 + 1e-6 - actions.square())).sum(1)

    def forward(self, inputs: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions without noise, as `learning.ActorPolicy` expects them."""
        return self.compute_distribution(inputs)[0].tanh(), states


class Critics(nn.Module):
    """Estimates the value of an action and, apart from it, the value of the reward that no goal changes."""

    def __init__(self, args: Args, normalizer: ObservationNormalizer, action_size: int) -> None:
        super().__init__()
        self.features = FeatureExtractor(normalizer.vector_size, normalizer.encoded_leaves)  # shared: images are costly
        sizes = [self.features.output_size + action_size, *[args.width] * args.depth, 2]
        self.layers = []  # each has the weights and biases of all critics, which run as one batched product
        for index, (input_size, output_size) in enumerate(itertools.pairwise(sizes)):
            gain = 0.6 if index < args.depth else 0.06
            weights = torch.stack([make_linear(input_size, output_size, gain).weight for _ in range(args.num_critics)])
            self.layers.append((nn.Parameter(weights.detach()), nn.Parameter(torch.zeros_like(weights[..., :1]))))
        self.registered = nn.ParameterList(itertools.chain(*self.layers))
        if args.probability_critic:
            self.layers[-1][1].data[:, 0] = -3.0  # a probability of 5%

    def forward(self, inputs: Tensor, actions: Tensor) -> Tensor:
        """Return a tensor with the axes critic, estimate and input."""
        *hidden_layers, (output_weights, output_biases) = self.layers
        rows = torch.cat([self.features(inputs), actions], 1).expand(len(output_weights), -1, -1)
        for weights, biases in hidden_layers:
            rows = torch.baddbmm(biases.mT, rows, weights.mT)
            rows = torch.layer_norm(rows, rows.shape[2:]).relu_()  # the norm limits extrapolation to unseen actions
        return torch.baddbmm(output_biases, output_weights, rows.mT)


class Learner:
    """The networks and optimizers, and how a batch changes them."""

    def __init__(self, args: Args, task: Task, device: torch.device) -> None:
        self.args = args
        self.normalizer = normalizer = ObservationNormalizer(task.observation_space, args.goal_features)
        self.actor, self.average_actor = (Actor(args, task, normalizer).to(device) for _ in range(2))
        self.average_actor.requires_grad_(False).load_state_dict(self.actor.state_dict())
        self.action_size = self.actor.head.vector_size
        self.critics = Critics(args, normalizer, self.action_size).to(device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = torch.tensor(math.log(args.alpha), device=device)
        adam = partial(learning.skip_compiler_import(torch.optim.Adam), fused=True)
        optimizer_class: Any = partial(learning.Soap, has_stacks=True) if args.optimizer == "soap" else adam
        optimizer = partial(optimizer_class, lr=args.learning_rate)
        self.actor_parameters, self.critic_parameters, self.average_parameters, self.target_parameters = (
            list[Tensor](module.parameters())
            for module in (self.actor.network, self.critics, self.average_actor.network, self.target_critics)
        )
        self.actor_optimizer, self.critic_optimizer = map(optimizer, (self.actor_parameters, self.critic_parameters))
        self.state = {"update_count": 0, "reward_scale": 1.0}
        self.metrics: dict[str, Tensor] = {}

    @torch.no_grad()
    def compute_targets(self, sample: Transitions) -> Tensor:
        """Return the critics' targets, with the axes estimate and transition."""
        gamma, continues = self.args.gamma, ~sample.terminated
        actions, log_probs = self.actor.sample_actions(sample.next_observations, not self.args.probability_critic)
        values, extra_values = self.target_critics(sample.next_observations, actions).unbind(1)
        if self.args.probability_critic:  # of (1 - gamma) times the discounted steps at the goal
            targets = torch.lerp(sample.rewards, continues * values.amin(0).sigmoid(), gamma)
            extra_targets = torch.lerp(sample.extra_rewards, continues * extra_values.mean(0), gamma)
            return torch.stack([targets.maximum(self.args.lower_bound * sample.goal_discounts), extra_targets])
        values = continues * (values.amin(0) - self.log_alpha.exp() * log_probs)
        return (self.state["reward_scale"] * (sample.rewards + sample.extra_rewards) + gamma * values)[None]

    def compute_critic_loss(self, inputs: Tensor, actions: Tensor, targets: Tensor) -> Tensor:
        """Return the critics' error. That of a return is linear beyond 10, so that an outlier does no harm."""
        values, extra_values = self.critics(inputs, actions).unbind(1)
        if not self.args.probability_critic:
            return nn.functional.huber_loss(values, targets.expand_as(values), delta=10.0)
        loss = nn.functional.binary_cross_entropy_with_logits(values, targets[0].expand_as(values))
        return loss + nn.functional.mse_loss(extra_values, targets[1].expand_as(values))

    def compute_actor_loss(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actor's loss, and its entropy."""
        actions, log_probs = self.actor.sample_actions(inputs)
        values, extra_values = self.critics(inputs, actions).unbind(1)
        if self.args.probability_critic:
            # The logarithm has a slope however unlikely the goal is. At a probability of 1/2, that slope is 2.
            values = torch.add(nn.functional.logsigmoid(values), extra_values, alpha=2)
        entropy, penalty = -log_probs.mean(), self.args.action_penalty * actions.square().mean()
        return penalty - values.mean() - self.log_alpha.exp() * entropy, entropy.detach()

    def update(self, sample: Transitions) -> None:
        """Take a step with the critics for each batch of `sample`, some with the actor, and one with the averages."""
        args, targets = self.args, self.compute_targets(sample)
        columns = (each.split(args.batch_size) for each in (sample.observations, sample.actions))
        for inputs, actions, batch_targets in zip(*columns, targets.split(args.batch_size, 1), strict=True):
            loss = self.compute_critic_loss(inputs, actions, batch_targets)
            self.take_step(self.critic_optimizer, loss, "losses/td_loss")
            self.state["update_count"] += 1
            if self.state["update_count"] % args.policy_frequency == 0:
                loss, self.metrics["losses/entropy"] = self.compute_actor_loss(inputs)
                self.take_step(self.actor_optimizer, loss, "losses/policy_loss")
                self.log_alpha -= 0.005 * (self.metrics["losses/entropy"] + self.action_size).clamp(-1, 1)
        self.metrics |= {"losses/q_values": targets[0], "losses/alpha": self.log_alpha.exp()}
        with torch.no_grad():
            decay = min(1.0, UPDATES_PER_SAMPLE * args.learning_rate * args.weight_decay)
            torch._foreach_mul_(self.critic_parameters + self.actor_parameters, 1 - decay)
            torch._foreach_lerp_(self.target_parameters, self.critic_parameters, args.tau)
            torch._foreach_lerp_(self.average_parameters, self.actor_parameters, args.average_rate)

    def take_step(self, optimizer: torch.optim.Optimizer, loss: Tensor, tag: str) -> None:
        """Take one step down the gradient of `loss`, and log it under `tag`."""
        parameters = optimizer.param_groups[0]["params"]
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        optimizer.step()
        self.metrics[tag] = loss.detach()


def make_replay(args: Args, run: TrainingRun, learner: Learner) -> learning.TransitionReplay:
    """Return the replay buffer, which relabels goals if `args.hindsight`."""
    sizes = learner.normalizer, learner.action_size, args.num_envs, args.buffer_size
    if not args.hindsight:
        return learning.TransitionReplay(*sizes, args.preferred_fraction)
    goal_reward = SparseGoalReward(run.close_on_exit(replace(run.task, action_repeat=1).make_env()))
    if not goal_reward.is_sparse:
        raise ValueError(f"--hindsight needs goals and a compute_reward of two values, which {args.env_id} lacks")
    settings = learning.Relabeling(*(getattr(args, name) for name in learning.Relabeling._fields))
    return learning.HindsightReplay(*sizes, goal_reward, run.task.max_episode_steps, settings)


class Trainer:
    """The environments, the replay buffer and the learner of a run, and one epoch of it."""

    def __init__(self, args: Args, run: TrainingRun) -> None:
        self.args, self.run = args, run
        self.envs = envs = args.make_curriculum(run, args.num_steps)
        self.learner = learner = Learner(args, run.task, run.device)
        self.normalizer, self.replay = learner.normalizer, make_replay(args, run, learner)
        self.policy, self.rng = learning.ActorPolicy(learner.average_actor), np.random.default_rng(args.seed)
        self.env_indices, self.is_noiseless = np.arange(args.num_envs), np.zeros(args.num_envs, np.bool_)
        self.noise = self.rng.standard_normal((args.num_envs, learner.action_size))
        self.state = {"transition_count": 0, "due_updates": 0.0, "success_rate": 0.0}
        observations, _ = envs.reset(seed=run.env_seed)
        names = ("actor", "average_actor", "critics", "target_critics", "actor_optimizer", "critic_optimizer")
        run.register_state(**{name: getattr(learner, name) for name in (*names, "log_alpha", "normalizer")})
        run.register_state(learner=learner.state, trainer=self.state, replay=self.replay, envs=envs, rng=self.rng)
        run.register_state(noise=self.noise, is_noiseless=self.is_noiseless)
        self.exploration = learning.Exploration(args, run, envs, self.normalizer, is_off_policy=True)
        is_restored = "envs" in run.restored_observations
        self.begin_episodes(
            run.restored_observations.get("envs", observations), np.full(args.num_envs, not is_restored)
        )

    def begin_episodes(self, observations: Any, mask: Any) -> None:
        """Take over the current `observations`, and begin episodes in the replay buffer where `mask` is true."""
        self.rows = self.normalizer.flatten(observations)
        self.replay.begin_episodes(self.env_indices[mask], self.rows[mask])
        # Noise hides the states in which the policy gets stuck, so more episodes go without it as success rises.
        self.is_noiseless[mask] = self.rng.random(np.count_nonzero(mask)) < self.state["success_rate"]

    @torch.no_grad()
    def select_actions(self) -> Any:
        """Return an exploring action for each sub-environment."""
        args, rng, shape = self.args, self.rng, self.noise.shape
        self.noise *= args.noise_correlation
        self.noise += math.sqrt(1 - args.noise_correlation**2) * rng.standard_normal(shape)
        if not self.learner.state["update_count"]:
            return np.tanh(self.noise)
        inputs = torch.from_numpy(self.normalizer.normalize(self.rows)).to(self.run.device)
        means, log_stds = (each.numpy(force=True) for each in self.learner.actor.compute_distribution(inputs))
        is_random = rng.random((shape[0], 1)) < args.random_action_fraction
        actions = np.where(is_random, rng.uniform(-1, 1, shape), np.tanh(means + np.exp(log_stds) * self.noise))
        return np.where(self.is_noiseless[:, None], np.tanh(means), actions)

    def collect_step(self) -> None:
        """Step every sub-environment, store the transitions, and begin new episodes where they are done."""
        envs, replay, state, actions = self.envs, self.replay, self.state, self.select_actions()
        observations, rewards, terminated, truncated, info = envs.step(self.learner.actor.head.convert_to_env(actions))
        self.rows = self.normalizer.flatten(observations)
        slots = replay.add_steps(self.env_indices, self.rows, actions, rewards, terminated, info)
        state["transition_count"] += envs.num_envs
        done = terminated | truncated
        if isinstance(replay, learning.HindsightReplay):
            for has_met_goal in replay.rewards[slots[done & info["from_task_reset"]]]:
                state["success_rate"] += 0.05 * (float(has_met_goal) - state["success_rate"])
            is_restart = (info["role"] == RareGoalRestarts.name) & ~info["from_task_reset"]
            done |= is_restart & (replay.count_idle_steps(self.env_indices) >= self.args.restart_timeout)
        if done.any():
            observations, _ = envs.reset(options={"reset_mask": done})
            self.begin_episodes(observations, done)
        self.run.record_step(observations, info)

    def update_statistics(self) -> None:
        """Add a sample of the replay buffer to the input statistics. Before the first update, scale the rewards."""
        self.normalizer.update(*self.replay.sample_observations(1024, self.rng))
        replay, state = self.replay, self.learner.state
        if not state["update_count"] and len(slots := replay.rewards.nonzero()[0]):
            # A large reward becomes 0.1, or 1 if it cannot recur. A trajectory's best reward is no outlier.
            sizes = np.abs(replay.rewards[slots]) * np.where(replay.terminated[slots], 1, 10)
            state["reward_scale"] = 1 / float(np.quantile(sizes, 1.0 if self.exploration.trajectory_count else 0.9))

    def learn(self) -> None:
        """Make `UPDATES_PER_SAMPLE` updates."""
        sample = self.replay.sample(UPDATES_PER_SAMPLE * self.args.batch_size, self.rng)
        arrays = (*map(self.normalizer.normalize, sample[:2]), *sample[2:])
        self.learner.update(Transitions(*(torch.from_numpy(array).to(self.run.device) for array in arrays)))

    def run_search_epoch(self) -> None:
        """Search with the policy as a guide, or load the demonstrations, and store the new trajectories."""
        for trajectory, _ in self.exploration.search(partial(self.policy.guide_search, rng=self.rng)):
            rows, head = self.normalizer.flatten(trajectory.observations), self.learner.actor.head
            actions = head.convert_from_env(trajectory.actions).clip(-1, 1)
            self.replay.add_trajectory(rows, actions, trajectory.rewards, trajectory.terminated)
        if not (self.exploration.is_searching or self.state["transition_count"]):
            self.begin_episodes(self.envs.reset()[0], np.full(self.args.num_envs, True))  # now on the trajectories
        self.run.end_epoch(0, search_steps=self.exploration.take_step_count())

    def run_epoch(self, step_count: int) -> None:
        """Collect `step_count` steps of every sub-environment, and learn in between."""
        args, envs, state, replayed_steps = self.args, self.envs, self.state, self.envs.replayed_steps
        if is_learning := state["transition_count"] >= args.learning_starts:
            self.update_statistics()
        updates_per_step = args.updates_per_step or min(2.0, args.action_repeat * (0.5 if args.hindsight else 1.0))
        self.learner.metrics.clear()
        for _ in range(step_count):
            self.collect_step()
            state["due_updates"] += is_learning * updates_per_step * envs.num_envs
            while state["due_updates"] >= UPDATES_PER_SAMPLE:
                self.learn()
                state["due_updates"] -= UPDATES_PER_SAMPLE
        envs.update()
        self.exploration.review_progress()
        metrics = {tag: value.mean().item() for tag, value in self.learner.metrics.items()}
        if isinstance(strategy := envs.strategies.get(RareGoalRestarts.name), RareGoalRestarts):
            metrics["charts/restart_fraction"] = strategy.restart_fraction
        steps: dict[str, Any] = {
            "search_steps": self.exploration.take_step_count(),
            "replay_steps": envs.replayed_steps - replayed_steps,
        }
        policy = self.policy if is_learning else None
        self.run.end_epoch(step_count * envs.num_envs * args.action_repeat, metrics, policy=policy, **steps)


def train(args: Args, epoch_callback: Callable[[dict[str, float]], Any] | None = None) -> dict[str, Any]:
    """Train until the budget is spent, a target is confirmed or `epoch_callback` returns True; return the metrics."""
    args = resolve_args(args, get_task_defaults=get_task_defaults)
    steps_per_row = args.num_envs * args.action_repeat
    step_count = max(1, min(args.num_steps, (args.total_timesteps - args.probe_steps) // steps_per_row))
    with TrainingRun(args, AGENT, epoch_callback, step_count * steps_per_row, EVAL_STEP_COST) as run:
        trainer = Trainer(args, run)
        while not run.should_stop:
            trainer.run_search_epoch() if trainer.exploration.is_searching else trainer.run_epoch(step_count)
        return run.finish(trainer.policy)


def load_policy(run_dir: str, **overrides: Any) -> learning.ActorPolicy:
    """Return a run's policy: from a batch of observations to a batch of actions. `overrides` replace stored flags."""
    args, state = load_checkpoint(Args, run_dir, AGENT, exclude=("envs", "replay", "search"), **overrides)
    task = args.make_task()
    actor = Actor(args, task, ObservationNormalizer(task.observation_space, args.goal_features))
    actor.load_state_dict(state["average_actor"])
    actor.normalizer.load_state_dict(state["normalizer"])
    return learning.ActorPolicy(actor)


def load_export_module(run_dir: str) -> tuple[nn.Module, tuple[Any, ...]]:
    """Return a run's policy as a module, with example inputs."""
    return load_policy(run_dir).make_export_module()


def main(argv: Sequence[str] | None = None) -> None:
    """Train with the flags of the command line, or with `--evaluate RUN` or `--export RUN` use a run's policy."""
    run_agent_command(__name__, argv)


if __name__ == "__main__":
    main()
