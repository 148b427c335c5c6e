// libms_tools_ext.so: markers, and the protocol by which a tool puts its functions behind them.
#pragma once

#include "common/support.h"

enum { MSTX_CORE = 1, MSTX_DOMAINS = 2 };
enum { MSTX_MARK = 1, MSTX_RANGE_START, MSTX_RANGE_END, MSTX_CORE_SLOTS = 5 };
enum {
    MSTX_DOMAIN_CREATE = 1,
    MSTX_DOMAIN_DESTROY,
    MSTX_DOMAIN_MARK,
    MSTX_DOMAIN_RANGE_START,
    MSTX_DOMAIN_RANGE_END,
    MSTX_DOMAIN_SLOTS,
};
enum { MSTX_TOOL_PROFILER = 0, MSTX_TOOL_MSPTI = 1, MSTX_TOOL_LIMIT = 4 };

// A table is an array of pointers to the slots that a tool fills.
typedef int mstx_table_getter(int module, void ****table, unsigned *size);
typedef int mstx_injector(mstx_table_getter *get_table);

EXPORT void mstxMarkA(const char *message, void *stream);
EXPORT uint64_t mstxRangeStartA(const char *message, void *stream);
EXPORT void mstxRangeEnd(uint64_t id);
EXPORT void *mstxDomainCreateA(const char *name);
EXPORT void mstxDomainDestroy(void *domain);
EXPORT void mstxDomainMarkA(void *domain, const char *message, void *stream);
EXPORT uint64_t mstxDomainRangeStartA(void *domain, const char *message, void *stream);
EXPORT void mstxDomainRangeEnd(void *domain, uint64_t id);

// In libprofapi.so.
EXPORT int InitInjectionMstx(mstx_table_getter *get_table);
EXPORT void ProfRegisterMstxFunc(mstx_injector *inject, int tool);
EXPORT void ProfEnableMstxFunc(int tool);

// The slots behind the functions above. Both mstx and libprofapi hand such a set to the next layer.
struct mstx_slots {
    void *core[MSTX_CORE_SLOTS];
    void *domains[MSTX_DOMAIN_SLOTS];
    void **core_table[MSTX_CORE_SLOTS];
    void **domain_table[MSTX_DOMAIN_SLOTS];
};

static inline int mstx_offer_table(struct mstx_slots *slots, int module, void ****table, unsigned *size) {
    if (module != MSTX_CORE && module != MSTX_DOMAINS) {
        return 1;
    }
    void **functions = module == MSTX_CORE ? slots->core : slots->domains;
    *table = module == MSTX_CORE ? slots->core_table : slots->domain_table;
    *size = module == MSTX_CORE ? MSTX_CORE_SLOTS : MSTX_DOMAIN_SLOTS;
    for (unsigned index = 0; index < *size; index++) {
        (*table)[index] = &functions[index];
    }
    return 0;
}

// Copies a tool's functions into the tables of the layer above.
static inline int mstx_fill_tables(mstx_table_getter *get_table, const struct mstx_slots *tool) {
    for (int module = MSTX_CORE; module <= MSTX_DOMAINS; module++) {
        void *const *functions = module == MSTX_CORE ? tool->core : tool->domains;
        void ***table;
        unsigned size;
        if (get_table(module, &table, &size) != 0) {
            return 1;
        }
        for (unsigned index = 1; index < size; index++) {
            *table[index] = functions[index];
        }
    }
    return 0;
}
