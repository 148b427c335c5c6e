// Threads that take no part in training and exist to notice interference, and the signals that rain on them.
#pragma once

#include "common/support.h"

// Each returns once its thread is guarded.
void start_idle_thread(void);
void start_busy_thread(void);
void stop_bystanders(void);

// Sends signals to the process, the calling thread and all bystanders, which must have been started.
void start_signal_storm(void);
// Checks that every signal sent has arrived. Comes before stop_bystanders.
void stop_signal_storm(void);

size_t bystander_count(void);
pthread_t bystander_thread(size_t index);
