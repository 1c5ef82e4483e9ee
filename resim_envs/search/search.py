"""The search loop: restore a state, act for a while, and store what is new."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from resim_envs.search.actions import ActionSampler
from resim_envs.search.cell_archive import CellArchive
from resim_envs.search.cells import CellFunction, Quantizer
from resim_envs.search.coverage import Coverage, StepSample, rank_features
from resim_envs.search.explorers import ExplorerFactory
from resim_envs.search.features import FeatureExtractor
from resim_envs.search.layout import Finding, Layout
from resim_envs.search.probe import TaskProfile, measure_profile
from resim_envs.search.rollout import MAX_UNAIDED_STEPS, Rollout
from resim_envs.search.schedule import MAX_FINDINGS, Job, Schedule
from resim_envs.search.serialization import pack_objects, unpack_objects
from resim_envs.search.shortening import GraphShortener, Shortener, TrackingShortener
from resim_envs.search.stepping import Simulator, StepResult, stack_records
from resim_envs.search.symbol_archive import EffectModel, SymbolArchive, Vertex
from resim_envs.search.tree import Node, StepCodec
from resim_envs.search.view_archive import ViewArchive
from resim_envs.state.trajectory import Trajectory
from resim_envs.state.tree_nodes import estimate_bytes
from resim_envs.tasks import SuccessCriterion, read_lives

Guide = Callable[[Any], Any]

FORMAT = 1
DEFAULT_MAX_BYTES = 2 * 2**30
NODE_OVERHEAD_BYTES = 1000  # the node itself, and its entries in an archive
MIN_LAYOUT_SPREAD = 0.5
MIN_SHORTENING_GAIN = 0.15
LONG_FRACTION = 0.9  # of the time limit
FULL_EPISODE_FRACTION = 0.1


class SearchResult(NamedTuple):
    """A trajectory that `Search.run` completed."""

    trajectory: Trajectory
    is_unaided: bool
    """Whether the guide alone, from the same reset and within the time limit, reached a success or a reward."""


@dataclass(eq=False)
class _State:
    """All that a checkpoint contains, but for the sub-environments' states."""

    rng: np.random.Generator
    factory: ExplorerFactory
    schedule: Schedule
    sample: StepSample
    time_limit: int | None
    truncation_depth: int = 0
    state_count: int = 0
    first_finding_step: int | None = None
    record_bytes: float = 0.0
    estimated_bytes: float = 0.0


_STORED_CLASSES = (
    *(_State, Schedule, Job, Layout, Finding, Rollout, StepSample),
    *(ExplorerFactory, TaskProfile, Quantizer, ActionSampler, EffectModel),
    *(Vertex, ViewArchive, CellArchive, SymbolArchive, GraphShortener, TrackingShortener),
)


class Search:
    """An incremental search over snapshots of `envs`, which nothing else may step while it is in use.

    It seeks success where `success_criterion` reports one, and else the highest return. Construction takes a few
    hundred counted steps, to see what type of task it is. `cell_fn` maps one observation to a cell: a number, a string,
    an array or a tuple of them. `max_episode_steps` is the time limit in calls of `step`; by default it is learned from
    truncations. Each call of `step` counts as `action_repeat` steps. The stored states take about `max_bytes` at most.
    With `improves_returns`, it seeks a higher return for a while before it reports a reward that ends no episode.
    """

    def __init__(
        self,
        envs: VectorEnv,
        *,
        seed: int = 0,
        success_criterion: SuccessCriterion = "info",
        cell_fn: CellFunction | None = None,
        max_episode_steps: int | None = None,
        action_repeat: int = 1,
        max_bytes: int = DEFAULT_MAX_BYTES,
        improves_returns: bool = True,
    ) -> None:
        for name, value in ("action_repeat", action_repeat), ("max_bytes", max_bytes):
            if value < 1:
                raise ValueError(f"{name} must be at least 1, got {value}")
        self._simulator = simulator = Simulator(envs, success_criterion, action_repeat)
        self._cell_fn, self._max_bytes, self._improves_returns = cell_fn, max_bytes, improves_returns
        rng, sampler = np.random.default_rng(seed), ActionSampler(envs.single_action_space)
        profile = measure_profile(simulator, sampler, rng)
        self._extractor = FeatureExtractor(envs.single_observation_space, profile.stack_axes)
        self._codec = StepCodec((simulator.observations, simulator.actions, np.zeros(envs.num_envs)))
        factory = ExplorerFactory(profile, self._extractor, cell_fn is not None, sampler, rng, action_repeat)
        first_row = self._codec.encode_rows((simulator.observations, simulator.actions, np.zeros(envs.num_envs)))[0]
        features = self._extractor.extract(simulator.observations)
        factory.compute_cells(simulator.observations, features, envs, cell_fn)  # a bad `cell_fn` raises here
        sample = StepSample(first_row, features, rng)
        self._state = _State(rng, factory, Schedule(rng, factory, [None] * envs.num_envs), sample, max_episode_steps)

    @property
    def step_count(self) -> int:
        """The simulator steps so far, with those of the probe, of shortening and of action replay."""
        return self._simulator.step_count

    @property
    def replayed_steps(self) -> int:
        """The part of `step_count` that restores by action replay took."""
        return self._simulator.replayed_steps

    @property
    def state_count(self) -> int:
        """The states that were saved so far."""
        return self._state.state_count

    @property
    def layout_count(self) -> int:
        """The resets from which the search has started."""
        return self._state.schedule.layout_count

    @property
    def exhausted_count(self) -> int:
        """Those of them from which it ran out of new cells."""
        return self._state.schedule.exhausted_count

    @property
    def goal_count(self) -> int:
        """The stored trajectories, at most 20, that end in a success or terminate with an unusual reward."""
        return sum(finding.is_goal for finding in self._state.schedule.findings)

    @property
    def first_finding_step(self) -> int | None:
        """The `step_count` at the first success or reward; None until then."""
        return self._state.first_finding_step

    @property
    def best_return(self) -> float | None:
        """The return of the best trajectory; None if there is none."""
        return next((finding.node.total_reward for finding in self._state.schedule.list_findings()), None)

    @property
    def cell_type(self) -> str:
        """How observations become cells: "views", "symbols", "pixels" or "custom"."""
        return self._state.factory.cell_type

    @property
    def seeks_success(self) -> bool:
        """Whether the task has reported success or failure. Otherwise the search maximizes the return."""
        return self._state.factory.profile.has_success

    @property
    def layouts_vary(self) -> bool:
        """Whether resets differ: in any symbol, or else by at least half as much as the states seen so far."""
        factory = self._state.factory
        reset_spreads = factory.profile.reset_spreads[factory.is_relevant]
        if factory.profile.is_symbolic or not reset_spreads.any():
            return bool(reset_spreads.any())
        seen = np.concatenate([factory.profile.features, self._extractor.extract(self.get_observation_sample())])
        spreads = seen.std(axis=0)[factory.is_relevant]
        return bool(np.linalg.norm(reset_spreads) > MIN_LAYOUT_SPREAD * np.linalg.norm(spreads))

    def get_observation_sample(self) -> Any:
        """Return a uniform sample of the observations seen so far, as one batch of at most 2,048."""
        return self._codec.decode_rows(b"".join(self._state.sample.rows))[0]

    def get_coverage(self) -> Coverage:
        """Return that sample with its features, their ranges, and the features of the best trajectory."""
        factory, sample, observations = self._state.factory, self._state.sample, self.get_observation_sample()
        features = self._extractor.extract(observations)
        columns = rank_features(features, factory.profile.step_sizes)
        columns = columns[factory.is_relevant[columns]] if factory.is_relevant.any() else columns
        best_findings = self._state.schedule.list_findings()[:1]
        paths = [self._extractor.extract(self._decode_path(finding.node)[0]) for finding in best_findings]
        return Coverage(
            observations=observations,
            steps=np.array(sample.steps),
            names=[self._extractor.names[column] for column in columns],
            features=features[:, columns],
            lows=sample.lows.min(axis=0)[columns],
            highs=sample.highs.max(axis=0)[columns],
            trajectory_features=np.concatenate([features[:0], *paths])[:, columns],
        )

    def get_best_trajectories(self, count: int = MAX_FINDINGS) -> list[Trajectory]:
        """Return up to `count` trajectories, one for each reset: successes first, then by return, then by length."""
        return [self._make_trajectory(finding) for finding in self._state.schedule.list_findings()[:count]]

    def run(self, max_steps: int, guide: Guide | None = None) -> list[SearchResult]:
        """Search on until trajectories are complete and shortened, and return them; or return [] after `max_steps`.

        It steps `envs` at least once, and else exceeds `max_steps` only by action replay. `guide` is a policy that
        takes a batch of observations: it returns action probabilities if actions are `Discrete`, and else actions.
        """
        simulator, state = self._simulator, self._state
        last_start = simulator.step_count + max_steps - simulator.envs.num_envs * simulator.action_repeat
        while True:
            if None in state.schedule.jobs:
                self._start_jobs(guide is not None)
            self._choose_actions(guide)
            self._process_step(simulator.step())
            results = [
                SearchResult(self._make_trajectory(finding), is_unaided)
                for finding, is_unaided in state.schedule.review_layouts()
            ]
            if state.estimated_bytes > self._max_bytes:
                state.estimated_bytes = state.schedule.evict_nodes(self._max_bytes, self._node_bytes)
            if results or simulator.step_count > last_start:
                return results

    def state_dict(self) -> dict[str, Any]:
        """Return the search's state, as a tree that a checkpoint can contain."""
        simulator = self._simulator
        busy_indices = [index for index, job in enumerate(self._state.schedule.jobs) if job]
        current_nodes = [Node(None, b"", record) for record in simulator.save(busy_indices)] if busy_indices else []
        return {
            "format": FORMAT,
            "settings": self._describe_settings(),
            "step_counts": (simulator.step_count, simulator.replayed_steps),
            "objects": pack_objects((self._state, busy_indices, current_nodes), _STORED_CLASSES, simulator.sub_envs),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state_dict`'s result: the same calls of `run` then give the same results."""
        simulator = self._simulator
        if state["format"] != FORMAT:
            raise ValueError(f"the search state has format {state['format']!r:.20}, but this version reads {FORMAT}")
        for name, value in self._describe_settings().items():
            if state["settings"][name] != value:
                raise ValueError(f"the saved search has {name}={state['settings'][name]}, but this one has {value}")
        self._state, busy_indices, current_nodes = unpack_objects(state["objects"], _STORED_CLASSES, simulator.sub_envs)
        self._extractor = FeatureExtractor(
            simulator.envs.single_observation_space, self._state.factory.profile.stack_axes
        )
        if busy_indices:
            simulator.restore(busy_indices, [node.record for node in current_nodes])
        simulator.step_count, simulator.replayed_steps = state["step_counts"]

    @property
    def _node_bytes(self) -> float:
        """The memory of a node without its steps. An archive may store its features, in an array up to half empty."""
        return self._state.record_bytes + NODE_OVERHEAD_BYTES + 8 * len(self._extractor.names)

    def _describe_settings(self) -> dict[str, Any]:
        return {
            "num_envs": self._simulator.envs.num_envs,
            "action_repeat": self._simulator.action_repeat,
            "success_criterion": self._simulator.success_criterion,
            "cell_fn": self._cell_fn is not None,
        }

    def _start_jobs(self, has_guide: bool) -> None:
        """Give every idle sub-environment a rollout."""
        jobs, indices, records = self._state.schedule.jobs, [], []
        for index in [index for index, job in enumerate(jobs) if job is None]:
            if layout := self._state.schedule.choose_layout(has_guide):
                explorer = layout.shortener or layout.archive
                jobs[index] = job = Job(layout, explorer, explorer.start_rollout(has_guide))
                if explorer is layout.archive:
                    job.rollout.remaining_steps = max(job.rollout.remaining_steps, self._choose_min_length(job.rollout))
                indices.append(index)
                records.append(job.rollout.node.record)
            else:
                jobs[index] = self._open_layout(index, has_guide)
        if indices:
            self._simulator.restore(indices, records)

    def _choose_min_length(self, rollout: Rollout) -> int:
        profile = self._state.factory.profile
        if profile.has_dense_reward and not profile.has_success and self._state.rng.random() < FULL_EPISODE_FRACTION:
            return self._state.time_limit or MAX_UNAIDED_STEPS  # only a complete episode has a return of dense costs
        # Action replay takes `depth` steps. A rollout of that length keeps them to half of all steps.
        return rollout.depth if self._simulator.uses_action_replay else 0

    def _open_layout(self, index: int, has_guide: bool) -> Job:
        state, simulator = self._state, self._simulator
        info = simulator.reset([index], state.rng)
        row = self._codec.encode_rows((simulator.observations, np.zeros_like(simulator.actions), np.zeros(1)))[index]
        lives = read_lives(info, simulator.envs.num_envs)[index]
        root = Node(None, self._codec.join_rows([row]), simulator.save([index])[0], lives=lives)
        features = self._extractor.extract(simulator.observations)
        cell = state.factory.compute_cells(simulator.observations, features, simulator.envs, self._cell_fn)[index]
        layouts_vary = self.layouts_vary
        is_persistent = not (self.seeks_success or has_guide or layouts_vary)
        return state.schedule.open_layout(root, features[index], cell, has_guide, layouts_vary, is_persistent)

    def _choose_actions(self, guide: Guide | None) -> None:
        simulator, outputs = self._simulator, None
        actions = []
        for index, job in enumerate(self._state.schedule.jobs):
            assert job is not None
            rollout, output = job.rollout, None
            rollout.random_steps -= 1
            if rollout.random_steps < 0 and guide is not None:
                outputs = self._call_guide(guide) if outputs is None else outputs
                output = outputs[index]
            rollout.action = job.explorer.choose_action(rollout, output)
            actions.append(rollout.action)
        simulator.actions[:] = actions

    def _call_guide(self, guide: Guide) -> Any:
        simulator = self._simulator
        outputs = np.array(guide(simulator.observations))
        space = simulator.envs.single_action_space
        action_count = int(space.n) if isinstance(space, spaces.Discrete) else 0
        shape = (len(simulator.actions), action_count) if action_count else simulator.actions.shape
        if outputs.size != math.prod(shape):
            expected = "action probabilities" if action_count else "actions"
            raise ValueError(f"guide must return {expected} of shape {shape}, got {outputs.shape}")
        return outputs.reshape(shape)

    def _process_step(self, result: StepResult) -> None:
        """Extend every rollout by one step, save the states that explorers ask for, and end the finished rollouts."""
        state, simulator = self._state, self._simulator
        rows = self._codec.encode_rows((result.observations, simulator.actions, result.rewards))
        features = self._extractor.extract(result.observations)
        cells = state.factory.compute_cells(result.observations, features, simulator.envs, self._cell_fn)
        state.sample.add_batch(rows, features, simulator.step_count)
        state.schedule.unrewarded_steps += len(rows)
        profile = state.factory.profile
        baseline = 0.0 if profile.has_dense_reward else profile.usual_reward
        to_save: list[tuple[int, Job, Any]] = []
        to_extend = []
        columns = [each.tolist() for each in (result.rewards, result.terminated, result.truncated, result.successes)]
        steps = zip(state.schedule.jobs, rows, read_lives(result.info, len(rows)), *columns, strict=True)
        for index, (job, row, lives, reward, terminated, truncated, success) in enumerate(steps):
            assert job is not None
            rollout, explorer = job.rollout, job.explorer
            rollout.rows.append(row)
            rollout.depth += 1
            rollout.remaining_steps -= 1
            rollout.total_reward += reward
            job.layout.step_count += 1
            if explorer is job.layout.shortener:
                explorer.remaining_steps -= 1
            is_over = terminated or truncated
            if is_over or success == 1 or (reward != baseline and not profile.has_success):
                is_over = self._score_step(job, reward, baseline, terminated, truncated, success)
            if is_over or (lives < rollout.lives and not rollout.is_unaided):
                rollout.remaining_steps = 0
                continue
            rollout.lives = lives
            cell = features[index] if explorer.reads_features else cells[index]
            is_stored = explorer.visit(rollout, cell)
            if state.time_limit and rollout.depth % max(1, state.time_limit - 1) == 0 and self._may_extend(rollout):
                to_extend.append(index)
            if is_stored or index in to_extend:
                to_save.append((index, job, (cell,) if is_stored else ()))
        if to_extend:
            simulator.reset_elapsed_steps(to_extend)
        if to_save:
            self._save_states(to_save)
        state.schedule.end_jobs(lambda job: job.rollout.remaining_steps <= 0)

    def _score_step(
        self, job: Job, reward: float, baseline: float, terminated: bool, truncated: bool, success: float
    ) -> bool:
        """Update the score and the layout's best finding for an unusual step. Return whether the rollout is over."""
        state, rollout, layout = self._state, job.rollout, job.layout
        profile = state.factory.profile
        if truncated and not terminated and not state.time_limit:
            state.time_limit = rollout.depth if rollout.depth == state.truncation_depth else None
            state.truncation_depth = rollout.depth
        is_goal = is_rewarded = success == 1
        profile.has_success |= is_goal
        is_over = is_goal or terminated or truncated
        if not profile.has_success:
            # Under a constant cost per step, as in MountainCar, termination is the reward.
            ends_cost = terminated and reward >= baseline < 0
            gain = (0.0 if baseline <= reward <= 0 else reward - baseline) - baseline * ends_cost
            rollout.score += gain
            is_rewarded = gain > 0
            is_goal = ends_cost or (terminated and reward > max(profile.usual_reward, 0))
            is_over |= rollout.score > 0 and rollout.depth >= (state.time_limit or math.inf)
        if not (is_rewarded or (is_over and profile.has_dense_reward and not profile.has_success)):
            return is_over
        layout.is_solved_unaided |= is_rewarded and rollout.is_unaided
        success = float(success == 1) if profile.has_success else math.nan
        finding = Finding(rollout.make_node(b"", None), success, terminated, is_goal, is_rewarded)
        if layout.best is None or finding.rank > layout.best.rank:
            finding.node.data = self._codec.join_rows(rollout.rows)
            self._accept_finding(job, finding)
        return is_over

    def _may_extend(self, rollout: Rollout) -> bool:
        """Return whether a rollout may pass the time limit. A return counts only within it."""
        profile = self._state.factory.profile
        has_return = not profile.has_success and (rollout.score > 0 or profile.has_dense_reward)
        return not (rollout.is_unaided or has_return)

    def _accept_finding(self, job: Job, finding: Finding) -> None:
        """Make `finding` its layout's best, and begin to shorten it if that is likely to pay."""
        state, layout = self._state, job.layout
        previous, is_shortened = layout.best, isinstance(job.explorer, Shortener)
        if state.first_finding_step is None and finding.is_rewarded:
            state.first_finding_step = self.step_count
        layout.set_best(finding, self._improves_returns)
        state.schedule.unrewarded_steps = 0
        if is_shortened and job.explorer is not layout.shortener:
            return  # another sub-environment completed this pass in the same step
        layout.shortener = None
        if not finding.is_goal or layout.is_solved_unaided:
            return
        if isinstance(layout.archive, SymbolArchive):
            needs_shortening = not is_shortened
        elif self._simulator.uses_action_replay:
            needs_shortening = False  # its many short rollouts would each replay the episode so far
        elif is_shortened and previous:
            is_long = finding.node.depth > LONG_FRACTION * (state.time_limit or math.inf)
            min_gain = MIN_SHORTENING_GAIN / 4 if is_long else MIN_SHORTENING_GAIN
            needs_shortening = finding.node.depth < (1 - min_gain) * previous.node.depth
        else:
            lengths = [other.node.depth for other in state.schedule.findings] if layout.is_guided else []
            needs_shortening = not lengths or (1 - MIN_SHORTENING_GAIN) * finding.node.depth > float(np.median(lengths))
        if needs_shortening:
            observations, actions, _ = self._decode_path(finding.node)
            features = self._extractor.extract(observations)
            layout.shortener = state.factory.make_shortener(layout.archive, layout.root, features, actions)

    def _save_states(self, entries: list[tuple[int, Job, Any]]) -> None:
        state = self._state
        records = self._simulator.save([index for index, _, _ in entries])
        for record, (_, job, cells) in zip(records, entries, strict=True):
            rollout = job.rollout
            if state.state_count < 8 or state.state_count % 256 == 0:
                counted_ids: set[int] = set()
                estimate_bytes([rollout.node.record], counted_ids)
                record_bytes = estimate_bytes([record], counted_ids)
                state.record_bytes += (record_bytes - state.record_bytes) / min(state.state_count + 1, 8)
            rollout.node, rollout.rows = rollout.make_node(self._codec.join_rows(rollout.rows), record), []
            state.state_count += 1
            state.estimated_bytes += len(rollout.node.data) + self._node_bytes
            for cell in cells:
                job.explorer.insert(rollout, cell)

    def _decode_path(self, node: Node) -> tuple[Any, Any, Any]:
        """Return the observations from the root to `node`, and the actions and rewards between them."""
        observations, actions, rewards = self._codec.decode(each.data for each in node.list_path())
        return observations, actions[1:], rewards[1:]

    def _make_trajectory(self, finding: Finding) -> Trajectory:
        path = finding.node.list_path()
        observations, actions, rewards = self._decode_path(finding.node)
        return Trajectory(
            observations=observations,
            actions=actions,
            rewards=rewards,
            snapshots=self._simulator.sub_envs.to_snapshot(stack_records([node.record for node in path[:-1]])),
            snapshot_steps=np.array([node.depth for node in path[:-1]]),
            success=finding.success,
            terminated=finding.terminated,
            action_repeat=self._simulator.action_repeat,
        )


def run_search(envs: VectorEnv, total_timesteps: int, *, max_trajectories: int | None = None, **options: Any) -> Search:
    """Run a `Search(envs, **options)` for `total_timesteps`, or until it has completed `max_trajectories`."""
    search, result_count = Search(envs, **options), 0
    step_size = envs.num_envs * options.get("action_repeat", 1)
    while search.step_count + step_size <= total_timesteps and result_count < (max_trajectories or math.inf):
        result_count += len(search.run(total_timesteps - search.step_count))
    return search
