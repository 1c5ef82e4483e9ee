"""The handlers for the objects of `threading` that an environment may create during an episode."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from resim_envs.state.graph.handler import Handler
from resim_envs.state.graph.names import Resolver
from resim_envs.state.graph.topology import Node


class LockHandler(Handler):
    """A lock, or a condition, whose item is its lock. A restore reuses the one at the same path, or creates one."""

    tag = "lock"
    is_mutable = has_attributes = False

    def get_items(self, value: Any) -> Sequence[Any]:
        return (vars(value)["_lock"],) if isinstance(value, threading.Condition) else ()

    def build(self, node: Node, items: list[Any], resolver: Resolver) -> Any:
        if items:
            return threading.Condition(items[0])
        return threading.RLock() if node.name.endswith("RLock") else threading.Lock()


class ThreadLocalHandler(Handler):
    """`threading.local`, whose attributes are those of the calling thread."""

    tag = "thread_local"

    def get_attributes(self, value: Any) -> dict[str, Any]:
        return vars(value)

    def set_attributes(self, value: Any, attributes: dict[str, Any]) -> None:
        vars(value).clear()
        vars(value).update(attributes)

    def create(self, node: Node, resolver: Resolver) -> Any:
        return threading.local.__new__(resolver.find(node.name))
