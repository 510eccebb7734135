// The command line.
#include "driver/options.h"

#include "passes/cpu/backend.h"
#include "passes/gpu/backend.h"
#include "passes/host/signature.h"
#include "passes/pipeline.h"
#include "runtime/checkpoint.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

static const char HELP[] =
    "Usage: tdslc FILE.tdsl -o OUTPUT [OPTION...]        compile\n"
    "       tdslc check FILE.tdsl [OPTION...]            print the signatures, and make no code\n"
    "       tdslc run FILE.tdsl [NAME=VALUE...]          compile a function, call it and print the results\n"
    "       tdslc bench FILE.tdsl [NAME=VALUE...]        time a function and each of its kernels\n"
    "\n"
    "Outputs:\n"
    "  -o FILE              .o; .a, .so, .dll or .wasm, which include the runtime; .s or .ll\n"
    "                       for `run`: .npy or .safetensors\n"
    "  --header FILE        the C header\n"
    "  --manifest FILE      the same facts as JSON\n"
    "  -MD, -MF FILE        a Makefile rule that names the inputs, in OUTPUT.d or in FILE\n"
    "  --prefix NAME        symbols are NAME_FUNCTION; by default the file's stem\n"
    "\n"
    "Inputs:\n"
    "  --entry NAME         only this function; may be repeated\n"
    "  --backward F:X,Y     compile the gradients of the function F's parameters X and Y instead\n"
    "  -D NAME=VALUE        override a constant, or fix a run-time size\n"
    "  -I DIRECTORY         look for imports here too\n"
    "  --bind FILE          make constants of the parameters that a .safetensors file names;\n"
    "                       for shards, FILE is their index.json\n"
    "  --bind-partial       allow a checkpoint that has only part of a record, or more layers\n"
    "  --quantize FORMAT    store the bound weights of linear layers and embeddings as q8_0 or q4_0\n"
    "\n"
    "Processors:\n"
    "  --cpu NAME           `native`, or a name such as avx2 or znver4; by default an x86-64\n"
    "                       object holds AVX-512, AVX2 and baseline code\n"
    "  --target TRIPLE      x86_64-linux-gnu, aarch64-linux-gnu, x86_64-w64-mingw32,\n"
    "                       wasm32-wasi or thumbv7em-none-eabihf; by default this machine's\n"
    "  --runtime FILE       the libtdsl.a for a library; by default the one installed for the target\n"
    "  --device NAME        cpu or cuda\n"
    "  --gpu-arch LIST      the GPUs to compile for; sm_80,sm_90a by default, with PTX for later ones\n"
    "\n"
    "Debugging:\n"
    "  -g                   line tables, so that debuggers and profilers show the source's lines\n"
    "  --check-finite       a call fails at the first operation that produces a NaN or an infinity\n"
    "\n"
    "Looking inside:\n"
    "  --explain            print where the time and the memory go, and then each distinct kernel\n"
    "  --explain-kernels    print every kernel, why it ends where it does, and the workspace\n"
    "  --explain=FILE.dot   draw them for Graphviz\n"
    "  --dump PASS          print the program after a pass\n"
    "  --help, --version\n"
    "\n"
    "A VALUE is a number, a literal such as [[1,2],[3,4]], or a .npy or .safetensors file.\n"
    "A .safetensors or index.json file with no NAME= gives every parameter that it names.\n";

enum {
    OPERAND = 1,
    OPTION_HEADER = 256,
    OPTION_MANIFEST,
    OPTION_PREFIX,
    OPTION_ENTRY,
    OPTION_BIND,
    OPTION_BIND_PARTIAL,
    OPTION_QUANTIZE,
    OPTION_CPU,
    OPTION_TARGET,
    OPTION_RUNTIME,
    OPTION_DEVICE,
    OPTION_GPU_ARCH,
    OPTION_EXPLAIN,
    OPTION_EXPLAIN_KERNELS,
    OPTION_CHECK_FINITE,
    OPTION_BACKWARD,
    OPTION_DUMP,
    OPTION_VERSION,
};

static const struct option LONG_OPTIONS[] = {
    {"backward", required_argument, NULL, OPTION_BACKWARD},
    {"check-finite", no_argument, NULL, OPTION_CHECK_FINITE},
    {"explain-kernels", no_argument, NULL, OPTION_EXPLAIN_KERNELS},
    {"header", required_argument, NULL, OPTION_HEADER},
    {"manifest", required_argument, NULL, OPTION_MANIFEST},
    {"prefix", required_argument, NULL, OPTION_PREFIX},
    {"entry", required_argument, NULL, OPTION_ENTRY},
    {"bind", required_argument, NULL, OPTION_BIND},
    {"bind-partial", no_argument, NULL, OPTION_BIND_PARTIAL},
    {"quantize", required_argument, NULL, OPTION_QUANTIZE},
    {"cpu", required_argument, NULL, OPTION_CPU},
    {"target", required_argument, NULL, OPTION_TARGET},
    {"runtime", required_argument, NULL, OPTION_RUNTIME},
    {"device", required_argument, NULL, OPTION_DEVICE},
    {"gpu-arch", required_argument, NULL, OPTION_GPU_ARCH},
    {"explain", optional_argument, NULL, OPTION_EXPLAIN},
    {"dump", required_argument, NULL, OPTION_DUMP},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, OPTION_VERSION},
    {0},
};

typedef struct OptionParser {
    Compiler *compiler;
    int count;
    char **arguments;
    Options options;
    StringList operands;
    const char *cpu, *triple, *gpu_architectures;
    bool has_md_option, has_g_option;
} OptionParser;

// From the last dot of the file's name, or else empty.
static const char *get_extension(const char *path) {
    const char *dot = strrchr(basename(path), '.');
    return dot ? dot : path + strlen(path);
}

OutputFormat get_file_format(const char *path) {
    static const struct {
        const char *extension;
        OutputFormat format;
    } FORMATS[] = {
        {".o", FORMAT_OBJECT},    {".a", FORMAT_ARCHIVE},   {".so", FORMAT_SHARED},
        {".dll", FORMAT_SHARED},  {".wasm", FORMAT_SHARED}, {".s", FORMAT_ASSEMBLY},
        {".ll", FORMAT_LLVM_IR},  {".cu", FORMAT_CUDA},     {".ptx", FORMAT_PTX},
        {".cubin", FORMAT_CUBIN}, {".npy", FORMAT_NPY},     {".safetensors", FORMAT_SAFETENSORS},
    };
    for (int i = 0; i < COUNT_OF(FORMATS); i++)
        if (strcmp(get_extension(path), FORMATS[i].extension) == 0)
            return FORMATS[i].format;
    return FORMAT_NONE;
}

static void set_once(OptionParser *p, const char **setting, const char *option, const char *value) {
    if (*setting)
        fail(p->compiler, "%s is given twice", option);
    if (!*value)
        fail(p->compiler, "%s needs a value", option);
    *setting = value;
}

// getopt reads -MD and -MF as -M with a value.
static void parse_dependency_option(OptionParser *p, const char *rest) {
    if (strcmp(rest, "D") == 0)
        p->has_md_option = true;
    else if (rest[0] == 'F')
        set_once(p, &p->options.depfile, "-MF", rest[1] || optind == p->count ? rest + 1 : p->arguments[optind++]);
    else
        fail(p->compiler, "unknown option -M%s; there are -MD and -MF FILE", rest);
}

static Device parse_device(Compiler *c, const char *name) {
    if (strcmp(name, "cpu") != 0 && strcmp(name, "cuda") != 0)
        fail(c, "unknown device '%s'; the devices are cpu and cuda", name);
    return strcmp(name, "cpu") == 0 ? DEVICE_CPU : DEVICE_CUDA;
}

static QuantizeFormat parse_quantize_format(Compiler *c, const char *name) {
    for (QuantizeFormat known = QUANTIZE_Q8_0; known < QUANTIZE_FORMAT_COUNT; known++)
        if (strcmp(name, QUANTIZE_FORMAT_NAMES[known]) == 0)
            return known;
    fail(c, "unknown format '%s' for --quantize; the formats are q8_0 and q4_0", name);
}

// FUNCTION:NAME,NAME with another :NAME,NAME for each higher derivative.
static void parse_backward_request(OptionParser *p, const char *value) {
    Compiler *c = p->compiler;
    BackwardRequest *request = &p->options.frontend.backward;
    const char *rest = value + strcspn(value, ":");
    if (!*rest)
        fail(c, "--backward takes FUNCTION:PARAMETER,..., not '%s'", value);
    set_once(p, &request->function, "--backward", format(c, "%.*s", (int)(rest - value), value));
    while (*rest) {
        if (*rest++ == ':')
            APPEND(c, request->derivatives, (StringList){0});
        int length = (int)strcspn(rest, ":,");
        APPEND(c, LAST(request->derivatives), format(c, "%.*s", length, rest));
        rest += length;
    }
}

static void parse_option(OptionParser *p, int option, const char *value) {
    Compiler *c = p->compiler;
    Options *options = &p->options;
    switch (option) {
    case OPERAND: APPEND(c, p->operands, value); break;
    case 'o': set_once(p, &options->output, "-o", value); break;
    case 'D': APPEND(c, options->frontend.definitions, strchr(value, '=') ? value : format(c, "%s=1", value)); break;
    case 'I': APPEND(c, options->frontend.include_directories, value); break;
    case 'M': parse_dependency_option(p, value); break;
    case OPTION_HEADER: set_once(p, &options->header, "--header", value); break;
    case OPTION_MANIFEST: set_once(p, &options->manifest, "--manifest", value); break;
    case OPTION_PREFIX: set_once(p, &options->prefix, "--prefix", value); break;
    case OPTION_ENTRY: APPEND(c, options->frontend.entries, value); break;
    case OPTION_BIND: APPEND(c, options->bound_files, value); break;
    case OPTION_BIND_PARTIAL: options->frontend.allows_partial_binding = true; break;
    case OPTION_QUANTIZE: options->quantize_format = parse_quantize_format(c, value); break;
    case OPTION_CPU: p->cpu = value; break;
    case OPTION_TARGET: p->triple = value; break;
    case OPTION_RUNTIME: options->runtime = value; break;
    case OPTION_DEVICE: options->frontend.device = parse_device(c, value); break;
    case OPTION_GPU_ARCH: p->gpu_architectures = value; break;
    case OPTION_DUMP: set_once(p, &options->dump, "--dump", value); break;
    case 'g': p->has_g_option = true; break;
    case OPTION_CHECK_FINITE: options->frontend.checks_finite = true; break;
    case OPTION_BACKWARD: parse_backward_request(p, value); break;
    case OPTION_EXPLAIN_KERNELS: options->explains = options->lists_all_kernels = true; break;
    case OPTION_EXPLAIN:
        if (value)
            set_once(p, &options->dot_graph, "--explain=", value);
        options->explains |= !value;
        break;
    case ':': fail(c, "%s needs a value", p->arguments[optind - 1]);
    default:
        fail(c, "unknown option %s; see tdslc --help",
             optopt && optopt < OPTION_HEADER ? format(c, "-%c", optopt) : p->arguments[optind - 1]);
    }
}

static void parse_operands(OptionParser *p) {
    static const char *const COMMANDS[] = {[COMMAND_CHECK] = "check", [COMMAND_RUN] = "run", [COMMAND_BENCH] = "bench"};
    Options *options = &p->options;
    for (Command command = COMMAND_CHECK; command < COMMAND_NONE; command++)
        if (p->operands.count && strcmp(p->operands.items[0], COMMANDS[command]) == 0)
            options->command = command;
    int next = options->command != COMMAND_COMPILE;
    if (next == p->operands.count)
        fail(p->compiler, "no source file is named; see tdslc --help");
    options->source = p->operands.items[next++];
    for (; next < p->operands.count; next++) {
        const char *operand = p->operands.items[next];
        if (options->command < COMMAND_RUN)
            fail(p->compiler, "one source file is compiled at a time, but there are '%s' and '%s'", options->source,
                 operand);
        if (!strchr(operand, '=') && !tdsl_is_checkpoint_path(operand))
            fail(p->compiler, "'%s' is neither NAME=VALUE nor a .safetensors file", operand);
        APPEND(p->compiler, options->values, operand);
    }
}

static void resolve_outputs(OptionParser *p) {
    Compiler *c = p->compiler;
    Options *options = &p->options;
    const char *output = options->output, *target = output            ? output
                                                    : options->header ? options->header
                                                                      : options->manifest;
    options->format = output ? get_file_format(output) : FORMAT_NONE;
    if (options->command != COMMAND_COMPILE &&
        (options->header || options->manifest || options->depfile || p->has_md_option))
        fail(c, "--header, --manifest, -MD and -MF are for compiling, not for %s", p->operands.items[0]);
    if (options->command == COMMAND_COMPILE && !target && !options->explains && !options->dot_graph && !options->dump)
        fail(c, "nothing is asked for: name an output with -o, or try `tdslc run %s`", options->source);
    if (output && options->command == COMMAND_COMPILE && (!options->format || options->format > FORMAT_CUBIN))
        fail(c, "the output '%s' must end in .o, .a, .so, .dll, .wasm, .s, .ll, .cu, .ptx or .cubin", output);
    if (output && options->command == COMMAND_RUN && options->format < FORMAT_NPY)
        fail(c, "the output '%s' must end in .npy or .safetensors", output);
    if (output && (options->command == COMMAND_CHECK || options->command == COMMAND_BENCH))
        fail(c, "%s writes no file, so it takes no -o", p->operands.items[0]);
    if ((p->has_md_option || options->depfile) && !target)
        fail(c, "-MD and -MF need an output to write the rule for");
    if (p->has_md_option && !options->depfile)
        options->depfile = format(c, "%.*s.d", (int)(get_extension(target) - target), target);
}

static void resolve_prefix(Compiler *c, Options *options) {
    const char *name = basename(options->source), *given = options->prefix;
    options->prefix = identifier_from(c, given ? given : format(c, "%.*s", (int)(get_extension(name) - name), name));
    if (given && strcmp(given, options->prefix) != 0)
        fail(c, "the prefix '%s' is not a C identifier", given);
    if (strcmp(options->prefix, "tdsl") == 0 && options->command == COMMAND_COMPILE)
        fail(c, "the prefix 'tdsl' is the runtime's own; choose another with --prefix");
}

static void check_target(Compiler *c, const Options *options) {
    const Machine *machine = options->machine;
    const char *shared_extension = machine->is_windows                            ? ".dll"
                                   : machine->architecture == ARCHITECTURE_WASM32 ? ".wasm"
                                                                                  : ".so";
    if (options->format == FORMAT_SHARED && machine_is_bare_metal(machine))
        fail(c, "%s has no shared libraries, so the output '%s' must end in .o or .a", machine->triple,
             options->output);
    if (options->format == FORMAT_SHARED && strcmp(get_extension(options->output), shared_extension) != 0)
        fail(c, "the output '%s' must end in %s to be a shared library for %s", options->output, shared_extension,
             machine->triple);
    if (options->frontend.device == DEVICE_CUDA && !strstr(machine->triple, "-linux"))
        fail(c, "--device cuda needs a Linux target, but --target is %s", machine->triple);
}

static void resolve_machine(OptionParser *p) {
    Compiler *c = p->compiler;
    Options *options = &p->options;
    bool runs_code = options->command >= COMMAND_RUN;
    if (options->frontend.device == DEVICE_CPU && (p->gpu_architectures || is_device_code(options->format)))
        fail(c, "%s needs --device cuda", p->gpu_architectures ? "--gpu-arch" : options->output);
    options->gpu_architectures = gpu_architectures_parse(c, p->gpu_architectures);
    if (options->format == FORMAT_PTX || options->format == FORMAT_CUBIN) {
        if (p->gpu_architectures && options->gpu_architectures.count > 1)
            fail(c, "%s holds code for one GPU architecture, and --gpu-arch names several", options->output);
        if (options->format == FORMAT_CUBIN && options->gpu_architectures.items[0].is_virtual)
            fail(c, "%s holds machine code, so --gpu-arch must name a GPU such as sm_90", options->output);
        options->gpu_architectures.count = 1;
        options->gpu_architectures.items[0].is_virtual = options->format == FORMAT_PTX;
    }
    if (runs_code && !machine_new(c, p->triple, NULL)->is_host)
        fail(c, "code for %s can't be run on this machine", p->triple);
    Machine *machine = machine_new(c, p->triple, runs_code && !p->cpu ? "native" : p->cpu);
    machine->emits_line_tables = p->has_g_option;
    options->machine = machine;
    check_target(c, options);
}

static void check_pass_name(Compiler *c, const char *name, Device device) {
    Text known = {.compiler = c};
    StringList names = pipeline_list_passes(c, device == DEVICE_CUDA ? &gpu_backend : &cpu_backend);
    FOR_EACH (pass, names) {
        if (strcmp(name, pass) == 0)
            return;
        text_add(&known, " %s", pass);
    }
    fail(c, "unknown pass '%s'; the passes are:%s", name, text_string(&known));
}

Options options_parse(Compiler *c, int count, char **arguments) {
    OptionParser p = {.compiler = c, .count = count, .arguments = arguments};
    for (int option; (option = getopt_long(count, arguments, "-:o:D:I:M:gh", LONG_OPTIONS, NULL)) != -1;) {
        if (option == 'h' || option == OPTION_VERSION) {
            fputs(option == 'h' ? HELP : "tdslc " TDSL_VERSION "\n", stdout);
            return (Options){.command = COMMAND_NONE};
        }
        parse_option(&p, option, optarg);
    }
    while (optind < count)
        APPEND(c, p.operands, arguments[optind++]);
    parse_operands(&p);
    resolve_outputs(&p);
    resolve_prefix(c, &p.options);
    resolve_machine(&p);
    p.options.frontend.records_call_sites = p.options.explains;
    p.options.frontend.reports_each_error = p.options.command == COMMAND_CHECK;
    if (p.options.dump)
        check_pass_name(c, p.options.dump, p.options.frontend.device);
    return p.options;
}
