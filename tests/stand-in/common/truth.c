// Writes the truth log to the file that STAND_IN_TRUTH names.
//
// Only whole lines are appended, so ranks can share a file. A forked child writes nothing.
#include "common/truth.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LONGEST_LINE 1024
#define FLUSH_PERIOD (50 * MILLISECOND)

static pthread_once_t opened = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static int pid;
static long rank;
static char pending[64 * LONGEST_LINE];
static size_t pending_size;
static void (*_Atomic collector)(void);

struct origin *stand_in_origin(void) {
    static __thread struct origin origin = {.step = UNKNOWN, .sequence = UNKNOWN};
    return &origin;
}

static void write_pending(void) {
    if (pending_size > 0 && write(file, pending, pending_size) != (ssize_t)pending_size) {
        die("cannot write the truth log: %s", strerror(errno));
    }
    pending_size = 0;
}

static void collect_and_flush(void) {
    if (file >= 0 && collector != NULL) {
        collector();
    }
    stand_in_truth_flush();
}

static void flush_periodically(UNUSED void *argument) {
    for (;;) {
        sleep_for(FLUSH_PERIOD);
        collect_and_flush();
    }
}

static void fall_silent(void) {
    file = -1;
}

static void open_log(void) {
    const char *path = getenv("STAND_IN_TRUTH");
    if (path == NULL || *path == '\0') {
        return;
    }
    file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (file < 0) {
        die("cannot open the truth log %s: %s", path, strerror(errno));
    }
    pid = getpid();
    rank = setting("RANK", 0);
    pthread_atfork(NULL, NULL, fall_silent);
    start_thread("truth_log", flush_periodically, NULL);
}

// A destructor runs after every exit handler, so it also sees what a tool's handler did.
__attribute__((destructor)) static void flush_at_exit(void) {
    if (file >= 0) {
        collect_and_flush();
    }
}

bool stand_in_truth_wanted(void) {
    pthread_once(&opened, open_log);
    return file >= 0;
}

void stand_in_truth(const char *event, const char *format, ...) {
    if (!stand_in_truth_wanted()) {
        return;
    }
    char members[LONGEST_LINE - 128];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(members, sizeof members, format, arguments);
    va_end(arguments);

    pthread_mutex_lock(&lock);
    if (pending_size + LONGEST_LINE > sizeof pending) {
        write_pending();
    }
    pending_size += snprintf(pending + pending_size, LONGEST_LINE, "{\"event\":\"%s\",\"rank\":%ld,\"pid\":%d,%s}\n",
                             event, rank, pid, members);
    pthread_mutex_unlock(&lock);
}

void stand_in_truth_flush(void) {
    if (stand_in_truth_wanted()) {
        pthread_mutex_lock(&lock);
        write_pending();
        pthread_mutex_unlock(&lock);
    }
}

void stand_in_truth_set_collector(void (*collect)(void)) {
    collector = collect;
}

struct json_number stand_in_json_number(int64_t value) {
    struct json_number number = {"null"};
    if (value != UNKNOWN) {
        snprintf(number.text, sizeof number.text, "%" PRId64, value);
    }
    return number;
}
