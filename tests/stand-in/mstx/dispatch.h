// The eight marker functions, as one table for the two layers that only pass calls on.
//
// A row is X(result type, name, slot, parameters, the same as arguments).
#pragma once

#include "abi/mstx.h"

// clang-format off
#define MSTX_FUNCTIONS(X) \
    X(void, MarkA, core[MSTX_MARK], (const char *message, void *stream), (message, stream)) \
    X(uint64_t, RangeStartA, core[MSTX_RANGE_START], (const char *message, void *stream), (message, stream)) \
    X(void, RangeEnd, core[MSTX_RANGE_END], (uint64_t id), (id)) \
    X(void *, DomainCreateA, domains[MSTX_DOMAIN_CREATE], (const char *name), (name)) \
    X(void, DomainDestroy, domains[MSTX_DOMAIN_DESTROY], (void *domain), (domain)) \
    X(void, DomainMarkA, domains[MSTX_DOMAIN_MARK], (void *domain, const char *message, void *stream), \
      (domain, message, stream)) \
    X(uint64_t, DomainRangeStartA, domains[MSTX_DOMAIN_RANGE_START], \
      (void *domain, const char *message, void *stream), (domain, message, stream)) \
    X(void, DomainRangeEnd, domains[MSTX_DOMAIN_RANGE_END], (void *domain, uint64_t id), (domain, id))
// clang-format on

// Defines a function that calls the same slot of the next layer, or gives 0 when that is empty.
#define DEFINE_DISPATCHER(result, name, slot, parameters, arguments) \
    result name parameters {                                         \
        __typeof__(name) *target = next_layer()->slot;               \
        return target != NULL ? target arguments : (result)0;        \
    }
