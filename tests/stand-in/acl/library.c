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

// torch_npu's profiler looks these up here. It then records the framework's side, and CANN collects nothing.
DEFINE_IGNORED(aclprofDestroyConfig)
DEFINE_IGNORED(aclprofFinalize)
DEFINE_IGNORED(aclprofGetSupportedFeaturesV2)
DEFINE_IGNORED(aclprofInit)
DEFINE_IGNORED(aclprofRegisterDeviceCallback)
DEFINE_IGNORED(aclprofSetConfig)
DEFINE_IGNORED(aclprofStart)
DEFINE_IGNORED(aclprofStop)

EXPORT void *aclprofCreateConfig(void) {
    static char configuration;
    return &configuration;
}
