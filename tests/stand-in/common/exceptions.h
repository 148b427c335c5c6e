// Real C++ exceptions for C code. Frames between a throw and its catch must hold no lock or allocation.
#pragma once

#include <stdbool.h>

#pragma GCC visibility push(default)
bool stand_in_can_throw(void);
__attribute__((noreturn)) void stand_in_throw(void);
// Runs the body and tells whether it threw.
bool stand_in_catch(void (*body)(void *), void *argument);
#pragma GCC visibility pop
