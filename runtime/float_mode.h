// The processor's floating-point mode. Kernels need the default one: to nearest, with subnormals and without traps.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { FLOAT_MODE_DEFAULT = 0x1F80, FLOAT_MODE_FLAGS = 0x3F };

static inline uint64_t float_mode_read(void) {
    return _mm_getcsr();
}

static inline void float_mode_write(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { FLOAT_MODE_DEFAULT = 0, FLOAT_MODE_FLAGS = 0 };

static inline uint64_t float_mode_read(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_write(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#elif defined(__arm__)
// The mode is FPSCR's alternative half precision, default NaN, flush-to-zero and rounding fields.
enum { FLOAT_MODE_DEFAULT = 0, FLOAT_MODE_FLAGS = ~0x07C00000 };

static inline uint64_t float_mode_read(void) {
    uint32_t mode;
    __asm__ volatile("vmrs %0, fpscr" : "=r"(mode));
    return mode;
}

static inline void float_mode_write(uint64_t mode) {
    __asm__ volatile("vmsr fpscr, %0" : : "r"((uint32_t)mode));
}
#elif defined(__wasm__)
enum { FLOAT_MODE_DEFAULT = 0, FLOAT_MODE_FLAGS = 0 }; // WebAssembly has no other

static inline uint64_t float_mode_read(void) {
    return FLOAT_MODE_DEFAULT;
}

static inline void float_mode_write(uint64_t mode) {
    (void)mode;
}
#else
#error "tdsl runs on x86-64, AArch64, 32-bit Arm and WebAssembly"
#endif

// Returns what float_mode_leave() takes. Writing the mode is slow, so neither does unless it must.
static inline uint64_t float_mode_enter(void) {
    uint64_t mode = float_mode_read();
    if ((mode & ~(uint64_t)FLOAT_MODE_FLAGS) == FLOAT_MODE_DEFAULT)
        return FLOAT_MODE_DEFAULT;
    float_mode_write(FLOAT_MODE_DEFAULT);
    return mode;
}

static inline void float_mode_leave(uint64_t mode) {
    if (mode != FLOAT_MODE_DEFAULT)
        float_mode_write(mode);
}
