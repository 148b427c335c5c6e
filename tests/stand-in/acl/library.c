// The rest of libascendcl.so: start-up, what it says about the system, and settings that it accepts and ignores.
#include "abi/acl.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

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

DEFINE_IGNORED(aclmdlRICaptureThreadExchangeMode)
DEFINE_IGNORED(aclmdlRIDestroy)
DEFINE_IGNORED(aclrtCtxSetSysParamOpt)
DEFINE_IGNORED(aclrtGetSysParamOpt)
DEFINE_IGNORED(aclrtSetDeviceSatMode)
DEFINE_IGNORED(aclrtSetOpExecuteTimeOut)
DEFINE_IGNORED(aclrtSetOpWaitTimeout)
DEFINE_IGNORED(aclrtSetStreamAttribute)
DEFINE_IGNORED(aclrtSetStreamFailureMode)
DEFINE_IGNORED(aclrtSetStreamOverflowSwitch)
DEFINE_IGNORED(aclrtSetSysParamOpt)

// torch_npu's profiler looks these up here. It then records the framework's side, and CANN only what it was asked for.
DEFINE_IGNORED(aclprofDestroyConfig)
DEFINE_IGNORED(aclprofFinalize)
DEFINE_IGNORED(aclprofGetSupportedFeaturesV2)
DEFINE_IGNORED(aclprofRegisterDeviceCallback)
DEFINE_IGNORED(aclprofSetConfig)
DEFINE_IGNORED(aclprofStop)

static char profile_path[PATH_MAX / 2];
static struct profile_settings {
    int metrics;
    uint64_t switches;
} profile_settings;

EXPORT int aclprofInit(const char *path, size_t length) {
    snprintf(profile_path, sizeof profile_path, "%.*s/PROF_000001_stand_in", (int)length, path);
    return 0;
}

EXPORT void *aclprofCreateConfig(UNUSED uint32_t *devices, UNUSED uint32_t count, int metrics, UNUSED void *events,
                                 uint64_t switches) {
    profile_settings = (struct profile_settings){metrics, switches};
    return &profile_settings;
}

EXPORT int aclprofStart(const struct profile_settings *settings) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/settings", profile_path);
    FILE *file = getenv("STAND_IN_SILENT_PROFILER") == NULL && mkdir(profile_path, 0750) == 0 ? fopen(path, "w") : NULL;
    if (file != NULL) {
        fprintf(file, "%d %llu", settings->metrics, (unsigned long long)settings->switches);
        fclose(file);
    }
    return 0;
}
