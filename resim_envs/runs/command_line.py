"""From a command line or Python keywords to complete flags: explicit ones over defaults, or over a resumed run's."""

import io
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, TypeVar

import tyro

from resim_envs.runs.errors import NothingToDo
from resim_envs.runs.flags import INVOCATION_FLAGS, Args, from_config, list_flags, require_same_run, to_config
from resim_envs.runs.global_rngs import isolate_global_rngs
from resim_envs.runs.run_directory import CONFIG, FINISHED_MESSAGE, is_finished, read_config

Presets = Mapping[str, Mapping[str, Any]]
Flags = TypeVar("Flags")


def parse_args(
    cls: type[Args],
    presets: Presets | None = None,
    defaults_for: Callable[[Args], Mapping[str, Any]] | None = None,
    argv: Sequence[str] | None = None,
) -> Args:
    """Parse `argv` (by default the process's) into `cls`, and apply `resolve_args`. Raises `ValueError` for bad flags.

    Exits with status 0 after `--help`, and when the run to resume is finished and nothing more is asked of it.
    """
    args = resolve_args(parse_explicit_flags(cls, argv), presets, defaults_for)
    if args.resume and is_finished(Path(args.resume), to_config(args)):
        print(FINISHED_MESSAGE.format(args.resume))
        raise NothingToDo(0)
    return args


def resolve_args(
    args: Args, presets: Presets | None = None, get_task_defaults: Callable[[Args], Mapping[str, Any]] | None = None
) -> Args:
    """Return a copy of `args` with all defaults applied, and validated. Resolving the result again changes nothing.

    An explicitly given field beats `get_task_defaults(args)`, which beats `presets[args.preset]`, which beats the
    field's default. With `resume` the run's stored flags replace all three, and only `CHANGEABLE` ones may differ.
    """
    cls, names = type(args), list_flags(args)
    field_defaults = _make_unchecked(cls)
    explicit = {
        name: getattr(args, name)
        for name in names
        if name in args._explicit_names or getattr(args, name) != getattr(field_defaults, name)
    }
    # A value that `config.json` could not restore must fail now, and 1e6 must become an integer.
    stored = {name: value for name, value in to_config(args).items() if name in explicit.keys() - INVOCATION_FLAGS}
    explicit |= from_config(cls, stored, cls.__name__)
    defaults: dict[str, Any] = {}
    if args.resume:
        saved_flags = read_config(Path(args.resume), cls=cls).args
        defaults = from_config(cls, saved_flags, Path(args.resume, CONFIG))
        require_same_run(_make_unchecked(cls, **defaults | explicit), saved_flags)
    elif len(explicit) < len(names):
        if presets:
            if (preset := vars(args)["preset"]) not in presets:
                raise ValueError(f"unknown --preset {preset!r}; choose from {', '.join(presets)}")
            defaults |= presets[preset]
        if get_task_defaults is not None:
            with isolate_global_rngs(args.seed):  # it may construct the task
                defaults |= get_task_defaults(_make_unchecked(cls, **defaults | explicit))
    resolved = cls(**defaults | explicit)
    vars(resolved)["_explicit_names"] = tuple(explicit) if len(explicit) < len(names) and not args.resume else ()
    resolved.validate()
    vars(resolved)["_explicit_names"] = tuple(names)
    return resolved


def parse_explicit_flags(cls: type[Args], argv: Sequence[str] | None) -> Args:
    """Return the input of `resolve_args` for a command line: the typed flags, not yet checked."""
    argv = sys.argv[1:] if argv is None else argv
    values = vars(parse_flags(type(_make_unchecked(cls, as_subclass=True)), argv))
    typed = {word[2:].partition("=")[0].replace("-", "_") for word in argv if word.startswith("--")}
    names = tuple(name for name in list_flags(cls) if typed & {name, f"no_{name}"})
    return _make_unchecked(cls, _explicit_names=names, **{name: values[name] for name in list_flags(cls)})


def parse_flags(cls: Callable[..., Flags], argv: Sequence[str]) -> Flags:
    """Parse `argv` into a dataclass with tyro. Raises a one-line `ValueError` for a bad command line."""
    stderr = io.StringIO()
    try:
        with redirect_stderr(stderr):
            return tyro.cli(cls, args=argv, config=(tyro.conf.HelptextFromCommentsOff,))
    except SystemExit as stop:
        if not stop.code:
            raise
    _, _, body = re.sub(r"\x1b\[[0-9;]*m|[│╰╯]", "", stderr.getvalue()).partition("\n")
    # tyro's frame is ASCII where the terminal is not UTF-8.
    cause, *sections = [" ".join(part.split()) for part in re.split("─+|-{5,}", body) if part.strip()] or ["bad flags"]
    suggestions = re.findall(r"--[\w-]+", " ".join(section for section in sections if section.startswith("Perhaps")))
    advice = f"perhaps you meant {suggestions[0]}" if suggestions else "see --help"
    raise ValueError(f"{cause.split(' Got errors')[0].rstrip('.')[:300]}; {advice}")


def _make_unchecked(cls: type[Args], as_subclass: bool = False, **values: Any) -> Args:
    """Construct `cls` without `__post_init__`, whose checks may pass only once all defaults are applied."""
    args = type(cls.__name__, (cls,), {"__post_init__": lambda self: None, "__doc__": cls.__doc__})(**values)
    if not as_subclass:
        object.__setattr__(args, "__class__", cls)
    return args
