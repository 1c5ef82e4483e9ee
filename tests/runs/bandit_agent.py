"""An agent file in miniature: a constant action that grows each epoch, on `TrainingRun`."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from resim_envs.cli import run_agent_command
from resim_envs.runs import AgentArgs, PythonOnly, TrainingRun, load_checkpoint, resolve_args
from resim_envs.tasks import read_success

AGENT = "bandit"
PRESETS = {"fast": {}, "slow": {"learning_rate": 0.001, "num_steps": 20}}


class Bandit(gym.Env):
    """After `length` steps, succeeds with a probability that is the last action. Reports only successes."""

    observation_space = gym.spaces.Box(0, 1, (2,), np.float32)
    action_space = gym.spaces.Box(0, 1, (1,), np.float32)

    def __init__(self, length=5):
        self.length, self.step_count = length, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.np_random.random(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        terminated = self.step_count == self.length
        success = terminated and self.np_random.random() < action[0]
        info = {"is_success": True} if success else {}
        return self.np_random.random(2, np.float32), float(success), terminated, False, info


@dataclass
class Args(AgentArgs):
    env_id: str | PythonOnly[Any] = "runs.bandit_agent:Bandit"
    total_timesteps: int = 200
    preset: str = "fast"
    learning_rate: float = 0.01
    num_steps: int = 10
    max_action: float = 1.0
    plots: str = "never"


class Actor(torch.nn.Module):
    """Returns the same action for each observation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("action", torch.zeros(1))

    def forward(self, observations):
        return self.action + 0 * observations[:, :1]

    def select_actions(self, observations):
        return np.tile(self.action.numpy(), (len(observations), 1))


def train(args, epoch_callback=None):
    args = resolve_args(args, PRESETS)
    with TrainingRun(args, AGENT, epoch_callback, min_epoch_steps=2 * args.num_steps) as run:
        envs, actor, rng = run.close_on_exit(run.task.make_vector_env(2)), Actor(), np.random.default_rng(args.seed)
        observations, _ = envs.reset(seed=run.env_seed)
        run.register_state(actor=actor, envs=envs, rng=rng)
        observations = run.restored_observations.get("envs", observations)
        while not run.should_stop:
            for _ in range(args.num_steps):
                observations, rewards, terminated, truncated, info = envs.step(actor.select_actions(observations))
                if (done := terminated | truncated).any():
                    successes = read_success(run.task.success_criterion, rewards, terminated, info)
                    run.episodes.add(rewards[done], np.ones(done.sum()), successes[done])
                    observations, _ = envs.reset(options={"reset_mask": done})
                run.positions.add(observations)
            actor.action.add_(args.learning_rate * (rng.random() + torch.rand(1))).clamp_(max=args.max_action)
            run.end_epoch(2 * args.num_steps, {"losses/loss": 1 - actor.action.item()}, policy=actor.select_actions)
        return run.finish(actor.select_actions)


def load_export_module(run_dir):
    actor = Actor()
    actor.load_state_dict(load_checkpoint(Args, run_dir, AGENT)[1]["actor"])
    return actor, (torch.zeros(1, 2),)


def load_policy(run_dir):
    return load_export_module(run_dir)[0].select_actions


def main(argv=None):
    run_agent_command(__name__, argv)


if __name__ == "__main__":
    main()
