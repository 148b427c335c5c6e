// The handler only wakes a thread, as switching takes locks.
#include "switch.h"

#include "common/support.h"

#include <semaphore.h>
#include <signal.h>
#include <stdio.h>

static sem_t requests;
static void (*set_baseline)(bool on);

static void request_switch(UNUSED int number) {
    sem_post(&requests);
}

static void serve_requests(UNUSED void *argument) {
    for (bool on = true;; on = !on) {
        while (sem_wait(&requests) != 0) {
        }
        set_baseline(on);
        puts(on ? "baseline on" : "baseline off");
        fflush(stdout);
    }
}

void install_switch(void (*set)(bool on)) {
    set_baseline = set;
    sem_init(&requests, 0, 0);
    sigaction(SIGUSR2, &(struct sigaction){.sa_handler = request_switch, .sa_flags = SA_RESTART}, NULL);
    start_thread("switch", serve_requests, NULL);
}
