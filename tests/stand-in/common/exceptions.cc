// Throws and catches on behalf of the C code.
extern "C" {
#include "common/exceptions.h"
}

namespace {
struct Failure {};
} // namespace

bool stand_in_can_throw() {
    return true;
}

void stand_in_throw() {
    throw Failure();
}

bool stand_in_catch(void (*body)(void *), void *argument) {
    try {
        body(argument);
        return false;
    } catch (const Failure &) {
        return true;
    }
}
