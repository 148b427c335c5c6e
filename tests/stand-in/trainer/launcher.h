// Starting the trainer again, as other processes or in place of this one.
#pragma once

// Runs the ranks, and returns the status of the first that fails, or 0.
int launch_ranks(char **arguments);
__attribute__((noreturn)) void exec_self(char **arguments);
void set_number_variable(const char *name, long value);
// SIGUSR1 stays blocked across an exec, until the new trainer can handle it.
void block_stop_signal(void);
