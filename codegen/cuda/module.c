// A file's kernels and constants: as CUDA C, and as the bytes that runtime/cuda_abi.h describes.
#include "codegen/cuda/module.h"

#include "codegen/cuda/print.h"
#include "runtime/cuda_abi.h"

#include <inttypes.h>
#include <string.h>

enum {
    CONSTANT_ALIGNMENT = 128, // a GPU cache line
    IMAGE_ALIGNMENT = 64,     // a CPU cache line
    WORDS_PER_LINE = 6,       // of a constant array in the source
    RNG_PARAMETER_COUNT = 4,  // of tdsl_draw_on_device
};

extern const char CUDA_PRELUDE[], CUDA_TMA_PRELUDE[];
__asm__(".pushsection .rodata\nCUDA_PRELUDE: .incbin \"" TDSL_PRELUDE_PATH "\"\n.incbin \"" TDSL_TENSOR_CORE_PATH
        "\"\n.byte 0\nCUDA_TMA_PRELUDE: .incbin \"" TDSL_TMA_PATH "\"\n.byte 0\n.popsection");

// ---- Collecting kernels and constants

typedef struct ModuleBuilder {
    Compiler *compiler;
    DeviceModule *module;
    Namer names;
    Map by_hash; // the last kernel with each function_hash()
    Text constants;
} ModuleBuilder;

static int64_t append_aligned(Text *bytes, const void *data, size_t length, size_t alignment) {
    static const char zeros[CONSTANT_ALIGNMENT];
    text_add_bytes(bytes, zeros, -bytes->length % alignment);
    int64_t offset = (int64_t)bytes->length;
    text_add_bytes(bytes, data, length);
    return offset;
}

static void add_launch(ModuleBuilder *builder, const LaunchPlan *plan, const Launch *launch) {
    Compiler *c = builder->compiler;
    DeviceModule *module = builder->module;
    FOR_EACH (memory, launch->memories) {
        int64_t key[] = {(intptr_t)memory.bytes, memory.byte_count};
        if (memory.kind == MEMORY_CONSTANT && !MAP_GET(&module->offsets, key)) {
            int64_t offset = append_aligned(&builder->constants, memory.bytes, memory.byte_count, CONSTANT_ALIGNMENT);
            MAP_PUT(c, &module->offsets, key, CLONE(c, offset));
        }
    }
    module->has_tensor_maps |= launch->tensor_maps.count > 0;
    if (MAP_GET(&module->by_function, launch->function))
        return;
    uint64_t hash = function_hash(launch->function);
    DeviceKernel *kernel = MAP_GET(&builder->by_hash, hash);
    if (!kernel || !function_equals(kernel->launch->function, launch->function)) {
        const char *name = namer_take(c, &builder->names, identifier_from(c, launch->function->name));
        kernel = CLONE(c, ((DeviceKernel){module->kernels.count, name, plan->graph, launch}));
        APPEND(c, module->kernels, kernel);
        MAP_PUT(c, &builder->by_hash, hash, kernel);
    }
    MAP_PUT(c, &module->by_function, launch->function, kernel);
}

DeviceModule *device_module_new(Compiler *c, const char *prefix, LaunchPlanList plans) {
    ModuleBuilder builder = {c, NEW(c, DeviceModule), .constants.compiler = c};
    builder.module->prefix = prefix;
    FOR_EACH (plan, plans) {
        plan->module = builder.module;
        builder.module->draws_random_numbers |= plan->uses_rng;
        HostOpList ops = host_ops_flatten(c, plan->ops);
        FOR_EACH (op, ops)
            if (op.kind == HOST_LAUNCH)
                add_launch(&builder, plan, op.launch);
    }
    builder.module->constants = (Bytes){text_string(&builder.constants), builder.constants.length};
    return builder.module;
}

// ---- As CUDA C

static const char *get_memory_name(Compiler *c, const Graph *graph, Memory memory) {
    switch (memory.kind) {
    case MEMORY_PARAMETER: return graph->parameters.items[memory.index].name;
    case MEMORY_RESULT: return format(c, "result%d", memory.index);
    case MEMORY_CONSTANT: return "constant";
    case MEMORY_RANDOM_STATE: return "random";
    case MEMORY_FAULT: return "fault";
    default: return "workspace";
    }
}

// Parameter names get the prefix p<index>_, so that a user's name cannot collide with another identifier.
static void print_device_kernel(Text *out, const DeviceKernel *kernel) {
    Compiler *c = out->compiler;
    LIST(const char *) names = {0};
    APPEND(c, names, kernel->name);
    FOR_EACH (memory, kernel->launch->memories)
        APPEND(c, names,
               format(c, "p%d_%s", names.count - 1, identifier_from(c, get_memory_name(c, kernel->graph, memory))));
    FOR_EACH (size, kernel->launch->sizes)
        APPEND(c, names, format(c, "p%d_%s", names.count - 1, identifier_from(c, size_string(size))));
    text_add(out, "\n");
    print_cuda_kernel(out, kernel->launch->function, names.items);
}

static void print_constants(Text *out, const DeviceModule *module) {
    Bytes bytes = module->constants;
    text_add(out, "\nextern \"C\" {\n__device__ __align__(%d) u64 %s_constants[] = {", CONSTANT_ALIGNMENT,
             module->prefix);
    for (size_t offset = 0; offset < bytes.length; offset += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes.start + offset, MIN(sizeof word, bytes.length - offset));
        text_add(out, "%s0x%" PRIx64 ",", offset / sizeof word % WORDS_PER_LINE ? " " : "\n    ", word);
    }
    text_add(out, "\n};\n}\n");
}

const char *device_module_source(Compiler *c, const DeviceModule *module, bool is_standalone) {
    compiler_begin_pass(c, "cuda");
    Text out = {.compiler = c};
    text_add(&out, "// Written by tdslc. Compile it with --fmad=false.\n\nnamespace tdsl {\n\n%s", CUDA_PRELUDE);
    if (module->has_tensor_maps)
        text_add(&out, "%s", CUDA_TMA_PRELUDE);
    if (is_standalone && module->constants.length)
        print_constants(&out, module);
    if (!is_standalone && module->draws_random_numbers)
        text_add(
            &out,
            "\nextern \"C\" __global__ void tdsl_draw_on_device(i64 *random, i64 seed, i64 offset, i64 is_replayed) {\n"
            "    advance_random_state(random, seed, offset, is_replayed);\n}\n");
    FOR_EACH (kernel, module->kernels)
        print_device_kernel(&out, kernel);
    text_add(&out, "\n} // namespace tdsl\n");
    return text_string(&out);
}

// ---- Serialization for the runtime

typedef struct ModuleWriter {
    Text buffer; // the data that the offsets point to, after space reserved for the tables
    LIST(tdsl_cuda_image) images;
    LIST(tdsl_cuda_kernel) kernels;
} ModuleWriter;

static void write_image(ModuleWriter *writer, Bytes code, GpuArchitecture architecture, bool is_ptx) {
    int64_t offset = append_aligned(&writer->buffer, code.start, code.length + is_ptx, IMAGE_ALIGNMENT);
    APPEND(writer->buffer.compiler, writer->images,
           (tdsl_cuda_image){offset, architecture.capability, is_ptx, architecture.is_specific});
}

static void write_kernel(ModuleWriter *writer, const char *name, int parameter_count, int tensor_map_count,
                         int threads) {
    int64_t offset = append_aligned(&writer->buffer, name, strlen(name) + 1, 1);
    APPEND(writer->buffer.compiler, writer->kernels,
           (tdsl_cuda_kernel){offset, parameter_count, tensor_map_count, threads});
}

// Cubins come before PTX, and newer architectures before older ones. The newest architecture always has PTX, for later
// GPUs, and so does the oldest, so that every GPU has a fallback if the driver rejects its cubin.
static void write_images(ModuleWriter *writer, const GpuCode *codes, GpuArchitectureList architectures) {
    for (int i = architectures.count - 1; i >= 0; i--)
        if (!architectures.items[i].is_virtual)
            write_image(writer, codes[i].cubin, architectures.items[i], false);
    for (int i = architectures.count - 1; i >= 0; i--)
        if (architectures.items[i].is_virtual || i == 0 || i == architectures.count - 1)
            write_image(writer, codes[i].ptx, architectures.items[i], true);
}

void device_module_compile(Compiler *c, DeviceModule *module, GpuArchitectureList architectures) {
    const GpuCode *codes = nvrtc_compile(c, device_module_source(c, module, false), architectures);
    ModuleWriter writer = {.buffer.compiler = c};
    size_t table_bytes = sizeof(tdsl_cuda_module) + (architectures.count + 2) * sizeof(tdsl_cuda_image) +
                         (module->kernels.count + 1) * sizeof(tdsl_cuda_kernel);
    text_add_bytes(&writer.buffer, allocate(c, table_bytes, 1), table_bytes);
    write_images(&writer, codes, architectures);
    FOR_EACH (kernel, module->kernels)
        write_kernel(&writer, kernel->name, kernel->launch->function->parameters.count,
                     kernel->launch->tensor_maps.count, kernel->launch->function->thread_count);
    if (module->draws_random_numbers)
        write_kernel(&writer, "tdsl_draw_on_device", RNG_PARAMETER_COUNT, 0, 1);

    char *bytes = writer.buffer.bytes, *kernels = mempcpy(bytes + sizeof(tdsl_cuda_module), writer.images.items,
                                                          writer.images.count * sizeof(tdsl_cuda_image));
    if (writer.kernels.count)
        memcpy(kernels, writer.kernels.items, writer.kernels.count * sizeof(tdsl_cuda_kernel));
    uint64_t hash = hash_combine(hash_bytes(bytes, writer.buffer.length),
                                 hash_bytes(module->constants.start, module->constants.length));
    tdsl_cuda_module header = {hash, writer.images.count, writer.kernels.count, (int64_t)module->constants.length};
    memcpy(bytes, &header, sizeof header);
    module->bytes = (Bytes){bytes, writer.buffer.length};
}
