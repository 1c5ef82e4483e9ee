"""`resim report`: from runs, or a table of their results, to statistics, figures and a page."""

from resim_envs.study.report.command import main

__all__ = ["main"]
