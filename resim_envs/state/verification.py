"""Finding the fastest backend that replays a stack exactly, on scratch instances, and rechecking it during training."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np

from resim_envs.state.action_replay import Backend
from resim_envs.state.adapter import list_layers
from resim_envs.state.adapter_stack import RestoreOptions, Stack, get_stack
from resim_envs.state.errors import SnapshotError
from resim_envs.state.frozen import freeze_value, thaw_value
from resim_envs.state.global_rngs import preserve_global_rngs, read_global_states
from resim_envs.state.graph.handler import LoadOptions
from resim_envs.state.graph.object_graph import find_changed_paths
from resim_envs.state.layer_states import SUB_ENV_TASKS
from resim_envs.state.registry import create_adapter, has_stock_adapter
from resim_envs.state.tree_nodes import is_same_tree

RESULT_PARTS = ("observation", "reward", "terminated flag", "truncated flag", "info")
HIDDEN_STATE_ADVICE = (
    "It has state that is not reachable from its attributes, such as a module's global, a file or the clock; "
    "store that in an attribute, or add get_snapshot() and set_snapshot(data)"
)
_CHECKED_INFO_KEYS = ("is_success", "success", "action_mask")
_TIMED_STEPS, _MIN_STEPS, _MAX_STEPS, _SECONDS_PER_RUN = 2, 6, 40, 0.05
_ROUNDING_TOLERANCE, _SOLVER_TOLERANCE = 1e-6, 0.02
_AUDITED_STEPS, _MAX_AUDIT_INTERVAL = 2, 64
_ORDER_DEPENDENT_WORLDS = ("b2World", "Space", "BulletClient")
"""Those of Box2D, pymunk and Bullet. Their results depend on earlier contacts, which a short run may not show."""
_RESTORE_ALL = RestoreOptions(learned=True)
_verdicts: dict[Any, tuple[Backend | SnapshotError, Requirements]] = {}


@dataclasses.dataclass
class Requirements:
    """What a `Restorable` must do so that its task is repeatable."""

    rng_names: frozenset[str] = frozenset()
    """The global RNGs that need private states, in addition to those that the task's code names."""
    seeds_resets: bool = False
    """Whether a reset without a seed needs one from the task's `np_random`."""

    def apply(self, stack: Stack) -> None:
        """Configure the `Restorable` of `stack`."""
        stack.isolate_global_rngs(self.rng_names)
        stack.restorable.resim_seeds_resets = self.seeds_resets


class _NoScratchInstance(Exception):
    """The factory cannot create another instance that works."""


def _freeze_result(result: Any) -> Any:
    """Return a copy of what `step` or `reset` returned, without the info entries that may depend on the clock."""
    *parts, info = result
    return [*map(freeze_value, parts), freeze_value({key: info[key] for key in _CHECKED_INFO_KEYS if key in info})]


def _describe_mismatch(expected: list[Any], actual: list[Any]) -> str | None:
    for step, (first, second) in enumerate(zip(expected, actual, strict=False), 1):
        names = RESULT_PARTS if len(first) == len(RESULT_PARTS) else ("observation", "info")
        for name, one, other in zip(names, first, second, strict=False):
            if not is_same_tree(one, other):
                values = f"{thaw_value(other)!r:.120} instead of {thaw_value(one)!r:.120}"
                return f"the {name} of step {step} after a restore was {values}"
    return None


def _run_random_actions(env: Any, seed: int, step_count: int, on_step: Callable[[], Any] = tuple) -> list[Any]:
    """Return the results of `step_count` steps, and of the resets after episodes. An exception ends an episode."""
    space, results = deepcopy(env.action_space), []
    space.seed(seed)
    for _ in range(step_count):
        try:
            results.append(_freeze_result(env.step(_sample_action(env, space))))
        except Exception as error:
            results.append([type(error).__name__, None])
            env.episode_ended = True
        on_step()
        if env.episode_ended:
            results.append(_freeze_result(env.reset()))
    return results


def _sample_action(env: Any, space: gym.Space[Any]) -> Any:
    mask = env.last_info.get("action_mask")
    if mask is None and env.env.has_wrapper_attr("action_masks"):
        mask = env.env.get_wrapper_attr("action_masks")()
    is_valid = isinstance(space, gym.spaces.Discrete) and np.shape(mask) == (space.n,)
    return space.sample(np.asarray(mask, np.int8) if is_valid else None)


def _run_across_reset(env: Any, step_count: int, on_step: Callable[[], Any] = tuple) -> list[Any]:
    results = _run_random_actions(env, 1, step_count, on_step)
    return [*results, _freeze_result(env.reset()), *_run_random_actions(env, 2, step_count // 4, on_step)]


def _find_mismatch(first: Any, second: Any, step_count: int) -> str | None:
    """Save `first` in its second episode, and replay it in both instances after other histories."""
    try:
        first.reset(seed=1)
        _run_random_actions(first, 3, step_count // 2)
        first.reset()
        _run_random_actions(first, 4, step_count // 2)
        record = get_stack(first).save(learned=True)
        expected = _run_across_reset(first, step_count)
        for env in (first, second):
            if env is not first:
                env.reset(seed=2)
                _run_random_actions(env, 5, step_count // 2)
            get_stack(env).restore(record, None, None, _RESTORE_ALL)
            if mismatch := _describe_mismatch(expected, _run_across_reset(env, step_count)):
                return mismatch
    except Exception as error:
        return str(error) if isinstance(error, SnapshotError) else f"a replay raised {error!r:.200}"
    return None


class Verifier:
    """Creates scratch instances with `factory`. The sub-environments of one process share one verifier."""

    def __init__(
        self, factory: Callable[[], Any], wrap: Callable[..., Any], factory_arguments: str | None = None
    ) -> None:
        self._factory, self._wrap, self.factory_arguments = factory, wrap, factory_arguments
        self._verifies_graph = True
        self._scratch: Any = None
        self._audits: list[tuple[Any, Any, Any]] = []
        self._restart_count, self._next_audit = 0, 1

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, memo: dict[int, Any]) -> Verifier:
        return self

    @staticmethod
    def from_spec(env: Any, wrap: Callable[..., Any]) -> Verifier | None:
        """Return a verifier that only serves action replay, if `gym.make` has created `env`."""
        if has_stock_adapter(env.unwrapped) or env.unwrapped.spec is None:
            return None
        verifier = Verifier(lambda: gym.make(env.spec), wrap)
        verifier._verifies_graph = False
        return verifier

    def create_task(self, stack: Stack) -> Any:
        """Return a new innermost layer for `stack`: from its spec if the factory would also open a recorder's file."""
        spec = stack.base.env.spec if any(adapter.is_recorder for adapter in stack.adapters) else None
        with preserve_global_rngs():
            return list_layers(self._factory() if spec is None else gym.make(spec))[-1]

    def _create_scratch(self, stack: Stack, backend: Backend, requirements: Requirements, depth: int = 0) -> Any:
        """Return a new instance without its recorders, and without its `depth` outermost other layers."""
        try:
            layers = list_layers(self._factory())
        except Exception as error:
            raise _NoScratchInstance(f"the factory raised {error!r:.200}") from error
        if (
            id(layers[-1]) in SUB_ENV_TASKS
            or type(layers[-1]) is not type(stack.base.env)
            or layers[-1] is stack.base.env
        ):
            raise _NoScratchInstance("the factory returned no new instance of its class")
        for recorder in layers:
            getattr(vars(recorder).get("results_writer"), "close", tuple)()
        adapters = [
            adapter for adapter in map(create_adapter, layers) if not (adapter.is_recorder or adapter.is_tracker)
        ]
        for outer, inner in itertools.pairwise(adapters):
            outer.env.env = inner.env
        scratch = self._wrap(adapters[depth].env, verifier=self)
        SUB_ENV_TASKS[id(layers[-1])] = layers[-1]
        requirements.apply(get_stack(scratch))
        get_stack(scratch).set_backend(backend)
        return scratch

    @contextlib.contextmanager
    def _isolate_scratch_work(self, stack: Stack) -> Iterator[None]:
        """Undo the effects of scratch instances on the global RNGs, and on the objects that they share with `stack`."""
        graph = stack.states.graph
        state = graph.save()
        try:
            with preserve_global_rngs(), warnings.catch_warnings(action="ignore"):
                yield
        finally:
            if graph.save() is not state:
                graph.load(state, LoadOptions(env_classes=stack.states.env_classes))

    def _needs_verification(self, stack: Stack) -> bool:
        return not stack.in_rows and not (stack.usage.is_stock and has_stock_adapter(stack.base.env))

    def select_backend(self, stack: Stack) -> Backend | None:
        """Return the fastest exact backend, or None if there is no way to tell. Raises `SnapshotError` if none is."""
        if not self._needs_verification(stack):
            return Backend.GRAPH
        if not self._verifies_graph and not stack.states.find_opaque_object(stack.states.save_graph()):
            return None
        key = stack.usage, stack.signature
        if key not in _verdicts:
            try:
                with self._isolate_scratch_work(stack), contextlib.ExitStack() as scratches:
                    _verdicts[key] = self._verify_backends(stack, scratches)
            except _NoScratchInstance as error:
                self._verifies_graph = False
                message = (
                    f"snapshots of {stack.base.name} are not verified: {error}; run check_snapshots on an instance"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)
                return None
        verdict, requirements = _verdicts[key]
        if isinstance(verdict, SnapshotError):
            raise SnapshotError(*verdict.args)
        requirements.apply(stack)
        return verdict

    def _verify_backends(self, stack: Stack, scratches: contextlib.ExitStack) -> tuple[Any, Requirements]:
        requirements = Requirements()

        def create_scratch(backend: Backend, depth: int = 0) -> Any:
            scratch = self._create_scratch(stack, backend, requirements, depth)
            scratches.callback(lambda: scratch.env.close())
            return scratch

        first = create_scratch(Backend.GRAPH)
        states, global_states = get_stack(first).states, read_global_states()
        step_count = _choose_step_count(first)
        opaque = states.find_opaque_object(states.save_graph())
        requirements.seeds_resets = not _is_unseeded_reset_repeatable(first)
        for _ in range(2):  # The second attempt follows the discovery that the task uses a global RNG.
            requirements.apply(get_stack(first))
            mismatch = None if opaque else _find_mismatch(first, create_scratch(Backend.GRAPH), step_count)
            current = read_global_states()
            used_names = frozenset(name for name in global_states if global_states[name] != current[name])
            if used_names <= requirements.rng_names:
                break
            requirements.rng_names = used_names
        if opaque is None and mismatch is None:
            return Backend.GRAPH, requirements
        is_order_dependent = _reuses_order_dependent_world(first)
        for backend in [Backend.REPLAY, Backend.REBUILD, Backend.HISTORY][is_order_dependent:]:
            if backend is Backend.REBUILD and not _is_rebuild_equivalent(create_scratch, is_order_dependent):
                continue
            replay_mismatch = _find_mismatch(create_scratch(backend), create_scratch(backend), _MAX_STEPS)
            if replay_mismatch is None:
                return backend, requirements
        if opaque is None:
            return SnapshotError(_describe_faulty_layer(first, create_scratch, step_count, str(mismatch))), requirements
        layer, attribute = states.describe_path(opaque[0])
        message = (
            f"cannot save {layer}: its attribute `{attribute}` is a {opaque[1]}, whose state cannot be read, and "
            f"action replay is not exact ({replay_mismatch}). Add get_snapshot() and set_snapshot(data) for it"
        )
        return SnapshotError(message), requirements

    def schedule_audit(self, stack: Stack) -> int:
        """Count a restart, and return how many of the next steps are to be passed to `add_audit`.

        The steps of the previous audit are first repeated on a scratch instance. Random actions do not reach the rare
        states that training restores, so only this finds state that is hidden there.
        """
        self._restart_count += 1
        if self._restart_count < self._next_audit:
            return 0
        self._next_audit += min(self._next_audit, _MAX_AUDIT_INTERVAL)
        if stack.backend is not Backend.GRAPH or (stack.usage, stack.signature) not in _verdicts:
            return 0
        audits, self._audits = self._audits, []
        if audits:
            with self._isolate_scratch_work(stack), contextlib.suppress(_NoScratchInstance):
                self._run_audits(stack, audits)
        return _AUDITED_STEPS

    def add_audit(self, record: Any, frozen_action: Any, result: Any) -> None:
        """Store a transition from `record` for the next audit."""
        self._audits.append((record, frozen_action, _freeze_result(result)))

    def _run_audits(self, stack: Stack, audits: list[tuple[Any, Any, Any]]) -> None:
        if self._scratch is None:
            self._scratch = self._create_scratch(stack, Backend.GRAPH, _verdicts[stack.usage, stack.signature][1])
            self._scratch.reset(seed=0)
        scratch = get_stack(self._scratch)
        for record, action, expected in audits:
            if record.signature.matches(scratch.signature):
                scratch.restore(record, None, None, _RESTORE_ALL)
                actual = _freeze_result(self._scratch.step(thaw_value(action, scratch.states.env_classes)))
                if mismatch := _describe_mismatch([expected], [actual]):
                    layers = " in ".join(adapter.name for adapter in stack.stateful)
                    raise SnapshotError(f"{layers} no longer replays exactly: {mismatch}. {HIDDEN_STATE_ADVICE}")

    def close(self) -> None:
        """Close the scratch instance of the audits."""
        scratch, self._scratch = self._scratch, None
        if scratch is not None:
            scratch.env.close()


def _reuses_order_dependent_world(env: Any) -> bool:
    """Return whether one of `_ORDER_DEPENDENT_WORLDS` outlives a reset."""

    def find_worlds() -> dict[int, Any]:
        scan = get_stack(env).states.graph.scan()
        engines = (scan.objects[index] for index in scan.topology.opaque_indices)
        return {id(engine): engine for engine in engines if type(engine).__name__ in _ORDER_DEPENDENT_WORLDS}

    before = find_worlds()
    env.reset()
    return not before.keys().isdisjoint(find_worlds())


def _is_rebuild_equivalent(create_scratch: Callable[[Backend], Any], is_order_dependent: bool) -> bool:
    """Return whether episodes on new instances begin, up to the solver's error, as on one instance that is reused."""
    starts = []
    for scratch in create_scratch(Backend.HISTORY), create_scratch(Backend.REBUILD):
        results = [_freeze_result(scratch.reset(seed=1))]
        for seed in range(3):
            results += _run_random_actions(scratch, seed, _MAX_STEPS // 4)[: 0 if is_order_dependent else 1]
            results.append(_freeze_result(scratch.reset()))
        starts.append([thaw_value(part) for result in results for part in result[:2]])
    return _is_close(starts[0], starts[1], _SOLVER_TOLERANCE if is_order_dependent else _ROUNDING_TOLERANCE)


def _is_close(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _is_close(list(first.items()), list(second.items()), tolerance)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_is_close, first, second, itertools.repeat(tolerance)))
    if np.asarray(first).dtype.kind != "f" or np.shape(first) != np.shape(second):
        return is_same_tree(first, second)
    return np.allclose(first, second, tolerance, tolerance, equal_nan=True)


def _choose_step_count(env: Any) -> int:
    """Reset `env`, and return the length of a verification run: shorter if its steps are slow."""
    try:
        env.reset(seed=0)
        env.reset()
    except Exception as error:  # It may need options, or a call of the trainer's.
        raise _NoScratchInstance(f"its reset() raised {error!r:.200}") from error
    start = time.process_time()
    _run_random_actions(env, 0, _TIMED_STEPS)
    step_seconds = max(time.process_time() - start, 1e-9) / _TIMED_STEPS
    return int(np.clip(_SECONDS_PER_RUN / step_seconds, _MIN_STEPS, _MAX_STEPS))


def _is_unseeded_reset_repeatable(env: Any) -> bool:
    """Return False if a reset without a seed takes one from the operating system, as `default_rng(seed)` does."""
    stack = get_stack(env)

    def reset_and_list_new_rngs() -> list[Any]:
        old_objects = {id(value): value for value in stack.states.graph.scan().objects}
        env.reset()
        scan = stack.states.graph.scan()
        indices = (index for index in scan.payload_indices if id(scan.objects[index]) not in old_objects)
        return [scan.children[index][-1] for index in indices if scan.handlers[index].is_rng]

    state = stack.states.save()
    if not (first_states := reset_and_list_new_rngs()):
        return True
    stack.states.load(*state, LoadOptions(preserves_engines=True))
    return reset_and_list_new_rngs() == first_states


def _describe_faulty_layer(env: Any, create_scratch: Callable[..., Any], step_count: int, mismatch: str) -> str:
    """Return the error message that names the innermost layer that diverges, and the first attribute that does."""
    for depth in range(len(get_stack(env).adapters) - 2, 0, -1):
        inner = create_scratch(Backend.GRAPH, depth)
        if inner_mismatch := _find_mismatch(inner, create_scratch(Backend.GRAPH, depth), step_count):
            env, mismatch = inner, inner_mismatch
            break
    stack = get_stack(env)
    runs: list[list[Any]] = []
    with contextlib.suppress(SnapshotError):
        record = stack.save(learned=True)
        for _ in range(2):
            stack.restore(record, None, None, _RESTORE_ALL)
            runs.append([])
            _run_across_reset(
                env, step_count, functools.partial(lambda run: run.append(stack.states.graph.save()), runs[-1])
            )
    pairs = zip(*runs, strict=False) if len(runs) == 2 else ()
    path = next((path for pair in pairs for path, _, _ in find_changed_paths(*pair) if len(path) > 1), None)
    attribute = (
        ""
        if path is None
        else ", and the first attribute to differ was `{1}` of {0}".format(*stack.states.describe_path(path))
    )
    return f"{type(env.env).__name__} does not replay exactly: {mismatch}{attribute}. {HIDDEN_STATE_ADVICE}"
