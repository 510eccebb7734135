// Printing a tensor as PyTorch does with its default options.
#include "runtime/dtype.h"
#include "runtime/print.h"
#include "runtime/tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>

enum {
    LINE_WIDTH = 80,
    SUMMARY_THRESHOLD = 1000, // of elements, above which only each axis's edges are shown
    EDGE_ITEMS = 3,
    INDENT = sizeof "tensor(" - 1,
    ELEMENT_BYTES = 32,
};

// What the shown elements, or one component of them, have in common. Of floats, only finite ones other than 0 count.
typedef struct NumberFormat {
    double least, most;
    bool has_fractions, is_scientific;
    int width;
} NumberFormat;

typedef struct Printer {
    TextSink *sink;
    int column;
    tdsl_dtype dtype;
    int rank;
    const int64_t *shape;
    const void *elements;
    bool is_summary;
    int component;           // the one being surveyed or printed: 1 for imaginary parts, and otherwise 0
    NumberFormat formats[2]; // by component
} Printer;

static bool is_elided(const Printer *printer, int axis) {
    return printer->is_summary && printer->shape[axis] > 2 * (int64_t)EDGE_ITEMS;
}

// An elided axis shows its edges with an ellipsis between them, for which shown_index() gives -1.
static int64_t shown_count(const Printer *printer, int axis) {
    return is_elided(printer, axis) ? 2 * EDGE_ITEMS + 1 : printer->shape[axis];
}

static int64_t shown_index(const Printer *printer, int axis, int64_t place) {
    if (!is_elided(printer, axis) || place < EDGE_ITEMS)
        return place;
    return place == EDGE_ITEMS ? -1 : printer->shape[axis] - (2 * EDGE_ITEMS + 1) + place;
}

// ---- The format of an element

static void visit_shown(Printer *printer, int axis, int64_t outer, void (*visit)(Printer *, int64_t element)) {
    if (axis == printer->rank) {
        visit(printer, outer);
        return;
    }
    for (int64_t place = 0; place < shown_count(printer, axis); place++) {
        int64_t index = shown_index(printer, axis, place);
        if (index >= 0)
            visit_shown(printer, axis + 1, outer * printer->shape[axis] + index, visit);
    }
}

static bool has_float_components(const Printer *printer) {
    return tdsl_is_float(tdsl_get_component(printer->dtype));
}

static double load_component(const Printer *printer, int64_t element) {
    int64_t index = tdsl_is_complex(printer->dtype) ? 2 * element + printer->component : element;
    return tdsl_load_float(tdsl_get_component(printer->dtype), printer->elements, index);
}

static int spell_float(const NumberFormat *format, double value, char *text) {
    if (!isfinite(value))
        return snprintf(text, ELEMENT_BYTES, "%s", isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
    snprintf(text, ELEMENT_BYTES, format->is_scientific ? "%.4e" : format->has_fractions ? "%.4f" : "%.0f.", value);
    normalize_decimal_point(text);
    return (int)strlen(text);
}

static int spell(const Printer *printer, int64_t element, char *text) {
    if (has_float_components(printer))
        return spell_float(&printer->formats[printer->component], load_component(printer, element), text);
    int64_t value = tdsl_load_integer(printer->dtype, printer->elements, element);
    if (printer->dtype == TDSL_BOOL)
        return snprintf(text, ELEMENT_BYTES, "%s", value ? "True" : "False");
    return snprintf(text, ELEMENT_BYTES, "%" PRId64, value);
}

// 0 for an element that has no say in the format.
static double magnitude_of(const Printer *printer, int64_t element) {
    double value = load_component(printer, element);
    return isfinite(value) ? fabs(value) : 0;
}

static void survey_range(Printer *printer, int64_t element) {
    double magnitude = magnitude_of(printer, element);
    if (magnitude == 0)
        return;
    NumberFormat *format = &printer->formats[printer->component];
    format->least = magnitude < format->least ? magnitude : format->least;
    format->most = magnitude > format->most ? magnitude : format->most;
    format->has_fractions |= magnitude < 0x1p52 && magnitude != (double)(int64_t)magnitude;
}

static void survey_width(Printer *printer, int64_t element) {
    if (has_float_components(printer) && magnitude_of(printer, element) == 0)
        return;
    char text[ELEMENT_BYTES];
    int width = spell(printer, element, text);
    NumberFormat *format = &printer->formats[printer->component];
    format->width = width > format->width ? width : format->width;
}

static void choose_format(Printer *printer, int component) {
    NumberFormat *format = &printer->formats[component];
    *format = (NumberFormat){.least = INFINITY, .width = 1};
    printer->component = component;
    if (has_float_components(printer))
        visit_shown(printer, 0, 0, survey_range);
    format->is_scientific = format->most / format->least > 1000 || format->most > 1e8 || format->least < 1e-4;
    visit_shown(printer, 0, 0, survey_width);
}

// ---- Layout

static void put(Printer *printer, const char *text) {
    printer->column += tdsl_write_text(printer->sink, "%s", text);
}

static void put_separator(Printer *printer, int newlines, int indent) {
    put(printer, newlines ? "," : ", ");
    for (int i = 0; i < newlines; i++)
        tdsl_write_text(printer->sink, "\n");
    if (newlines)
        printer->column = tdsl_write_text(printer->sink, "%*s", indent, "");
}

static void put_element(Printer *printer, int64_t element) {
    char text[ELEMENT_BYTES];
    printer->component = 0;
    spell(printer, element, text);
    printer->column += tdsl_write_text(printer->sink, "%*s", printer->formats[0].width, text);
    if (!tdsl_is_complex(printer->dtype))
        return;
    printer->component = 1;
    spell(printer, element, text);
    printer->column += tdsl_write_text(printer->sink, "%s%sj", *text == '-' ? "" : "+", text);
}

// Includes the separator.
static int get_element_width(const Printer *printer) {
    return printer->formats[0].width + 2 + (tdsl_is_complex(printer->dtype) ? printer->formats[1].width + 1 : 0);
}

static void put_elements(Printer *printer, int axis, int64_t outer) {
    if (axis == printer->rank) {
        put_element(printer, outer);
        return;
    }
    int inner_axes = printer->rank - 1 - axis, per_line = (LINE_WIDTH - INDENT - axis) / get_element_width(printer);
    put(printer, "[");
    for (int64_t place = 0; place < shown_count(printer, axis); place++) {
        if (place)
            put_separator(printer, inner_axes ? inner_axes : per_line < 1 || place % per_line == 0, INDENT + axis + 1);
        int64_t index = shown_index(printer, axis, place);
        if (index < 0)
            put(printer, inner_axes ? "..." : " ...");
        else
            put_elements(printer, axis + 1, outer * printer->shape[axis] + index);
    }
    put(printer, "]");
}

static void put_suffix(Printer *printer, const char *suffix) {
    put_separator(printer, printer->column + (int)strlen(suffix) + 2 > LINE_WIDTH, INDENT);
    put(printer, suffix);
}

static void put_suffixes(Printer *printer, bool is_empty, const char *last) {
    char suffix[SHAPE_TEXT_BYTES + sizeof "size=()"];
    printer->column += 2; // as PyTorch reckons the length of the elements' last line
    if (is_empty && printer->rank != 1) {
        snprintf(suffix, sizeof suffix, "size=(%s)", tdsl_shape_text(printer->rank, printer->shape).text);
        put_suffix(printer, suffix);
    }
    bool is_inferred =
        !is_empty && (printer->dtype == TDSL_I64 || printer->dtype == TDSL_BOOL || printer->dtype == TDSL_C64);
    if (printer->dtype != TDSL_F32 && !is_inferred) {
        snprintf(suffix, sizeof suffix, "dtype=torch.%s", tdsl_dtypes[printer->dtype].torch_name);
        put_suffix(printer, suffix);
    }
    if (*last)
        put_suffix(printer, last);
}

static void print_tensor(Printer printer, const char *suffix) {
    int64_t count = 0;
    tdsl_count_elements(printer.rank, printer.shape, &count);
    printer.is_summary = count > SUMMARY_THRESHOLD;
    lock_sink(printer.sink);
    put(&printer, "tensor(");
    if (count) {
        for (int component = 0; component <= tdsl_is_complex(printer.dtype); component++)
            choose_format(&printer, component);
        put_elements(&printer, 0, 0);
    } else {
        put(&printer, "[]");
    }
    put_suffixes(&printer, count == 0, suffix);
    put(&printer, ")");
    unlock_sink(printer.sink);
}

void tdsl_write_tensor(TextSink *sink, tdsl_dtype dtype, int rank, const int64_t *shape, const void *elements,
                       const char *suffix) {
    print_tensor((Printer){.sink = sink, .dtype = dtype, .rank = rank, .shape = shape, .elements = elements}, suffix);
}

void tdsl_print_tensor(int64_t dtype, int64_t rank, const int64_t *shape, const void *elements, const char *suffix) {
    tdsl_write_tensor(&(TextSink){.file = stdout}, dtype, (int)rank, shape, elements, suffix);
}

tdsl_status tdsl_tensor_print(tdsl_context *context, const tdsl_tensor *tensor, FILE *file) {
    tdsl_context *call = tdsl_begin_v1(context);
    if (!call)
        return TDSL_ERROR_BUSY;
    if (tdsl_require_host_memory(call, tensor))
        return tdsl_end(call);
    tdsl_write_tensor(&(TextSink){.file = file}, tensor->dtype, tensor->rank, tensor->shape, tensor->data, "");
    if (fputc('\n', file) == EOF || ferror(file))
        tdsl_fail(call, TDSL_ERROR_FILE, "cannot print the tensor: %s", strerror(errno));
    return tdsl_end(call);
}
