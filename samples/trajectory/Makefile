TDSLC ?= tdslc
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)

pendulum: main.o pendulum.o

%.o %.h: %.tdsl
	"$(TDSLC)" $< -o $*.o --header $*.h -MD

main.o: pendulum.h
-include $(wildcard *.d)

.PHONY: run clean
run: pendulum
	./pendulum

clean:
	rm -f pendulum pendulum.h *.o *.d
