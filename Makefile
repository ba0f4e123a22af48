# make demo              take the task in demo/ to a passing check, with the embedded model
# make demo MODEL=SPEC   the same with another model, such as anthropic:claude-sonnet-5-6
# make test              run the tests
# make cluster           start a throwaway PostgreSQL and two workers, and run a fan-out on them

PYTHON = python3
VENV = .venv
MODEL = local:HuggingFaceTB/SmolLM2-1.7B-Instruct

.PHONY: demo test cluster

# The agent works on a copy, which is kept so that what it wrote can be read.
demo: $(VENV)/installed-$(if $(filter local:%,$(MODEL)),local,core)
	@workspace=$$(mktemp -d "$${TMPDIR:-/tmp}/goalagent-demo.XXXXXX") && cp demo/*.py "$$workspace" && \
	echo "Working in $$workspace" && \
	PATH="$$(cd $(VENV) && pwd)/bin:$$PATH" goalagent run "the tests pass" --task "$$(cat demo/task.txt)" \
		--check "python -B check.py" --protect check.py --judge none --model "$(MODEL)" \
		--workspace "$$workspace" --max-depth 0 --unattended

test: $(VENV)/installed-dev
	$(VENV)/bin/python -m pytest --numprocesses auto --maxprocesses 4

cluster: $(VENV)/installed-postgres
	@PATH="$$(cd $(VENV) && pwd)/bin:$$PATH" scripts/cluster

$(VENV)/installed-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --disable-pip-version-check --quiet --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("goalagent needs Python 3.11+: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
