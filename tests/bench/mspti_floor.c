// The least that any MSPTI client can cost: preloaded, it enables the agent's kinds and throws the records away.
//
// It never flushes while it runs, reads no record, and reuses its buffers. Until it is first switched on, libmspti
// is not even loaded.
#include "abi/mspti.h"
#include "switch.h"

#include <dlfcn.h>

#define BUFFER_SIZE (2 << 20)
#define MSPTI(name, ...) check(#name, ((__typeof__(name) *)find(#name))(__VA_ARGS__))

static const int kinds[] = {KIND_KERNEL, KIND_COMMUNICATION, KIND_API, KIND_RUNTIME_API, KIND_MARKER};

// Nobody reads them, so it does not matter if one is lent again before it is back.
static _Alignas(8) uint8_t buffers[2][BUFFER_SIZE];
static atomic_size_t buffers_lent;
static atomic_size_t bytes_discarded;

static void *find(const char *name) {
    void *library = dlopen("libmspti.so", RTLD_NOW);
    void *function = library == NULL ? NULL : dlsym(library, name);
    if (function == NULL) {
        die("%s", dlerror());
    }
    return function;
}

static void check(const char *name, int result) {
    if (result != MSPTI_OK) {
        die("%s returned %d", name, result);
    }
}

static void lend(uint8_t **buffer, size_t *size, size_t *record_limit) {
    *buffer = buffers[buffers_lent++ % COUNT_OF(buffers)];
    *size = BUFFER_SIZE;
    *record_limit = 0;
}

static void discard(UNUSED uint8_t *buffer, UNUSED size_t size, size_t valid_size) {
    bytes_discarded += valid_size;
}

static void set_subscription(bool on) {
    static void *subscriber;
    if (on) {
        bytes_discarded = 0;
        MSPTI(msptiSubscribe, &subscriber, NULL, NULL);
        MSPTI(msptiActivityRegisterCallbacks, lend, discard);
        for (size_t index = 0; index < COUNT_OF(kinds); index++) {
            MSPTI(msptiActivityEnable, kinds[index]);
        }
        return;
    }
    MSPTI(msptiUnsubscribe, subscriber);
    for (size_t index = 0; index < COUNT_OF(kinds); index++) {
        MSPTI(msptiActivityDisable, kinds[index]);
    }
    MSPTI(msptiActivityFlushAll, 1);
    if (bytes_discarded == 0) {
        die("MSPTI delivered no record, so this was no floor");
    }
}

__attribute__((constructor)) static void set_up(void) {
    install_switch(set_subscription);
}
