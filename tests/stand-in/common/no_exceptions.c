// Replaces exceptions.cc when building against a sysroot, which has no C++ runtime.
#include "common/exceptions.h"
#include "common/support.h"

bool stand_in_can_throw(void) {
    return false;
}

void stand_in_throw(void) {
    die("this build cannot throw exceptions");
}

bool stand_in_catch(void (*body)(void *), void *argument) {
    body(argument);
    return false;
}
