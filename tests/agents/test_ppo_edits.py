"""The edits that docs/ppo-icm-resim.md shows work on a copy of the PPO file alone."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from resim_agents import ppo_icm_resim

from resim_envs import cli
from resim_envs.runs import load_run

PAGE = Path(__file__).parents[2] / "docs/ppo-icm-resim.md"
FLAGS = ["--width", "16", "--quiet", "--eval-fraction", "0"]


def read_edits():
    """Return the old and the new text of each `diff` block."""
    blocks = re.findall(r"^```diff\n(.*?)^```$", PAGE.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    lines = [block.splitlines(keepends=True) for block in blocks]
    return [["".join(line[1:] for line in block if line[0] in signs) for signs in ("- ", "+ ")] for block in lines]


def write_edited_copy(path, old, new):
    source = Path(ppo_icm_resim.__file__).read_text("utf-8")
    assert source.count(old) == 1
    path.write_text(source.replace(old, new), "utf-8")


def import_file(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    monkeypatch.setitem(sys.modules, path.stem, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("edit_name", ["layer_norm", "loss_term", "optimizer"])
def test_an_edited_copy_trains_resumes_and_evaluates(edit_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    edits = dict(zip(["layer_norm", "loss_term", "optimizer"], read_edits(), strict=True))
    write_edited_copy(tmp_path / "my_agent.py", *edits[edit_name])
    agent = import_file(tmp_path / "my_agent.py", monkeypatch)
    ppo_icm_resim.main([*FLAGS, "--total-timesteps", "1800", "--run-dir", "shipped"])
    agent.main([*FLAGS, "--total-timesteps", "1800", "--run-dir", "edited"])
    shipped, edited = (load_run(name).checkpoint for name in ("shipped", "edited"))
    if edit_name == "layer_norm":
        assert (edited["agent"]["actor.1.weight"] != 1).any() and (edited["agent"]["actor.1.bias"] != 0).any()
    elif edit_name == "loss_term":
        assert (edited["agent"]["actor.2.weight"] - shipped["agent"]["actor.2.weight"]).abs().max() > 1e-4
    else:
        assert "square_avg" in edited["optimizer"]["state"][1]
        assert not torch.allclose(edited["agent"]["critic.0.weight"], shipped["agent"]["critic.0.weight"], atol=1e-4)

    agent.main(["--resume", "edited", "--total-timesteps", "3600"])
    agent.main([*FLAGS, "--total-timesteps", "3600", "--run-dir", "uninterrupted"])
    resumed, uninterrupted = (load_run(name).checkpoint["agent"] for name in ("edited", "uninterrupted"))
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
    assert not torch.equal(resumed["actor.0.weight"], edited["agent"]["actor.0.weight"])

    capsys.readouterr()
    agent.main(["--evaluate", "edited", "--episodes", "3", "--json"])
    assert json.loads(capsys.readouterr().out)["episodes"] == 3
    with pytest.raises(SystemExit):
        cli.main(["eval", "edited"])
    assert "my_agent.py --evaluate" in capsys.readouterr().err


def test_a_copy_runs_as_a_script_and_shows_the_traceback_of_its_own_bug(tmp_path):
    old, _ = read_edits()[1]
    write_edited_copy(tmp_path / "my_agent.py", old, f"    int('my bug')\n{old}")
    command = [sys.executable, "-X", "importtime", "my_agent.py", *FLAGS]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode and "Traceback" in result.stderr and "in compute_loss" in result.stderr
    assert "torch._dynamo" not in result.stderr, "this import would add a second to every launch"
