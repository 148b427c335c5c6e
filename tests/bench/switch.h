// Lets SIGUSR2 switch a baseline on and off, so that one process can be measured with and without it.
#pragma once

#include <stdbool.h>

// `set` runs on a thread of its own. When it returns, `baseline on` or `baseline off` is printed.
void install_switch(void (*set)(bool on));
