"""Double DQN with a mixed Monte Carlo return, and Exploration Effort Partitioning (EEP) on top of it.

After Wouter van 't Hof, "Exploration in Sparse Reward Games" (2018). `--no-eep` is that thesis's baseline, and
`--restart-share` restarts some sub-environments at rarely visited subgoals.
"""

import copy
import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from resim_envs import ResimulationVectorEnv
from resim_envs.cli import run_agent_command
from resim_envs.learning import (
    LOOP_HISTORY_LENGTH,
    CudaGraphFunction,
    FrameEncoder,
    ReplayBatch,
    check_discrete_spaces,
    get_frame_layout,
    select_loop_free_actions,
    skip_compiler_import,
)
from resim_envs.runs import (
    AgentArgs,
    EpochCallback,
    PythonOnly,
    TrainingRun,
    load_checkpoint,
    require_within,
    resolve_args,
)
from resim_envs.subgoals import (
    NO_PELLET,
    PelletTracker,
    PelletVectorEnv,
    Replay,
    SubgoalLogger,
    SubgoalRestarts,
    Subgoals,
    SubgoalSettings,
)
from resim_envs.tasks import GameLog, Task, WholeGames, preprocess_frames, require_finite

AGENT = "dqn_eep"
QFunction = Callable[[Tensor, Tensor], Tensor]


@dataclass
class Args(SubgoalSettings, AgentArgs):
    """Train DQN with subgoal exploration. The defaults shown are those of the preset `original`."""

    CHANGEABLE = (*AgentArgs.CHANGEABLE, "vectorization_mode")

    env_id: str | PythonOnly[Callable[..., Any]] = "ALE/MontezumaRevenge-v5"
    """any environment with discrete actions: an id, module:Id, or module:factory"""
    preset: Literal["auto", "original", "laptop"] = "auto"
    """original: the thesis's scale; laptop: small and quick; auto: original for Atari, and otherwise laptop"""
    total_timesteps: int = 10_000_000
    """transitions in all, including those of random play and of restarts"""
    layout_seed: int | None = None
    """reset every episode with this seed, which fixes a MiniGrid layout"""
    max_episode_steps: int | None = None
    """truncate every episode, also in evaluation, this many steps after its start or restart"""
    life_ends_episode: bool = True
    """Atari: a lost life ends the episode; returns are reported per game either way"""
    num_envs: int = 8
    """parallel sub-environments"""
    vectorization_mode: Literal["auto", "sync", "async"] = "auto"
    """async: a worker process per sub-environment, with the same results; auto: async for Atari with --cuda"""
    epoch_steps: int = 10_000
    """steps between two rows of progress.csv"""

    eep: bool = True
    """find subgoals and reward them with pellets; --no-eep is the baseline"""
    credit_finders: bool = False
    """stored episodes that reached a new subgoal's exact frame collect its pellet in hindsight"""
    restart_share: float = 0.0
    """the fraction of the sub-environments that restart at rarely visited subgoals"""
    restart_steps: int = 100
    """steps after which a restarted episode is truncated"""

    frame_stack: int = 4
    """frames in the Q-network's input"""
    filters: tuple[int, int, int] = (32, 64, 64)
    """the filters of the Q-network's convolutions"""
    hidden_units: int = 512
    """the width of the Q-network's hidden layers"""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """of the Q-network's hidden layers in training; auto: bfloat16 for images on a CPU with instructions for it"""
    learning_rate: float = 6.25e-5
    """Adam's learning rate"""
    adam_epsilon: float = 1.5e-4
    """Adam's epsilon"""
    max_grad_norm: float | None = None
    """clip the gradient to this norm"""
    gamma: float = 0.99
    """the discount factor"""
    monte_carlo_share: float = 0.1
    """the weight of the Monte Carlo target; the one-step target has the rest"""
    buffer_size: int = 1_000_000
    """steps in the replay buffer"""
    batch_size: int = 32
    """transitions in one update"""
    train_frequency: int = 4
    """steps between updates"""
    learning_starts: int = 50_000
    """steps of random play before the first update; with EEP at least until the search for subgoals begins"""
    target_network_frequency: int = 10_000
    """steps between updates of the target network"""
    tau: float = 1.0
    """the weight of the Q-network in such an update"""
    start_e: float = 1.0
    """epsilon when learning starts"""
    end_e: float = 0.01
    """the final epsilon"""
    exploration_fraction: float = 0.1
    """the fraction of --total-timesteps over which epsilon decays; extending a run does not stretch it"""
    explore_after: int = 500
    """a sub-environment acts at random after this many steps without a reward or a new pellet"""
    reward_timeout: int | None = None
    """truncate a primary training episode after this many steps without a task reward, in 3 of 4 sub-environments"""
    break_loops: bool = True
    """the evaluated policy discounts an action each time it repeats it in the same state without a reward"""

    def __post_init__(self) -> None:
        AgentArgs.__post_init__(self)
        SubgoalSettings.__post_init__(self)
        require_within(self, 1, 10**12, "epoch_steps restart_steps max_episode_steps explore_after reward_timeout")
        require_within(self, 1, 10**12, "train_frequency target_network_frequency")
        require_within(self, 0, 10**12, "layout_seed learning_rate adam_epsilon max_grad_norm learning_starts")
        require_within(self, 0, 1, "restart_share gamma monte_carlo_share tau start_e end_e exploration_fraction")
        require_within(self, 1, 4096, "num_envs frame_stack hidden_units")
        require_within(self, 1, 65_536, "batch_size")
        if len(self.filters) != 3 or not all(1 <= count <= 4096 for count in self.filters):
            raise ValueError(f"--filters is {self.filters}; give three numbers from 1 to 4,096")

    def validate(self) -> None:
        """Raise `ValueError` for flags that contradict each other."""
        if not self.eep:
            self.reject_flags("restart_share admission candidates pellet_scale pellet_input", "with --no-eep")
        if self.restart_share and not 1 <= self.restart_share * self.num_envs <= self.num_envs - 1:
            raise ValueError(
                f"--restart-share {self.restart_share} of --num-envs {self.num_envs} must leave at least one "
                "sub-environment that restarts and one that does not"
            )

    def make_task(self) -> Task:
        """Return the task, with one frame as its observation."""
        options = {name: getattr(self, name) for name in ("layout_seed", "life_ends_episode", "max_episode_steps")}
        return Task.from_args(self, partial(preprocess_frames, **options))

    def make_eval_env(self, render_mode: str | None = None) -> gym.Env[Any, Any]:
        """Return the environment of the evaluated policy: whole games, with the task's own rewards."""
        return WholeGames(self.make_task().make_env(render_mode), self.frame_stack)

    @staticmethod
    def get_format_1_flags(flags: dict[str, Any]) -> dict[str, Any]:
        """Format 1 convolved only uint8 images with their channels last, and its policy was purely greedy."""
        space: Any = Task.from_args(flags, preprocess_frames).observation_space
        is_image = space.dtype == np.uint8 and len(space.shape) in (2, 3) and min(space.shape[:2]) >= 36
        return {"convolutions": bool(is_image), "break_loops": False}

    def migrate_checkpoint(self, state: dict[str, Any]) -> dict[str, Any]:
        """Return a format-1 checkpoint under the names that `Trainer` registers."""
        rng, step, _, anneal_steps, idle_steps, done = state["play"]
        parts = {name: state[name] for name in ("network", "target", "optimizer", "replay")}
        parts |= {"envs": state["tasks"], "games": state["scores"], "recent_episodes": state["scores"]["recent"]}
        progress = Progress(step, state["updates"], anneal_steps, np.stack([idle_steps] * 2), done)
        parts |= {"rng": rng, "progress": vars(progress)}
        return parts | ({"subgoals": state["eep"]["subgoals"]} if self.eep else {})


PRESETS: dict[str, dict[str, Any]] = {"auto": {}, "original": {}}
PRESETS["laptop"] = {
    "total_timesteps": 500_000, "num_envs": 16, "epoch_steps": 2000, "frame_stack": 1, "hidden_units": 64,
    "learning_rate": 7e-4, "adam_epsilon": 1e-6, "max_grad_norm": 10.0, "gamma": 0.98, "monte_carlo_share": 0.2,
    "buffer_size": 50_000, "batch_size": 128, "train_frequency": 16, "target_network_frequency": 300,
    "learning_starts": 5000, "exploration_fraction": 0.02, "end_e": 0.05,
    "effort_steps": 500_000, "effort_train_frequency": 128, "effort_batch_size": 64, "effort_learning_rate": 2e-4,
    "effort_target_updates": 8, "effort_standardise": True, "effort_least_spread": 0.003,
    "ending_margin": 0, "schedule_period": 2000, "schedule_growth": 1.02, "max_subgoals": 96, "credit_finders": True,
}  # fmt: skip
LAPTOP_IMAGE_DEFAULTS: dict[str, Any] = {
    "total_timesteps": 2_000_000, "epoch_steps": 10_000, "frame_stack": 2, "filters": (16, 32, 32), "hidden_units": 256,
    "learning_rate": 2.5e-4, "adam_epsilon": 1e-5, "gamma": 0.99, "buffer_size": 100_000, "batch_size": 32,
    "target_network_frequency": 2000, "exploration_fraction": 0.01,
    "effort_steps": 2_000_000, "effort_batch_size": 32, "ending_margin": 16, "schedule_growth": 1.045,
}  # fmt: skip


def get_task_defaults(args: Args) -> dict[str, Any]:
    """Return the defaults that depend on the task: the preset `auto`, reward clipping, and `laptop` for images."""
    task = args.make_task()
    space, _ = check_discrete_spaces(task.observation_space, task.action_space)
    defaults: dict[str, Any] = {"clip_rewards": task.facts.is_atari}
    if args.preset == "original" or (args.preset == "auto" and task.facts.is_atari):
        return defaults
    is_image = get_frame_layout(space) is not None
    defaults |= PRESETS["laptop"] | (LAPTOP_IMAGE_DEFAULTS if is_image else {})
    if args.eep:  # pellets are frequent in this preset, and each pays once an episode, so short episodes learn faster
        defaults["explore_after"], defaults["reward_timeout"] = (100, 500) if is_image else (30, 120)
        defaults["subgoals_start"] = min(5000, args.effort_steps)
    return defaults


class QNetwork(nn.Module):
    """The Nature network for images, and two layers for vectors. The pellet input joins after the encoder."""

    def __init__(self, space: gym.spaces.Box, action_count: int, args: Args) -> None:
        super().__init__()
        filters = args.filters if args.convolutions else None
        self.encoder = FrameEncoder(space, args.frame_stack, filters, args.hidden_units)
        self.hidden = nn.Linear(self.encoder.output_size + args.eep * args.max_subgoals, args.hidden_units)
        self.output = nn.Linear(args.hidden_units, action_count)

    def forward(self, stacks: Tensor, pellets: Tensor, bfloat16: bool = False) -> Tensor:
        """Return the value of every action."""
        with torch.autocast(stacks.device.type, torch.bfloat16, cache_enabled=False) if bfloat16 else nullcontext():
            hidden = self.hidden(torch.cat([self.encoder(stacks), pellets], 1)).relu()
        # Actions often differ by less than the 0.4% that bfloat16 resolves, so the last layer stays in float32.
        return self.output(hidden.float())


def compute_targets(network: QFunction, target: QFunction, batch: ReplayBatch, monte_carlo_share: float) -> Tensor:
    """Return the weighted mean of the Double DQN target and the Monte Carlo return."""
    count = len(batch.actions)
    best_actions = network(batch.stacks[count : 2 * count], batch.pellets[count : 2 * count]).argmax(1, keepdim=True)
    target_values = target(batch.stacks[count:], batch.pellets[count:])
    one_step = batch.rewards + batch.discounts * target_values[:count].gather(1, best_actions)[:, 0]
    # Truncation is no termination: the return continues with the value of the last stored state.
    final_values = batch.bootstrap_discounts * target_values[count:].amax(1)
    return one_step.lerp(batch.returns.index_add(0, batch.bootstrap_rows, final_values), monte_carlo_share)


class Learner:
    """The Q-network, its target network and its optimizer. On a GPU, acting and the update are CUDA graphs."""

    def __init__(self, network: QNetwork, args: Args, device: torch.device) -> None:
        self.args, self.network, self.target = args, network.to(device), copy.deepcopy(network)
        adam = skip_compiler_import(torch.optim.Adam)
        self.optimizer = adam(network.parameters(), args.learning_rate, eps=args.adam_epsilon, fused=True)
        is_faster = bool(network.encoder.cnn) and not args.cuda and torch.cpu._is_avx512_bf16_supported()
        self.bfloat16 = is_faster if args.precision == "auto" else args.precision == "bfloat16"
        self.select_actions = CudaGraphFunction(self._select_actions, device)
        self.update = CudaGraphFunction(self._update, device, self.optimizer)

    @torch.no_grad()
    def _select_actions(self, stacks: Tensor, pellets: Tensor) -> Tensor:
        return self.network(stacks, pellets, self.bfloat16).argmax(1)

    def _update(self, *tensors: Tensor) -> dict[str, Tensor]:
        args, batch = self.args, ReplayBatch(*tensors)
        network, target = (partial(module, bfloat16=self.bfloat16) for module in (self.network, self.target))
        with torch.no_grad():
            targets = compute_targets(network, target, batch, args.monte_carlo_share)
        count = len(targets)
        values = network(batch.stacks[:count], batch.pellets[:count]).gather(1, batch.actions[:, None])[:, 0]
        # Clipping errors to 1 would undervalue rare large rewards, so it applies only where rewards are clipped too.
        loss = nn.functional.huber_loss(values, targets, delta=1.0 if args.clip_rewards else math.inf)
        self.optimizer.zero_grad()
        loss.backward()
        if args.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.network.parameters(), args.max_grad_norm)
        torch.set_flush_denormal(True)  # the moments of rare inputs decay to denormals, which are slow on many CPUs
        self.optimizer.step()
        torch.set_flush_denormal(False)
        return {"losses/td_loss": loss.detach(), "losses/q_values": values.detach()}

    @torch.no_grad()
    def update_target(self) -> None:
        """Move the target network toward the Q-network by `tau`."""
        for old, new in zip(self.target.parameters(), self.network.parameters(), strict=True):
            old.lerp_(new, self.args.tau)


class PolicyModule(nn.Module):
    """The greedy policy: (frames, age, idle_steps, memory) -> (actions, memory).

    `frames` are the last observations, oldest first; `age` is the number of steps since the start of the episode or
    life, and `idle_steps` that since its last reward. `memory` starts as zeros.
    """

    def __init__(self, network: QNetwork, subgoals: Subgoals | None, args: Args) -> None:
        super().__init__()
        self.network, self.pellet_tracker = network, None if subgoals is None else PelletTracker(subgoals)
        self.loop_discount = args.gamma if args.break_loops else 1.0
        self.memory_sizes = [args.eep * args.max_subgoals, LOOP_HISTORY_LENGTH]

    def forward(self, frames: Tensor, age: Tensor, idle_steps: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the actions and the next `memory`."""
        collected, history = memory.split(self.memory_sizes, 1)
        pellets = collected
        if self.pellet_tracker:
            pellets, collected = self.pellet_tracker(frames[:, -1], age, collected)
        history = history * (idle_steps > 0)[:, None]
        actions, history = select_loop_free_actions(self.network(frames, pellets), history, self.loop_discount)
        return actions, torch.cat([collected, history], 1)


class Policy:
    """`PolicyModule` on batches of `make_eval_env`'s observations. Each row must stay with one environment."""

    def __init__(self, module: PolicyModule) -> None:
        self.module, self._memory = module, torch.zeros(0, sum(module.memory_sizes))

    @torch.inference_mode()
    def __call__(self, observations: dict[str, NDArray[Any]]) -> NDArray[np.int64]:
        """Return an action for each row."""
        device = self.module.network.output.weight.device
        inputs = [torch.as_tensor(observations[key], device=device) for key in ("frames", "age", "idle_steps")]
        if len(self._memory) != len(inputs[0]):
            self._memory = torch.zeros(len(inputs[0]), self._memory.shape[1], device=device)
        actions, self._memory = self.module(*inputs, self._memory)
        return actions.numpy(force=True)


@dataclass
class Progress:
    """The counters of a run, and those of each sub-environment's episode."""

    step: int
    update_count: int
    anneal_steps: float
    idle_steps: NDArray[np.int64]
    """By sub-environment: the steps since the last task reward, and those since the last task reward or new pellet."""
    needs_reset: NDArray[np.bool_]


class Trainer:
    """The sub-environments, the replay buffer and the learner of a run."""

    def __init__(self, args: Args, run: TrainingRun) -> None:
        self.args, self.run, count = args, run, args.num_envs
        space, self.action_count = check_discrete_spaces(run.task.observation_space, run.task.action_space)
        pellet_count = args.eep * args.max_subgoals
        self.replay = Replay(space, count, args.buffer_size, args.gamma, args.frame_stack, pellet_count, run.device)
        self.learner = learner = Learner(QNetwork(space, self.action_count, args), args, run.device)
        self.subgoals = Subgoals(space, run.task.action_space, count, args, args.seed, run.device) if args.eep else None
        self.random_steps = max(args.learning_starts, args.search_start if args.eep else 0)
        self.rng, self.losses = np.random.default_rng(args.seed), dict[str, Tensor]()

        automatic_mode = "async" if run.task.facts.is_atari and args.cuda else "sync"
        mode = automatic_mode if args.vectorization_mode == "auto" else args.vectorization_mode
        envs = run.close_on_exit(run.task.make_vector_env(count, vectorization_mode=mode))
        self.curriculum = None
        if self.subgoals is not None and args.restart_share:
            restarts = SubgoalRestarts(self.subgoals, args.restart_steps)
            envs = self.curriculum = ResimulationVectorEnv(envs, {restarts: args.restart_share})
        self.is_primary = self.curriculum.primary if self.curriculum else np.ones(count, np.bool_)
        # Every fourth sub-environment has no timeout, so that a reward at a greater distance can still be found.
        self.has_timeout = self.is_primary & (np.arange(count) % 4 > 0)
        envs.reset(seed=run.env_seed)
        needs_snapshots = bool(args.restart_share) or run.task.facts.is_minigrid  # MiniGrid's gallery renders them
        self.envs = envs if self.subgoals is None else PelletVectorEnv(envs, self.subgoals, needs_snapshots)

        anneal_steps = max(1.0, args.exploration_fraction * args.total_timesteps / args.action_repeat)
        self.progress = Progress(0, 0, anneal_steps, np.zeros((2, count), int), np.ones(count, bool))
        self.games = GameLog(self.is_primary, run.task.success_criterion, run.episodes.add)
        run.register_state(network=learner.network, target=learner.target, optimizer=learner.optimizer, rng=self.rng)
        run.register_state(replay=self.replay, progress=self.progress, games=self.games, envs=envs)
        if self.subgoals is not None:
            run.register_state(subgoals=self.subgoals)
        if "envs" not in run.restored_observations:
            self.abandon_episodes(np.ones(count, np.bool_))

    @property
    def epsilon(self) -> float:
        """The probability of a random action."""
        fraction = (self.progress.step - self.random_steps) / self.progress.anneal_steps
        return 1.0 if fraction < 0 else self.args.start_e + min(1.0, fraction) * (self.args.end_e - self.args.start_e)

    def abandon_episodes(self, mask: NDArray[np.bool_]) -> None:
        """Reset the sub-environments in `mask` before the next step, without logging their episodes."""
        self.progress.needs_reset |= mask
        self.games.discard_games(mask)

    def unpack_observations(self, observations: Any, info: dict[str, Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
        """Return the frames and the collected pellets, with or without EEP, and record the frames for plots."""
        frames = observations["observation"] if self.args.eep else observations
        require_finite(frames, "observation")
        if frames.dtype.kind == "f":
            self.run.positions.add(frames, self.progress.needs_reset & ~self.is_primary, info.get("role"))
        return frames, info["pellet"] if self.args.eep else np.full(len(frames), NO_PELLET)

    def reset_finished_envs(self) -> None:
        """Start new episodes where the last ones have ended."""
        if (mask := self.progress.needs_reset).any():
            frames, pellets = self.unpack_observations(*self.envs.reset(options={"reset_mask": mask}))
            self.replay.start(mask.nonzero()[0], frames[mask], pellets[mask])
            self.progress.idle_steps[:, mask], self.progress.needs_reset = 0, np.zeros_like(mask)

    def select_actions(self) -> NDArray[np.int64]:
        """Return epsilon-greedy actions; random ones after `explore_after` idle steps."""
        samples = self.rng.random((2, self.args.num_envs))
        actions = (samples[0] * self.action_count).astype(np.int64)
        is_greedy = (samples[1] >= self.epsilon) & (self.progress.idle_steps[1] < self.args.explore_after)
        if not is_greedy.any():
            return actions
        pellets = np.zeros((len(actions), 0), "f") if self.subgoals is None else self.subgoals.pellets.get_inputs()
        greedy_actions = self.learner.select_actions(self.replay.get_latest_stacks(), pellets).numpy(force=True)
        return np.where(is_greedy, greedy_actions, actions)

    def update_network(self) -> None:
        """Take the updates that are due, with the pellets' current values."""
        args, progress = self.args, self.progress
        values = input_values = np.zeros(0, np.float32)
        if self.subgoals is not None:
            values, input_values = self.subgoals.pellets.values, self.subgoals.pellets.input_values
        while progress.update_count < (progress.step - self.random_steps) // args.train_frequency:
            self.losses = self.learner.update(*self.replay.sample(args.batch_size, self.rng, values, input_values))
            progress.update_count += 1
            if progress.update_count % max(1, args.target_network_frequency // args.train_frequency) == 0:
                self.learner.update_target()

    def step_envs(self, actions: NDArray[np.int64]) -> None:
        """Step every sub-environment, store the transitions, and log the games that have ended."""
        args, progress = self.args, self.progress
        observations, rewards, terminated, truncated, info = self.envs.step(actions)
        frames, pellets = self.unpack_observations(observations, info)
        rewards = info["task_reward"] if args.eep else rewards
        require_finite(rewards, "reward")
        stored_rewards = rewards.clip(-1, 1) if args.clip_rewards else rewards
        self.replay.add(np.arange(args.num_envs), frames, actions, stored_rewards, terminated, pellets)
        progress.step += args.num_envs
        progress.idle_steps = (progress.idle_steps + 1) * (rewards == 0)
        progress.idle_steps[1, pellets != NO_PELLET] = 0
        is_timed_out = self.has_timeout & (progress.idle_steps[0] >= (args.reward_timeout or math.inf))
        progress.needs_reset = terminated | truncated | is_timed_out
        self.games.record_step(rewards, terminated, progress.needs_reset, info)

    def take_step(self) -> None:
        """Act, learn and step. On a GPU the updates run while the sub-environments step."""
        subgoal_frames = [] if self.subgoals is None else self.subgoals.partitions.frames
        known_count = max(1, len(subgoal_frames))
        self.reset_finished_envs()
        actions = self.select_actions()
        self.update_network()
        self.step_envs(actions)
        for index in range(known_count, len(subgoal_frames)) if self.args.credit_finders else ():
            self.replay.credit_pellet(index, subgoal_frames[index])
        if self.curriculum and self.progress.step == self.args.num_envs:
            self.curriculum.update()  # otherwise the first restart would wait for the end of a whole episode
            self.abandon_episodes(~self.is_primary)

    def count_simulator_steps(self) -> int:
        """Return the simulator steps of all transitions, plus those that this process replayed to restore states."""
        return self.progress.step * self.args.action_repeat + (self.curriculum.replayed_steps if self.curriculum else 0)

    def make_policy(self) -> Policy:
        """Return the policy that `resim eval` would run now."""
        return Policy(PolicyModule(self.learner.network, self.subgoals, self.args))

    def run_epoch(self) -> None:
        """Train until the next multiple of `epoch_steps`; then log, evaluate and save as the run requires."""
        args, run, progress = self.args, self.run, self.progress
        first_step, first_count = progress.step, self.count_simulator_steps()
        end_step = (first_step // args.epoch_steps + 1) * args.epoch_steps
        max_count = first_count + run.remaining_steps - args.num_envs * args.action_repeat
        while progress.step < end_step and self.count_simulator_steps() <= max_count:
            self.take_step()
        metrics = {tag: value.mean().item() for tag, value in self.losses.items()}
        metrics |= {"charts/epsilon": self.epsilon, "charts/learning_rate": args.learning_rate}
        count, mean_return, mean_length, success = run.episodes.summarize("restart")
        metrics |= {"restarts/episodic_return": mean_return, "restarts/episodic_length": mean_length}
        metrics["restarts/success"] = success
        columns = {"restart_episodes": count, "restart_return": mean_return, "restart_success": success}
        columns["subgoals"] = len(self.subgoals or ())
        step_count = (progress.step - first_step) * args.action_repeat
        replay_steps = self.count_simulator_steps() - first_count - step_count
        policy = self.make_policy() if progress.update_count else None
        run.end_epoch(step_count, metrics, policy, columns, replay_steps=replay_steps)


def train(args: Args, epoch_callback: EpochCallback | None = None) -> dict[str, float]:
    """Train until the budget is spent, a target is reached or `epoch_callback` returns True. Return the metrics."""
    args = resolve_args(args, PRESETS, get_task_defaults)
    min_epoch_steps, eval_step_cost = args.num_envs * args.action_repeat, 3.0 if args.cuda else 0.8
    with TrainingRun(args, AGENT, epoch_callback, min_epoch_steps, eval_step_cost) as run:
        trainer = Trainer(args, run)
        logger = None if trainer.subgoals is None else SubgoalLogger(run, trainer.subgoals)
        while not run.should_stop:
            trainer.run_epoch()
            if logger:
                logger.log_epoch()
        return run.finish(trainer.make_policy() if trainer.progress.step else None)


def make_eval_env(args: dict[str, Any], render_mode: str | None = None) -> gym.Env[Any, Any]:
    """Return the evaluation environment for the `args` of a saved run."""
    return Args(**args).make_eval_env(render_mode)


def load_export_module(run_dir: str | os.PathLike[str], **overrides: Any) -> tuple[PolicyModule, tuple[Tensor, ...]]:
    """Return the policy of a run's checkpoint, with its subgoals and pellet values fixed, and example inputs."""
    args, state = load_checkpoint(Args, run_dir, AGENT, exclude=("replay",), **overrides)
    task, subgoals = args.make_task(), None
    network = QNetwork(*check_discrete_spaces(task.observation_space, task.action_space), args)
    network.load_state_dict(state["network"])
    if args.eep:
        subgoals = Subgoals(task.observation_space, task.action_space, args.num_envs, args)
        subgoals.load_state_dict(state["subgoals"] | {"learner": None})
    module, space = PolicyModule(network, subgoals, args), task.observation_space
    frames = torch.from_numpy(np.zeros((1, args.frame_stack, *(space.shape or ())), space.dtype))
    return module, (frames, *torch.zeros(2, 1, dtype=torch.int32), torch.zeros(1, sum(module.memory_sizes)))


def load_policy(run_dir: str | os.PathLike[str], **overrides: Any) -> Policy:
    """Return the policy that `resim eval` runs. `overrides` give again the Python objects that made the task."""
    return Policy(load_export_module(run_dir, **overrides)[0])


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line: train, or with --evaluate or --export use a saved run."""
    run_agent_command(__name__, argv)


if __name__ == "__main__":
    main()
