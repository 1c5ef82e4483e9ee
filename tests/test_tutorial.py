"""The tutorial and the README's first example give a policy, when followed in full from an empty directory."""

import json
import re
import shlex
from pathlib import Path

import gymnasium as gym
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from resim_envs import cli

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def follow_page(page):
    """Save the blocks that begin with a file's name, and run the other Python blocks and the calls of `resim`."""
    names = {}
    for language, code in re.findall(r"^```(python|sh)\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.M | re.S):
        if file_name := re.match(r"# (\w+\.py)", code):
            Path(file_name[1]).write_text(code, "utf-8")
        elif language == "python":
            exec(code, names)
        else:
            for program, *arguments in (shlex.split(line, comments=True) for line in code.splitlines()):
                assert program != "resim" or cli.main(arguments) == 0


def measure_success(run_directory, capsys):
    capsys.readouterr()
    cli.main(["eval", run_directory, "--json"])
    return json.loads(capsys.readouterr().out)["success"]


def test_the_tutorial_leads_to_an_exported_policy(capsys):
    follow_page("docs/tutorial.md")
    assert "--algo explore" in capsys.readouterr().err
    assert measure_success("runs/vault", capsys) >= 0.9
    assert "eval/success" in EventAccumulator("runs/vault").Reload().Tags()["scalars"]
    for path in re.findall(r"`((?:search|runs/vault)/[\w./]+)`", (ROOT / "docs/tutorial.md").read_text("utf-8")):
        assert Path(path).stat().st_size, path


def test_the_readme_leads_to_an_exported_policy(capsys):
    follow_page("README.md")
    assert measure_success("runs/lever", capsys) >= 0.9
    assert Path("runs/lever/policy.pt2").exists() and "SparseReacher-exp2" in gym.registry
