// The trainer's process groups, set up from the variables that torchrun sets.
#pragma once

#include "abi/torch.h"
#include "trainer/plan.h"

void join_process_groups(struct stream *compute, long first_step);
void leave_process_groups(void);

// Whether to run this step. Once one rank asks to stop, all ranks stop before the same step.
bool agree_to_run(long step, bool stop_requested);

// With --grid, an all-gather in the row and then one in the column, for which the compute stream waits.
void issue_grid(uint64_t duration);
void issue_all_reduce(const struct all_reduce *all_reduce);
// What --all-collectives, --variable-all-to-all and --pipeline add.
void issue_other_collectives(uint64_t duration);
void wait_for_collectives(void);

// Calls HcclAllReduce in a way that makes it throw.
void issue_invalid_all_reduce(void *unused);
// One that no other rank issues, and then the wait for it.
void issue_stray_broadcast(bool is_in_other_group);
