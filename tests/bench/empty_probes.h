// The least that a probe can cost: a BPF program that returns at once.
#pragma once

#include <stdbool.h>

// Probes an instruction of this program, or the return of the function that is entered there, until the
// descriptor is closed.
int attach_empty_probe(const void *instruction, bool on_return);
