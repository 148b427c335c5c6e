// The objects in which torch_npu passes tensors, scalars and lists to an operator's first phase.
#pragma once

#include "common/support.h"

#define DIMENSION_LIMIT 8

enum { ACL_FLOAT = 0, ACL_INT32 = 3, ACL_INT64 = 9, ACL_DOUBLE = 11, ACL_BOOL = 12 };

// Strides count elements. Only tensors of floats are ever read.
struct tensor {
    float *data;
    int type;
    size_t rank;
    int64_t sizes[DIMENSION_LIMIT];
    int64_t strides[DIMENSION_LIMIT];
};

struct scalar {
    double value;
};

// A list of tensors or scalars owns them.
struct list {
    size_t count;
    union {
        int64_t integer;
        struct tensor *tensor;
        struct scalar *scalar;
    } items[];
};
