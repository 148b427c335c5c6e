// One step of training, or one iteration of inference.
#pragma once

#include "common/support.h"

// Opens the device, joins the other ranks and plans the step.
void prepare_training(long first_step);
// Returns once the step is over on the host. The device is then still at work on it.
void run_step(long step);
// Waits for the step's result, as loss.item() does, and checks and returns it.
uint64_t read_result(long step);
void finish_training(void);
