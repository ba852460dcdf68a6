PYTHON ?= python3
FRAMEWORK ?= numpy
JOBS ?= 2
FRAMEWORKS := $(patsubst examples/digits_%.py,%,$(wildcard examples/digits_*.py))
NOX := .venvs/nox/bin/nox
PIP_FLAGS_chainer := --build-constraint requirements/build.txt

.PHONY: demo test bench clean

demo: .venvs/demo-$(FRAMEWORK)/ready
	.venvs/demo-$(FRAMEWORK)/bin/python examples/digits_$(FRAMEWORK).py

# Installs go one at a time, because each writes the package's metadata into src/.
test: .venvs/nox/ready
	$(NOX) --install-only $(if $(SESSIONS),--sessions $(SESSIONS))
	$(NOX) -R --parallel $(JOBS) $(if $(SESSIONS),--sessions $(SESSIONS))

bench: .venvs/nox/ready
	$(NOX) --tags bench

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
		-e ".[demo]" $(addprefix -r ,$(wildcard requirements/$*.txt))
	touch $@
