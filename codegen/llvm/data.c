// Constant data, and the sections that hold it.
#include "codegen/llvm/data_object.h"
#include "codegen/llvm/translator.h"

enum {
    MAX_SMALL_DATA_BYTES = 64 << 10, // per module, in .rodata; a small fraction of the 2 GiB that all modules share
    MAX_DATA_MEBIBYTES = 1900,       // per module; bounds memory use, since LLVM may hold several copies
};

// A Windows image is under 2 GiB as a whole.
static void move_to_large_section(const Translator *t, LlvmValue global) {
    if (t->machine->is_windows)
        return;
    LLVMSetSection(global, get_large_data_section(t->machine));
    LLVMSetGlobalConstant(global, is_x86(t));
}

// Of a constant in the data object. Its section tells LLVM how to address it.
static LlvmValue declare_constant(Translator *t, const char *name, int64_t byte_count) {
    LlvmValue global = LLVMAddGlobal(t->module, LLVMArrayType2(LLVMInt8TypeInContext(t->context), byte_count), name);
    LLVMSetVisibility(global, LLVMHiddenVisibility);
    move_to_large_section(t, global);
    return global;
}

static LlvmValue define_constant(Translator *t, const void *bytes, int64_t byte_count) {
    LlvmValue contents = LLVMConstStringInContext2(t->context, bytes, byte_count, true);
    LlvmValue global = LLVMAddGlobal(t->module, LLVMTypeOf(contents), "data");
    LLVMSetInitializer(global, contents);
    LLVMSetGlobalConstant(global, true);
    LLVMSetLinkage(global, LLVMPrivateLinkage);
    if (machine_is_32_bit(t->machine)) // the linker discards each section that nothing refers to
        LLVMSetSection(global, format(t->compiler, ".rodata.%s", LLVMGetValueName2(global, &(size_t){0})));
    else if (t->small_data_byte_count + byte_count <= MAX_SMALL_DATA_BYTES)
        t->small_data_byte_count += byte_count;
    else
        move_to_large_section(t, global);
    return global;
}

LlvmValue get_constant_global(Translator *t, const void *bytes, int64_t byte_count) {
    Bytes key = {bytes, byte_count};
    LlvmValue global = MAP_GET(&t->globals, key);
    if (global)
        return global;
    t->global_byte_count += byte_count;
    if (t->global_byte_count >> 20 >= MAX_DATA_MEBIBYTES)
        fail(t->compiler,
             "the constants reach the limit of %d MiB; bind fewer tensors, or choose one variant with --cpu",
             MAX_DATA_MEBIBYTES);
    const char *name = MAP_GET(&t->data_symbols, key);
    global = name ? declare_constant(t, name, byte_count) : define_constant(t, bytes, byte_count);
    LLVMSetAlignment(global, get_data_alignment(t));
    MAP_PUT(t->compiler, &t->globals, key, global);
    return global;
}
