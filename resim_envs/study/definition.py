"""Study files: from TOML to the list of runs."""

import dataclasses
import hashlib
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from resim_envs.runs.run_directory import AGENTS
from resim_envs.study.factors import DEFAULT_FACTORS, DEFAULT_PART, TASK, UNSET, format_level, normalize_column_name
from resim_envs.study.files import read_text
from resim_envs.study.jobs import Job, Program
from resim_envs.study.name_validation import require_known, validate_keys
from resim_envs.study.statistics.analysis import parse_analysis
from resim_envs.study.statistics.scoring import parse_scoring

SHIPPED = Path(__file__).parent / "studies"
FORMAT = 1
MAX_RUNS = 100_000

_KeyTypes = dict[str, type | tuple[type, ...]]
_TASK_KEYS: _KeyTypes = {"flags": dict, "report": dict}
_METHOD_KEYS: _KeyTypes = {"agent": str, "flags": dict, "tasks": dict}
_PART_KEYS: _KeyTypes = {
    "description": str,
    "seeds": (int, list),
    "grid": (dict, list),
    "tasks": dict,
    "methods": dict,
    **_TASK_KEYS,
}
_STUDY_KEYS: _KeyTypes = {
    "format": int,
    "agent": str,
    "command": list,
    "resume_flag": str,
    "files": list,
    "memory_gb": (int, float),
    "parts": dict,
    "analysis": (dict, str),
    **_PART_KEYS,
}
_FLAGS_SET_BY_SWEEP = ("seed", "seeds", "run_dir", "resume")


@dataclasses.dataclass(frozen=True)
class Part:
    """Runs that are analyzed together. `scoring` is its `report` table, to which `task_scoring` adds each task's."""

    description: str
    scoring: dict[str, Any]
    task_scoring: dict[str, dict[str, Any]]
    jobs: list[Job]


@dataclasses.dataclass(frozen=True)
class Study:
    """A validated study file. `analysis` is a table for `parse_analysis`, and `memory_gb` what one run needs."""

    path: Path
    description: str
    program: Program
    parts: dict[str, Part]
    analysis: dict[str, Any]
    memory_gb: float

    @property
    def is_shipped(self) -> bool:
        """Whether the study comes with the package."""
        return self.path.parent == SHIPPED.resolve()

    def list_jobs(self, part_names: Sequence[str] | None = None) -> list[Job]:
        """Return the runs of the named parts (default: all), seed by seed, so that a partial sweep is balanced."""
        for name in part_names or ():
            require_known(name, self.parts, "part")
        ranked_jobs = []
        for name, part in self.parts.items():
            if not part_names or name in part_names:
                ranks = {seed: rank for rank, seed in enumerate(dict.fromkeys(job.seed for job in part.jobs))}
                ranked_jobs += [(ranks[job.seed], job) for job in part.jobs]
        return [job for _, job in sorted(ranked_jobs, key=lambda pair: pair[0])]


class _Variant(NamedTuple):
    """One method on one task: the levels that name it, its agent, and its tables of flags by rising precedence."""

    levels: dict[str, str]
    agent: str | None
    flag_tables: list[Mapping[str, Any]]


def list_shipped_studies() -> list[str]:
    """Return the names of the studies that come with the package."""
    return sorted(path.stem for path in SHIPPED.glob("*.toml"))


def load_study(name: str) -> Study:
    """Read a study file, or the shipped study `name`. Raises `ValueError`, naming the file and the fault."""
    path = Path(name)
    if not path.is_file():
        if path.suffix or path.name != name:
            raise ValueError(f"no study file at {name}")
        require_known(name, list_shipped_studies(), "shipped study")
        path = SHIPPED / f"{name}.toml"
    return _load_study_file(path)


def _load_study_file(path: Path) -> Study:
    text = read_text(path, limit_mb=1)
    try:
        return _parse_study(path.resolve(), tomllib.loads(text))
    except RecursionError:
        raise ValueError(f"{path}: values are nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse_study(path: Path, table: dict[str, Any]) -> Study:
    validate_keys(table, _STUDY_KEYS, "the study")
    if table.get("format", FORMAT) != FORMAT:
        raise ValueError(f"format {table['format']} is unknown; this version reads format {FORMAT}")
    if not 0 < (memory_gb := table.get("memory_gb", 1)) < 1e6:
        raise ValueError(f"memory_gb is {memory_gb}; give the gigabytes that one run needs, above 0")
    program = _parse_program(path, table)
    parts: dict[str, Part] = {}
    max_runs = MAX_RUNS
    for name, part_table in (table.get("parts") or {DEFAULT_PART: {}}).items():
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,49}", name) or name.startswith("report"):
            raise ValueError(
                f"{name!r} cannot be a part; write [parts.NAME] with lower-case letters, digits and hyphens, "
                "not starting with 'report'"
            )
        validate_keys(part_table, _PART_KEYS, f"parts.{name}")
        parts[name] = _parse_part(name, table, part_table, max_runs)
        max_runs -= len(parts[name].jobs)
    if isinstance(analysis := table.get("analysis", {}), str):
        require_known(analysis, list_shipped_studies(), "shipped study")
        analysis = _load_study_file(SHIPPED / f"{analysis}.toml").analysis
    parse_analysis(analysis)
    return Study(path, table.get("description", ""), program, parts, analysis, memory_gb)


def _parse_program(path: Path, table: Mapping[str, Any]) -> Program:
    if "resume_flag" in table and "command" not in table:
        raise ValueError("resume_flag is for a command; agents resume by themselves, so remove it")
    if "agent" in table and "command" in table:
        raise ValueError("a study needs either agent or command, not both; a method may name an agent of its own")
    for key in ("command", "files"):
        if not all(isinstance(argument, str) and argument for argument in table.get(key, ())):
            raise ValueError(f"{key} must be a list of strings in quotes, not {table[key]!r:.80}")
    command, files = tuple(table.get("command", ())), tuple(table.get("files", ()))
    return Program(path.stem, path.parent, command, table.get("resume_flag"), files)


def _parse_part(name: str, study_table: Mapping[str, Any], part_table: Mapping[str, Any], max_runs: int) -> Part:
    table = {**study_table, **part_table}
    variants = list(itertools.islice(_list_variants(table), MAX_RUNS + 1))
    seeds = _parse_seeds(table.get("seeds"))
    cells = _expand_grids(table.get("grid", {}), max_runs // (len(seeds) * len(variants)))
    common_flags = _merge_flags(study_table.get("flags", {}), part_table.get("flags", {}))
    grid_columns = {normalize_column_name(flag) for cell in cells for flag in cell}
    if conflicts := grid_columns & variants[0].levels.keys():
        raise ValueError(f"the grid and the table {min(conflicts)}s both set the {min(conflicts)}; use one of them")
    factor_columns = grid_columns | {*DEFAULT_FACTORS} & {*map(normalize_column_name, common_flags)}

    combinations = [
        (variant, _merge_flags(common_flags, *variant.flag_tables, cell)) for variant in variants for cell in cells
    ]
    all_levels = _format_levels([flags for _, flags in combinations], factor_columns - variants[0].levels.keys())
    jobs: dict[str, Job] = {}
    for (variant, flags), levels in zip(combinations, all_levels, strict=True):
        factors = variant.levels | levels
        prefix = build_name_prefix(factors)
        for seed in seeds:
            job = Job(name, f"{prefix}seed-{seed}", factors, seed, flags, variant.agent)
            _validate_duplicate(jobs.setdefault(job.name, job), job)

    scoring = {**study_table.get("report", {}), **part_table.get("report", {})}
    task_scoring = {task: values["report"] for task, values in table.get("tasks", {}).items() if "report" in values}
    for settings in (scoring, *task_scoring.values()):
        parse_scoring(settings)
    return Part(part_table.get("description", ""), scoring, task_scoring, list(jobs.values()))


def _list_variants(table: Mapping[str, Any]) -> Iterator[_Variant]:
    tasks, methods = table.get("tasks", {}), table.get("methods", {})
    for name, task in tasks.items():
        validate_keys(task, _TASK_KEYS, f"tasks.{name}")
    for name, method in methods.items():
        validate_keys(method, _METHOD_KEYS, f"methods.{name}")
        validate_keys(method.get("tasks", {}), dict.fromkeys(tasks, dict), f"methods.{name}.tasks")
    for task_name, task in (tasks or {None: {}}).items():
        for method_name, method in (methods or {None: {}}).items():
            task_flags = method.get("tasks") or {task_name: {}}
            if task_name not in task_flags:
                continue
            if (agent := method.get("agent", table.get("agent"))) is not None:
                require_known(agent, AGENTS, "agent")
            elif not table.get("command"):
                raise ValueError('a study needs either agent = "ppo_icm_resim" or command = ["python", "train.py"]')
            levels = {column: name for column, name in ((TASK, task_name), ("method", method_name)) if name is not None}
            yield _Variant(levels, agent, [task.get("flags", {}), method.get("flags", {}), task_flags[task_name]])


def _parse_seeds(seeds: int | list[Any] | None) -> list[int]:
    if isinstance(seeds, int) and 1 <= seeds <= MAX_RUNS:
        return list(range(1, seeds + 1))
    are_integers = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**63 for seed in seeds)
    if isinstance(seeds, list) and are_integers and 0 < len(seeds) == len(set(seeds)):
        return seeds
    actual = "it is missing" if seeds is None else f"got {seeds!r:.80}"
    raise ValueError(f"seeds must be a count from 1 to {MAX_RUNS:,} or a list of distinct integers; {actual}")


def _expand_grids(grids: Any, max_cells: int) -> list[dict[str, Any]]:
    cells: list[dict[str, Any]] = []
    for grid in grids if isinstance(grids, list) and grids else [grids]:
        if not isinstance(grid, dict):
            raise ValueError(f"a grid must be a table of flags and their values, not {grid!r:.80}")
        axes = [values if isinstance(values, list) else [values] for values in grid.values()]
        if [] in axes:
            raise ValueError(f"{list(grid)[axes.index([])]} has no values in the grid; give it some, or remove it")
        if len(cells) + math.prod(map(len, axes)) > max_cells:
            raise ValueError(f"the study has more than {MAX_RUNS:,} runs; use fewer values or seeds")
        cells += [dict(zip(grid, values, strict=True)) for values in itertools.product(*axes)]
    return cells


def _merge_flags(*tables: Mapping[str, Any]) -> dict[str, Any]:
    """Later `tables` override earlier ones, whether they spell a flag with hyphens or underscores."""
    merged: dict[str, tuple[str, Any]] = {}
    for flag, value in itertools.chain.from_iterable(table.items() for table in tables):
        if not re.fullmatch(r"[A-Za-z][\w.-]{0,99}", flag):
            raise ValueError(f"{flag[:80]!r} cannot be a flag; write its name without the leading dashes")
        if normalize_column_name(flag) in _FLAGS_SET_BY_SWEEP:
            raise ValueError(f"{flag} cannot be among the flags: the sweep sets it; put seeds = ... above the tables")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ValueError(f"{flag} = {value!s:.80} cannot be passed as it is; put it in quotes") from None
        merged[normalize_column_name(flag)] = flag, value
    return dict(merged.values())


def _format_levels(flag_tables: Sequence[Mapping[str, Any]], factor_columns: set[str]) -> list[dict[str, str]]:
    """Return the level of each of `factor_columns` for each table of flags."""
    rows = [{normalize_column_name(flag): value for flag, value in flags.items()} for flags in flag_tables]
    levels: list[dict[str, str]] = [{} for _ in rows]
    for column in filter(factor_columns.__contains__, dict.fromkeys(itertools.chain(*rows))):
        has_unset = any(column not in row for row in rows)
        for row, row_levels in zip(rows, levels, strict=True):
            is_ambiguous = has_unset and row.get(column) == UNSET
            row_levels[column] = f'"{UNSET}"' if is_ambiguous else format_level(column, row.get(column))
    return levels


def _validate_duplicate(first: Job, second: Job) -> None:
    """Raise `ValueError` if two jobs of one name are different runs. Grids may overlap."""
    if first is second:
        return
    first_flags, second_flags = ({normalize_column_name(k): v for k, v in job.flags.items()} for job in (first, second))
    for column, value in first_flags.items():
        if value != second_flags.get(column):
            raise ValueError(
                f"{column} = {value!r:.80} and {second_flags.get(column)!r:.80} give the same level; keep one"
            )


def build_name_prefix(factors: Mapping[str, str]) -> str:
    """Return a name that depends on the run's own levels alone, so that a larger grid keeps the existing runs."""
    columns = sorted(factors, key=lambda column: (column != TASK, column != "algo", column))
    levels = [[column, factors[column]] for column in columns if factors[column] != UNSET]
    fields = [level if column == TASK else f"{column}-{level}" for column, level in levels]
    prefix = "".join(f"{field}__" for field in fields)
    safe_prefix = re.sub(r"^[.-]|[^a-z0-9_.+-]+", "_", prefix.lower())[:120]
    if safe_prefix == prefix and not any("__" in field for field in fields):
        return prefix
    # Levels that differ only in letter case or punctuation must not share a directory.
    return f"{safe_prefix}{hashlib.sha256(json.dumps(levels).encode()).hexdigest()[:8]}__"
