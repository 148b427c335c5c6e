// libms_tools_ext.so: looks for a tool once, at the first call. Without one, every range id is 0.
#include "mstx/dispatch.h"

#include <dlfcn.h>
#include <stdlib.h>

static struct mstx_slots slots;

static int offer_table(int module, void ****table, unsigned *size) {
    return mstx_offer_table(&slots, module, table, size);
}

static void find_tool(void) {
    const char *path = getenv("MSTX_INJECTION_PATH");
    void *library = path != NULL ? dlopen(path, RTLD_LAZY) : RTLD_DEFAULT;
    mstx_injector *inject = dlsym(library, "InitInjectionMstx");
    if (inject != NULL) {
        inject(offer_table);
    }
}

static const struct mstx_slots *next_layer(void) {
    static pthread_once_t searched = PTHREAD_ONCE_INIT;
    pthread_once(&searched, find_tool);
    return &slots;
}

#define DEFINE_EXPORT(result, name, ...) DEFINE_DISPATCHER(result, mstx##name, __VA_ARGS__)
MSTX_FUNCTIONS(DEFINE_EXPORT)
