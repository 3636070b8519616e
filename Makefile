PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# Checked while parsing, so that the error is one line and nothing has been installed yet.
MIN_PYTHON := 3.15
VENV_PYTHON := $(wildcard $(BIN)/python)
INTERPRETER := $(or $(VENV_PYTHON),$(PYTHON))
PYTHON_VERSION := $(word 2,$(shell $(INTERPRETER) --version 2>&1 | grep '^Python '))
ifneq ($(MIN_PYTHON),$(firstword $(shell printf '%s\n' $(MIN_PYTHON) $(or $(PYTHON_VERSION),0) | sort -V)))
$(error santi needs Python $(MIN_PYTHON) or later, but $(INTERPRETER) is $(or $(PYTHON_VERSION),missing). \
	$(if $(VENV_PYTHON),Delete $(VENV) and run make again,Install it and run: make $(MAKECMDGOALS) PYTHON=python$(MIN_PYTHON)))
endif

# The tests start hundreds of interpreters, and each would compile santi afresh.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint programs bench wheel deb check-packages

# Start a server. With no model configured, start the offline provider instead.
run: $(VENV)/.run
	@$(BIN)/santi-api $$($(BIN)/santi-api provider >/dev/null 2>&1; [ $$? = 3 ] && echo --provider offline) up

test: lint programs
	$(BIN)/pytest -q -n 4

# Tests that need one of these are skipped without it, or under CI=true they fail.
# Debian's nginx package starts a service on port 80, so one that this rule installed is stopped and disabled.
programs:
	@PATH="$$PATH:/usr/sbin"; \
	missing=$$(for program in curl jq nginx openssl rsync unzip zip; do command -v $$program >/dev/null || echo $$program; done; \
		command -v chromium >/dev/null || command -v chromium-browser >/dev/null || echo chromium fonts-liberation); \
	[ -z "$$missing" ] \
	|| { [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null && apt-get update -qq \
		&& DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $$missing >/dev/null; } \
	|| echo "Some tests need these, which could not be installed:" $$missing >&2; \
	case "$$missing" in *nginx*) ! command -v nginx >/dev/null || { update-rc.d nginx disable; invoke-rc.d nginx stop; };; esac

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# santi beside its peers, which get an environment of their own. Try ARGS=--help.
bench: $(VENV)/.dev $(VENV)-bench/.ready
	@$(VENV)-bench/bin/python -m bench $(ARGS)

wheel: | $(BIN)/pip
	rm -f dist/santi-*.whl
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist .

# For the Debian release that builds it, and later ones. Needs micromamba.
deb: wheel
	rm -f dist/santi_*.deb
	$(BIN)/python packaging/build_deb.py dist/santi-*.whl

# Needs root, and a machine with no santi user: it installs the .deb and purges it.
check-packages: deb
	$(BIN)/python packaging/check.py dist/santi-*.whl dist/santi_*.deb

$(VENV)-bench/.ready: bench/requirements.txt bench/constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement bench/requirements.txt --constraint bench/constraints.txt
	npm install --silent --ignore-scripts --no-audit --no-fund --prefix $(@D)/restate @restatedev/restate-server@1.8.1
	@touch $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable '.[acp,dev,mcp]'
	@touch $@ $(VENV)/.run
