"""Measures of runs, and the estimates and models that compare them. Nothing here reads or writes a file."""
