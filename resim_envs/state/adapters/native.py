"""Single environments whose state is one row: see `NativeTask`."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from resim_envs.state.adapter import Adapter
from resim_envs.state.bytecode import get_assigned_names
from resim_envs.state.parameters import describe_parameters
from resim_envs.state.registry import is_native
from resim_envs.state.sub_env_protocols import SINGLE_INDEX


def describe_task(env: Any) -> str:
    """Return the text by which rows are recognized, in single and vector environments alike."""
    parameters = dict(env.task)
    return describe_parameters(str(parameters.pop("name", "task")), parameters)


def split_assigned_attributes(env: Any) -> tuple[set[str], set[str]]:
    """Return the attributes that the native task assigns, which its row covers, and those that subclasses add."""
    classes = type(env).__mro__
    root = max(index for index, cls in enumerate(classes) if is_native(cls))
    covered = set().union(*map(get_assigned_names, classes[root:]))
    return covered, set().union(*map(get_assigned_names, classes[:root])) - covered


class Native(Adapter):
    """The row, with Gymnasium's RNG, which wrappers sample from, and the attributes that a subclass adds."""

    observes_exactly = observes_elapsed_steps = True

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        covered, added = split_assigned_attributes(env)
        self.excluded_names |= covered - {"_np_random"}
        self.has_state_outside_row = bool(added) or self.saves_itself

    def describe(self, dynamic_names: Collection[str] | None) -> str:
        task = describe_task(self.env)
        return f"{self.name} of {task}" if self.has_state_outside_row else task

    def save(self) -> Any:
        return self.env.get_rows(SINGLE_INDEX).copy()

    def load(self, data: Any, rng: np.random.Generator | None) -> None:
        self.env.check_rows(data)
        self.env.set_rows(SINGLE_INDEX, data, None if rng is None else rng.integers(2**63, size=1, dtype=np.uint64))

    def reset_elapsed_steps(self) -> None:
        self.env.set_rows(SINGLE_INDEX, self.env.reset_row_steps(self.save()))

    def is_done(self) -> bool:
        return bool(getattr(self.env, "ended", False))

    def observe(self, inner: Any) -> Any:
        return self.env.set_rows(SINGLE_INDEX, self.save())[0]
