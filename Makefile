PYTHON ?= python3
FRAMEWORK ?= numpy
JOBS ?= 2
FRAMEWORKS := $(patsubst examples/digits_%.py,%,$(wildcard examples/digits_*.py))
NOX := .venvs/nox/bin/nox
PIP_FLAGS_chainer := --build-constraint requirements/build.txt

DEMO := .venvs/demo-$(FRAMEWORK)/bin
RUN := runs/digits-$(FRAMEWORK)
PYTHONS := 3.7 3.11
export PATH := $(CURDIR)/.venvs/bin:$(PATH)

.PHONY: demo check test docs bench pythons rclone chromium clean

demo: .venvs/demo-$(FRAMEWORK)/ready
	$(DEMO)/python examples/digits_$(FRAMEWORK).py
	$(DEMO)/stepsignal summary $(RUN)
	$(DEMO)/stepsignal plot $(RUN) --name loss --name eval/accuracy -o $(RUN).png
	$(DEMO)/stepsignal plot $(RUN) -o $(RUN).html
	@echo "The picture is $(RUN).png. For the interactive page, open file://$(CURDIR)/$(RUN).html"

check: .venvs/nox/ready
	$(NOX) --install-only --parallel $(JOBS) --sessions lint quick
	$(NOX) -R --parallel $(JOBS) --sessions lint quick

# All installs come first, so that none rewrites the metadata in src/ under a running test.
test: .venvs/nox/ready pythons rclone chromium
	$(NOX) --install-only --parallel $(JOBS) $(if $(SESSIONS),--sessions $(SESSIONS))
	$(NOX) -R --parallel $(JOBS) $(if $(SESSIONS),--sessions $(SESSIONS))
	@for version in $(PYTHONS); do python$$version -c "" 2>/dev/null || echo \
		"Skipped the sessions that need Python $$version. Install it, pyenv with it, or micromamba."; done
	@command -v rclone >/dev/null || echo \
		"Skipped the tests on an S3 server, which need rclone. Install it, or micromamba."
	@command -v chromium >/dev/null || echo "Skipped the tests in a browser, which need chromium."

docs: .venvs/nox/ready
	$(NOX) --sessions docs

bench: .venvs/nox/ready pythons rclone chromium
	$(NOX) --tags bench

pythons:
	@for version in $(PYTHONS); do scripts/provide-python $$version || true; done

rclone:
	@scripts/provide-rclone || true

chromium:
	@scripts/provide-chromium || true

clean:
	rm -rf .venvs .nox build

.venvs/nox/ready: requirements/nox.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	touch $@

.venvs/demo-%/ready: pyproject.toml $(wildcard requirements/*.txt)
	$(if $(filter $*,$(FRAMEWORKS)),,$(error FRAMEWORK must be one of: $(FRAMEWORKS); got $*))
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade pip
	$(@D)/bin/pip install --quiet --no-compile $(PIP_FLAGS_$*) \
		-e ".[demo,cli]" $(addprefix -r ,$(wildcard requirements/$*.txt))
	touch $@
