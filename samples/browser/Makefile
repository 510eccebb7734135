TDSLC ?= tdslc
DIGITS_CSV ?= ../digits/digits.csv
PORT ?= 8000

.PHONY: all run clean
all: digits.wasm digits.csv

%.wasm: %.tdsl
	"$(TDSLC)" $< --target wasm32-wasi -o $@

digits.csv: $(DIGITS_CSV)
	cp $< $@

run: all
	python3 -m http.server --bind 127.0.0.1 $(PORT)

clean:
	rm -f digits.wasm digits.csv
