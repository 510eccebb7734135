# make generate   answers PROMPT
# make check      compares each format with the transformers library
# make bench      times each format beside llama.cpp

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is a compiler?
COUNT ?= 200
TEMPERATURE ?= 0
FORMAT ?= q8_0
FORMATS = bf16 q8_0 q4_0
export MODEL PROMPT

# The repository's own build, where there is one, or else an installed tdsl.
ifneq ($(wildcard ../../build/tdsl-uninstalled.pc),)
TDSLC ?= ../../build/tdslc
PKG_CONFIG ?= PKG_CONFIG_PATH=../../build pkg-config
endif
TDSLC ?= tdslc
PKG_CONFIG ?= pkg-config
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell $(PKG_CONFIG) --cflags tdsl)
LDLIBS += $(shell $(PKG_CONFIG) --libs tdsl) -lm
TDSLFLAGS ?= --cpu native

TDSL_VENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tdsl/llama
PYTHON = "$(TDSL_VENV)/bin/python" -B
WEIGHTS ?= model.safetensors
SHELL = bash
.SHELLFLAGS = -o pipefail -c

all: llama-$(FORMAT)

$(FORMATS:%=llama-%): llama-%: main.o %.o
	$(CC) $(LDFLAGS) $^ $(LDLIBS) -o $@

$(FORMATS:%=%.o): %.o: llama.tdsl model.py $(WEIGHTS)
	"$(TDSLC)" $< --bind "$(WEIGHTS)" $(if $(filter q%,$*),--quantize $*) -o $@ $(TDSLFLAGS)

llama.h: llama.tdsl model.py $(WEIGHTS)
	"$(TDSLC)" $< --bind "$(WEIGHTS)" --header $@ $(TDSLFLAGS)

main.o: llama.h

model.safetensors: | text-packages
	path=$$($(PYTHON) text.py weights) && ln -sf "$$path" $@

.PHONY: all generate check bench text-packages check-packages bench-packages clean
generate: llama-$(FORMAT) text-packages
	@$(PYTHON) text.py encode "$$PROMPT" | \
	    ./llama-$(FORMAT) generate $(COUNT) $(TEMPERATURE) $$($(PYTHON) text.py end-token) | $(PYTHON) text.py decode

check: $(FORMATS:%=llama-%) check-packages
	$(PYTHON) check.py "$(TDSLC)" "$(WEIGHTS)"

bench: $(FORMATS:%=llama-%) bench-packages
	$(PYTHON) bench.py "$(WEIGHTS)"

text-packages check-packages bench-packages: %-packages:
	@[ -x "$(TDSL_VENV)/bin/pip" ] || python3 -m venv "$(TDSL_VENV)"
	@echo "Installing what $(TDSL_VENV) lacks of $*-requirements.txt" >&2
	@$(PYTHON) -m pip install --quiet --disable-pip-version-check --requirement $*-requirements.txt >&2

clean:
	rm -f $(FORMATS:%=llama-%) llama.h *.o
	[ ! -L model.safetensors ] || rm model.safetensors
