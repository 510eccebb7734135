// `tdslc FILE` and `tdslc check FILE`.
#include "codegen/cuda/module.h"
#include "codegen/llvm/link.h"
#include "driver/commands.h"
#include "driver/depfile.h"
#include "driver/state.h"

#include <stdio.h>
#include <string.h>

static FunctionList build_entries(Compilation *compilation) {
    compilation_compile_kernels(compilation);
    FunctionList functions = {0};
    for (int i = 0; i < compilation->function_count + (compilation->state != NULL); i++) {
        FunctionList reachable = i < compilation->function_count
                                     ? entry_build(&compilation->signatures[i], compilation->plans[i])
                                     : state_build_functions(compilation);
        FOR_EACH (function, reachable)
            if (!compilation->device_module || function != compilation->device_module->prepare_function || i == 0)
                APPEND(compilation->compiler, functions, function);
    }
    return functions;
}

// The kernels alone, for a host that launches them itself.
static Bytes generate_device_code(const Compilation *compilation) {
    Compiler *c = compilation->compiler;
    const char *source = device_module_source(c, compilation->device_module, true);
    if (compilation->options->format == FORMAT_CUDA)
        return (Bytes){source, strlen(source)};
    const GpuCode *code = nvrtc_compile(c, source, compilation->options->gpu_architectures);
    return compilation->options->format == FORMAT_PTX ? code->ptx : code->cubin;
}

// Whether the output is linked from several objects. As one module, an object for another machine needs no cross
// linker.
static bool needs_linker(const Options *options) {
    OutputFormat format = options->format;
    return options->output && !is_device_code(format) && format != FORMAT_ASSEMBLY && format != FORMAT_LLVM_IR &&
           (format != FORMAT_OBJECT || options->machine->is_host);
}

static Bytes generate_code(Compilation *compilation) {
    Compiler *c = compilation->compiler;
    const Machine *machine = compilation->options->machine;
    OutputFormat format = compilation->options->format;
    if (is_device_code(format))
        return generate_device_code(compilation);
    FunctionList functions = build_entries(compilation);
    if (format == FORMAT_SHARED)
        APPEND(c, functions, build_manifest_function(compilation));
    if (!compilation->codegen)
        return compile_single_module(c, machine, functions,
                                     format == FORMAT_ASSEMBLY  ? CODE_ASSEMBLY
                                     : format == FORMAT_LLVM_IR ? CODE_LLVM_IR
                                                                : CODE_OBJECT);
    const char *runtime = format == FORMAT_OBJECT ? NULL : compilation_find_runtime(compilation);
    LinkKind shared_kind = compilation->state ? LINK_SHARED : LINK_SHARED_STATELESS;
    LinkKind kind = format == FORMAT_OBJECT ? LINK_OBJECT : format == FORMAT_ARCHIVE ? LINK_ARCHIVE : shared_kind;
    return link_objects(c, machine, codegen_finish(compilation->codegen, functions), kind, runtime,
                        basename(compilation->options->output));
}

static bool needs_lowering(const Options *options) {
    return options->output || options->explains || options->dot_graph || options->dump ||
           (options->header && machine_is_single_threaded(options->machine)) ||
           (options->manifest && options->frontend.device == DEVICE_CUDA);
}

void command_compile(Compiler *c, const Options *options) {
    Compilation *compilation = compilation_load(c, options);
    if (!compilation->function_count)
        fail(c, "%s exports no function; give one a parameter with a type such as f32[N]", options->source);
    Outputs *outputs = &compilation->outputs;
    const char *const paths[] = {options->output, options->header, options->manifest};
    StringList targets = {0};
    for (int i = 0; i < COUNT_OF(paths); i++)
        if (paths[i])
            APPEND(c, targets, paths[i]);
    if (options->depfile)
        outputs_add(outputs, options->depfile, format_depfile(c, targets, outputs->inputs));
    if (needs_linker(options))
        compilation->codegen = codegen_new(c, options->machine);
    if (needs_lowering(options))
        compilation_lower(compilation, compilation->signatures, compilation->function_count);
    if (options->header)
        outputs_add(outputs, options->header, generate_header(compilation));
    if (options->manifest)
        outputs_add(outputs, options->manifest, generate_manifest(compilation));
    if (options->output)
        outputs_add(outputs, options->output, generate_code(compilation));
    compilation_finish(compilation);
}

void command_check(Compiler *c, const Options *options) {
    Compilation *compilation = compilation_load(c, options);
    for (int i = 0; i < compilation->function_count; i++)
        puts(format_python_signature(c, &compilation->signatures[i]));
    if (needs_lowering(options))
        compilation_lower(compilation, compilation->signatures, compilation->function_count);
    compilation_finish(compilation);
}
