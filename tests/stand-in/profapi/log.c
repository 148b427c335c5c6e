// libascendalog.so: CANN's log, which is always switched off.
#include "common/support.h"

EXPORT int CheckLogLevelForC(UNUSED int module, UNUSED int level) {
    return 0;
}
