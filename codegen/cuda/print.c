// Prints a kernel's function as statements of CUDA C. A pure value that is used once is inlined at its use.
#include "codegen/cuda/printer.h"

#include <string.h>

enum {
    MAX_EXPRESSION_HEIGHT = 4,  // keeps the source readable
    POINTER_ALIGNMENT_LOG2 = 4, // 16 bytes, the GPU's widest access
    MAX_ALIGNMENT_LOG2 = 8,     // where the analysis saturates; above what any access needs
};

// ---- Use and alignment analysis

static int get_mask_index(const Inst *inst) {
    return inst->kind == INST_LOAD ? 1 : inst->kind == INST_STORE || inst->kind == INST_ASYNC_COPY ? 2 : -1;
}

// Returns a uniform mask as a scalar.
static const Inst *get_operand(const Inst *inst, int position) {
    Inst *operand = inst->operands[position];
    return position == get_mask_index(inst) && get_uniform_scalar(operand) ? get_uniform_scalar(operand) : operand;
}

static void record_uses(CudaPrinter *p, const Inst *inst) {
    bool takes_vector = get_mask_index(inst) >= 0 || inst->kind == INST_CALL || inst->kind == INST_SHUFFLE;
    bool writes = inst->kind == INST_STORE || inst->kind == INST_CALL ||
                  (kind_is_pure(inst->kind) && p->infos[inst->id].is_written);
    for (int i = 0; i < inst->operand_count; i++) {
        const Inst *operand = get_operand(inst, i);
        CudaInstInfo *info = &p->infos[operand->id];
        // A broadcast or a lane extraction is inlined at each of its uses.
        info->uses += inst->kind == INST_SHUFFLE ? p->infos[inst->id].uses : 1;
        info->user = inst;
        info->is_needed_as_vector |= takes_vector && operand->type.lanes > 1;
        info->is_written |=
            (writes || (inst->kind == INST_ASYNC_COPY && i == 0)) && operand->type.dtype == DTYPE_POINTER;
    }
}

// Visits users before operands, so that an instruction with only dead users is dead too.
static void count_uses(CudaPrinter *p, const Block *block) {
    for (int i = block->insts.count - 1; i >= 0; i--) {
        const Inst *inst = block->insts.items[i];
        if (inst->kind == INST_IF && inst->else_body)
            count_uses(p, inst->else_body);
        if (inst->kind == INST_IF || inst->kind == INST_LOOP)
            count_uses(p, inst->body);
        if (!kind_is_pure(inst->kind) || p->infos[inst->id].uses)
            record_uses(p, inst);
    }
}

static int infer_op_alignment(const Inst *inst, int x, int y) {
    const Inst *last = inst->operands[inst->operand_count - 1];
    switch (inst->op) {
    case OP_CAST: return dtype_is_float(last->type.dtype) ? 0 : x;
    case OP_MUL: return x + y;
    case OP_AND: return MAX(x, y);
    case OP_ADD:
    case OP_SUB:
    case OP_XOR:
    case OP_MAX:
    case OP_MIN:
    case OP_SELECT: return MIN(x, y);
    default: return 0;
    }
}

static int infer_alignment(const CudaPrinter *p, const Inst *inst) {
    int count = inst->operand_count;
    int y = count > 0 ? p->infos[inst->operands[count - 1]->id].alignment : 0;
    int x = count > 1 ? p->infos[inst->operands[count - 2]->id].alignment : y;
    switch (inst->kind) {
    case INST_CONSTANT: return __builtin_ctzll(inst->constant.i | 1 << MAX_ALIGNMENT_LOG2);
    case INST_SCALAR_OP: return MIN(infer_op_alignment(inst, x, y), MAX_ALIGNMENT_LOG2);
    case INST_ADDRESS: return MIN(x, y + __builtin_ctz(inst->element_bytes));
    case INST_LOOP: return MIN(p->infos[inst->operands[0]->id].alignment, y);
    case INST_PARAMETER:
    case INST_STACK:
    case INST_CALL: return inst->type.dtype == DTYPE_POINTER ? POINTER_ALIGNMENT_LOG2 : 0;
    default: return 0;
    }
}

static bool should_inline(CudaPrinter *p, const Inst *inst) {
    CudaInstInfo *info = &p->infos[inst->id];
    for (int i = 0; i < inst->operand_count; i++)
        if (!p->infos[inst->operands[i]->id].name)
            info->height = MAX(info->height, p->infos[inst->operands[i]->id].height + 1);
    if (info->is_needed_as_vector)
        return false;
    return inst->operand_count == 0 || inst->kind == INST_SHUFFLE ||
           (info->uses == 1 && info->user->block == inst->block && info->height < MAX_EXPRESSION_HEIGHT);
}

// ---- Statements

#define LINE(p, pattern, ...) text_add((p)->out, "%*s" pattern "\n", 4 * (p)->depth, "", ##__VA_ARGS__)

static const char *assign_name(CudaPrinter *p, const Inst *inst, const char *prefix) {
    return p->infos[inst->id].name = format(p->compiler, "%s%d", prefix, p->name_count++);
}

static void print_initialization(CudaPrinter *p, const Inst *inst, const char *text) {
    LINE(p, "%s %s = %s;", format_type(p->compiler, inst->type), assign_name(p, inst, "v"), text);
}

static void print_assignment(CudaPrinter *p, const Inst *inst, const char *lane_text) {
    if (inst->type.lanes > 1)
        LINE(p, "LANES_%d(%s = %s);", inst->type.lanes, format_inst(p, inst), lane_text);
    else
        LINE(p, "%s = %s;", format_inst(p, inst), lane_text);
}

static void print_definition(CudaPrinter *p, const Inst *inst, const char *lane_text) {
    if (inst->type.lanes == 1) {
        print_initialization(p, inst, lane_text);
        return;
    }
    LINE(p, "%s %s;", format_type(p->compiler, inst->type), assign_name(p, inst, "v"));
    print_assignment(p, inst, lane_text);
}

static const char *format_arguments(CudaPrinter *p, const Inst *inst) {
    Text text = {.compiler = p->compiler};
    for (int i = 0; i < inst->operand_count; i++) {
        const Inst *operand = get_operand(inst, i);
        text_add(&text, "%s%s", i ? ", " : "",
                 operand->type.lanes > 1 ? p->infos[operand->id].name : format_inst(p, operand));
    }
    return text_string(&text);
}

static void print_access(CudaPrinter *p, const Inst *inst) {
    Compiler *c = p->compiler;
    Type type = inst->kind == INST_LOAD ? inst->type : inst->operands[1]->type;
    bool has_mask = inst->operand_count > get_mask_index(inst);
    int alignment = MIN(__builtin_ctz(type.lanes * dtype_bytes(type.dtype)), POINTER_ALIGNMENT_LOG2);
    bool is_single_access =
        type.lanes == 1 || (p->infos[inst->operands[0]->id].alignment >= alignment &&
                            (!has_mask || get_operand(inst, get_mask_index(inst))->type.lanes == 1));
    const char *arguments = format(c, "%s%s", format_arguments(p, inst), is_single_access || has_mask ? "" : ", true");
    if (inst->kind == INST_STORE)
        LINE(p, "%s(%s);", is_single_access ? "store" : "store_lanes", arguments);
    else if (is_single_access)
        print_initialization(p, inst, format(c, "load<%s>(%s)", format_type(c, type), arguments));
    else
        print_initialization(p, inst,
                             format(c, "load_lanes<%s, %d>(%s)", dtype_name(type.dtype), type.lanes, arguments));
}

static void print_async_copy(CudaPrinter *p, const Inst *inst) {
    const Inst *mask = get_operand(inst, get_mask_index(inst));
    bool is_constant = mask->kind == INST_CONSTANT;
    if (p->infos[inst->operands[1]->id].alignment < POINTER_ALIGNMENT_LOG2 || (mask->type.lanes > 1 && !is_constant))
        LINE(p, "copy_lanes_async(%s);", format_arguments(p, inst));
    else
        LINE(p, "copy_async(%s, %s, %s);", format_inst(p, inst->operands[0]), format_inst(p, inst->operands[1]),
             is_constant ? format_definition(p, mask) : format_inst(p, mask));
}

static void print_gather(CudaPrinter *p, const Inst *inst) {
    DType dtype = inst->type.dtype;
    const char *mask = inst->operand_count > 2 ? format_inst(p, inst->operands[2]) : "true";
    print_definition(p, inst,
                     format(p->compiler, "load<%s>(%s + %dLL * %s, %s)", dtype_name(dtype),
                            format_operand(p, inst->operands[0]), dtype_bytes(dtype),
                            format_operand(p, inst->operands[1]), mask));
}

static void print_block(CudaPrinter *p, const Block *block);

// A stack array stays in registers only if its indices are constant, so a loop that indexes one is fully unrolled.
// Lowering has already unrolled other loops where that is profitable.
static bool has_stack_indexing(const Block *block) {
    FOR_EACH (inst, block->insts)
        if (inst->kind == INST_ADDRESS && inst->operands[0]->kind == INST_STACK)
            return true;
    return false;
}

static void print_loop(CudaPrinter *p, const Inst *loop) {
    const char *counter = assign_name(p, loop, "n");
    LINE(p, "#pragma unroll%s",
         has_stack_indexing(loop->body) ? "" : format(p->compiler, " %d", MAX(loop->unroll_count, 1)));
    const char *condition =
        loop->operand_count > 3 ? format(p->compiler, " && %s", p->infos[loop->operands[3]->id].name) : "";
    LINE(p, "for (%s %s = %s; %s < %s%s; %s += %s) {", dtype_name(loop->type.dtype), counter,
         format_inst(p, loop->operands[0]), counter, format_operand(p, loop->operands[1]), condition, counter,
         format_inst(p, loop->operands[2]));
    print_block(p, loop->body);
    LINE(p, "}");
}

static void print_branch(CudaPrinter *p, const Inst *branch) {
    LINE(p, "if (%s) {", format_inst(p, branch->operands[0]));
    print_block(p, branch->body);
    if (branch->else_body) {
        LINE(p, "} else {");
        print_block(p, branch->else_body);
    }
    LINE(p, "}");
}

static bool is_architecture_branch(const Inst *branch) {
    const Inst *condition = branch->operands[0];
    return condition->kind == INST_CALL && strcmp(condition->c_function, SM_90A_CONDITION) == 0;
}

// The preprocessor selects the body, so that NVRTC parses only one.
static void print_architecture_branch(CudaPrinter *p, const Inst *branch) {
    text_add(p->out, "#ifdef __CUDA_ARCH_FEAT_SM90_ALL\n");
    print_block(p, branch->body);
    if (branch->else_body) {
        text_add(p->out, "#else\n");
        print_block(p, branch->else_body);
    }
    text_add(p->out, "#endif\n");
}

static void print_call(CudaPrinter *p, const Inst *call) {
    const char *text = format(p->compiler, "%s(%s)", call->c_function, format_arguments(p, call));
    if (!call->type.lanes)
        LINE(p, "%s;", text);
    else if (p->infos[call->id].uses)
        print_initialization(p, call, text);
}

static void print_inst(CudaPrinter *p, const Inst *inst) {
    p->infos[inst->id].alignment = infer_alignment(p, inst);
    switch (inst->kind) {
    case INST_PARAMETER: break;
    case INST_LOAD:
    case INST_STORE: print_access(p, inst); break;
    case INST_ASYNC_COPY: print_async_copy(p, inst); break;
    case INST_GATHER: print_gather(p, inst); break;
    case INST_STACK: LINE(p, "alignas(16) char %s[%d];", assign_name(p, inst, "sums"), (int)inst->byte_count); break;
    case INST_VARIABLE: print_definition(p, inst, format_inst(p, inst->operands[0])); break;
    case INST_GET: print_initialization(p, inst, p->infos[inst->operands[0]->id].name); break;
    case INST_SET: print_assignment(p, inst->operands[0], format_inst(p, inst->operands[1])); break;
    case INST_LOOP: print_loop(p, inst); break;
    case INST_IF: is_architecture_branch(inst) ? print_architecture_branch(p, inst) : print_branch(p, inst); break;
    case INST_CALL: print_call(p, inst); break;
    case INST_RETURN: LINE(p, "return;"); break;
    default:
        VERIFY(p->compiler, kind_is_pure(inst->kind));
        if (p->infos[inst->id].uses && !should_inline(p, inst))
            print_definition(p, inst, format_definition(p, inst));
    }
}

static void print_block(CudaPrinter *p, const Block *block) {
    p->depth++;
    FOR_EACH (inst, block->insts)
        print_inst(p, inst);
    p->depth--;
}

// Only read-only pointers are __restrict__: a barrier would not order other accesses through a restricted pointer. A
// minimum of one block per SM in __launch_bounds__ stops ptxas from spilling registers to raise occupancy.
void print_cuda_kernel(Text *out, const Function *function, const char *const *names) {
    Compiler *c = out->compiler;
    CudaPrinter p = {c, out, .infos = NEW_ARRAY(c, CudaInstInfo, function->inst_count)};
    count_uses(&p, &function->body);
    text_add(out, "extern \"C\" __global__ void %s(%d, %d) %s(",
             function->has_tma_branch ? "TMA_LAUNCH_BOUNDS" : "__launch_bounds__", function->thread_count,
             1 + function->halves_registers, names[0]);
    FOR_EACH (parameter, function->parameters) {
        CudaInstInfo *info = &p.infos[parameter->id];
        info->name = names[1 + parameter->parameter];
        const char *type = parameter->type.dtype != DTYPE_POINTER ? format(c, "%s ", dtype_name(parameter->type.dtype))
                           : info->is_written                     ? "char *"
                                                                  : "const char *RESTRICT ";
        text_add(out, "%s\n        %s%s", parameter->parameter ? "," : "", type, info->name);
    }
    text_add(out, "%s) {\n", function->has_tma_branch ? " TENSOR_MAP_PARAMETERS" : "");
    print_block(&p, &function->body);
    text_add(out, "}\n");
}
