// How the parts of libmspti.so see each other.
#pragma once

#include "abi/driver.h"
#include "abi/mspti.h"
#include "abi/mstx.h"
#include "abi/profiling.h"
#include "common/generation.h"

// lower.c: the libraries underneath, found at run time only.

// Aborts, as the real library's uncaught exception does, when the function is missing.
void *lower_function(const char *library, const char *name);
void *optional_lower_function(const char *library, const char *name);

// Looks the function up at this call site's first use.
#define LOWER(library, name)                           \
    ({                                                 \
        static __typeof__(name) *_Atomic function;     \
        if (function == NULL) {                        \
            function = lower_function(library, #name); \
        }                                              \
        (__typeof__(name) *)function;                  \
    })
#define DRIVER(name) LOWER("libascend_hal.so", name)
#define PROFAPI(name) LOWER("libprofapi.so", name)

// subscription.c

bool is_enabled(int kind);
bool is_subscribed(void);
void learn_device(uint32_t device);

// buffers.c

// Passes a record to the client, unless its kind is disabled.
void emit_record(const void *record, size_t size);
// What the padding of a record holds.
uint32_t garbage(void);

// destructors.c

// Each call stands for the construction of a static object that must not be destroyed while subscribed.
void add_fragile_destructor(void);
void note_manager_thread(void);

// names.c: strings live for ever, and an unknown one is empty.

uint64_t remember_name(const char *text, size_t length);
const char *name_of_hash(uint64_t hash);
int remember_type_name(uint16_t level, uint32_t type, const char *name, size_t length);
const char *name_of_type(uint16_t level, uint32_t type);

// reports.c

int on_api_report(uint32_t aging, const struct api_report *report);
int on_compact_report(uint32_t aging, const struct compact_report *report, uint32_t size);

// tasks.c: records that wait for their times.

void await_kernel(const struct task_track *track, const struct kernel_record *record, bool persistent);
void await_collective(const struct task_track *track, const struct communication_record *record);
void on_task_entry(uint32_t device, const struct task_entry *entry);

// reader.c

void start_reader(void);
void stop_reader(void);
void open_channel(uint32_t device, uint32_t channel);
// Waits until what the channels hold has been read.
void close_channels(void);
uint64_t realtime_of_counter(uint32_t device, uint64_t counter);

// markers.c

int inject_markers(mstx_table_getter *get_table);
void on_marker_entry(uint32_t device, const struct marker_entry *entry);
