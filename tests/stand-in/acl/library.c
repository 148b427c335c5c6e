// The rest of libascendcl.so: start-up, what it says about the system, and settings that it accepts and ignores.
#include "abi/acl.h"

#include <string.h>

int aclInit(UNUSED const char *configuration) {
    return 0;
}

int aclFinalize(void) {
    return 0;
}

EXPORT const char *aclrtGetSocName(void) {
    return "Ascend910B1";
}

EXPORT const char *aclGetRecentErrMsg(void) {
    return "";
}

EXPORT int aclsysGetCANNVersion(UNUSED int package, char *version) {
    strcpy(version, CANN_VERSION);
    return 0;
}

#define DEFINE_IGNORED(name) \
    EXPORT int name(void) {  \
        return 0;            \
    }

DEFINE_IGNORED(aclrtCtxSetSysParamOpt)
DEFINE_IGNORED(aclrtGetSysParamOpt)
DEFINE_IGNORED(aclrtSetDeviceSatMode)
DEFINE_IGNORED(aclrtSetOpExecuteTimeOut)
DEFINE_IGNORED(aclrtSetOpWaitTimeout)
DEFINE_IGNORED(aclrtSetStreamFailureMode)
DEFINE_IGNORED(aclrtSetStreamOverflowSwitch)
DEFINE_IGNORED(aclrtSetSysParamOpt)
