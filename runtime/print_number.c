// Printing text, and numbers as Python's format() does.
#include "runtime/abi.h"
#include "runtime/dtype.h"
#include "runtime/print.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// No f64 has more digits than this after the point, nor as many as 320 before it.
enum { MAX_PRECISION = 1100, NUMBER_BYTES = MAX_PRECISION + 320 };

// [[fill]align][sign][z][#][0][width][grouping][.precision][type]
typedef struct Format {
    char fill[5]; // one character of UTF-8
    char align, sign, grouping, type;
    bool drops_sign_of_zero, is_alternate;
    int width, precision; // the precision is -1 if there is none
} Format;

typedef struct Number {
    bool is_negative;
    char prefix[3];
    char text[NUMBER_BYTES];
    int digit_count; // of those that open the text and may be grouped
    int group_length;
} Number;

static char accept(const char **text, const char *choices) {
    if (!**text || !strchr(choices, **text))
        return 0;
    return *(*text)++;
}

static int accept_count(const char **text) {
    int count = 0;
    for (; isdigit((unsigned char)**text); ++*text)
        count = count < 100000000 ? count * 10 + (**text - '0') : count;
    return count;
}

static Format parse_format(const char *text) {
    Format format = {.precision = -1};
    size_t fill_length = *text != 0;
    while (fill_length < 4 && (text[fill_length] & 0xC0) == 0x80)
        fill_length++;
    if (text[fill_length] && strchr("<>=^", text[fill_length])) {
        memcpy(format.fill, text, fill_length);
        text += fill_length;
    }
    format.align = accept(&text, "<>=^");
    format.sign = accept(&text, "+- ");
    format.drops_sign_of_zero = accept(&text, "z");
    format.is_alternate = accept(&text, "#");
    bool pads_with_zeros = !format.fill[0] && accept(&text, "0");
    if (!format.fill[0])
        format.fill[0] = pads_with_zeros ? '0' : ' ';
    if (!format.align)
        format.align = pads_with_zeros ? '=' : '>';
    format.width = accept_count(&text);
    format.grouping = accept(&text, ",_");
    if (accept(&text, "."))
        format.precision = accept_count(&text);
    if (format.precision > MAX_PRECISION)
        format.precision = MAX_PRECISION;
    format.type = *text;
    return format;
}

// ---- Digits

static void spell_integer(Number *number, int64_t value, const Format *format) {
    unsigned base = format->type == 'b' ? 2 : format->type == 'o' ? 8 : tolower(format->type) == 'x' ? 16 : 10;
    uint64_t magnitude = value < 0 ? -(uint64_t)value : (uint64_t)value;
    number->is_negative = value < 0;
    number->group_length = base == 10 ? 3 : 4;
    if (format->is_alternate && base != 10)
        snprintf(number->prefix, sizeof number->prefix, "0%c", format->type);
    number->digit_count = 1;
    for (uint64_t rest = magnitude / base; rest; rest /= base)
        number->digit_count++;
    for (int i = number->digit_count - 1; i >= 0; i--, magnitude /= base)
        number->text[i] = "0123456789abcdef"[magnitude % base];
}

static void spell_scientific(char *text, double magnitude, int digits) {
    snprintf(text, NUMBER_BYTES, "%.*e", digits - 1, magnitude);
}

// With the fewest digits that read back as the same value. Returns how many that is.
static int spell_shortest(char *text, double magnitude) {
    for (int digits = 1;; digits++) {
        spell_scientific(text, magnitude, digits);
        // Above a power of two the values are further apart, so there a further decimal may do where the nearest won't.
        char *last = strchr(text, 'e') - 1;
        if (strtod(text, NULL) < magnitude && *last < '9')
            ++*last;
        if (strtod(text, NULL) == magnitude)
            return digits;
    }
}

static void drop_trailing_zeros(char *text, bool keeps_a_decimal) {
    char *point = strchr(text, '.'), *exponent = text + strcspn(text, "e"), *end = exponent;
    if (!point)
        return;
    while (end[-1] == '0' && !(keeps_a_decimal && end == point + 2))
        end--;
    memmove(end == point + 1 ? point : end, exponent, strlen(exponent) + 1);
}

// With no type: repr(), or with a precision 'g', but never looking like an integer.
static void spell_untyped(char *text, double magnitude, const Format *format) {
    bool is_repr = format->precision < 0;
    int digits = is_repr ? spell_shortest(text, magnitude) : format->precision + !format->precision;
    if (!is_repr)
        spell_scientific(text, magnitude, digits);
    int exponent = (int)strtol(strchr(text, 'e') + 1, NULL, 10), decimals = digits - 1 - exponent;
    bool is_fixed = exponent >= -4 && exponent < (is_repr ? 16 : digits - 1);
    if (is_fixed)
        snprintf(text, NUMBER_BYTES, "%.*f", decimals > 1 ? decimals : 1, magnitude);
    else if (format->is_alternate && digits == 1)
        snprintf(text, NUMBER_BYTES, "%#.0e", magnitude);
    normalize_decimal_point(text);
    if (!format->is_alternate)
        drop_trailing_zeros(text, is_fixed);
}

static void spell_typed(char *text, double magnitude, const Format *format) {
    int precision = format->precision < 0 ? 6 : format->precision;
    switch (tolower(format->type)) {
    case 'e': snprintf(text, NUMBER_BYTES, format->is_alternate ? "%#.*e" : "%.*e", precision, magnitude); break;
    case 'f':
    case '%': snprintf(text, NUMBER_BYTES, format->is_alternate ? "%#.*f" : "%.*f", precision, magnitude); break;
    default: snprintf(text, NUMBER_BYTES, format->is_alternate ? "%#.*g" : "%.*g", precision, magnitude);
    }
    normalize_decimal_point(text);
}

static void spell_float(Number *number, double value, const Format *format) {
    double magnitude = fabs(value) * (format->type == '%' ? 100 : 1);
    if (format->type || !isfinite(magnitude))
        spell_typed(number->text, magnitude, format);
    else
        spell_untyped(number->text, magnitude, format);
    bool is_zero = strspn(number->text, "0.") == strcspn(number->text, "e");
    number->is_negative = signbit(value) && !isnan(value) && !(is_zero && format->drops_sign_of_zero);
    number->digit_count = (int)strspn(number->text, "0123456789");
    number->group_length = 3;
    if (format->type == '%')
        number->text[strlen(number->text)] = '%';
}

// ---- Layout

static int grouped_length(const Number *number, int digit_count, const Format *format) {
    return digit_count + (format->grouping && digit_count ? (digit_count - 1) / number->group_length : 0);
}

static void print_digits(TextSink *sink, const Number *number, int digit_count, const Format *format) {
    for (int left = digit_count; left > 0; left--) {
        tdsl_write_text(sink, "%c", left > number->digit_count ? '0' : number->text[number->digit_count - left]);
        if (format->grouping && left > 1 && (left - 1) % number->group_length == 0)
            tdsl_write_text(sink, "%c", format->grouping);
    }
}

static void print_fill(TextSink *sink, const Format *format, int count) {
    for (int i = 0; i < count; i++)
        tdsl_write_text(sink, "%s", format->fill);
}

static void print_aligned(TextSink *sink, const Number *number, const Format *format) {
    const char *sign = number->is_negative ? "-" : format->sign == '+' ? "+" : format->sign == ' ' ? " " : "";
    const char *rest = number->text + number->digit_count;
    int room = format->width - (int)(strlen(sign) + strlen(number->prefix) + strlen(rest));
    // Leading zeros are grouped like any other digits.
    int digit_count = number->digit_count;
    while (digit_count && format->align == '=' && format->fill[0] == '0' &&
           grouped_length(number, digit_count, format) < room)
        digit_count++;
    int padding = room - grouped_length(number, digit_count, format);
    int before = format->align == '>' ? padding : format->align == '^' ? padding / 2 : 0;
    int between = format->align == '=' ? padding : 0;
    print_fill(sink, format, before);
    tdsl_write_text(sink, "%s%s", sign, number->prefix);
    print_fill(sink, format, between);
    print_digits(sink, number, digit_count, format);
    tdsl_write_text(sink, "%s", rest);
    print_fill(sink, format, padding - before - between);
}

void tdsl_write_number(TextSink *sink, tdsl_dtype dtype, const void *element, const char *format_text) {
    if (dtype == TDSL_BOOL && !*format_text) {
        tdsl_write_text(sink, "%s", tdsl_load_integer(TDSL_BOOL, element, 0) ? "True" : "False");
        return;
    }
    Format format = parse_format(format_text);
    Number number = {0};
    if (tdsl_is_float(dtype))
        spell_float(&number, tdsl_load_float(dtype, element, 0), &format);
    else if (format.type && strchr("eEfFgG%", format.type))
        spell_float(&number, (double)tdsl_load_integer(dtype, element, 0), &format);
    else
        spell_integer(&number, tdsl_load_integer(dtype, element, 0), &format);
    for (char *letter = number.text; isupper(format.type) && *letter; letter++)
        *letter = (char)(*letter >= 'a' ? *letter - 'a' + 'A' : *letter); // toupper('i') depends on the locale
    lock_sink(sink);
    print_aligned(sink, &number, &format);
    unlock_sink(sink);
}

void tdsl_print_number(int64_t dtype, const void *element, const char *format) {
    tdsl_write_number(&(TextSink){.file = stdout}, dtype, element, format);
}

void tdsl_print_text(const char *text) {
    fputs(text, stdout);
    if (*text && text[strlen(text) - 1] == '\n')
        fflush(stdout);
}
