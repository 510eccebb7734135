TDSLC ?= tdslc
DIGITS_CSV ?= ../digits/digits.csv
CC = arm-none-eabi-gcc
CFLAGS ?= -Os -Wall
CPPFLAGS += -I$(shell pkg-config --variable=runtimes tdsl)/thumbv7em-none-eabihf
TARGET_ARCH = -mcpu=cortex-m4 -mfloat-abi=hard --specs=picolibc.specs

# For picolibc's linker script, which fails if the program doesn't fit. The addresses are those of Arm's MPS2 board.
MEMORY = __flash=0 __flash_size=64K __ram=0x20000000 __ram_size=32K __stack_size=3K
LDFLAGS += --oslib=semihost --crt0=semihost -Wl,-z,noexecstack $(MEMORY:%=-Wl,--defsym=%)

digits.elf: main.o digits.a
	$(LINK.o) $^ -lm -o $@
	arm-none-eabi-size $@

%.a %.h: %.tdsl
	"$(TDSLC)" $< --target thumbv7em-none-eabihf -o $*.a --header $*.h -MD

main.o: digits.h
-include $(wildcard *.d)

digits.csv: $(DIGITS_CSV)
	cp $< $@

.PHONY: run clean
run: digits.elf digits.csv
	qemu-system-arm -machine mps2-an386 -nographic -monitor none -serial none -semihosting -kernel digits.elf

clean:
	rm -f digits.elf digits.csv digits.h *.a *.o *.d
