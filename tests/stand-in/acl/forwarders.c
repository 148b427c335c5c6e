// libacl_rt.so: every function is one jump to its implementation.
#include "abi/acl.h"

#define DEFINE_FORWARDER(name, parameters, arguments, call) \
    EXPORT int name##Impl parameters;                       \
    int name parameters {                                   \
        return name##Impl arguments;                        \
    }
ACL_FUNCTIONS(DEFINE_FORWARDER)
