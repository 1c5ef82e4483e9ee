"""`SubEnvAccess` for each type of unwrapped environment: native, single, `SyncVectorEnv` and `AsyncVectorEnv`."""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from numpy.typing import NDArray

from resim_envs.state.action_replay import Backend
from resim_envs.state.adapter import compute_euclidean_distance
from resim_envs.state.adapter_stack import RestoreOptions, get_stack
from resim_envs.state.adapters.native import describe_task, split_assigned_attributes
from resim_envs.state.autoreset import Info, Mask
from resim_envs.state.batching import add_info, batch_observations
from resim_envs.state.errors import SnapshotError
from resim_envs.state.graph.loading import is_permanent
from resim_envs.state.record import decode_delta, get_layer_name
from resim_envs.state.registry import is_native
from resim_envs.state.restorable import ECHO, Restorable, make_restorable
from resim_envs.state.snapshot import Records, Snapshot, make_mismatch_error
from resim_envs.state.sub_env_protocols import Indices
from resim_envs.state.verification import Verifier

Index = NDArray[np.intp]
Seeds = NDArray[np.uint64] | None
Goals = NDArray[Any] | None
_RESTARTS = [RestoreOptions(is_restart=True, reset_elapsed_steps=flag, preserves_shared=True) for flag in (False, True)]


def create_group(env: Any) -> NativeGroup | StackGroup:
    """Return the sub-environments of a single environment, or of a vector environment without its vector wrappers."""
    if isinstance(env, gym.Env):
        return SingleGroup(env)
    if is_native(env):
        return NativeGroup(env)
    if isinstance(env, SyncVectorEnv):
        return SyncGroup(env)
    if isinstance(env, AsyncVectorEnv):
        return AsyncGroup(env)
    raise SnapshotError(
        f"{type(env).__name__} cannot restore one of its sub-environments; "
        "make the vector environment with resim_envs.make_vec(id, num_envs) instead"
    )


@contextlib.contextmanager
def defer_interrupts() -> Iterator[None]:
    """Deliver a Ctrl-C that arrives during the block after it."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _check_task(saved: Snapshot, task: str, compare_parameters: bool) -> None:
    is_same_class = saved._task is not None and get_layer_name(saved._task) == get_layer_name(task)
    if saved._task != task and (compare_parameters or not is_same_class):
        raise make_mismatch_error(saved._describe_layers(0), [task])


class NativeGroup:
    """The sub-environments of a native vector environment. The calls of the step loop are its own methods."""

    normalizers: Sequence[str] = ()
    replayed_steps = 0

    def __init__(self, env: Any) -> None:
        if added := sorted(split_assigned_attributes(env)[1]):
            raise SnapshotError(
                f"cannot save {type(env).__name__}: its rows do not contain the attributes {added}; "
                "store them in a vector wrapper, or subclass the single environment and use resim_envs.make_vec"
            )
        self._env, self._task, self.count = env, describe_task(env), env.num_envs
        self.all_indices = np.arange(self.count)
        self.save = env.get_rows
        self.has_goals = hasattr(env, "desired_goals")
        self.goal_distance = getattr(env, "goal_distance", compute_euclidean_distance)
        if self.has_goals:
            self.achieved_goals, self.desired_goals = env.achieved_goals, env.desired_goals
        self._undo: Any = None

    def uses_action_replay(self) -> bool:
        """See `SubEnvAccess`."""
        return False

    def get_observations(self) -> Any:
        """See `SubEnvAccess`."""
        indices = np.empty(0, np.intp)
        return self._env.set_rows(indices, self.save(indices))[0]

    def restore(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, reset_elapsed_steps: bool = False
    ) -> tuple[Any, Info]:
        """See `SubEnvAccess`."""
        rows = self._env.reset_row_steps(records) if reset_elapsed_steps else records
        return self._env.set_rows(indices, rows, seeds, goals)

    def reset_elapsed_steps(self, indices: Index) -> Any:
        """See `SubEnvAccess`."""
        running = indices[~self.get_done(indices)]
        return self.restore(running, self.save(running), None, None, True)[0]

    def prepare_for_curricula(self, for_resimulation: bool) -> None:
        """Prepare the goal methods and, `for_resimulation`, check that sub-environments can exchange states."""

    def skip_resets(self, indices: Index) -> None:
        """See `SubEnvAccess`. A native reset is omitted only if no sub-environment needs it."""
        self._env._restored_next = len(indices)

    def final_goals(self, indices: Index, info: Info) -> tuple[NDArray[Any], NDArray[Any]]:
        """See `SubEnvAccess`."""
        return self._env.final_goals(indices)

    def to_snapshot(self, records: Records) -> Snapshot:
        """See `SubEnvAccess`."""
        return Snapshot(self._task, records)

    def to_records(self, snapshot: Snapshot) -> Records:
        """See `SubEnvAccess`."""
        return self.validate_records(snapshot, None, True)

    def validate_records(self, snapshot: Snapshot, indices: Index | None, compare_parameters: bool) -> Records:
        """Return the records of a snapshot with one for each index; raise if they do not match those environments."""
        _check_task(snapshot, self._task, compare_parameters)
        if not snapshot._trusted:
            self._env.check_rows(snapshot._records)
        return snapshot._records

    def export(self, indices: Index, learned: bool) -> Records:
        """Like `save`, but the caller owns the records."""
        return np.array(self.save(indices))

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        """Like `restore`, but a saved pending autoreset is pending again, and `roll_back` can undo it."""
        self._undo = None
        with contextlib.suppress(ResetNeeded):
            self._undo = options.transaction, self.export(indices, False)
        return self.restore(indices, records, seeds, goals)

    def roll_back(self, indices: Index, transaction: object) -> None:
        """Undo the `load` or `switch_goals` that had the token `transaction`."""
        if self._undo is not None and self._undo[0] == transaction:
            self.restore(indices, self._undo[1], None, None)

    def get_done(self, indices: Index) -> Mask:
        """Return which of the sub-environments that were just loaded are at the end of an episode."""
        return self._env._ended[indices]

    def switch_goals(self, indices: Index, goals: NDArray[Any], transaction: object) -> Any:
        """Change goals in mid-episode, and return every observation."""
        return self.load(indices, self.export(indices, False), None, goals, RestoreOptions(transaction=transaction))[0]

    def apply(self, indices: Index, function: Callable[[Any], Any], pins_changes: bool = False) -> list[Any]:
        """Return `function(sub_env)` for each index. With `pins_changes`, no restart reverts the parameters it sets.

        Here `function` is called once, on the vector environment itself.
        """
        return [function(self._env)] * len(indices)


class StackGroup:
    """Sub-environments that each have their own wrappers. Its methods are those of `NativeGroup`."""

    def __init__(self, env: Any, count: int) -> None:
        self._env, self.count = env, count
        self.replayed_steps = 0
        self.all_indices = np.arange(count)
        self._done = np.zeros(count, np.bool_)
        self._same_step = getattr(env, "autoreset_mode", None) is AutoresetMode.SAME_STEP
        facts = self._call("get_facts", self.all_indices)
        self._signatures = [item["signature"] for item in facts]
        self.has_goals = all(item["has_goals"] for item in facts)
        self.normalizers = sorted({name for item in facts for name in item["normalizers"]})
        self._task = self._signatures[0].layers[0] if facts[0]["in_rows"] else None
        if any(item["in_rows"] for item in facts):
            self._require_equal_signatures("sub-environments of a native task can be saved together")

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        """Call a method of each sub-environment's `Stack`, with its entry of every column as the arguments."""
        raise NotImplementedError

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        """Give the environment the new observations and `_done` flags of `indices`; return every observation."""
        raise NotImplementedError

    def _prepare_sub_envs(self, stores_final_goals: bool) -> None:
        """Make sure that each sub-environment has a `Restorable`, and tell it whether to record final goals."""

    def skip_resets(self, indices: Index) -> None:
        """See `SubEnvAccess`. Telling a sub-environment in another process would cost more than most resets."""

    def _require_equal_signatures(self, purpose: str) -> None:
        first = self._signatures[0]
        for index, signature in enumerate(self._signatures):
            if not signature.matches(first):
                raise SnapshotError(
                    f"{purpose} only if all have the same parameters and stateful wrappers, but sub-environment 0 is "
                    f"{' in '.join(first.layers)} and sub-environment {index} is {' in '.join(signature.layers)}"
                )

    def prepare_for_curricula(self, for_resimulation: bool) -> None:
        self._prepare_sub_envs(self._same_step and self.has_goals)
        if for_resimulation:
            self._require_equal_signatures("sub-environments can exchange states")
            self.uses_action_replay()

    def uses_action_replay(self) -> bool:
        return set(self._call("select_backend", self.all_indices)) != {Backend.GRAPH}

    def get_observations(self) -> Any:
        return batch_observations(self._env.single_observation_space, self._call("get_last_observation", slice(None)))

    def _batch_records(self, records: list[Any]) -> Records:
        return np.fromiter(records, object, len(records)) if self._task is None else self._stack_arrays(records, "save")

    def _stack_arrays(self, arrays: list[Any], method: str) -> NDArray[Any]:
        """Stack the results of `method`. If there are none, sub-environment 0 shows what shape they would have had."""
        return np.array(arrays) if arrays else np.array(self._call(method, slice(1)))[:0]

    def save(self, indices: Indices) -> Records:
        return self.export(self.all_indices[indices], False)

    def export(self, indices: Index, learned: bool) -> Records:
        return self._batch_records(self._call("save", indices, [learned] * len(indices)))

    def restore(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, reset_elapsed_steps: bool = False
    ) -> tuple[Any, Info]:
        return self.load(indices, records, seeds, goals, _RESTARTS[bool(reset_elapsed_steps)])

    def reset_elapsed_steps(self, indices: Index) -> Any:
        self._done[indices] = self._read_done(indices)
        return self._publish(indices, self._call("reset_elapsed_steps", indices))

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        columns = [[None] * len(indices) if column is None else column for column in (seeds, goals)]
        results = self._call("restore", indices, records, *columns, [options] * len(indices))
        infos: Info = {}
        for index, (_, info, done, replayed_steps) in zip(indices.tolist(), results, strict=True):
            self._done[index] = done
            self.replayed_steps += replayed_steps
            add_info(infos, info, index, self.count)
        return self._publish(indices, [result[0] for result in results]), infos

    def roll_back(self, indices: Index, transaction: object) -> None:
        self._call("roll_back", indices[::-1], [transaction] * len(indices))

    def get_done(self, indices: Index) -> Mask:
        return self._done[indices]

    def switch_goals(self, indices: Index, goals: NDArray[Any], transaction: object) -> Any:
        self._done[indices] = self._read_done(indices)
        return self._publish(indices, self._call("switch_goal", indices, goals, [transaction] * len(indices)))

    def apply(self, indices: Index, function: Callable[[Any], Any], pins_changes: bool = False) -> list[Any]:
        return self._call("apply", indices, [function] * len(indices), [pins_changes] * len(indices))

    def _read_done(self, indices: Index) -> Any:
        return self._done[indices]

    def achieved_goals(self, indices: Indices) -> NDArray[Any]:
        return self._stack_arrays(self._call("get_achieved_goal", indices), "get_achieved_goal")

    def desired_goals(self, indices: Indices) -> NDArray[Any]:
        return self._stack_arrays(self._call("get_desired_goal", indices), "get_desired_goal")

    def final_goals(self, indices: Index, info: Info) -> tuple[NDArray[Any], NDArray[Any]]:
        if not self._same_step or not len(indices):
            return self.achieved_goals(indices), self.desired_goals(indices)
        pairs = self._call("get_final_goals", indices)
        return np.array([pair[0] for pair in pairs]), np.array([pair[1] for pair in pairs])

    def goal_distance(self, achieved: NDArray[Any], desired: NDArray[Any]) -> NDArray[Any]:
        return self._call("compute_goal_distance", slice(1), [achieved], [desired])[0]

    def to_snapshot(self, records: Records) -> Snapshot:
        return Snapshot(self._task, records)

    def to_records(self, snapshot: Snapshot) -> Records:
        return self.validate_records(snapshot, None, True)

    @functools.cached_property
    def _format_1_layers(self) -> list[tuple[str, ...]]:
        return self._call("describe_format_1", self.all_indices)

    def validate_records(self, snapshot: Snapshot, indices: Index | None, compare_parameters: bool) -> Records:
        if self._task is not None:
            _check_task(snapshot, self._task, compare_parameters)
            if not snapshot._trusted:
                self._call("check_rows", slice(1), [snapshot._records])
            return snapshot._records
        env_indices = [0] * len(snapshot) if indices is None else indices.tolist()
        for position, (record, index) in enumerate(zip(snapshot._records, env_indices, strict=True)):
            signature = self._signatures[index]
            if isinstance(record, dict):
                if record["fit"] != self._format_1_layers[index] or not compare_parameters:
                    raise make_mismatch_error(record["fit"], self._format_1_layers[index])
            elif snapshot._task or not (
                record.signature is signature or record.signature.matches(signature, compare_parameters)
            ):
                raise make_mismatch_error(snapshot._describe_layers(position), signature.describe_layers())
        return snapshot._records


class SingleGroup(StackGroup):
    """One environment as a batch of one, with unbatched observations and infos."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._stack = get_stack(env)
        super().__init__(env, 1)

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        return [getattr(self._stack, method)(*[column[0] for column in columns])]

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        return observations[0]

    def export(self, indices: Index, learned: bool) -> Records:
        return self._batch_records([self._stack.save(learned)])

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        seed, goal = None if seeds is None else seeds[0], None if goals is None else goals[0]
        return self._stack.restore(records[0], seed, goal, options)[:2]

    def validate_records(self, snapshot: Snapshot, indices: Index | None, compare_parameters: bool) -> Records:
        self._stack.update_layers()
        if snapshot._task is None and getattr(snapshot._records[0], "signature", None) is self._stack.signature:
            return snapshot._records
        self._signatures = [self._stack.signature]
        return super().validate_records(snapshot, indices, compare_parameters)


class SyncGroup(StackGroup):
    """The sub-environments of a `SyncVectorEnv`, which itself stores their observations and pending autoresets."""

    def __init__(self, env: SyncVectorEnv[Any, Any]) -> None:
        self._stacks = [get_stack(sub_env) for sub_env in env.envs]
        self._has_indexed_shared_objects = env.num_envs == 1
        self._undo: Any = None
        super().__init__(env, env.num_envs)

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        rows = zip(self.all_indices[indices].tolist(), *columns, strict=True)
        return [getattr(self._stacks[index], method)(*arguments) for index, *arguments in rows]

    def _prepare_sub_envs(self, stores_final_goals: bool) -> None:
        envs = self._env.envs
        for index, env in enumerate(envs):
            if not isinstance(env, Restorable):
                envs[index] = make_restorable(env, Verifier(self._env.env_fns[index], Restorable))
                envs[index].last_observation = self._env._env_obs[index]
                self._stacks[index] = get_stack(envs[index])
            envs[index].resim_keeps_final_goals |= stores_final_goals

    def _find_shared_objects(self) -> None:
        """Tell each stack which of the objects that it never replaces another sub-environment refers to as well."""
        scans = [stack.states.graph.scan() for stack in self._stacks]
        for stack, scan, other in zip(self._stacks, scans, [*scans[1:], scans[0]], strict=True):
            other_ids = set(map(id, other.objects))
            shared = [index for index, value in enumerate(scan.objects) if id(value) in other_ids]
            mutable = (index for index in shared if scan.handlers[index].is_mutable and is_permanent(scan, index))
            stack.shared_objects = {id(scan.objects[index]): scan.objects[index] for index in mutable}
        self._has_indexed_shared_objects = True

    def skip_resets(self, indices: Index) -> None:
        for index in indices.tolist():
            if isinstance(env := self._env.envs[index], Restorable):
                env.resim_skips_reset = True

    def get_observations(self) -> Any:
        return batch_observations(self._env.single_observation_space, self._env._env_obs)

    def export(self, indices: Index, learned: bool) -> Records:
        observations, done = self._env._env_obs, self._env._autoreset_envs
        if observations[0] is None:
            raise ResetNeeded("the vector environment has no state yet; call reset() before saving it")
        can_be_done, stacks = not self._same_step, self._stacks
        return self._batch_records(
            [
                stacks[index].save(learned, observations[index], can_be_done and done[index])
                for index in indices.tolist()
            ]
        )

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        if self._env._env_obs[0] is None and len(indices) < self.count:
            raise ResetNeeded("call reset() before restoring only some of the sub-environments")
        if options.preserves_shared and not self._has_indexed_shared_objects and self._task is None:
            self._find_shared_objects()
        self._begin_transaction(options.transaction)
        return super().load(indices, records, seeds, goals, options)

    def switch_goals(self, indices: Index, goals: NDArray[Any], transaction: object) -> Any:
        self._begin_transaction(transaction)
        return super().switch_goals(indices, goals, transaction)

    def _begin_transaction(self, transaction: object) -> None:
        if transaction is not None:
            self._undo = transaction, list(self._env._env_obs), self._env._autoreset_envs.copy()

    def roll_back(self, indices: Index, transaction: object) -> None:
        super().roll_back(indices, transaction)
        if self._undo is not None and self._undo[0] == transaction:
            _, self._env._env_obs, self._env._autoreset_envs = self._undo

    def _read_done(self, indices: Index) -> Any:
        return np.zeros(len(indices), np.bool_) if self._same_step else self._env._autoreset_envs[indices]

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        env = self._env
        for index, observation in zip(indices.tolist(), observations, strict=True):
            env._env_obs[index] = observation
        env._autoreset_envs[indices] = self._done[indices]
        return self.get_observations()


class AsyncGroup(StackGroup):
    """The sub-environments of an `AsyncVectorEnv`, each reached through its `Restorable`."""

    def __init__(self, env: AsyncVectorEnv[Any, Any]) -> None:
        next_step = env.autoreset_mode is AutoresetMode.NEXT_STEP
        # `call` finds this method on the outermost layer, whatever it is, so it cannot make a worker fail.
        if not all(name.startswith("<Restorable<") for name in env.call("__str__")):
            raise SnapshotError(
                "the sub-environments of this AsyncVectorEnv cannot be reached; make it with resim_envs.make_vec(..., "
                "vectorization_mode='async'), or make resim_envs.state.Restorable the outermost wrapper of each"
            )
        if next_step and not env.shared_memory and not all(env.get_attr("resim_autoresets")):
            raise SnapshotError(
                "without shared memory, an AsyncVectorEnv cannot cancel a pending autoreset; "
                "make it with resim_envs.make_vec(..., vectorization_mode='async')"
            )
        env.set_attr("resim_index", list(range(env.num_envs)))
        env.set_attr("resim_autoresets", next_step)
        self._received: list[tuple[int, Any]] = [(-1, None)] * env.num_envs
        super().__init__(env, env.num_envs)

    def _call(self, method: str, indices: Indices, *columns: Any) -> list[Any]:
        env_indices = self.all_indices[indices].tolist()
        arguments = dict(zip(env_indices, zip(*columns, strict=True), strict=False))
        with defer_interrupts():  # An interrupted exchange would leave replies in the pipes.
            if method == "restore":  # Each worker receives only its own record.
                self._env.set_attr("resim_arguments", [arguments.get(index, ()) for index in range(self.count)])
                arguments = {}
            replies = self._env.call("resim_serve", method, {index: arguments.get(index) for index in env_indices})
        for _, error in replies:
            if error is not None:
                raise error
        return [replies[index][0] for index in env_indices]

    def _prepare_sub_envs(self, stores_final_goals: bool) -> None:
        if stores_final_goals:
            self._env.set_attr("resim_keeps_final_goals", True)

    def export(self, indices: Index, learned: bool) -> Records:
        env_indices = indices.tolist()
        replies = self._call(
            "save_delta", indices, [learned] * len(indices), [self._received[i][0] for i in env_indices]
        )
        for index, (number, delta) in zip(env_indices, replies, strict=True):
            self._received[index] = number, decode_delta(delta, self._received[index][1])
        return self._batch_records([self._received[index][1] for index in env_indices])

    def load(
        self, indices: Index, records: Records, seeds: Seeds, goals: Goals, options: RestoreOptions
    ) -> tuple[Any, Info]:
        if len(indices) < self.count and not all(self._call("is_started", slice(1))):
            raise ResetNeeded("call reset() before restoring only some of the sub-environments")
        return super().load(indices, records, seeds, goals, options)

    def roll_back(self, indices: Index, transaction: object) -> None:
        super().roll_back(indices, transaction)
        if all(self._call("is_started", slice(None))):
            self._publish(indices, [])

    def _publish(self, indices: Index, observations: list[Any]) -> Any:
        # Only a reset makes a worker drop its pending autoreset and write to the shared observations.
        mask = np.isin(self.all_indices, indices)
        with defer_interrupts():
            return (
                self._env.reset(options={"reset_mask": mask, ECHO: True})[0] if mask.any() else self.get_observations()
            )
