import importlib
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from runs import bandit_agent

from resim_envs import cli
from resim_envs.runs import provenance, run_directory
from resim_envs.runs.export import export_module


class MemoryActor(torch.nn.Module):
    """Maps observations and a memory to actions and the next memory."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, observations, memory):
        actions = self.layer(observations["position"]) + observations["symbol"][:, None] + memory
        return actions, memory + 1


def make_inputs(batch_size):
    return {"position": torch.rand(batch_size, 3), "symbol": torch.arange(batch_size)}, torch.rand(batch_size, 2)


def test_onnx_gives_the_module_s_outputs_at_any_batch_size():
    onnxruntime = pytest.importorskip("onnxruntime")
    export_module(module := MemoryActor(), make_inputs(1), Path("policy.onnx"), "onnx")
    metadata = json.loads(Path("policy.onnx.json").read_text())
    assert metadata["inputs"] == [{"position": "float32[batch, 3]", "symbol": "int64[batch]"}, "float32[batch, 2]"]
    session = onnxruntime.InferenceSession("policy.onnx")
    for observations, memory in map(make_inputs, (1, 5)):
        arrays = [tensor.numpy() for tensor in (*observations.values(), memory)]
        outputs = session.run(None, dict(zip(metadata["input_names"], arrays, strict=True)))
        np.testing.assert_allclose(outputs, torch.stack(module(observations, memory)).detach(), atol=1e-6)


def test_an_exported_policy_runs_without_this_package():
    bandit_agent.main(["--run-dir", "a", "--action-repeat", "2", "--quiet"])
    bandit_agent.main(["--export", "a"])
    metadata = json.loads(Path("a/policy.pt2.json").read_text())
    assert (metadata["action_repeat"], metadata["action_space"]) == (2, "Box(0.0, 1.0, (1,), float32)")
    script = (
        "import sys, torch; sys.modules['resim_envs'] = None\n"
        f"print([{metadata['usage']}.tolist() for inputs in ([torch.ones(1, 2)], [torch.ones(3, 2)])])"
    )
    (action,) = bandit_agent.load_policy("a")(np.ones((1, 2))).tolist()
    assert json.loads(subprocess.check_output([sys.executable, "-c", script], cwd="a")) == [[action], [action] * 3]
    assert action[0] > 0


def test_onnx_without_the_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ImportError, match=r"resim-envs\[onnx\]"):
        export_module(MemoryActor(), make_inputs(1), Path("policy.onnx"), "onnx")


@pytest.mark.parametrize(("command", "flag"), [("eval", "--evaluate"), ("export", "--export")])
def test_a_run_of_an_edited_copy_names_the_command_to_use(command, flag, copy_path, monkeypatch, capsys):
    monkeypatch.setitem(run_directory.AGENTS, "bandit", bandit_agent.__name__)
    directories = (*provenance._get_package_directories(), str(Path(bandit_agent.__file__).resolve()))
    monkeypatch.setattr(provenance, "_get_package_directories", lambda: directories)
    source = Path(bandit_agent.__file__).read_text()
    copy_path.write_text(source.replace("np.tile(self.action.numpy()", "np.tile(1 + self.action.numpy()"))
    sys.path.append(str(copy_path.parent))
    (copy := importlib.import_module("my_agent")).main(["--run-dir", "a", "--quiet"])
    assert f"python {copy_path} --evaluate a" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        cli.main([command, "a"])
    assert capsys.readouterr().err.endswith(f"use: python {copy_path} {flag} a\n")
    for call_shipped_code in (
        bandit_agent.load_policy,
        lambda path: bandit_agent.train(bandit_agent.Args(resume=path)),
    ):
        with pytest.raises(ValueError, match="edited copy"):
            call_shipped_code("a")
    copy.main(["--evaluate", "a", "--json"])
    assert json.loads(capsys.readouterr().out)["success"] == 1
