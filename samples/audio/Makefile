TDSLC ?= tdslc
INPUT ?= in.f32
OUTPUT ?= out.f32
CFLAGS ?= -O2 -Wall
CPPFLAGS += $(shell pkg-config --cflags tdsl)
LDLIBS += $(shell pkg-config --libs tdsl)

wah: main.o wah.o

%.o %.h: %.tdsl
	"$(TDSLC)" $< -o $*.o --header $*.h -MD

main.o: wah.h
-include $(wildcard *.d)

.PHONY: run clean
# Mono 32-bit floats at 48 kHz, as `sox in.wav -t f32 -r 48000 -c 1 in.f32` writes them.
run: wah
	./wah < "$(INPUT)" > "$(OUTPUT)"

clean:
	rm -f wah wah.h *.o *.d
