"""The vector wrapper that runs a curriculum."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import ArrayLike, NDArray

from resim_envs.curriculum.access import get_read_access
from resim_envs.curriculum.algos import Algo, make_algo
from resim_envs.curriculum.assignments import NO_LIMIT
from resim_envs.curriculum.history import EXTERNAL_RESTORE, TASK_RESET, History
from resim_envs.curriculum.migration import FORMAT, migrate_snapshot
from resim_envs.curriculum.planner import Planner
from resim_envs.curriculum.starts import Starts
from resim_envs.curriculum.strategy import PRIMARY
from resim_envs.state import members_of
from resim_envs.state.autoreset import Info, Mask, Step, merge_info, move_to_final, select_info, split_reset_mask
from resim_envs.tasks.success import SuccessCriterion

_NO_INDICES = np.empty(0, np.intp)
_FINAL_KEYS = frozenset({"final_obs", "_final_obs", "final_info", "_final_info"})


class ResimulationVectorEnv(VectorWrapper):
    """Starts some sub-environments at chosen goals and states, while the primary ones run the unaltered task.

    Args:
        envs: A vector environment. Its autoreset mode becomes this wrapper's. If `algo` has a strategy, its
            sub-environments must be restorable, which is verified here.
        algo: Anything that `make_algo` accepts, such as one of `ALGOS` or a mapping from strategies to their shares of
            the sub-environments. The remaining sub-environments are primary.
        repeats: How many episodes a sub-environment runs from a start before it takes the next. With None, it repeats
            its start until the strategy chooses again.
        self_refresh: Whether strategies that need no advantages choose whenever an episode that they read ends. If
            not, they too wait for `update`.
        success_criterion: What makes an episode a success: "info" (the default), "terminated" or "terminal_reward".
        ends_on_success: The same as `success_criterion="terminated"`.
        history_limit: The maximum number of steps between two calls of `update`, if a strategy waits for it.

    Every step's info has `role`, `is_transition` and `from_task_reset`. When episodes end, `resim_episode` contains
    their `return`, `length`, `success` and `from_task_reset`, for the sub-environments that `_resim_episode` marks.
    """

    def __init__(
        self,
        envs: VectorEnv,
        algo: Algo = "sg",
        *,
        repeats: int | None = None,
        self_refresh: bool = True,
        success_criterion: SuccessCriterion | None = None,
        ends_on_success: bool = False,
        history_limit: int = 4096,
    ) -> None:
        super().__init__(envs)
        for name, value in (("repeats", 1 if repeats is None else repeats), ("history_limit", history_limit)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        self.success_criterion = _resolve_success_criterion(success_criterion, ends_on_success)
        """What makes an episode a success."""
        self._access = get_read_access(envs)
        fractions = make_algo(algo, has_goals=self._access.has_goals)
        if fractions:
            self._access = members_of(envs, for_resimulation=True)
        self._planner = Planner(
            envs,
            self._access,
            fractions,
            repeats=repeats,
            self_refresh=self_refresh,
            success_criterion=self.success_criterion,
            history_limit=history_limit,
        )
        weakref.finalize(self, self._planner.update_monitor.warn_if_never_updated)
        self.strategies = {strategy.name: strategy for strategy in fractions}
        """The strategy of each role but the primary one."""
        self.roles = (PRIMARY, *self.strategies)
        """The names of the roles."""
        self.member_roles = np.full(envs.num_envs, PRIMARY, object)
        """The name of each sub-environment's role."""
        self.restarts_inside_episodes: Mask = np.zeros(envs.num_envs, np.bool_)
        """The sub-environments whose strategy starts them inside earlier episodes."""
        for role in self._planner.roles:
            self.member_roles[role.indices] = role.strategy.name
            self.restarts_inside_episodes[role.indices] = role.strategy.restarts_inside_episodes
        self.primary: Mask = self.member_roles == PRIMARY
        """The sub-environments that always run the unaltered task."""
        self._all_true, self._all_false_bytes = np.ones(envs.num_envs, np.bool_), bytes(envs.num_envs)
        for array in (self.member_roles, self.restarts_inside_episodes, self.primary, self._all_true):
            array.flags.writeable = False
        mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._resets_in_same_step, self._resets_manually = (
            mode is AutoresetMode.SAME_STEP,
            mode is AutoresetMode.DISABLED,
        )
        self._is_started = False
        self._done_indices = _NO_INDICES  # their episodes are done, and the next ones have not begun
        self._cutoff_indices = _NO_INDICES  # those of them that reached `max_steps`, unknown to the inner environment
        self._deadlines = np.full(envs.num_envs, NO_LIMIT, np.int64)
        self._next_deadline = NO_LIMIT
        self._reset_info_keys: set[str] = set()
        self._reset_info = {"role": self.member_roles, "_role": self._all_true, "_from_task_reset": self._all_true}
        self._step_info = {**self._reset_info, "is_transition": self._all_true, "_is_transition": self._all_true}

    @property
    def last_history(self) -> History | None:
        """The history of the latest `update`, over all roles. Its `snapshots` are valid until the next step."""
        return self._planner.last_history

    @property
    def last_starts(self) -> dict[str, Starts]:
        """The latest starts of each role that has any."""
        return {role.strategy.name: role.starts for role in self._planner.roles if role.starts}

    @property
    def steps_since_update(self) -> int:
        """The number of `step()` calls since the last `update` or full `reset`: the rows that `update` expects."""
        return self._planner.steps_since_update

    @property
    def replayed_steps(self) -> int:
        """The simulator steps that restores by action replay have taken so far in this process."""
        return self._access.replayed_steps

    @property
    def is_suspended(self) -> bool:
        """Whether a `suspend_strategies` context is open."""
        return self._planner.is_suspended

    def update(self, advantages: ArrayLike | None = None) -> None:
        """Let every strategy choose. A sub-environment takes its new start when its episode ends, or on `reset()`.

        `advantages` are raw, with shape `(steps_since_update, num_envs)`. Entries that are no transition are ignored.
        They may be None if no strategy needs them.
        """
        if not self._is_started:
            raise ResetNeeded("call reset() before the first update()")
        self._planner.update(advantages)

    @contextlib.contextmanager
    def suspend_strategies(self) -> Iterator[None]:
        """Return a context for evaluation: episodes begin with the task's reset, and strategies see no step.

        Inside it, `reset(seed=...)` does not clear the curriculum.
        """
        was_suspended, self._planner.is_suspended = self._planner.is_suspended, True
        try:
            yield
        finally:
            self._planner.is_suspended = was_suspended

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Restart every sub-environment, or those of `options["reset_mask"]`, at its assigned start.

        A full reset with a seed first clears the curriculum, so that what follows depends on that seed alone.
        """
        mask, task_options = split_reset_mask(options, self.num_envs)
        indices = mask.nonzero()[0]
        covers_all = len(indices) == self.num_envs
        if not covers_all and not self._is_started:
            raise ResetNeeded("the first reset() must cover every sub-environment, but reset_mask omits some")
        if covers_all and (task_options is options or not self._is_started):
            observations, info = self.env.reset(seed=seed, options=task_options or None)
            self._reset_info_keys.update(info)
            self._planner.handle_full_reset(seed)
            unreset_indices = _NO_INDICES
        else:
            # A sub-environment that is about to be restored needs no reset.
            has_snapshot = self._planner.assignments.has_snapshot
            unreset_indices, observations, info = indices[has_snapshot[indices]], None, {}
            if len(unreset_indices) < len(indices) or not len(indices):
                observations = self._reset_inner(mask & ~has_snapshot, info, seed, task_options)
        self._is_started = True
        self._discard_episodes(mask)
        observations = self._begin_episodes(indices, unreset_indices, observations, info, seed, task_options)
        info.update(self._reset_info, from_task_reset=self._planner.tracker.from_task_reset)
        return observations, info

    def step(self, actions: Any) -> Step:
        """Step every sub-environment. One that is done begins the next at its assigned start."""
        planner, autoreset_indices = self._planner, self._done_indices
        if not self._is_started:
            raise ResetNeeded("call reset() before the first step()")
        has_autoresets = len(autoreset_indices) > 0
        if has_autoresets and self._resets_manually:
            raise ResetNeeded(f"sub-environments {autoreset_indices[:10].tolist()} are done; reset them before step()")
        planner.prepare_step(actions)
        unreset_indices = self._skip_autoresets() if has_autoresets and planner.roles else _NO_INDICES
        result = self.env.step(actions)
        if has_autoresets and len(self._cutoff_indices):
            result = self._mask_cutoff_steps(*result)
        planner.record_step(result[1], autoreset_indices)
        tracker = planner.tracker
        # Comparing bytes takes a fifth of the time of `(terminated | truncated).any()`.
        is_none_done = result[2].tobytes() == result[3].tobytes() == self._all_false_bytes
        if is_none_done and not has_autoresets and tracker.step_count < self._next_deadline:
            result[4].update(self._step_info)
            result[4]["from_task_reset"] = tracker.from_task_reset
            return result
        return self._handle_episode_boundaries(result, autoreset_indices, unreset_indices)

    def truncate_restarts(self, mask: Mask) -> None:
        """Truncate with their next step the episodes that `mask` selects, of those whose start has `max_steps`.

        Unlike a reset, that reports their outcomes to the strategies.
        """
        self._deadlines[mask & (self._deadlines != NO_LIMIT)] = self._planner.tracker.step_count
        self._next_deadline = int(self._deadlines.min())

    def close(self, **kwargs: Any) -> None:
        """Close the environment, and warn if a strategy waited for an `update` that never came."""
        super().close(**kwargs)
        self._planner.update_monitor.warn_if_never_updated()

    def get_snapshot(self) -> dict[str, Any]:
        """Return the curriculum's state as serializable data. `save_state` calls this."""
        state = copy.deepcopy((self._done_indices, self._cutoff_indices, self._deadlines, self._next_deadline))
        return {
            "format": FORMAT,
            "roles": self.member_roles.tolist(),
            "members": state,
            "reset_info_keys": sorted(self._reset_info_keys),
            **self._planner.get_snapshot(),
        }

    def set_snapshot(self, data: dict[str, Any]) -> None:
        """Restore the state that `get_snapshot` returned. `restore_state` calls this."""
        data = migrate_snapshot(data)
        if data["roles"] != self.member_roles.tolist():
            raise ValueError(
                f"the snapshot is of a curriculum with other roles or shares: {', '.join(dict.fromkeys(data['roles']))}"
            )
        self._planner.set_snapshot(data)
        self._done_indices, self._cutoff_indices, self._deadlines, self._next_deadline = copy.deepcopy(data["members"])
        self._reset_info_keys.update(data["reset_info_keys"])
        self._is_started = True

    def members_restored(self, indices: NDArray[np.intp]) -> None:
        """Count the episodes of `indices` from their current states. `restore_state` calls this."""
        mask = self._make_mask(indices)
        self._is_started = True
        self._discard_episodes(mask)
        self._planner.begin_episodes(mask.nonzero()[0], EXTERNAL_RESTORE)

    def _handle_episode_boundaries(
        self, result: Step, autoreset_indices: NDArray[np.intp], unreset_indices: NDArray[np.intp]
    ) -> Step:
        """Complete the `result` of a step on which episodes end, or which `autoreset_indices` spent on a reset."""
        observations, rewards, terminated, truncated, info = result
        planner, done, self._cutoff_indices = self._planner, terminated | truncated, _NO_INDICES
        if planner.tracker.step_count >= self._next_deadline:
            done, truncated, info = self._truncate_at_deadlines(observations, done, truncated, info)
        self._done_indices = done_indices = done.nonzero()[0]
        if len(done_indices):
            metrics = planner.finish_episodes(done_indices, self._cutoff_indices, rewards, terminated, info)
            if self._next_deadline != NO_LIMIT:
                self._deadlines[done_indices] = NO_LIMIT
        if len(autoreset_indices):
            observations = self._begin_episodes(autoreset_indices, unreset_indices, observations, info)
        from_task_reset = planner.tracker.from_task_reset  # of the episodes to which this step belongs
        if len(done_indices):
            if self._resets_in_same_step:
                observations = self._begin_episodes(done_indices, self._cutoff_indices, observations, info)
                self._done_indices = self._cutoff_indices = _NO_INDICES
            metrics["_return"] = metrics["_length"] = metrics["_success"] = metrics["_from_task_reset"] = done
            info["resim_episode"], info["_resim_episode"] = metrics, done
        info.update(self._step_info)
        info["from_task_reset"] = from_task_reset
        if len(autoreset_indices):
            info["is_transition"] = is_transition = self._all_true.copy()
            is_transition[autoreset_indices] = False
        return observations, rewards, terminated, truncated, info

    def _make_mask(self, indices: NDArray[np.intp]) -> Mask:
        mask = np.zeros(self.num_envs, np.bool_)
        mask[indices] = True
        return mask

    def _discard_episodes(self, mask: Mask) -> None:
        """Forget the deadlines and the done flags of the sub-environments that `mask` selects."""
        if self._next_deadline != NO_LIMIT:
            self._deadlines[mask] = NO_LIMIT
        if len(self._done_indices):
            self._done_indices = self._done_indices[~mask[self._done_indices]]
        if len(self._cutoff_indices):
            self._cutoff_indices = self._cutoff_indices[~mask[self._cutoff_indices]]

    def _skip_autoresets(self) -> NDArray[np.intp]:
        """Cancel the autoresets that a restore would overwrite. Return the done sub-environments that get no reset."""
        indices = self._done_indices[self._planner.assignments.has_snapshot[self._done_indices]]
        if not len(self._cutoff_indices):
            self._access.skip_resets(indices)
            return indices
        self._access.skip_resets(np.setdiff1d(indices, self._cutoff_indices))  # these have no autoreset pending
        return np.union1d(indices, self._cutoff_indices)

    def _reset_inner(self, mask: Mask, info: Info, seed: Any, options: Info | None) -> Any:
        """Run the task's reset where `mask` is true, add its entries to `info`, and return all observations."""
        observations, reset_info = self.env.reset(seed=seed, options={**(options or {}), "reset_mask": mask})
        self._reset_info_keys.update(reset_info)
        merge_info(info, reset_info) if info else info.update(reset_info)
        return observations

    def _begin_episodes(
        self,
        indices: NDArray[np.intp],
        unreset_indices: NDArray[np.intp],
        observations: Any,
        info: Info,
        seed: Any = None,
        options: Info | None = None,
    ) -> Any:
        """Move the sub-environments `indices` to their starts, update `info`, and return all observations.

        The task's reset has run in all of them but `unreset_indices`. It runs there now if a start requires it.
        """
        planner, assignments = self._planner, self._planner.assignments
        if planner.is_suspended:
            start_ids = np.full(len(indices), TASK_RESET)
        else:
            start_ids = assignments.take_start_ids(indices, planner.rng)
        assigned_indices = indices[start_ids >= 0]
        if (assignments.uses_task_resets or planner.is_suspended) and len(unreset_indices):
            reset_mask = self._make_mask(unreset_indices)
            reset_mask[assigned_indices] &= ~assignments.has_snapshot[assigned_indices]
            if np.count_nonzero(reset_mask):
                observations = self._reset_inner(reset_mask, info, seed, options)
        if len(assigned_indices):
            if self._reset_info_keys:
                self._discard_reset_info(assigned_indices, info)
            observations = assignments.restore_starts(assigned_indices, planner.rng, info)
            if assignments.uses_max_steps:
                self._deadlines[assigned_indices] = planner.tracker.step_count + assignments.max_steps[assigned_indices]
                self._next_deadline = int(self._deadlines.min())
        planner.begin_episodes(indices, start_ids)
        return observations

    def _discard_reset_info(self, indices: NDArray[np.intp], info: Info) -> None:
        """Remove from `info` what a reset reported for the sub-environments `indices`, which are restored instead."""
        # An inner vector wrapper may add entries about the finished episode, so only keys that resets report go then.
        keys = info.keys() & self._reset_info_keys if isinstance(self.env, VectorWrapper) else info.keys() - _FINAL_KEYS
        stale_keys = [key for key in keys if f"_{key}" in info and np.count_nonzero(info[f"_{key}"][indices])]
        if stale_keys:
            entries = {name: info.pop(name) for key in sorted(stale_keys) for name in (key, f"_{key}")}
            info.update(select_info(entries, ~self._make_mask(indices)))

    def _truncate_at_deadlines(
        self, observations: Any, done: Mask, truncated: Mask, info: Info
    ) -> tuple[Mask, Mask, Info]:
        """Truncate the episodes that have reached `max_steps`, and return `done`, `truncated` and `info`."""
        is_due = self._deadlines <= self._planner.tracker.step_count
        self._deadlines[is_due] = NO_LIMIT
        self._next_deadline = int(self._deadlines.min())
        cutoff_mask = is_due & ~done
        self._cutoff_indices = cutoff_mask.nonzero()[0]
        if len(self._cutoff_indices) and self._resets_in_same_step:
            final_entries = {key: value for key, value in info.items() if key in _FINAL_KEYS}
            info = move_to_final(self.observation_space, observations, info, cutoff_mask)
            merge_info(info, final_entries)
        return done | cutoff_mask, truncated | cutoff_mask, info

    def _mask_cutoff_steps(
        self, observations: Any, rewards: Any, terminated: Mask, truncated: Mask, info: Info
    ) -> Step:
        """Present this step as an autoreset for the sub-environments that reached `max_steps` on the previous one."""
        keep_mask = ~self._make_mask(self._cutoff_indices)
        rewards, info = np.where(keep_mask, rewards, 0), select_info(info, keep_mask)
        return observations, rewards, terminated & keep_mask, truncated & keep_mask, info


def _resolve_success_criterion(criterion: SuccessCriterion | None, ends_on_success: bool) -> SuccessCriterion:
    if criterion not in (None, *get_args(SuccessCriterion)):
        raise ValueError(f"success_criterion must be one of {get_args(SuccessCriterion)}, got {criterion!r}")
    if ends_on_success and criterion not in (None, "terminated"):
        raise ValueError(f"ends_on_success=True contradicts success_criterion={criterion!r}; pass only one of them")
    return criterion or ("terminated" if ends_on_success else "info")


def find_curriculum(envs: Any) -> ResimulationVectorEnv:
    """Return the `ResimulationVectorEnv` in a stack of vector wrappers. Raises `TypeError` if there is none."""
    layer = envs
    while not isinstance(layer, ResimulationVectorEnv):
        if not isinstance(layer, VectorWrapper):
            raise TypeError(f"expected a ResimulationVectorEnv, got a {type(envs).__name__}; wrap it in one")
        layer = layer.env
    return layer
