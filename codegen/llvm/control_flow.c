// Control-flow protection: IBT and shadow stacks on x86-64, and BTI, PAC and guarded control stacks on AArch64.
//
// A linker switches each off for the whole program unless every object has it in its GNU property note. Module flags
// make LLVM write the note. The instructions that it promises are no-ops on a processor without the feature.
#include "codegen/llvm/translator.h"

#include <string.h>

static void set_module_flag(Translator *t, const char *name) {
    LlvmValue one = LLVMConstInt(LLVMInt32TypeInContext(t->context), 1, false);
    LLVMAddModuleFlag(t->module, LLVMModuleFlagBehaviorOverride, name, strlen(name), LLVMValueAsMetadata(one));
}

void protect_control_flow(Translator *t) {
    if (is_x86(t)) {
        set_module_flag(t, "cf-protection-branch");
        set_module_flag(t, "cf-protection-return");
        return;
    }
    if (t->machine->architecture != ARCHITECTURE_AARCH64)
        return;
    set_module_flag(t, "branch-target-enforcement");
    set_module_flag(t, "sign-return-address");
    set_module_flag(t, "guarded-control-stack");
    for (LlvmValue llvm_function = LLVMGetFirstFunction(t->module); llvm_function;
         llvm_function = LLVMGetNextFunction(llvm_function)) {
        if (LLVMIsDeclaration(llvm_function))
            continue;
        LLVMAddTargetDependentFunctionAttr(llvm_function, "branch-target-enforcement", "");
        LLVMAddTargetDependentFunctionAttr(llvm_function, "sign-return-address", "non-leaf");
        LLVMAddTargetDependentFunctionAttr(llvm_function, "guarded-control-stack", "");
    }
}
