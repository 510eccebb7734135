// Writes a relocatable ELF file with a hidden symbol for each large constant. Each also has a section of its own, so
// that the linker needs only a small buffer.
#include "codegen/llvm/data_object.h"

#include "support/text.h"

#include <elf.h>
#include <string.h>

// With the limit on all constants, the minimum keeps the number of sections below SHN_LORESERVE.
enum { MIN_CONSTANT_BYTES = 64 << 10 };
enum { STRING_TABLE_INDEX = 1, SHF_LARGE_X86_64 = 0x10000000 };

typedef struct ElfWriter {
    Compiler *compiler;
    const Machine *machine;
    const Function *function; // whose constants are being added
    DataObject object;
    size_t length; // of the chunks
    Text strings;  // the names of both sections and symbols
    LIST(Elf64_Shdr) sections;
    LIST(Elf64_Sym) symbols;
} ElfWriter;

// Linkers put .rodata between the code and the data that code and unwind tables reach with signed 32-bit offsets, so
// all of a program's .rodata must stay under 2 GiB.
//
// On x86-64, linkers put .lrodata outside that range, and LLVM addresses it with 64-bit offsets. AArch64 has no such
// section, but linkers put an unknown writable one after .data. Only .bss follows, and ADRP reaches 4 GiB.
const char *get_large_data_section(const Machine *machine) {
    return machine->architecture == ARCHITECTURE_X86_64 ? ".lrodata" : ".ldata";
}

// Returns the offset of `bytes` in the file.
static size_t append_chunk(ElfWriter *writer, Bytes bytes) {
    static const char ZEROS[CACHE_LINE] = {0};
    Bytes padding = {ZEROS, -writer->length % CACHE_LINE};
    APPEND(writer->compiler, writer->object.chunks, padding);
    APPEND(writer->compiler, writer->object.chunks, bytes);
    writer->length += padding.length + bytes.length;
    return writer->length - bytes.length;
}

static Elf64_Word add_string(ElfWriter *writer, const char *string) {
    size_t offset = writer->strings.length;
    text_add(&writer->strings, "%s%c", string, '\0');
    return (Elf64_Word)offset;
}

static void add_section(ElfWriter *writer, const char *name, Elf64_Shdr header, Bytes contents) {
    header.sh_name = add_string(writer, name);
    header.sh_offset = append_chunk(writer, contents);
    header.sh_size = contents.length;
    APPEND(writer->compiler, writer->sections, header);
}

static void add_large_constant(const Inst *inst, void *context) {
    ElfWriter *writer = context;
    if (inst->kind != INST_DATA || inst->byte_count < MIN_CONSTANT_BYTES)
        return;
    Bytes bytes = {inst->bytes, inst->byte_count};
    if (MAP_GET(&writer->object.symbols, bytes))
        return;
    const char *name = format(writer->compiler, "%s.data%d", writer->function->name, writer->symbols.count);
    MAP_PUT(writer->compiler, &writer->object.symbols, bytes, name);
    APPEND(writer->compiler, writer->symbols,
           (Elf64_Sym){.st_name = add_string(writer, name),
                       .st_info = ELF64_ST_INFO(STB_GLOBAL, STT_OBJECT),
                       .st_other = STV_HIDDEN,
                       .st_shndx = (Elf64_Section)writer->sections.count,
                       .st_size = bytes.length});
    Elf64_Xword flags =
        SHF_ALLOC | (writer->machine->architecture == ARCHITECTURE_X86_64 ? SHF_LARGE_X86_64 : SHF_WRITE);
    add_section(writer, get_large_data_section(writer->machine),
                (Elf64_Shdr){.sh_type = SHT_PROGBITS, .sh_flags = flags, .sh_addralign = CACHE_LINE}, bytes);
}

// Without these, the linker would make the stack executable, and switch off what control_flow.c switches on.
static void add_notes(ElfWriter *writer) {
    typedef struct PropertyNote {
        Elf64_Nhdr header;
        char owner[4];
        Elf64_Word type, length, features, padding;
    } PropertyNote;
    enum { IBT_SHSTK = 3, BTI_PAC_GCS = 7 };
    bool is_x86 = writer->machine->architecture == ARCHITECTURE_X86_64;
    PropertyNote note = {.header = {sizeof note.owner, 4 * sizeof(Elf64_Word), NT_GNU_PROPERTY_TYPE_0},
                         .owner = "GNU",
                         .type = is_x86 ? GNU_PROPERTY_X86_FEATURE_1_AND : GNU_PROPERTY_AARCH64_FEATURE_1_AND,
                         .length = sizeof note.features,
                         .features = is_x86 ? IBT_SHSTK : BTI_PAC_GCS};
    add_section(writer, ".note.gnu.property",
                (Elf64_Shdr){.sh_type = SHT_NOTE, .sh_flags = SHF_ALLOC, .sh_addralign = 8},
                (Bytes){CLONE(writer->compiler, note), sizeof note});
    add_section(writer, ".note.GNU-stack", (Elf64_Shdr){.sh_type = SHT_PROGBITS, .sh_addralign = 1}, (Bytes){"", 0});
}

static void add_tables(ElfWriter *writer, Elf64_Ehdr *header) {
    Elf64_Shdr symbol_table = {.sh_type = SHT_SYMTAB,
                               .sh_link = STRING_TABLE_INDEX,
                               .sh_info = 1, // the first global
                               .sh_addralign = 8,
                               .sh_entsize = sizeof(Elf64_Sym)};
    add_section(writer, ".symtab", symbol_table,
                (Bytes){writer->symbols.items, writer->symbols.count * sizeof(Elf64_Sym)});
    Elf64_Shdr *string_table = &writer->sections.items[STRING_TABLE_INDEX];
    string_table->sh_name = add_string(writer, ".strtab");
    string_table->sh_size = writer->strings.length;
    string_table->sh_offset = append_chunk(writer, (Bytes){text_string(&writer->strings), writer->strings.length});
    header->e_shnum = (Elf64_Half)writer->sections.count;
    header->e_shoff =
        append_chunk(writer, (Bytes){writer->sections.items, writer->sections.count * sizeof(Elf64_Shdr)});
}

DataObject build_data_object(Compiler *c, const Machine *machine, FunctionList functions) {
    if (machine->is_windows || machine_is_32_bit(machine))
        return (DataObject){0};
    Elf64_Ehdr *header =
        CLONE(c, ((Elf64_Ehdr){
                     .e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
                     .e_type = ET_REL,
                     .e_machine = machine->architecture == ARCHITECTURE_X86_64 ? EM_X86_64 : EM_AARCH64,
                     .e_version = EV_CURRENT,
                     .e_ehsize = sizeof(Elf64_Ehdr),
                     .e_shentsize = sizeof(Elf64_Shdr),
                     .e_shstrndx = STRING_TABLE_INDEX,
                 }));
    ElfWriter writer = {.compiler = c, .machine = machine, .strings = {.compiler = c}};
    append_chunk(&writer, (Bytes){header, sizeof *header});
    add_string(&writer, "");
    APPEND(c, writer.symbols, (Elf64_Sym){0});
    APPEND(c, writer.sections, (Elf64_Shdr){0});
    APPEND(c, writer.sections, (Elf64_Shdr){.sh_type = SHT_STRTAB, .sh_addralign = 1});
    FOR_EACH (function, functions) {
        writer.function = function;
        block_walk(&function->body, add_large_constant, &writer);
    }
    if (!writer.object.symbols.count)
        return (DataObject){0};
    add_notes(&writer);
    add_tables(&writer, header);
    return writer.object;
}
