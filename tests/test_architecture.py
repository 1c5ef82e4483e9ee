"""Imports run one way, and every public name is documented."""

import ast
import importlib
import inspect
import tomllib
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "resim_envs"
MAY_IMPORT = {
    "state": set(),
    "reacher": {"state"},
    "tasks": {"state"},
    "curriculum": {"tasks", "state"},
    "search": {"tasks", "state"},
    "runs": {"search", "curriculum", "tasks", "state"},
    "learning": {"runs", "search", "curriculum", "tasks", "state"},
    "subgoals": {"learning", "runs", "curriculum", "tasks", "state"},
    "study": {"runs", "tasks", "state"},
    "sb3": {"curriculum", "tasks", "state"},
    "cli": {"runs"},
    "coverage_plot": {"runs", "search", "tasks"},
    "explore_command": {"coverage_plot", "runs", "search", "tasks", "state"},
}
WITHOUT_TORCH = {"state", "reacher", "tasks", "curriculum", "search", "study", "cli", "explore_command"}
PUBLIC_PACKAGES = ("state", "tasks", "curriculum", "search", "learning", "subgoals", "runs", "study")
PUBLIC = ["resim_envs", *(f"resim_envs.{part}" for part in PUBLIC_PACKAGES)]


def list_imports(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_every_part_has_a_rule():
    parts = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert parts - {"__init__"} == MAY_IMPORT.keys()


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    imported = list(list_imports(part))
    internal = {names[1] for names in imported if names[0] == "resim_envs" and names[1:]} & MAY_IMPORT.keys()
    assert internal <= {part, *MAY_IMPORT[part]}
    assert not {names[0] for names in imported} & {"resim_agents", "agents", *["torch"] * (part in WITHOUT_TORCH)}


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_have_a_docstring_and_a_line_in_the_reference(name):
    module, reference = importlib.import_module(name), (PACKAGE.parent / "docs/reference.md").read_text("utf-8")
    for public in module.__all__:
        value = getattr(module, public)
        assert f"`{public}" in reference
        if inspect.isfunction(value) or inspect.isclass(value):
            assert value.__doc__, public
        if inspect.isclass(value):
            methods = {key for key, item in vars(value).items() if inspect.isfunction(item) and key[0] != "_"}
            assert [key for key in methods if not inspect.getdoc(getattr(value, key))] == []


@pytest.mark.parametrize("path", sorted(PACKAGE.parent.glob("agents/[a-z]*.py")), ids=lambda path: path.name)
def test_an_agent_uses_public_names_only(path):
    used = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("resim_"):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "learning":
            used.add(f"resim_envs.learning.{node.attr}")
    public = {f"{name}.{each}" for name in PUBLIC for each in importlib.import_module(name).__all__}
    assert used - public - set(PUBLIC) == {"resim_envs.cli.run_agent_command"}


def test_every_package_is_installed():
    listed = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text("utf-8"))["tool"]["setuptools"]["packages"]
    actual = {".".join(path.parent.relative_to(PACKAGE.parent).parts) for path in PACKAGE.rglob("__init__.py")}
    assert set(listed) == actual | {"resim_agents"}
