"""`resim`: the front end of the agents, the search, evaluation, export and studies."""

import atexit
import gc
import importlib
import json
import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from tyro.conf import Positional

from resim_envs.runs import AgentArgs, evaluation, exit_on_error, provenance, record_video
from resim_envs.runs.checkpoint import explain_mismatch, load_args
from resim_envs.runs.command_line import parse_explicit_flags, parse_flags
from resim_envs.runs.export import ExportFormat, export_module
from resim_envs.runs.run_directory import AGENTS, read_config

COMMANDS = {
    "train": (AGENTS["ppo_icm_resim"], "train PPO; on a sparse task, from what a search over snapshots finds"),
    "train-sac": (AGENTS["sac_her_resim"], "train SAC with hindsight relabeling and resimulation"),
    "train-eep": (AGENTS["dqn_eep"], "train DQN with Exploration Effort Partitioning"),
    "explore": ("resim_envs.explore_command", "search a task for rewards, without learning"),
    "eval": (None, "measure a trained policy on fresh episodes, or film it"),
    "export": (None, "write a trained policy in a format that runs without this package"),
    "sweep": ("resim_envs.study.sweep", "run a study over seeds and settings"),
    "report": ("resim_envs.study.report", "turn a study's runs into tables, tests and plots"),
}
VIDEO_EPISODES = 5


@dataclass
class EvalArgs:
    """Run a run's latest policy on the unaltered task."""

    run: Positional[Path]
    """the run's directory"""
    episodes: int = 100
    """the number of episodes"""
    seed: int = evaluation.EVALUATION_SEED
    """the first episode's seed"""
    max_steps: int | None = None
    """truncate an episode after this many steps; by default 108,000, or the task's time limit if that is larger"""
    video: bool = False
    """film the first 5 episodes, to RUN/videos/eval.mp4"""
    json: bool = False
    """print the metrics as JSON"""

    def execute(self, agent: ModuleType) -> None:
        """Evaluate the run with `agent`'s code, and print the result."""
        args = _load_agent_args(agent, self.run)
        task = args.make_task()
        max_steps = evaluation.get_step_cap(task) if self.max_steps is None else self.max_steps
        seeds = evaluation.list_seeds(self.seed, self.episodes, max_steps)
        if task.max_episode_steps is None and self.max_steps is None and not self.json:
            print(f"The task declares no time limit; --max-steps truncates episodes at {max_steps:,}", file=sys.stderr)
        with explain_mismatch(self.run):
            policy = agent.load_policy(self.run)
        with closing(evaluation.make_eval_envs(args, task, evaluation.uses_native_env(args, task))) as envs:
            result = evaluation.run_episodes(policy, envs, seeds, task.success_criterion, max_steps)
        metrics = {"episodes": len(seeds), "return": result.mean_return, "success": result.success_rate}
        metrics["return_low"], metrics["return_high"] = result.return_interval
        metrics["success_low"], metrics["success_high"] = result.success_interval
        metrics["capped"] = result.capped_count
        fields = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        print(json.dumps(fields) if self.json else f"{self.run}: {result}", flush=True)
        if self.video:
            path = self.run / "videos" / "eval.mp4"
            record_video(policy, partial(args.make_eval_env, "rgb_array"), path, seeds[:VIDEO_EPISODES])
            print(f"The video is {path}", file=sys.stderr if self.json else sys.stdout)


@dataclass
class ExportArgs:
    """Write a run's latest policy, with its normalizers, and a JSON file that says how to call it."""

    run: Positional[Path]
    """the run's directory"""
    format: ExportFormat = "torch"
    """torch.export's format, or ONNX"""
    out: Path | None = None
    """the file to write; by default RUN/policy.pt2 or RUN/policy.onnx"""

    def execute(self, agent: ModuleType) -> None:
        """Export the run with `agent`'s code."""
        args = _load_agent_args(agent, self.run)
        path = self.out or self.run / ("policy.onnx" if self.format == "onnx" else "policy.pt2")
        if self.out and path.suffix != (suffix := ".onnx" if self.format == "onnx" else ".pt2"):
            raise ValueError(f"--out is {path}, but --format {self.format} needs a name that ends in {suffix}")
        with explain_mismatch(self.run):
            module, inputs = agent.load_export_module(self.run)
        metadata = {name: getattr(args, name) for name in ("env_id", "env_kwargs", "wrappers", "action_repeat")}
        with args.make_eval_env() as env:
            metadata |= {"observation_space": str(env.observation_space), "action_space": str(env.action_space)}
        export_module(module, inputs, path, self.format, **metadata)
        print(f"The policy is {path}; {path.name}.json says how to call it")


RUN_COMMANDS: dict[str, Any] = {"eval": ("--evaluate", EvalArgs), "export": ("--export", ExportArgs)}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Bad input prints one line and raises `SystemExit`."""
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        table = [f"  {name:<11}{summary}" for name, (_, summary) in COMMANDS.items()]
        usage = "\n".join(["usage: resim COMMAND ...\n\ncommands (each has its own --help):", *table])
        print(f"resim-envs {version('resim-envs')}" if command == "--version" else usage)
        raise SystemExit(0)
    program, sys.argv[0] = sys.argv[0], f"resim {command}"  # the name in --help
    try:
        with exit_on_error():
            if command not in COMMANDS:
                raise ValueError(f"a command is required, one of {list(COMMANDS)}, but got {command!r}; see --help")
            if module_name := COMMANDS[command][0]:
                with _freeze_imports() if argv is None else nullcontext():
                    module = importlib.import_module(module_name)
                return module.main(arguments) or 0
            flag, cls = RUN_COMMANDS[command]
            options = parse_flags(cls, arguments)
            with _freeze_imports() if argv is None else nullcontext():
                agent = _import_shipped_agent(options.run, flag)
            options.execute(agent)
        return 0
    finally:
        sys.argv[0] = program


def run_agent_command(module_name: str, argv: Sequence[str] | None = None) -> None:
    """Run an agent file's command line: train, or `--evaluate RUN ...` or `--export RUN ...` with that file's code.

    The module has `AGENT`, `Args`, `train(args)`, `load_policy(run_dir)` and `load_export_module(run_dir)`.
    """
    with _freeze_imports() if argv is None else nullcontext():
        agent, arguments = sys.modules[module_name], list(sys.argv[1:] if argv is None else argv)
    with exit_on_error():
        for flag, cls in RUN_COMMANDS.values():
            if flag in arguments:
                arguments.remove(flag)
                parse_flags(cls, arguments).execute(agent)
                return
        agent.train(parse_explicit_flags(agent.Args, arguments))


def _import_shipped_agent(run_dir: Path, flag: str) -> ModuleType:
    config = read_config(run_dir)
    if config.agent not in AGENTS:
        path = config.provenance.get("agent_file") or "YOUR_AGENT.py"
        raise ValueError(
            f"{run_dir} is a run of the agent {config.agent!r:.60}, and resim knows only {', '.join(AGENTS)}; "
            f"call resim_envs.runs.evaluate, or use: python {shlex.join([str(path), flag, str(run_dir)])}"
        )
    agent = importlib.import_module(AGENTS[config.agent])
    provenance.require_same_agent(config.provenance, str(agent.__file__), flag, run_dir)
    return agent


def _load_agent_args(agent: ModuleType, run_dir: Path) -> AgentArgs:
    saved_hash = read_config(run_dir).provenance.get("agent_hash")
    if saved_hash and saved_hash != provenance.hash_file(str(agent.__file__)):
        print(f"warning: {agent.__file__} differs from the file that trained {run_dir}", file=sys.stderr)
    return load_args(agent.Args, run_dir, agent.AGENT)


@contextmanager
def _freeze_imports() -> Iterator[None]:
    """Exclude all that exists after the block from garbage collection, which takes a third of the start-up time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)
        atexit.register(gc.collect)  # runs first, and frees emulators in cycles, which would be reported as leaks


if __name__ == "__main__":
    sys.exit(main())
