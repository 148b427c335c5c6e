// The trainer's checks that nobody has disturbed its threads. All its computing and sleeping goes through them.
#pragma once

#include "common/support.h"

// Reports a failed check. The run goes on, and ends with status 1.
__attribute__((format(printf, 1, 2))) void fail_check(const char *format, ...);
bool all_checks_held(void);

// Gives the calling thread a signal mask and an alternate stack of its own.
void guard_thread(void);
// Checks that it still has them.
void check_thread(void);
// Whether a signal handler runs where it should: on the alternate stack, if this thread is guarded.
bool on_expected_stack(void);

// A system call, across which registers, the red zone and errno must survive.
long checked_system_call(long number, long first, long second, long third, long fourth);
// Computation, across which the same must survive.
void checked_compute(long rounds);

// Chooses how many rounds make a microsecond: by measurement, or a constant so that runs can be compared.
void calibrate_work(bool measure);
// A fixed amount of work. Short spells are computed; long ones are slept, to leave the processors free.
void host_work(uint64_t nanoseconds);
