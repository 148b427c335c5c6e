// torch's named ranges, as Python code opens them.
#pragma once

#include "abi/torch.h"

#define LOADER_RANGE "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"

static inline struct range open_range(const char *name) {
    static const char no_arguments[40];
    struct cxx_string string;
    set_string(&string, name);
    return record_function_enter(&string, no_arguments);
}
