"""Sphinx's settings. `make site` builds these pages, the README and the docstrings into build/site."""

from importlib.metadata import version as get_version

from sphinx.ext.napoleon import GoogleDocstring

project, release = "resim-envs", get_version("resim-envs")
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "literal"  # docstrings quote names with single backticks, as Markdown does
autodoc_default_options = {"members": True}
autodoc_member_order, autodoc_inherit_docstrings = "bysource", False


def setup(app):
    """Do without the extension napoleon, which takes the text before a colon in an attribute's docstring for a type."""
    app.connect("autodoc-process-docstring", convert_docstring)


def convert_docstring(app, object_type, name, value, options, lines):
    """Turn a section `Args:` into a list of parameters."""
    if "Args:" in lines:
        lines[:] = GoogleDocstring(lines).lines()
