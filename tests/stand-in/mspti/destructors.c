// The two ways in which the real library's static destructors ruin exit(). Where it may hang, this one aborts.
//
// Exit handlers run newest first, so only one that was registered after the last of these can get ahead of them.
#include "mspti/internal.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static _Atomic pid_t manager_process;

static void destroy_static_object(void) {
    if (manager_process != 0 && manager_process != getpid()) {
        fputs("stand-in libmspti: exit() in a forked child joins a thread that it does not have\n", stderr);
        abort();
    }
    if (is_subscribed()) {
        fputs("stand-in libmspti: exit() while subscribed destroys objects that are in use\n", stderr);
        abort();
    }
}

void add_fragile_destructor(void) {
    atexit(destroy_static_object);
}

void note_manager_thread(void) {
    manager_process = getpid();
}
