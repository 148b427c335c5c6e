// Stands between mstx and the tools, so that a tool loaded after the first marker still gets the later ones.
#include "mstx/dispatch.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mstx_slots tools[MSTX_TOOL_LIMIT];
static int registering_tool;
static atomic_int enabled_tool = MSTX_TOOL_PROFILER;

static const struct mstx_slots *next_layer(void) {
    return &tools[enabled_tool];
}

#define DEFINE_RELAY(result, name, ...) static DEFINE_DISPATCHER(result, relay##name, __VA_ARGS__)
MSTX_FUNCTIONS(DEFINE_RELAY)

#define RELAY_SLOT(result, name, slot, ...) .slot = relay##name,
static const struct mstx_slots relays = {MSTX_FUNCTIONS(RELAY_SLOT)};

int InitInjectionMstx(mstx_table_getter *get_table) {
    return mstx_fill_tables(get_table, &relays);
}

static int offer_table(int module, void ****table, unsigned *size) {
    return mstx_offer_table(&tools[registering_tool], module, table, size);
}

void ProfRegisterMstxFunc(mstx_injector *inject, int tool) {
    if (tool >= 0 && tool < MSTX_TOOL_LIMIT) {
        pthread_mutex_lock(&lock);
        registering_tool = tool;
        inject(offer_table);
        pthread_mutex_unlock(&lock);
    }
}

void ProfEnableMstxFunc(int tool) {
    if (tool >= 0 && tool < MSTX_TOOL_LIMIT) {
        enabled_tool = tool;
    }
}
