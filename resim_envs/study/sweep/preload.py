"""Imported by the launcher that a sweep's runs are forked from, to load once what each run would load as it starts."""

import contextlib
import importlib

import numpy as np

import resim_envs

for _module_name in ("tyro", "resim_envs.runs.tensorboard_writer", "resim_envs.runs.plots"):
    importlib.import_module(_module_name)
# The first call of a compiled function initializes numba. One sub-environment starts no threads, which a fork loses.
with contextlib.closing(resim_envs.make_vec("SparseReacher-exp2", 1)) as _envs:
    _envs.reset(seed=0)
    _envs.step(np.zeros((1, 2), np.float32))
