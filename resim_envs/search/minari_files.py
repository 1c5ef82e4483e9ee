"""Reading a Minari dataset on disk as data. The environment and the wrappers that it names are never made."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from resim_envs.tasks import list_leaves
from resim_envs.tasks.wrappers import ActionRepeat

METADATA_FILE = "metadata.json"


class MinariEpisode(NamedTuple):
    """One episode. `observations` is None if the dataset stores them with lossy compression."""

    index: int  # type: ignore[assignment]
    seed: int | None
    options: dict[str, Any] | None
    observations: Any
    actions: NDArray[Any]
    rewards: NDArray[Any]
    terminations: NDArray[Any]


class MinariFiles:
    """The dataset whose `metadata.json` is in `directory`. `action_repeat` is that of an `ActionRepeat` in its task."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        with self._name_errors():
            metadata = json.loads((directory / METADATA_FILE).read_bytes())
            # Minari makes the dataset's environment in order to get a space that the metadata lack.
            for key in ("observation_space", "action_space"):
                if not isinstance(metadata.get(key), str):
                    raise ValueError(f"its {METADATA_FILE} has no {key}")
            self.step_count, self._episode_count = int(metadata["total_steps"]), int(metadata["total_episodes"])
            wrappers = json.loads(metadata.get("env_spec") or "{}").get("additional_wrappers", ())
            repeats = [each["kwargs"]["action_repeat"] for each in wrappers if each["name"] == ActionRepeat.__name__]
            self.action_repeat = max([1, *map(int, repeats)])

    def read_episodes(self) -> Iterator[MinariEpisode]:
        """Yield the episodes in order."""
        if not importlib.util.find_spec("minari"):
            raise ImportError(f"reading {self.directory} needs the package minari: pip install 'resim-envs[minari]'")
        from minari.dataset.minari_storage import MinariStorage, is_image_space

        with self._name_errors():
            storage, indices = MinariStorage.read(self.directory), range(self._episode_count)
            has_images = any(is_image_space(leaf.space) for leaf in list_leaves(storage.observation_space))
            is_lossy = has_images and getattr(storage, "jpeg_encoding", True)
            for index, metadata, episode in zip(
                indices, storage.get_episode_metadata(indices), storage.get_episodes(indices), strict=True
            ):
                yield MinariEpisode(
                    index,
                    metadata.get("seed"),
                    metadata.get("options") or None,
                    None if is_lossy else episode["observations"],
                    *(episode[key] for key in ("actions", "rewards", "terminations")),
                )

    @contextmanager
    def _name_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, AssertionError, OSError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {error!s:.200}"
            raise ValueError(f"{self.directory} is not a readable Minari dataset ({cause})") from None


def find_minari_files(path: Path) -> MinariFiles | None:
    """Return the dataset at `path`, which is its directory or the `data` directory in it; None if there is none."""
    directories = [directory for directory in (path / "data", path) if (directory / METADATA_FILE).is_file()]
    return MinariFiles(directories[0]) if directories and not any(path.glob("*.resim")) else None
