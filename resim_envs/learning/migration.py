"""PPO checkpoints of format 1, which stored transposed weights and each optimizer's moments as one flat vector."""

from __future__ import annotations

import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

from resim_envs.learning.soap import Soap, skip_compiler_import


def migrate_ppo_checkpoint(state: dict[str, Any], agent: nn.Module, icm: nn.Module, args: Any) -> dict[str, Any]:
    """Return the current form of `state`. `agent` and `icm` are new networks, made from the run's `args`."""
    epoch_count, _, annealed_steps = state["counters"]
    migrated = {name: state[name] for name in ("task_rewards", "icm_rewards", "envs", "rng")}
    migrated |= {"normalizer": state["inputs"], "recent_episodes": state["recent"]}
    migrated["counters"] = {"ppo_epochs": epoch_count, "annealed_steps": annealed_steps, "cloning_coef": 0.0}
    for name, optimizer_name, module in (("agent", "optimizer", agent), ("icm", "icm_optimizer", icm)):
        weights = migrated[name] = {_rename(key): tensor.t().contiguous() for key, tensor in state[name].items()}
        parameters = dict(module.named_parameters())
        is_soap = name == "agent" and args.optimizer == "soap"
        options: dict[str, Any] = {"lr": args.learning_rate, "betas": (0.9, args.beta2)} | (
            {} if is_soap else {"fused": True}
        )
        optimizer = (Soap if is_soap else skip_compiler_import(torch.optim.Adam))(parameters.values(), **options)
        trained = [parameters[key] for key in weights if parameters[key].requires_grad]
        optimizer.state.update(_split_optimizer_state(state[optimizer_name], trained, is_soap))
        migrated[optimizer_name] = optimizer.state_dict()
    return migrated


def _rename(key: str) -> str:
    """Turn `actor.weight1` into `actor.2.weight`: activations now have indices of their own."""
    if match := re.fullmatch(r"(\w+)\.(weight|bias)(\d+)", key):
        return f"{match[1]}.{2 * int(match[3])}.{match[2]}"
    return key.replace("distribution.", "head.")


def _split_optimizer_state(state: dict[str, Any], parameters: list[Any], is_soap: bool) -> dict[Any, dict[str, Any]]:
    """The vectors list the parameters by stored shape. Four stacks for each shape of matrix follow them."""
    ordered = sorted(parameters, key=lambda parameter: parameter.shape[::-1])
    means, squares = (vector.split([each.numel() for each in ordered]) for vector in state["tensors"][:2])
    states: dict[Any, dict[str, Any]] = {}
    for parameter, *moments in zip(ordered, means, squares, strict=True):
        mean, square = (moment.view(parameter.shape[::-1]).t().contiguous() for moment in moments)
        step = state["count"] if is_soap else torch.tensor(float(state["count"]))
        states[parameter] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    stacks: list[Tensor] = state["tensors"][2:]
    matrices = [parameter for parameter in ordered if parameter.ndim == 2 and is_soap]
    for index, (_, same_shape) in enumerate(itertools.groupby(matrices, lambda parameter: parameter.shape)):
        for parameter, *tensors in zip(same_shape, *stacks[4 * index : 4 * index + 4], strict=True):
            names = ("covariance1", "covariance0", "basis1", "basis0")
            states[parameter] |= {name: tensor.clone() for name, tensor in zip(names, tensors, strict=True)}
    return states
