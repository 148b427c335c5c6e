// Code in assembly that holds known values in registers while a function runs.
#pragma once

#define REGISTERS_GENERAL 0
#define REGISTERS_CONTROL 80
#define REGISTERS_RED_ZONE 88
#define REGISTERS_VECTORS 208
#define RED_ZONE_WORDS 15

#ifndef __ASSEMBLER__

#include "common/support.h"

// What an architecture or processor does not have is neither loaded nor stored.
struct registers {
    uint64_t general[10];
    // MXCSR or FPCR.
    uint64_t control;
    uint64_t red_zone[RED_ZONE_WORDS];
    uint64_t vectors[64];
};
_Static_assert(offsetof(struct registers, control) == REGISTERS_CONTROL, "control");
_Static_assert(offsetof(struct registers, red_zone) == REGISTERS_RED_ZONE, "red zone");
_Static_assert(offsetof(struct registers, vectors) == REGISTERS_VECTORS, "vectors");

// Loads the registers, calls the function, which must use no stack or vector register, and stores them again.
long call_with_registers(const struct registers *before, struct registers *after, void *function,
                         const long arguments[5], bool has_avx);

// For call_with_registers only. Computes in all vector registers, leaving them as they were, and returns 0 if its
// scratch registers kept their values too.
long churn(long rounds, bool has_avx);

#ifdef __aarch64__
#define LARGEST_SVE_STATE (32 * 256)
// Loads all SVE vector registers, computes in them, and stores them again.
void churn_sve(const void *before, void *after, long rounds);
#endif

#endif
