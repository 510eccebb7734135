// The sine and cosine that generated code calls for large arguments. MinGW's reduce an argument with only 66 bits of
// pi.
#include <math.h>
#include <stdint.h>

typedef unsigned __int128 Uint128;

// The bits of 2 / pi, most significant first. The binary point follows the first word.
static const uint64_t TWO_OVER_PI[] = {0x0000000000000000, 0xA2F9836E4E441529, 0xFC2757D1F534DDC0, 0xDB6295993C439041,
                                       0xFE5163ABDEBBC561, 0xB7246E3A424DD2E0, 0x06492EEA09D1921C, 0xFE1DEB1CB129A73E,
                                       0xE88235F52EBB4484, 0xE99C7026B45F7E41, 0x3991D639835339F4, 0x9C845F8BBDF9283B,
                                       0x1FF897FFDE05980F, 0xEF2F118B5A0A6D1F, 0x6D367ECF27CB09B7, 0x4F463F669E5FEA2D,
                                       0x7527BAC7EBE5F17B, 0x3D0739F78A5292EA, 0x6BFB5FB11F8D5D08, 0x56033046FC7B6BAB};

static uint64_t read_two_over_pi(int bit_index) {
    const uint64_t *words = TWO_OVER_PI + bit_index / 64;
    return (uint64_t)(((Uint128)words[0] << 64 | words[1]) >> (64 - bit_index % 64));
}

// Payne-Hanek reduction. Returns x / (pi / 2) modulo 4, with 126 fraction bits, for a finite |x| >= 1.
static Uint128 count_quadrants(double x) {
    int exponent;
    uint64_t significand = (uint64_t)ldexp(frexp(fabs(x), &exponent), 53);
    int bit_index = exponent - 53 + 62; // the earlier bits contribute multiples of 4
    Uint128 window = (Uint128)read_two_over_pi(bit_index) << 64 | read_two_over_pi(bit_index + 64);
    Uint128 quadrants = significand * window + ((Uint128)significand * read_two_over_pi(bit_index + 128) >> 64);
    return x < 0 ? -quadrants : quadrants;
}

// Returns sin(x + shift * pi / 2).
static double compute_shifted_sine(double x, unsigned shift) {
    if (!isfinite(x) || fabs(x) < 1)
        return shift ? cos(x) : sin(x);
    Uint128 quadrants = count_quadrants(x);
    unsigned nearest = (unsigned)((quadrants + ((Uint128)1 << 125)) >> 126) + shift;
    long double angle = (long double)(__int128)(quadrants << 2) * 0x1p-128L * 1.57079632679489661923132169163975144L;
    long double y = nearest & 1 ? cosl(angle) : sinl(angle);
    return (double)(nearest & 2 ? -y : y);
}

double tdsl_sin(double x) {
    return compute_shifted_sine(x, 0);
}

double tdsl_cos(double x) {
    return compute_shifted_sine(x, 1);
}

float tdsl_sinf(float x) {
    return (float)tdsl_sin(x);
}

float tdsl_cosf(float x) {
    return (float)tdsl_cos(x);
}
