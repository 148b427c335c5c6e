// libacl_op_compiler.so, and the handles of the older operator interface, which real torch_npu needs to start.
#include "common/support.h"

#include <stdio.h>

#define JIT_COMPILATION "disable"

EXPORT int aclSetCompileopt(UNUSED int option, UNUSED const char *value) {
    return 0;
}

EXPORT size_t aclGetCompileoptSize(UNUSED int option) {
    return sizeof JIT_COMPILATION;
}

EXPORT int aclGetCompileopt(UNUSED int option, char *value, size_t size) {
    snprintf(value, size, JIT_COMPILATION);
    return 0;
}

#define DEFINE_CONSTRUCTOR(name) \
    EXPORT void *name(void) {    \
        static char handle;      \
        return &handle;          \
    }

DEFINE_CONSTRUCTOR(aclCreateTensorDesc)
DEFINE_CONSTRUCTOR(aclCreateDataBuffer)
DEFINE_CONSTRUCTOR(aclopCreateAttr)
