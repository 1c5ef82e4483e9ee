# Each target sets up what it needs, in .venv, with the tested versions of constraints.txt.
PYTHON ?= python3
BIN = .venv/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# Fetch, the Shadow hand and the kitchen run on MuJoCo up to this release, which the `robotics` extra installs.
# All tests run on the newest MuJoCo instead, and theirs once more on this one.
OLD_MUJOCO = 3.11.0

# Many tests start processes, which would each compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-new-mujoco test-old-mujoco lint site

train: .venv/base
	$(BIN)/python agents/ppo_icm_resim.py --algo sg --target-return 24

test: test-new-mujoco test-old-mujoco

test-new-mujoco: .venv/all
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

test-old-mujoco: .venv/all
	PYTHONPATH="$(CURDIR)/.venv/old-mujoco" $(BIN)/python -m pytest -q tests/state -k "Fetch or HandReach or HandManipulate or Franka"

lint: .venv/all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

site: .venv/all
	$(BIN)/sphinx-build --quiet --fail-on-warning --doctree-dir build/doctrees docs build/site

.venv/base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -c constraints.txt -e .
	touch $@

.venv/all: .venv/extras .venv/references
	touch $@

.venv/extras: .venv/base
	$(INSTALL) -c constraints.txt -e '.[atari,minigrid,simulators,sb3,onnx,minari,ray,wandb,docs,dev]' gymnasium-robotics
	touch $@

# Packages that the tests import from directories of their own. The short run fills numba's cache once for all workers.
.venv/references: .venv/base
	$(INSTALL) --no-deps --upgrade --target .venv/old-mujoco mujoco==$(OLD_MUJOCO)
	$(INSTALL) --no-deps --upgrade --ignore-requires-python --target .venv/cleanrl cleanrl==1.2.0
	$(INSTALL) --no-deps --upgrade --target .venv/rliable rliable==1.2.0 arch==7.2.0 pandas==2.3.3 pytz
	rm -rf .venv/first-run
	$(BIN)/python agents/ppo_icm_resim.py --total-timesteps 2700 --quiet --run-dir .venv/first-run
	touch $@
