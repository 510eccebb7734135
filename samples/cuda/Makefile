TDSLC ?= tdslc
CFLAGS ?= -O2 -Wall
CPPFLAGS += -I. $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)

main: main.o nn.o

%.o %.h: %.tdsl
	"$(TDSLC)" $< --device cuda -o $*.o --header $*.h

%.ptx %.json: %.tdsl
	"$(TDSLC)" $< --device cuda -o $*.ptx --manifest $*.json

main.o: nn.h

.PHONY: run clean
run: launch.py main nn.ptx
	./main
	python3 $<

clean:
	rm -f main nn.h nn.ptx nn.json *.o
