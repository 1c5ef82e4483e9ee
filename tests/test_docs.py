"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from resim_envs import cli
from resim_envs.runs import load_run
from resim_envs.study.definition import SHIPPED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = [page for page in PAGES if page.name not in ("README.md", "tutorial.md")]  # see test_tutorial.py
EXTRAS = {"stable_baselines3": "stable_baselines3", "MiniGrid-": "minigrid", "ALE/": "ale_py"}
AGENTS = {"agents/ppo_icm_resim.py": "train", "agents/sac_her_resim.py": "train-sac", "agents/dqn_eep.py": "train-eep"}
SHORT_RUN_FLAGS = {
    "train": "--total-timesteps 10000 --width 16",
    "train-sac": "--total-timesteps 400 --learning-starts 200",
    "train-eep": "--total-timesteps 240 --learning-starts 120 --effort-steps 120 --max-episode-steps 10 "
    "--buffer-size 999 --effort-buffer-size 999",
}


def get_name(page):
    return page.name


def read_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def require_extras(text):
    for sign, module in EXTRAS.items():
        if sign in text:
            pytest.importorskip(module)


def read_shell_lines(page):
    return "".join(read_blocks(page, "sh")).replace("\\\n", " ").splitlines()


def shrink_study(study):
    """Return a copy of a shipped study in the working directory, with one seed and short runs."""
    text = re.sub(r"total-timesteps = [\d_]+", "total-timesteps = 2000", (SHIPPED / f"{study}.toml").read_text("utf-8"))
    Path(f"{study}.toml").write_text(re.sub(r"seeds = \d+", "seeds = 1", text), "utf-8")
    return f"{study}.toml"


def list_commands(page):
    """Return the page's calls of `resim` and of the agents, as arguments of `resim`."""
    for first, *rest in filter(None, (shlex.split(line, comments=True) for line in read_shell_lines(page))):
        if first == "resim":
            yield rest
        elif first == "python" and rest[0] in AGENTS:
            yield [AGENTS[rest[0]], *rest[1:]]


@pytest.mark.parametrize("page", [page for page in EXAMPLE_PAGES if read_blocks(page, "python")], ids=get_name)
def test_python_examples_run_in_order(page, tmp_path, monkeypatch):
    require_extras(code := "\n".join(read_blocks(page, "python")))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    runpy.run_path("example.py", run_name="example")


@pytest.mark.parametrize("page", [page for page in EXAMPLE_PAGES if any(list_commands(page))], ids=get_name)
def test_commands_run_in_order_at_a_tiny_budget(page, tmp_path, monkeypatch):
    """Every agent runs until it has updated its network. The sweep on Ray is only planned; test_cluster.py runs one."""
    monkeypatch.chdir(tmp_path)
    for command, *flags in list_commands(page):
        require_extras(" ".join(flags))
        if "--resume" in flags:
            flags += ["--quiet", "--total-timesteps", "11000"]
        elif command in SHORT_RUN_FLAGS:
            flags += ["--quiet", "--plots", "never", *SHORT_RUN_FLAGS[command].split()]
            flags += [] if any(flag.startswith("--target") for flag in flags) else ["--eval-fraction", "0"]
        elif command == "sweep":
            flags = [shrink_study(flags[0]), *(["--dry-run"] if {"--ray", ">"} & set(flags) else flags[1:])]
        elif command == "eval":
            flags += ["--episodes", "2"]
        try:
            status = cli.main([command, *flags])
        except SystemExit as stop:
            status = stop.code
        assert not status, [command, *flags]
        if command in SHORT_RUN_FLAGS:
            newest = max(tmp_path.rglob("checkpoint.bin"), key=lambda path: path.stat().st_mtime_ns)
            optimizers = [state for name, state in load_run(newest.parent).checkpoint.items() if "optimizer" in name]
            assert any(float(each["step"]) > 1 for state in optimizers for each in state["state"].values()), flags


def test_the_own_trainers_start_to_learn():
    """benchmarks/own_trainers.py runs them to the end."""
    pytest.importorskip("stable_baselines3")
    names = {"__name__": "example"}
    exec("\n".join(read_blocks(ROOT / "docs/own-trainer.md", "python")), names)
    observations = names["make_env"]().reset(seed=0)[0][None]
    assert abs(names["train_own_ppo"](1, epochs=3)(observations)).max() > 1e-4
    untrained, trained = (names["train_sb3_ppo"](1, steps)(observations) for steps in (0, 2700))
    assert abs(trained - untrained).max() > 1e-4


def test_cleanrls_launcher_drives_the_agent(tmp_path):
    if not (launcher := ROOT / ".venv/cleanrl").exists():
        pytest.skip("needs CleanRL's launcher, which `make test` installs")
    (line,) = (line for line in read_shell_lines(ROOT / "docs/runs.md") if "cleanrl_utils" in line)
    line = line.replace("--algo sg", "--algo sg --total-timesteps 2000").replace("--num-seeds 3", "--num-seeds 1")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PYTHONPATH": str(launcher), "PATH": path}
    subprocess.run(shlex.split(line)[1:], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("runs/SparseReacher-exp[12]__*/finished.json"))) == 2


@pytest.mark.parametrize("page", PAGES, ids=get_name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
