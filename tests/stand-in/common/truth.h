// The truth log: what really happened, as JSON lines, for tests to compare a trace with.
#pragma once

#include "common/support.h"

#include <inttypes.h>

#define UNKNOWN (-1)

// What the trainer knows about the calling thread's work and CANN's interfaces have no room for.
// It travels with the work from thread to thread. Under real torch it stays unknown.
struct origin {
    int64_t step;
    int64_t sequence;
    // When not 0, the next collective takes this long and moves no data.
    uint64_t collective_duration;
    const char *operator_name;
};

EXPORT struct origin *stand_in_origin(void);

EXPORT bool stand_in_truth_wanted(void);
// Adds a line. The format gives the members that follow event, rank and pid.
EXPORT __attribute__((format(printf, 2, 3))) void stand_in_truth(const char *event, const char *format, ...);
EXPORT void stand_in_truth_flush(void);
// Names a function that adds overdue lines. It is called before each periodic flush and at exit.
EXPORT void stand_in_truth_set_collector(void (*collect)(void));

struct json_number {
    char text[24];
};

// The number, or null when it is UNKNOWN.
EXPORT struct json_number stand_in_json_number(int64_t value);
