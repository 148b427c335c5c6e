// ACL's runtime functions: in libacl_rt_impl.so, or before CANN 8.5 under their own names in libascendcl.so.
//
// Each keeps its frame while the runtime works, as the real ones do, because it notes the result afterwards.
#include "abi/acl.h"

#if LAYERED
#define IMPLEMENTATION(name) name##Impl
#else
#define IMPLEMENTATION(name) name
#endif

static __thread int last_error;

EXPORT int aclrtPeekAtLastError(UNUSED int level) {
    return last_error == ERROR_TASK_FAILED ? last_error : 0;
}

#define DEFINE_IMPLEMENTATION(name, parameters, arguments, call) \
    EXPORT int IMPLEMENTATION(name) parameters {                 \
        last_error = call;                                       \
        return last_error;                                       \
    }
ACL_FUNCTIONS(DEFINE_IMPLEMENTATION)
