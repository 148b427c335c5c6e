// Named ranges, and the RecordFunction callbacks through which a tool can watch them and the operators.
//
// Nothing here takes a lock, so it works in a forked child. A range keeps the callbacks that saw it begin.
#include "abi/torch.h"
#include "common/exceptions.h"

#include <stdlib.h>

#define CALLBACK_LIMIT 8
#define MANGLED_EXIT                                                                                                \
    "_ZN5torch8autograd8profilerL24record_function_exit_newERKN3c1013intrusive_ptrINS1_20PythonRecordFunctionENS2_" \
    "6detail34intrusive_target_default_null_typeIS4_EEEE"

// A unique_ptr, returned through the hidden pointer.
struct observer_context {
    void *pointer;
    void *unused[2];
};

struct callback {
    struct observer_context (*start)(const struct record *record);
    void (*end)(const struct record *record, void *context);
    double sampling_probability;
    bool scopes[SCOPE_COUNT];
    bool needs_inputs;
    bool needs_outputs;
    bool needs_ids;
};
_Static_assert(sizeof(struct callback) == 40, "RecordFunctionCallback");

struct record {
    // Zeroes where the real class has its members, so that its list of inputs reads as empty.
    char members[256];
    const char *name;
    size_t observer_count;
    struct {
        const struct callback *callback;
        void *context;
    } observers[CALLBACK_LIMIT];
};

// A callback's address is its handle. It is never freed, as open ranges may still use it.
static struct callback *_Atomic callbacks[CALLBACK_LIMIT];
static atomic_int callback_count;
static __thread uint64_t closed_at;

EXPORT uint64_t
add_callback(struct callback callback) __asm__("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
EXPORT void remove_callback(uint64_t handle) __asm__("_ZN2at14removeCallbackEm");
EXPORT const char *record_name(const struct record *record) __asm__("_ZNK2at14RecordFunction4nameEv");
__attribute__((noipa)) static void record_function_exit(const struct range *range) __asm__(MANGLED_EXIT);
// The compiler's split-off cold part, which shares the real function's prefix and is not an entry point.
__attribute__((used)) static void record_function_enter_cold(void) __asm__(MANGLED_ENTER ".cold");

uint64_t add_callback(struct callback callback) {
    struct callback *copy = duplicate(&callback, sizeof callback);
    for (size_t index = 0; index < CALLBACK_LIMIT; index++) {
        struct callback *none = NULL;
        if (atomic_compare_exchange_strong(&callbacks[index], &none, copy)) {
            callback_count++;
            return (uint64_t)copy;
        }
    }
    die("more than %d RecordFunction callbacks", CALLBACK_LIMIT);
}

void remove_callback(uint64_t handle) {
    for (size_t index = 0; index < CALLBACK_LIMIT && handle != 0; index++) {
        struct callback *callback = (struct callback *)handle;
        if (atomic_compare_exchange_strong(&callbacks[index], &callback, NULL)) {
            callback_count--;
        }
    }
}

const char *record_name(const struct record *record) {
    return record->name;
}

static void begin_record(struct record *record, enum record_scope scope) {
    for (size_t index = 0; index < CALLBACK_LIMIT; index++) {
        const struct callback *callback = callbacks[index];
        if (callback != NULL && callback->scopes[scope]) {
            void *context = callback->start != NULL ? callback->start(record).pointer : NULL;
            record->observers[record->observer_count].callback = callback;
            record->observers[record->observer_count++].context = context;
        }
    }
}

static void end_record(const struct record *record) {
    for (size_t index = 0; index < record->observer_count; index++) {
        if (record->observers[index].callback->end != NULL) {
            record->observers[index].callback->end(record, record->observers[index].context);
        }
    }
}

struct range record_function_enter(const struct cxx_string *name, UNUSED const void *arguments) {
    struct record *record = allocate(sizeof *record + name->length + 1);
    record->name = memcpy(record + 1, name->data, name->length);
    begin_record(record, SCOPE_USER);
    return (struct range){.record = record};
}

static void record_function_enter_cold(void) {
    abort();
}

static void record_function_exit(const struct range *range) {
    closed_at = realtime_now();
    end_record(range->record);
    free(range->record);
}

uint64_t stand_in_close_range(const struct range *range) {
    record_function_exit(range);
    return closed_at;
}

void stand_in_recorded_call(enum record_scope scope, const char *name, void (*body)(void *), void *argument) {
    if (callback_count == 0) {
        body(argument);
        return;
    }
    struct record record = {.name = name};
    begin_record(&record, scope);
    bool threw = stand_in_catch(body, argument);
    end_record(&record);
    if (threw) {
        stand_in_throw();
    }
}
