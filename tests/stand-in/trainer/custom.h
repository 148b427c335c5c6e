// Work that is not in the model, and that switches add to a step.
#pragma once

#include "abi/runtime.h"

void prepare_custom_work(struct stream *compute);
// STAND_IN_CUSTOM_KERNELS: kernels that are launched without libnnopbase, then a custom operator if wanted.
void issue_custom_kernels(long count, bool with_operator);
// STAND_IN_FUSED: a matrix product with an all-reduce in it.
void issue_fused_operator(void);
// STAND_IN_GROUPS: the collectives between these two are one group.
void start_group(void);
void end_group(void);
void leave_custom_work(void);
