"""Ways in which an environment can store state. Each creates its attributes on `owner`, and returns its update.

An update takes the owner, an action and whether a rare event occurs. It returns a number that shows its state.
"""

import array
import collections
import dataclasses
import datetime
import enum
import fractions
import functools
import heapq
import itertools
import pathlib
import queue
import random
import threading
import types
import weakref

import gymnasium as gym
import numpy as np

STATE_TYPES = {}
Point = collections.namedtuple("Point", "x y")


class Phase(enum.Enum):
    OUT, BACK = 1, 2


class Body:
    def __init__(self, position=0):
        self.position, self.neighbor = position, self

    def move(self, distance):
        self.position += distance
        return self.position


class SlotBody:
    __slots__ = ("__secret", "position")

    def __init__(self):
        self.position = self.__secret = 0

    def move(self, distance):
        self.position, self.__secret = self.position + distance, self.position
        return self.__secret


@dataclasses.dataclass(frozen=True)
class Key:
    code: int


class Inventory(dict):
    weight = 0


class AttributeDict(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


class TaggedArray(np.ndarray):
    tag = 0


WALL, FLOOR = Body(-1), Body(-2)
UP, DOWN = np.array([0, 1]), np.array([0, -1])
LEVELS = [{"size": 1}, {"size": 2}, [3]]


def register(create):
    def decorate(update):
        STATE_TYPES[update.__name__] = create, update
        return update

    return decorate


def register_lazy(create):
    """Register an update whose attributes the first step and the rare event create, so that a restore builds them."""

    def decorate(update):
        def create_and_update(owner, action, is_rare):
            if is_rare or not vars(owner):
                vars(owner).update(create())
            return update(owner, action)

        STATE_TYPES[update.__name__] = dict, create_and_update
        return update

    return decorate


def make_counter():
    total = 0

    def add(amount):
        nonlocal total
        total += amount
        return total

    return add


def create_view():
    grid = np.zeros((3, 4), order="F")
    return {"grid": grid, "row": grid[1], "reversed": grid[::-1, 2]}


def create_bound_method():
    log = []
    return {"log": log, "append": log.append, "move": Body().move}


def create_cycle():
    first, second = Body(), Body(5)
    first.neighbor, second.neighbor = second, first
    return {"current": first, "first": first, "weak": weakref.ref(second)}


def create_inner_env():
    env = gym.make("MountainCar-v0", max_episode_steps=10**6)
    env.reset(seed=0)
    return {"env": env}


@register(create_view)
def update_views(owner, action, is_rare):
    owner.row += action
    return owner.grid.sum() + owner.reversed[1]


@register(create_bound_method)
def update_bound_methods(owner, action, is_rare):
    owner.append(action)
    return len(owner.log) + owner.move(action)


@register(create_cycle)
def update_cycles(owner, action, is_rare):
    owner.current = owner.current.neighbor
    return owner.current.move(action) + (owner.current is owner.first) + owner.weak().position


@register(lambda: {"add": make_counter()})
def update_closures(owner, action, is_rare):
    if is_rare:
        owner.add = make_counter()
    return owner.add(action)


@register(lambda: {"body": SlotBody()})
def update_slots(owner, action, is_rare):
    return owner.body.move(action)


@register(lambda: {"ids": itertools.count(), "turns": itertools.cycle([3, 1, 4]), "rest": iter(range(10**6))})
def update_iterators(owner, action, is_rare):
    return next(owner.ids) + next(owner.turns) * next(owner.rest)


@register(lambda: {"free": {(x, y) for x in range(9) for y in range(9)}})
def update_set_order(owner, action, is_rare):
    cell = list(owner.free)[action]
    owner.free.remove(cell)
    owner.free.add((cell[1] + 9, cell[0]))
    return cell[0]


@register(lambda: {"rngs": [np.random.RandomState(0), random.Random(0), np.random.Generator(np.random.Philox(0))]})
def update_rngs(owner, action, is_rare):
    return owner.rngs[0].normal() + owner.rngs[1].gauss() + owner.rngs[2].random()


@register(lambda: {"goals": gym.spaces.Dict(a=gym.spaces.Box(0, 1, (1,)), b=gym.spaces.Discrete(9), seed=0)})
def update_spaces(owner, action, is_rare):
    goal = owner.goals.sample()
    return goal["a"][0] + goal["b"]


@register(lambda: {"counts": collections.defaultdict(lambda: [0]), "recent": collections.deque(maxlen=3)})
def update_collection_types(owner, action, is_rare):
    owner.counts[action][0] += 1
    owner.recent.append(Point(action, owner.counts[action][0]))
    return owner.recent[0].y + next(iter(owner.counts))


@register(lambda: {"cache": collections.OrderedDict.fromkeys(range(3)), "heap": [], "items": Inventory()})
def update_orders(owner, action, is_rare):
    owner.cache.move_to_end(action)
    heapq.heappush(owner.heap, (action, len(owner.heap)))
    owner.items[Key(action)] = owner.items.weight = owner.items.weight + 1
    return next(iter(owner.cache)) + owner.heap[-1][1] + owner.items.get(Key(0), 0)


@register(lambda: {"tiles": np.array([WALL, FLOOR, FLOOR]), "phase": Phase.OUT})
def update_module_constants(owner, action, is_rare):
    owner.tiles[action] = FLOOR if owner.tiles[action] is WALL else WALL
    owner.phase = Phase(3 - owner.phase.value)
    return sum(tile is WALL for tile in owner.tiles) + (owner.phase is Phase.OUT)


@register(lambda: {"memory": bytearray(3), "levels": array.array("d", [0, 0, 0]), "table": np.zeros(3, "i4,f8")})
def update_buffers(owner, action, is_rare):
    owner.memory[action] ^= 1
    owner.levels[action] += 0.5
    owner.table["f0"][action] += 1
    return owner.memory[0] + owner.levels[1] + owner.table[2][0]


@register(lambda: {"date": datetime.date(2000, 1, 1), "ratio": fractions.Fraction(1, 3), "path": pathlib.Path("a")})
def update_standard_values(owner, action, is_rare):
    owner.date += datetime.timedelta(action)
    owner.ratio += action
    owner.path = owner.path.with_suffix(f".{action}")
    return owner.date.day + float(owner.ratio) + len(owner.path.name)


@register(lambda: {"lock": threading.Lock(), "options": types.SimpleNamespace(total=0)})
def update_resources(owner, action, is_rare):
    with owner.lock:
        owner.options.total += action
    return owner.options.total


def create_spawners():
    scores = {0: 0}
    return {"rng": np.random.default_rng(0), "bits": np.random.PCG64(1), "scores": scores, "values": scores.values()}


@register(create_spawners)
def update_spawned_rngs_and_dict_views(owner, action, is_rare):
    owner.scores[action] = owner.rng.spawn(1)[0].random() + owner.bits.random_raw() % 7
    return sum(owner.values)


@register(lambda: {"day": np.datetime64("2000-01-01")})
def update_numpy_dates(owner, action, is_rare):
    owner.day += np.timedelta64(action, "D")
    return owner.day.astype(int)


@register(create_inner_env)
def update_inner_env(owner, action, is_rare):
    return owner.env.step(action)[0][0]


@register(dict)
def update_rare_attribute(owner, action, is_rare):
    if is_rare:
        owner.key = getattr(owner, "key", 0) + 1
    return getattr(owner, "key", 0)


@register(lambda: {"map": np.zeros((60, 60))})
def update_rare_cell_of_large_array(owner, action, is_rare):
    owner.map[41, 7] += is_rare
    return owner.map[41, 7]


@register(lambda: {"rule": functools.partial(max, 0), "enemies": []})
def update_rare_callable_and_object(owner, action, is_rare):
    if is_rare:
        owner.enemies.append(Body(action))
        owner.rule = owner.enemies[-1].move if action else lambda value: value + 7
    return owner.rule(action) + sum(enemy.position for enemy in owner.enemies)


def create_array_subclasses():
    grid = np.zeros((3, 3))
    return {
        "grid": grid,
        "tagged_view": grid.view(TaggedArray),
        "tagged_copy": np.zeros(3).view(TaggedArray).copy(),
        "masked": np.ma.array(np.arange(3.0), mask=False),
        "records": np.zeros(3, "f8,i4").view(np.recarray),
    }


def create_indirect_views():
    levels, memory, cells, table = np.zeros(6), bytearray(8), np.full((2, 3), 0, object), np.zeros(3, "f8,i4")
    windows = np.lib.stride_tricks.sliding_window_view(levels, 2)
    views = {"windows": windows, "words": np.frombuffer(memory, np.uint16), "column": cells[:, 1], "entry": table[1]}
    return {"levels": levels, "memory": memory, "cells": cells, "table": table, **views}


def create_shared_bit_generator():
    bit_generator = np.random.PCG64(0)
    return {"rng": np.random.Generator(bit_generator), "bit_generator": bit_generator}


def create_mappings():
    scores = AttributeDict(total=0)
    return {"scores": scores, "proxy": types.MappingProxyType(scores)}


def create_thread_objects():
    local = threading.local()
    local.total = 0
    return {"queue": queue.Queue(), "event": threading.Event(), "local": local}


def create_caches():
    counter = make_counter()
    return {"draw": functools.cache(counter), "square": functools.lru_cache(2)(lambda value: value * value)}


def create_weak_method():
    body = Body()
    return {"body": body, "move": weakref.WeakMethod(body.move)}


@register_lazy(create_array_subclasses)
def update_array_subclasses(owner, action):
    owner.tagged_view[action] += 1
    owner.tagged_copy[action] += 1
    owner.tagged_copy.tag += action
    owner.masked.mask[action] ^= True
    owner.records.f0[action] += 1
    total = owner.grid[0, 0] + owner.tagged_copy[1] + owner.tagged_copy.tag
    return total + owner.masked.filled(0).sum() + owner.records[2].f0


@register_lazy(create_indirect_views)
def update_indirect_views(owner, action):
    owner.levels[action] += 1
    owner.memory[action] += 1
    owner.cells[0, action] += 1
    owner.entry["f0"] += action
    return owner.windows[1].sum() + owner.words[0] + owner.column[0] + owner.table["f0"][1]


@register_lazy(create_shared_bit_generator)
def update_shared_bit_generator(owner, action):
    return owner.rng.random() + owner.bit_generator.random_raw() % 7


@register_lazy(create_mappings)
def update_attribute_dict_and_mapping_proxy(owner, action):
    owner.scores.total += action
    return owner.proxy["total"]


@register_lazy(create_thread_objects)
def update_thread_objects(owner, action):
    owner.queue.put(action)
    owner.local.total += owner.event.is_set()
    owner.event.set() if action else owner.event.clear()
    return owner.local.total + (owner.queue.get_nowait() if owner.queue.qsize() > 2 else 0)


@register_lazy(create_caches)
def update_cached_functions(owner, action):
    if action == 0:
        owner.draw.cache_clear()
    return owner.draw(action) + owner.square(action)


@register_lazy(create_weak_method)
def update_weak_method(owner, action):
    return owner.move()(action) + owner.body.position


@register_lazy(lambda: {"direction": UP, "level": LEVELS[0]})
def update_module_containers(owner, action):
    result = (owner.direction is UP) + 2 * sum(index for index, level in enumerate(LEVELS) if level is owner.level)
    owner.direction, owner.level = DOWN if action else UP, LEVELS[action]
    return result


@register_lazy(lambda: {"visited": set()})
def update_nested_hashable_keys(owner, action):
    owner.visited.add(frozenset({(Key(Key(action)), len(owner.visited) // 2)}))
    return len(owner.visited)


@register(dict)
def update_global_rngs(owner, action, is_rare):
    return np.random.normal() + random.random()  # noqa: NPY002


class MixedEnv(gym.Env):
    """An environment with the entries `state_types` of `STATE_TYPES`. The rare event occurs once, at `rare_step`."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64), gym.spaces.Discrete(3)

    def __init__(self, state_types, rare_step):
        self.state_types, self.rare_step, self.total_steps, self.value = state_types, rare_step, 0, 0.0
        self.owners = [types.SimpleNamespace(**STATE_TYPES[state_type][0]()) for state_type in state_types]
        for index, state_type in enumerate(state_types):
            setattr(self, f"update_{index}", functools.partial(STATE_TYPES[state_type][1], self.owners[index]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.value = self.np_random.random()
        return self._get_obs(), {}

    def step(self, action):
        self.total_steps += 1
        updates = [getattr(self, f"update_{index}") for index in range(len(self.state_types))]
        values = [float(update(int(action), self.total_steps == self.rare_step)) for update in updates]
        self.value += sum(values)
        return self._get_obs(), self.value, self.total_steps % 11 == 0, False, {"values": np.array(values)}

    def _get_obs(self):
        return np.array([self.value])
