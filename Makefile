# make chat [ARGS="support --model openai:gpt-6-luna"]    talk to an agent
# make test [ARGS="-k sqlite"]                            run the tests
# Both install what they need into .venv, and uv into .tools if it is missing.

PYTHON ?= python3
UV := $(shell uv --version >/dev/null 2>&1 && echo uv || echo .tools/bin/uv)
INSTALL := $(UV) pip install --python .venv

# The local model is needed when it is named, or when nothing names another: no option, key or setting.
is_set = $(shell { env; cat .env; } 2>/dev/null | LC_ALL=C tr -d '\000\200-\377' | grep -Eq \
	'^ *(export +)?($(1)) *= *[^[:alnum:]]?$(2)' && echo yes)
NAMED := $(findstring --model,$(ARGS))$(call is_set,ANTHROPIC_API_KEY|OPENAI_API_KEY|TREADLE_MODEL,[[:alnum:]])
LOCAL := $(findstring local:,$(ARGS))$(call is_set,TREADLE_MODEL,local:)$(if $(NAMED),,needed)

.PHONY: chat test

chat: .venv/.base $(if $(LOCAL),.venv/.local) $(if $(findstring --mcp,$(ARGS)),.venv/.mcp)
	@.venv/bin/treadle chat $(ARGS)

# Without npm, the tests of the JavaScript clients are skipped.
test: .venv/.compiled $(if $(shell command -v npm),tests/clients/node_modules/.installed)
	.venv/bin/pytest -n 4 $(ARGS)

tests/clients/node_modules/.installed: tests/clients/package.json
	cd tests/clients && npm install --no-package-lock --ignore-scripts --no-audit --no-fund --loglevel=error
	@touch $@

.tools/bin/uv:
	$(PYTHON) -m pip install --quiet --target .tools uv \
		|| { $(PYTHON) -m venv .tools && .tools/bin/pip install --quiet uv; }

.venv/pyvenv.cfg: | $(filter .tools/%,$(UV))
	$(UV) venv --quiet --python '>=3.11' .venv

.venv/.base: pyproject.toml | .venv/pyvenv.cfg $(filter .tools/%,$(UV))
	$(INSTALL) --quiet --editable .
	@touch $@

.venv/.dev: .venv/.base
	$(INSTALL) --quiet --editable . --group dev
	@touch $@

# Or each of the test processes, which start together, would compile these for itself.
MUCH_IMPORTED := _pytest anthropic anyio cryptography dbos fastapi genai_prices griffe httpx httpx2 langchain_core \
	langgraph langgraph_sdk langsmith libcst mcp openai opentelemetry playwright prompt_toolkit psycopg pydantic \
	pydantic_ai rich sqlalchemy starlette typer websockets

.venv/.compiled: .venv/.dev
	@.venv/bin/python -m compileall -qq -j 0 -x /tests/ src $(MUCH_IMPORTED:%=.venv/lib/*/site-packages/%) || true
	@touch $@

.venv/.mcp: .venv/.base
	$(INSTALL) --quiet --editable '.[mcp]'
	@touch $@

# PyPI's torch for Linux brings gigabytes of CUDA, so first try for a smaller one: from the wheels that pip has
# been pointed at, or, with no GPU, PyTorch's own CPU build. If that fails, PyPI's is used.
.venv/.local: .venv/.base
ifdef PIP_FIND_LINKS
	@$(INSTALL) --quiet --no-deps --no-index $(addprefix --find-links=,$(PIP_FIND_LINKS)) torch 2>/dev/null || true
else ifeq ($(shell uname)$(shell command -v nvidia-smi),Linux)
	@$(INSTALL) --no-deps --torch-backend=cpu torch || true
endif
	$(INSTALL) --editable '.[local]'
	@touch $@
