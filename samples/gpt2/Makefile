# make generate   continues PROMPT
# make train      fine-tunes on TEXT, and saves CHECKPOINT
# make check      compares with the transformers library
# make bench      times it beside PyTorch and ONNX Runtime

MODEL ?= openai-community/gpt2
PROMPT ?= The best way to learn a language is
COUNT ?= 50
TEXT ?= README.md
CHECKPOINT ?= tuned.safetensors
STEPS ?= 20
BATCH ?= 4
LENGTH ?= 64
RATE ?= 1e-4
export MODEL PROMPT WEIGHTS

# The repository's own build, where there is one, or else an installed tdsl.
ifneq ($(wildcard ../../build/tdsl-uninstalled.pc),)
TDSLC ?= ../../build/tdslc
PKG_CONFIG ?= PKG_CONFIG_PATH=../../build pkg-config
endif
TDSLC ?= tdslc
PKG_CONFIG ?= pkg-config
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell $(PKG_CONFIG) --cflags tdsl)
LDLIBS += $(shell $(PKG_CONFIG) --libs tdsl)
TDSLFLAGS ?= --cpu native

TDSL_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tdsl/gpt2
PYTHON = "$(TDSL_VENV)/bin/python" -B
# Runs in a recipe, because $(shell) doesn't receive exported variables such as MODEL before GNU Make 4.4.
SET_WEIGHTS = WEIGHTS=$${WEIGHTS:-$$($(PYTHON) text.py weights)}
SHELL = bash
.SHELLFLAGS = -o pipefail -c

gpt2: main.o inference.o training.o
	$(CC) $(LDFLAGS) $^ $(LDLIBS) -o $@

%.o %.h: %.tdsl
	"$(TDSLC)" $< -o $*.o --header $*.h -MD $(TDSLFLAGS)

main.o: inference.h training.h
bandwidth: CFLAGS += -O3 -march=native -fopenmp
-include $(wildcard *.d)

.PHONY: generate train check bench text-packages peers-packages clean
generate: gpt2 text-packages
	@$(SET_WEIGHTS) && $(PYTHON) text.py encode "$$PROMPT" | \
	    ./gpt2 generate "$$WEIGHTS" $(COUNT) | $(PYTHON) text.py decode "$$PROMPT"

train: gpt2 text-packages
	@$(SET_WEIGHTS) && $(PYTHON) text.py batches "$(TEXT)" $(STEPS) $(BATCH) $(LENGTH) | \
	    ./gpt2 train "$$WEIGHTS" "$(CHECKPOINT)" $(STEPS) $(BATCH) $(RATE)

check: gpt2 peers-packages
	$(PYTHON) check.py

bench: gpt2 bandwidth peers-packages
	$(PYTHON) bench.py

text-packages peers-packages: %-packages:
	@[ -x "$(TDSL_VENV)/bin/pip" ] || python3 -m venv "$(TDSL_VENV)"
	@echo "Installing what $(TDSL_VENV) lacks of $*-requirements.txt" >&2
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --requirement $*-requirements.txt >&2

clean:
	rm -f gpt2 inference.h training.h bandwidth *.o *.d
