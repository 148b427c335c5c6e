// The launching half of every operator in libopapi.so.
#include "abi/operators.h"

OPERATORS(DEFINE_OPERATOR)

int stand_in_run_generated(struct executor *executor, struct stream *stream) {
    return NnopbaseRunWithWorkspace(executor, stream, NULL, 0);
}

int stand_in_launch_directly(struct kernel_function *function, uint64_t duration, struct stream *stream) {
    return stand_in_launch_with_handle(&(struct planned_launch){.function = function, .arguments.duration = duration},
                                       stream);
}
