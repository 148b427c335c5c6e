// What the driver says about the devices: a 910B whose counter runs at 50 MHz from an arbitrary start.
#include "abi/driver.h"

#define CHIP_910B 5
#define TICK 20
// Drivers this old make host reports use CLOCK_MONOTONIC_RAW in place of the processor's counter.
#define API_VERSION 0x071900

static uint64_t skew;

__attribute__((constructor)) static void read_settings(void) {
    skew = setting("STAND_IN_DEVICE_SKEW_US", 0) * MICROSECOND;
}

static uint64_t counter_at(uint32_t device, uint64_t time) {
    return time / TICK + (device + 1) * UINT64_C(123456789012);
}

uint64_t stand_in_device_time(uint64_t time) {
    return (time - skew) / TICK * TICK;
}

uint64_t stand_in_device_counter(uint32_t device, uint64_t time) {
    return counter_at(device, stand_in_device_time(time));
}

int drvGetDevNum(uint32_t *count) {
    *count = DEVICE_COUNT;
    return 0;
}

int drvGetDevIDs(uint32_t *ids, uint32_t capacity) {
    for (uint32_t device = 0; device < DEVICE_COUNT && device < capacity; device++) {
        ids[device] = device;
    }
    return 0;
}

int halGetAPIVersion(int32_t *version) {
    *version = API_VERSION;
    return 0;
}

int halGetDeviceInfo(uint32_t device, UNUSED int32_t module, int32_t info, int64_t *value) {
    switch (info) {
    case INFO_VERSION:
        *value = CHIP_910B << 8;
        return 0;
    case INFO_COUNTER:
        *value = counter_at(device, raw_now());
        return 0;
    case INFO_COUNTER_KHZ:
        *value = MILLISECOND / TICK;
        return 0;
    default:
        return 1;
    }
}
