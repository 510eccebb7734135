TDSLC ?= tdslc
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)

atoms: main.o atoms.o

%.o %.h: %.tdsl
	"$(TDSLC)" $< -o $*.o --header $*.h -MD

main.o: atoms.h
-include $(wildcard *.d)

.PHONY: run clean
run: atoms
	./atoms

clean:
	rm -f atoms atoms.h *.o *.d
