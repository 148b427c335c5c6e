// libhccl.so from CANN 8.5 on: every collective is a tail call into libhcomm.so.
#include "abi/hccl.h"

#define DEFINE_FORWARDER(name, parameters, arguments) \
    EXPORT int name##Inner parameters;                \
    int name parameters {                             \
        return name##Inner arguments;                 \
    }
HCCL_COLLECTIVES(DEFINE_FORWARDER)
