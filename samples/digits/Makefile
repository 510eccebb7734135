TDSLC ?= tdslc
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)

digits: main.o digits.o

%.o %.h: %.tdsl
	"$(TDSLC)" $< -o $*.o --header $*.h -MD

main.o: digits.h
-include $(wildcard *.d)

.PHONY: run clean
run: digits
	./digits digits.csv

clean:
	rm -f digits digits.h *.o *.d
