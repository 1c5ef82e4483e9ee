"""A torch-free agent whose state is a random walk: enough to exercise everything that a run writes."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from resim_envs.runs import RecentEpisodes, Run, RunArgs, exit_on_error, parse_args

PRESETS = {"fast": {}, "slow": {"rate": 0.01, "width": 8}}


@dataclass
class Args(RunArgs):
    env_id: str = "Toy/Walk-v0"
    preset: Literal["fast", "slow"] = "fast"
    total_timesteps: int = 100
    target_return: float | None = None
    rate: float = 1.0
    width: int = 2
    sizes: tuple[int, ...] = (1, 2)


def train(args, on_epoch=lambda run, epoch: None):
    with Run(args, agent="toy") as run:
        state = run.checkpoint or {"epoch": 0, "rng": np.random.default_rng(args.seed), "position": 0.0}
        recent = RecentEpisodes(3)
        while state["epoch"] * 10 < args.total_timesteps and not run.interrupted:
            if recent.reached(args.target_return):
                break
            state["epoch"] += 1
            state["position"] += args.rate * state["rng"].random()
            recent.add([state["position"]], [True])
            row = {"epoch": state["epoch"], "global_step": state["epoch"] * 10, "primary_episodes": 1}
            row |= {"primary_return": state["position"], "primary_success": 1.0}
            run.log_epoch(row, {"charts/episodic_return": state["position"], "charts/epoch": state["epoch"]})
            on_epoch(run, state["epoch"])
            if run.checkpoint_due:
                run.save(state)
        run.save(state)
        run.finish(str(recent))
    return run


def main(argv=None):
    with exit_on_error():
        train(parse_args(Args, PRESETS, argv=argv))


if __name__ == "__main__":
    main()
