"""The named curricula, and the conversion of an agent's flags to strategies."""

from __future__ import annotations

import inspect
import json
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from resim_envs.curriculum.strategies.achieved_goals import AchievedGoals
from resim_envs.curriculum.strategies.rare_goals import RareGoalRestarts
from resim_envs.curriculum.strategies.swing_events import SwingEvents
from resim_envs.curriculum.strategies.time_cut import TimeCut
from resim_envs.curriculum.strategies.uniform_states import UniformStates
from resim_envs.curriculum.strategy import Strategy
from resim_envs.tasks.importing import import_object

AlgoItem = str | Strategy | type[Strategy]
Algo = AlgoItem | Sequence[AlgoItem] | Mapping[Any, float]

DEFAULT_SHARE = 2 / 3

ALGOS: dict[str, dict[str, float]] = {
    "none": {},
    "g": {"g": 1},
    "s+": {"s+": 1},
    "s-": {"s-": 1},
    "s": {"s+": 1 / 2, "s-": 1 / 2},
    "sg+": {"g": 1 / 2, "s+": 1 / 2},
    "sg-": {"g": 1 / 2, "s-": 1 / 2},
    "sg": {"g": 1 / 2, "s+": 1 / 4, "s-": 1 / 4},
    "uniform": {"g": 1 / 2, "uniform": 1 / 2},
}
"""How each algo divides the resimulating sub-environments among roles."""


def make_algo(
    name: Algo,
    *,
    share: float | None = None,
    swing_length: bool = False,
    time_cut: float = 0.0,
    strategy_kwargs: Mapping[str, Any] | str | None = None,
    has_goals: bool = True,
    aliases: Mapping[str, AlgoItem] | None = None,
) -> dict[Strategy, float]:
    """Return the strategies that the algo `name` specifies, with their shares of all sub-environments.

    Args:
        name: An item is one of `ALGOS`, `module:Class`, a `Strategy` or its class. Give one item, several in a sequence
            or separated by commas, which divide `share` equally, or a mapping from items to their shares.
        share: The share of the sub-environments that resimulate, 2/3 by default.
        swing_length: Whether S truncates an episode after the length of its swing event.
        time_cut: The share of the resimulating sub-environments that go to `TimeCut`.
        strategy_kwargs: Keyword arguments, or their JSON, for the classes in `name`. Each goes to all that accept it.
        has_goals: Whether the task has goals. If not, `uniform` omits G.
        aliases: Further names that an agent offers, each with the item that it stands for.

    Raises `ValueError` for an argument that differs from its default and would have no effect.
    """
    if not isinstance(time_cut, Real) or not 0 <= time_cut <= 1:
        raise ValueError(f"time_cut must be in [0, 1], got {time_cut!r}")
    share = DEFAULT_SHARE if share is None else _validate_share("the resimulation share", share)
    items, aliases = list_algo_items(name, share), aliases or {}
    algo = f"the algo {','.join(_get_item_name(item) for item, _ in items) or 'none'!r}"
    if share != DEFAULT_SHARE and isinstance(name, Mapping):
        raise ValueError(f"share={share} has no effect, because the algo is a mapping that gives the shares")
    sources: dict[AlgoItem, float] = {}  # the name of a built-in role, a strategy or a class
    for item, item_share in items:
        fractions = _expand_item(item, has_goals, aliases)
        if len(items) > 1 and not fractions:
            raise ValueError(f"{item!r} cannot be combined with other strategies; remove it from {algo}")
        for source, fraction in fractions.items():
            sources[source] = sources.get(source, 0) + item_share * fraction * (1 - time_cut)
    if time_cut == 1 and (swing_length or not all(isinstance(source, str) for source in sources)):
        raise ValueError(f"time_cut=1 leaves no sub-environment for {algo}; use a smaller time_cut")
    if time_cut:
        sources[TimeCut.name] = time_cut * (sum(name.values()) if isinstance(name, Mapping) else share)
    if share != DEFAULT_SHARE and not sources:
        raise ValueError(f"a resimulation share of {share:g} has no effect, because {algo} has no strategy")
    if swing_length and not {"s+", "s-"} & sources.keys():
        raise ValueError(f"swing_length has no effect with {algo}; it needs one of s, s+, s-, sg, sg+ and sg-")
    built_in = (
        AchievedGoals(),
        SwingEvents(1, swing_length),
        SwingEvents(-1, swing_length),
        UniformStates(),
        TimeCut(),
    )
    strategies: dict[Any, Strategy] = {strategy.name: strategy for strategy in built_in}
    strategies |= _construct_strategies([source for source in sources if isinstance(source, type)], strategy_kwargs)
    return {strategies.get(source, source): fraction for source, fraction in sources.items() if fraction}


def _validate_share(name: str, share: Any) -> float:
    if not isinstance(share, Real) or not 0 < float(share) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, exclusive, got {share!r}")
    return float(share)


def list_algo_items(algo: Any, share: float) -> list[tuple[Any, float]]:
    """Return the items of `algo`, each with its share of all sub-environments."""
    if isinstance(algo, Mapping):
        return [
            pair
            for item, item_share in algo.items()
            for pair in list_algo_items(item, _validate_share(f"the share of {_get_item_name(item)!r}", item_share))
        ]
    items = [name.strip() for name in algo.split(",")] if isinstance(algo, str) else algo
    items = items if isinstance(items, Sequence) else [items]
    return [(item, share / len(items)) for item in items]


def _get_item_name(item: Any) -> str:
    return str(getattr(item, "name", item))


def _expand_item(item: Any, has_goals: bool, aliases: Mapping[str, AlgoItem]) -> Mapping[Any, float]:
    """Return the built-in roles, the strategy or the class that `item` stands for, with their fractions of it."""
    if isinstance(item, str) and item in aliases:
        return _expand_item(aliases[item], has_goals, {})
    if item == "uniform" and not has_goals:
        return {"uniform": 1}
    if isinstance(item, str) and item in ALGOS:
        return ALGOS[item]
    if item == RareGoalRestarts.name:
        return {RareGoalRestarts: 1}
    if isinstance(item, str) and ":" not in item:
        names = ", ".join([*ALGOS, RareGoalRestarts.name, *aliases])
        raise ValueError(f"unknown algo {item!r}; choose one of {names}, or module:Class for a strategy")
    source = import_object(item) if isinstance(item, str) else item
    if isinstance(source, type) and issubclass(source, Strategy):
        return {source: 1}
    if isinstance(item, str):
        raise ValueError(f"the algo {item!r} is no subclass of resim_envs.curriculum.Strategy")
    if not isinstance(item, Strategy):
        raise TypeError(f"an algo must consist of names and Strategy objects, got {item!r:.80}")
    return {item: 1}


def _construct_strategies(classes: list[type[Strategy]], strategy_kwargs: Any) -> dict[type[Strategy], Strategy]:
    """Construct each class with those of `strategy_kwargs` that its signature accepts."""
    kwargs = _parse_kwargs(strategy_kwargs)
    strategies, unused_names = {}, set(kwargs)
    for cls in classes:
        signature = inspect.signature(cls)
        accepts_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        arguments = {name: value for name, value in kwargs.items() if accepts_all or name in signature.parameters}
        if inspect.isabstract(cls):
            raise ValueError(f"the strategy {cls.__name__} must define choose(history, count, rng)")
        try:
            signature.bind(**arguments)
        except TypeError as error:
            raise ValueError(f"strategy_kwargs {kwargs} do not match {_describe_class(cls)}: {error}") from None
        strategies[cls] = cls(**arguments)
        unused_names -= arguments.keys()
    if unused_names:
        cause = f"are no parameters of {' or '.join(map(_describe_class, classes))}"
        cause = cause if classes else "have no effect, because the algo has no strategy with parameters"
        raise ValueError(f"strategy_kwargs {sorted(unused_names)} {cause}")
    return strategies


def _describe_class(cls: type) -> str:
    return f"{cls.__name__}({', '.join(inspect.signature(cls).parameters)})"


def _parse_kwargs(strategy_kwargs: Any) -> dict[str, Any]:
    kwargs = strategy_kwargs or {}
    if isinstance(kwargs, str):
        try:
            kwargs = json.loads(kwargs)
        except json.JSONDecodeError as error:
            raise ValueError(f"strategy_kwargs is not valid JSON ({error}), got {strategy_kwargs}") from None
    if not isinstance(kwargs, Mapping):
        raise ValueError(f"""strategy_kwargs must be an object such as '{{"window": 10}}', got {strategy_kwargs!r}""")
    return dict(kwargs)
