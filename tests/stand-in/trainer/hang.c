#include "trainer/hang.h"

#include "common/support.h"
#include "trainer/checks.h"
#include "trainer/distributed.h"
#include "trainer/options.h"

#include <signal.h>
#include <string.h>
#include <unistd.h>

static bool is(const char *how) {
    return strcmp(options.hang_how, how) == 0;
}

void hang_forever(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int ends[2];
    for (;;) {
        if (is("lock")) {
            pthread_mutex_lock(&lock);
        } else if (is("io")) {
            if (pipe(ends) != 0 || read(ends[0], ends, 1) < 0) {
                die("cannot read a pipe");
            }
        } else if (is("stop")) {
            raise(SIGSTOP);
        } else if (is("exit")) {
            _exit(0);
        } else if (is("mismatch") || is("group")) {
            issue_stray_broadcast(is("group"));
        } else {
            host_work(is("spin") ? MICROSECOND : 3600 * SECOND);
        }
    }
}
