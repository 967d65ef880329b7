BIN := .venv/bin
UV := .uv/bin/uv
EXTRAS := c2pa,diffusion,evaluate,heic,ray,serve,train
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT_INSTALL := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -qq

.PHONY: demo test lock

demo: .venv/.demo-installed
	$(BIN)/facenym demo --overwrite

test: .venv/.test-installed
	command -v chromium || ($(APT_INSTALL) chromium) || $(BIN)/playwright install chromium
	command -v curl || ($(APT_INSTALL) curl)
	command -v ffprobe || ($(APT_INSTALL) --no-install-recommends ffmpeg)
	command -v initdb || ls /usr/lib/postgresql/*/bin/initdb || ($(APT_INSTALL) postgresql)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy & mypy_pid=$$!; OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile && wait $$mypy_pid

# Unlike uv.lock, this format holds no registry URL, so the lock file works with any package index.
lock: $(UV)
	$(UV) pip compile --quiet --universal --upgrade --all-extras --group dev --python-version $$(cat .python-version) \
		--no-annotate --custom-compile-command "make lock" --output-file requirements.lock pyproject.toml

$(UV):
	python3 -m venv .uv
	.uv/bin/pip install --quiet uv

# Without bytecode, every command would compile its libraries again where PYTHONDONTWRITEBYTECODE is set.
.venv/.demo-installed: .python-version pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --clear
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraints requirements.lock --editable .
	touch $@

.venv/.test-installed: .venv/.demo-installed
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraints requirements.lock --editable ".[$(EXTRAS)]" --group dev
	touch $@
