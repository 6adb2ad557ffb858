# Each target sets up what it needs, in a virtual environment inside the checkout.
PYTHON ?= python3
# Python 3.10 where it can be found, with or without pyenv.
OLDEST_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))
# One worker takes the launches of several processes, and the other everything else.
PYTEST_ARGS ?= -q -n 2 --dist loadfile
# Most of pip's time goes on compiling files that are never imported, so Python compiles each on first use.
INSTALL = install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE
# The tests start many processes. Each would spend a sixth of its start collecting garbage while it imports torch, and
# over a second more as it exits. `make test-install` and tests/distributed/test_launchers.py keep the ordinary exit.
COLLECT_LESS = -c "import pathlib, site; pathlib.Path(site.getsitepackages()[0], 'collect_less.pth').write_text( \
	'import atexit, gc; gc.set_threshold(200000); atexit.register(gc.freeze)')"

.PHONY: demo test test-slow test-ecosystem test-oldest test-xla test-install lint

demo: .venv/.ready
	rm -rf runs/demo
	.venv/bin/anychip train --task text-classification --model sentence-transformers/all-MiniLM-L6-v2 \
		--train-file examples/data/tickets-train.csv --eval-file examples/data/tickets-eval.csv \
		--text-column text --label-column label --output-dir runs/demo \
		--num-train-epochs 10 --learning-rate 1e-4 --save-strategy no

test: .venv/.ready
	.venv/bin/pytest -m 'not slow' $(PYTEST_ARGS)

test-slow: .venv/.ready
	.venv/bin/pytest -m slow $(PYTEST_ARGS)

test-ecosystem: .venv/.ecosystem
	.venv/bin/pytest tests/ecosystem $(PYTEST_ARGS)

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest -m 'not slow' $(PYTEST_ARGS)

test-xla: .venv-oldest/.ready
	PJRT_DEVICE=CPU .venv-oldest/bin/anychip conformance xla

test-install: .venv/.ready
	PYTHON=$(PYTHON) bash .ci/install-and-train

lint: .venv/.ecosystem
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

.venv/.ready: pyproject.toml requirements/dev.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(COLLECT_LESS)
	.venv/bin/pip $(INSTALL) -r requirements/dev.txt -e '.[test]'
	touch $@

.venv/.ecosystem: .venv/.ready
	.venv/bin/pip $(INSTALL) -r requirements/dev.txt -e '.[test,test-ecosystem,lint]'
	touch $@

.venv-oldest/.ready: pyproject.toml requirements/oldest.txt
	$(OLDEST_PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/python $(COLLECT_LESS)
	.venv-oldest/bin/pip $(INSTALL) -r requirements/oldest.txt -e '.[test]'
	touch $@
