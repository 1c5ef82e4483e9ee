"""Steps a second on Atari: the DQN agent, without EEP and with 50 subgoals, beside Stable-Baselines3's DQN.

    python benchmarks/eep_speed.py [--games MontezumaRevenge ...] [--rounds 5] [--steps 160]
    python benchmarks/eep_speed.py --cuda --steps 4000 [--num-envs 8]

All have the Nature network in float32, environments from `make_task`, and one update of 32 every 4 steps, and act
greedily. They alternate, after random actions have filled the replay buffer with varied screens. On the CPU they run
on one thread and are timed by CPU time. With `--cuda` they are timed by the wall clock, and Stable-Baselines3 is
measured with and without worker processes; the faster counts. The agent's Double DQN adds a forward pass an update.
"""

import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from resim_agents import dqn_eep
from stable_baselines3 import DQN
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

from resim_envs.runs import TrainingRun, resolve_args
from resim_envs.subgoals import make_task

BUFFER_SIZE, WARM_UP_STEPS, SUBGOAL_COUNT = 20_000, 4000, 50
TrainFunction = Callable[[int], int]
"""Trains for about the given number of steps, and returns how many it took."""


def make_agent(stack: ExitStack, **flags: Any) -> TrainFunction:
    """Return our agent. With EEP it has a frozen effort model and `SUBGOAL_COUNT` subgoals from its first steps."""
    flags |= {"buffer_size": BUFFER_SIZE, "learning_starts": WARM_UP_STEPS, "effort_steps": 8, "precision": "float32"}
    flags |= {"exploration_fraction": 0, "explore_after": 10**9, "save_model": False}
    args = dqn_eep.Args(run_dir=stack.enter_context(tempfile.TemporaryDirectory()), **flags)
    args = resolve_args(args, dqn_eep.PRESETS, dqn_eep.get_task_defaults)
    trainer = dqn_eep.Trainer(args, stack.enter_context(TrainingRun(args, dqn_eep.AGENT)))

    def train_steps(step_count: int) -> int:
        first_step = trainer.progress.step
        while trainer.progress.step < first_step + step_count:
            trainer.take_step()
        return trainer.progress.step - first_step

    train_steps(WARM_UP_STEPS)
    if trainer.subgoals is not None:
        for frame in trainer.replay.frames[1 : WARM_UP_STEPS : WARM_UP_STEPS // SUBGOAL_COUNT][: SUBGOAL_COUNT - 1]:
            trainer.subgoals.partitions.add(frame, None)
    return train_steps


def make_channels_last_env(env_id: str) -> gym.Env[Any, Any]:
    """Return the agent's environment in the layout that Stable-Baselines3 stacks."""
    return gym.wrappers.ReshapeObservation(make_task(env_id), (84, 84, 1))


def make_sb3_agent(stack: ExitStack, vector_class: Any, env_id: str, num_envs: int, cuda: bool) -> TrainFunction:
    """Return Stable-Baselines3's DQN, whose CnnPolicy is the Nature network."""
    envs = stack.enter_context(closing(vector_class([partial(make_channels_last_env, env_id)] * num_envs)))
    model = DQN(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        buffer_size=BUFFER_SIZE,
        learning_starts=WARM_UP_STEPS,
        batch_size=32,
        train_freq=1,  # a step of all environments
        gradient_steps=num_envs // 4,
        exploration_initial_eps=0.01,
        exploration_final_eps=0.01,
        device="cuda" if cuda else "cpu",
        seed=1,
    ).learn(WARM_UP_STEPS)

    def train_steps(step_count: int) -> int:
        first_step = model.num_timesteps
        is_deterministic = torch.are_deterministic_algorithms_enabled()  # our run's setting is global, and slower
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.deterministic = False
        model.learn(step_count, reset_num_timesteps=False)
        torch.use_deterministic_algorithms(is_deterministic)
        return model.num_timesteps - first_step

    return train_steps


def compare_agents(round_count: int, step_count: int, **flags: Any) -> None:
    """Print each agent's median rate, and the median and range of its ratios to Stable-Baselines3 within a round."""
    read_clock = time.perf_counter if flags["cuda"] else time.process_time
    with ExitStack() as stack:
        agents = {"sb3": make_sb3_agent(stack, DummyVecEnv, **flags)}
        if flags["cuda"]:
            agents["sb3-workers"] = make_sb3_agent(stack, partial(SubprocVecEnv, start_method="fork"), **flags)
        agents |= {"baseline": make_agent(stack, eep=False, **flags), "eep": make_agent(stack, **flags)}
        rates: dict[str, list[float]] = {name: [] for name in agents}
        for train_steps in agents.values():
            train_steps(8 * flags["num_envs"])
        for _ in range(round_count):
            for name, train_steps in agents.items():
                start_time = read_clock()
                rates[name].append(train_steps(step_count) / (read_clock() - start_time))
    print(flags["env_id"], *(f"{name} {np.median(values):.0f}," for name, values in rates.items()), "steps a second")
    for name in ("baseline", "eep"):
        ratios = np.divide(rates[name], np.maximum(rates["sb3"], rates.get("sb3-workers", 0)))
        print(f"  {name} / sb3: {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})", flush=True)


def main(
    games: tuple[str, ...] = ("MontezumaRevenge",),
    rounds: int = 5,
    steps: int = 160,
    num_envs: int = 8,
    cuda: bool = False,
) -> None:
    """Compare the agents on each game."""
    torch.set_num_threads(1)
    for game in games:
        compare_agents(rounds, steps, env_id=f"ALE/{game}-v5", num_envs=num_envs, cuda=cuda)


if __name__ == "__main__":
    tyro.cli(main)
