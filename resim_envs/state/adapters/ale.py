"""Atari games in the Arcade Learning Environment.

The emulator's clone leaves out the screen, the action that sticks, and whether a frame was incomplete, and none of them
can be set. So the adapter puts `TrackedALE` in front of the emulator. It follows the sticky action, runs one hidden
frame before a restore to set the last two, and shows the saved screen until the next frame.
"""

from __future__ import annotations

import math
import random
import zlib
from typing import Any

import ale_py
import numpy as np
from numpy.typing import NDArray

from resim_envs.state.adapter import Adapter
from resim_envs.state.adapters import ale_clone
from resim_envs.state.errors import SnapshotError

Move = tuple[Any, float]
"""An action and its paddle strength."""
_NOOP: Move = (0, 1.0)
_PARTLY_PAINTED_FRAMES = 3
"""Some games begin with frames that repaint only part of the two screen buffers, which only a reset brings back."""


class TrackedALE:
    """An `ALEInterface` that behaves exactly as the one it wraps, and can be saved and restored completely."""

    def __init__(self, ale: Any, actions: list[Any]) -> None:
        self._ale = ale
        self._twister = random.Random()  # The same generator as the emulator's, sampled from in step with it.
        self._colors, self._palette = b"", bytes(1024)
        self._saved_outputs: Any = None
        self._steady: bytes | None = None
        self._track_reset()
        if 0 < self._stickiness < 1 and ale.getEpisodeFrameNumber():
            self._move = self._find_move([int(action.value) for action in actions])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        method = vars(self)[name] = getattr(self._ale, name)
        return method

    def save(self) -> Any:
        """Return the full state as serializable data."""
        action: Any = self._move[0]
        move = int(action.value if hasattr(action, "value") else action), float(self._move[1])
        return self._read_clone(), move, self._saved_outputs or self._read_outputs()

    def load(self, saved: Any, rng: np.random.Generator | None) -> None:
        """Restore what `save` returned; given `rng`, with other sticky actions from here on."""
        clone, move, outputs = saved
        if rng is not None:
            clone = ale_clone.replace_twister(clone, ale_clone.make_seeded_twister(int(rng.integers(2**63))))
        self._restore_clone(clone, move)
        self._synchronize_twister(clone)
        self._move, self._saved_outputs = move, outputs

    def _read_clone(self) -> bytes:
        return self._ale.cloneState(include_rng=True).serialize()

    def _synchronize_twister(self, clone: bytes) -> None:
        self._twister.setstate(ale_clone.read_twister(clone))

    def _track_reset(self) -> None:
        """Follow a reset, which also forgets the sticky action."""
        self._stickiness = self._ale.getFloat("repeat_action_probability")
        self._threshold = self._stickiness * 2**32
        self._move, self._saved_outputs = _NOOP, None
        self._synchronize_twister(self._read_clone())

    def _restore_clone(self, clone: bytes, move: Move) -> None:
        """Restore `clone`, with `move` as the sticky one, and a frame that is complete or incomplete as the clone's."""
        if 0 <= (frame_number := ale_clone.read_episode_frame_number(clone)) < _PARTLY_PAINTED_FRAMES:
            self._ale.reset_game()
            for _ in range(frame_number):
                self._run_frame(self._read_clone(), move)
        else:
            if not self._run_frame(clone, move):
                self._run_frame(self._get_steady_clone(), move)
            if ale_clone.is_in_mid_frame(clone):
                self._run_frame(ale_clone.halt_processor(self._get_steady_clone()), move)
        self._ale.restoreState(ale_py.ALEState(clone))

    def _run_frame(self, clone: bytes, move: Move) -> bool:
        """Apply `move` from `clone`, without letting another stick. Return whether that completed a frame."""
        unsticky = ale_clone.replace_twister(clone, ale_clone.make_unsticky_twister(self._threshold))
        self._ale.restoreState(ale_py.ALEState(unsticky))
        running = not self._ale.game_over()
        self._ale.act(*move)
        return running and not ale_clone.is_in_mid_frame(self._ale.cloneState().serialize())

    def _get_steady_clone(self) -> bytes:
        """Return a state from early in the game, in which frames take their normal time."""
        if self._steady is None:
            self._ale.reset_game()
            clone = self._read_clone()
            for _ in range(100):
                if self._run_frame(clone, _NOOP) and not ale_clone.is_in_mid_frame(clone):
                    break
                clone = self._read_clone()
            self._steady = clone
        return self._steady

    def _find_move(self, actions: list[int]) -> Move:
        """Find the sticky action of a game in progress: the one that has the same effect if it sticks for long."""
        clone, self._saved_outputs = self._read_clone(), self._read_outputs()
        sticky = ale_clone.replace_twister(clone, ale_clone.STICKY_TWISTER)
        frames = min(math.ceil(math.log(1e-9, self._stickiness)), 600)

        def run_sticky_frames() -> bytes:
            for _ in range(frames):
                self._ale.act(0)
            return self._read_clone()

        self._ale.restoreState(ale_py.ALEState(sticky))
        expected = run_sticky_frames()
        for move in dict.fromkeys([_NOOP, *((action, 1.0) for action in actions)]):
            self._restore_clone(sticky, move)
            if is_match := run_sticky_frames() == expected:
                break
        self._restore_clone(clone, move)
        if not is_match:
            raise SnapshotError("cannot tell the paddle's sticky strength; call save_state once right after reset()")
        return move

    def _read_outputs(self) -> tuple[bytes, bytes, bytes]:
        """Return the compressed screen, its palette as four tables (red, green, blue, grey), and the RAM."""
        screen = self._ale.getScreen()
        pixels = screen.tobytes()
        if new := pixels.translate(None, self._colors):
            tables = np.frombuffer(self._palette, np.uint8).reshape(4, 256).copy()
            tables[:3, screen.ravel()] = self._ale.getScreenRGB().reshape(-1, 3).T
            tables[3, screen.ravel()] = self._ale.getScreenGrayscale().ravel()
            self._colors, self._palette = self._colors + bytes(set(new)), tables.tobytes()
        packer = zlib.compressobj(1, wbits=9, memLevel=4)  # a window of three rows is quick to set up, and ample
        return packer.compress(pixels) + packer.flush(), self._palette, self._ale.getRAM().tobytes()

    def _read_screen(self, method: str, tables: tuple[int, ...], buffer: tuple[NDArray[np.uint8], ...]) -> Any:
        if self._saved_outputs is None:
            return getattr(self._ale, method)(*buffer)
        shape, palette = self._ale.getScreenDims(), self._saved_outputs[1]
        pixels = zlib.decompressobj().decompress(self._saved_outputs[0], math.prod(shape))
        planes = [pixels.translate(palette[256 * table : 256 * (table + 1)]) for table in tables] or [pixels]
        screen = np.stack([np.frombuffer(plane, np.uint8).reshape(shape) for plane in planes], -1)
        return _return_or_write(screen if len(planes) > 1 else screen[..., 0], buffer)

    # The rest stands in for the methods of `ALEInterface` that have the same names.

    def act(self, action: Any, paddle_strength: float = 1.0) -> int:
        if self._saved_outputs is not None and not self._ale.game_over():
            self._saved_outputs = None
        reward = self._ale.act(action, paddle_strength)
        # The emulator samples twice a frame: for the first player, in the low word, and then for the second.
        if self._twister.getrandbits(64) & 0xFFFFFFFF >= self._threshold:
            self._move = action, paddle_strength
        return reward

    def reset_game(self) -> None:
        self._ale.reset_game()
        self._track_reset()

    def loadROM(self, path: Any) -> None:
        self._ale.loadROM(path)
        self._colors, self._steady = b"", None
        self._track_reset()

    def restoreState(self, state: Any) -> None:
        self._ale.restoreState(state)
        self._synchronize_twister(self._read_clone())

    restoreSystemState = restoreState

    def getScreen(self, *buffer: NDArray[np.uint8]) -> Any:
        return self._read_screen("getScreen", (), buffer)

    def getScreenRGB(self, *buffer: NDArray[np.uint8]) -> Any:
        return self._read_screen("getScreenRGB", (0, 1, 2), buffer)

    def getScreenGrayscale(self, *buffer: NDArray[np.uint8]) -> Any:
        return self._read_screen("getScreenGrayscale", (3,), buffer)

    def getRAM(self, *buffer: NDArray[np.uint8]) -> Any:
        if self._saved_outputs is None:
            return self._ale.getRAM(*buffer)
        return _return_or_write(np.frombuffer(self._saved_outputs[2], np.uint8).copy(), buffer)

    def setRAM(self, index: int, value: int) -> None:
        self._ale.setRAM(index, value)
        if self._saved_outputs is not None:
            screen, palette, ram = self._saved_outputs
            self._saved_outputs = screen, palette, ram[:index] + bytes([value]) + ram[index + 1 :]


def _return_or_write(result: NDArray[np.uint8], buffer: tuple[NDArray[np.uint8], ...]) -> Any:
    """Return `result`, or write it to the buffer if one is given, as the emulator's getters do."""
    if not buffer:
        return result
    buffer[0][...] = result.reshape(buffer[0].shape)
    return None


class Atari(Adapter):
    """`AtariEnv`."""

    ignored = frozenset({"ale", "_action_set"})

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observes_exactly = self.is_stock

    def check_savable(self) -> None:
        super().check_savable()
        if getattr(self.env, "sound_obs", False):
            raise SnapshotError(f"cannot save {self.name} with sound_obs=True: the emulator does not clone its sound")

    def _get_emulator(self) -> TrackedALE:
        if not isinstance(self.env.ale, TrackedALE):
            self.env.ale = TrackedALE(self.env.ale, self.env._action_set)
        return self.env.ale

    def parameters(self) -> dict[str, Any]:
        stickiness = self.env.ale.getFloat("repeat_action_probability")
        settings = {"game": self.env._game, "repeat_action_probability": round(stickiness, 6)}
        return {**super().parameters(), **settings}

    def save(self) -> Any:
        return self._get_emulator().save()

    def load(self, data: Any, rng: np.random.Generator | None) -> None:
        self._get_emulator().load(data, rng)

    def info(self) -> dict[str, Any]:
        return dict(self.env._get_info())
