// Parses the command line from one table, which also gives the help text.
#include "trainer/options.h"

#include "common/exceptions.h"
#include "common/support.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_NUMBER 1000000000

struct options options = {
    .steps = NEVER,
    .step_ms = 156,
    .kernels = 187,
    .collectives = 4,
    .slow_rank = NEVER,
    .slow_cause = "host",
    .slow_percent = 50,
    .stall_every = NEVER,
    .hang_rank = NEVER,
    .hang_at_step = NEVER,
    .hang_how = "sleep",
    .accumulate = 1,
    .optimizers = 1,
    .own_mspti_at_step = NEVER,
    .exec_at_step = NEVER,
};

// Exactly one of the four pointers is set. A text whose placeholder holds '|' must be one of those words.
static const struct option {
    const char *name;
    const char *placeholder;
    const char *help;
    bool *flag;
    long *number;
    double *milliseconds;
    const char **text;
    long minimum;
} table[] = {
    {"--steps", "N", "stop after N steps (default: run until told to stop)", .number = &options.steps},
    {"--step-ms", "MS", "about how long a step takes (default 156)", .milliseconds = &options.step_ms},
    {"--kernels", "N", "kernels a step, not counting collectives (default 187)", .number = &options.kernels},
    {"--collectives", "N", "all-reduces a step (default 4)", .number = &options.collectives},
    {"--truth", "FILE", "log what really happened, as JSON lines", .text = &options.truth},
    {"--ranks", "N", "act as a launcher of N trainers", .number = &options.ranks, .minimum = 1},
    {"--spawn", "", "the launcher leaves the variables as they are", .flag = &options.spawn},
    {"--slow-rank", "R", "rank R holds the others up", .number = &options.slow_rank},
    {"--slow-cause", "host|loader|device|work|link", "how it does (default host)", .text = &options.slow_cause},
    {"--slow-percent", "N", "by about this much of a step (default 50)", .number = &options.slow_percent},
    {"--stall-every", "N", "rank 0's host takes five steps' time more every N steps", .number = &options.stall_every,
     .minimum = 1},
    {"--hang-rank", "R", "rank R stops before a step's collectives (default 0)", .number = &options.hang_rank},
    {"--hang-at-step", "N", "the step in which it stops (default 3)", .number = &options.hang_at_step},
    {"--hang-how", "sleep|lock|io|spin|stop|exit|mismatch|group", "what it does (default sleep)",
     .text = &options.hang_how},
    {"--accumulate", "N", "backward passes a step", .number = &options.accumulate, .minimum = 1},
    {"--optimizers", "N", "chained optimizers", .number = &options.optimizers, .minimum = 1},
    {"--nested-optimizer", "", "each optimizer range holds another", .flag = &options.nested_optimizer},
    {"--no-optimizer", "", "inference, in a range named serve", .flag = &options.no_optimizer},
    {"--markers", "", "an mstx mark and range each step", .flag = &options.markers},
    {"--throw", "", "throw and catch C++ exceptions each step", .flag = &options.throw_errors},
    {"--all-collectives", "", "four other collectives on a second communicator", .flag = &options.all_collectives},
    {"--variable-all-to-all", "", "an HcclAlltoAllV on that communicator", .flag = &options.variable_all_to_all},
    {"--pipeline", "", "even and odd ranks are two stages, each with a group", .flag = &options.pipeline},
    {"--grid", "N", "groups for rows of N ranks, and for the columns", .number = &options.grid, .minimum = 1},
    {"--collective-kernels", "", "collectives also launch an AI CPU kernel", .flag = &options.collective_kernels},
    {"--host-bound", "", "tiny kernels, fixed host work; ignores --step-ms", .flag = &options.host_bound},
    {"--graph", "", "replay the forward pass as a captured graph", .flag = &options.graph},
    {"--fork-every", "N", "fork a child every N steps", .number = &options.fork_every, .minimum = 1},
    {"--own-mspti", "", "subscribe to libmspti from the start", .flag = &options.own_mspti},
    {"--own-mspti-at-step", "N", "start a second libmspti client", .number = &options.own_mspti_at_step},
    {"--busy-threads", "N", "threads that compute in vector registers", .number = &options.busy_threads},
    {"--signals", "", "a storm of queued and timer signals", .flag = &options.signals},
    {"--no-idle-thread", "", "no thread sits in an untimed wait", .flag = &options.no_idle_thread},
    {"--poll", "", "nor in a timed one: waiting threads sleep and look again", .flag = &options.poll},
    {"--seccomp", "errno|kill|allow", "install a system call filter", .text = &options.seccomp},
    {"--exec-at-step", "N", "exec itself before step N and go on", .number = &options.exec_at_step, .minimum = 1},
    {"--setuid-every", "N", "call setgid every N steps", .number = &options.setuid_every, .minimum = 1},
    {"--usage", "", "add the pid and the CPU time so far to each step's line", .flag = &options.usage},
};

__attribute__((noreturn, format(printf, 1, 2))) static void reject(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("trainer: ", stderr);
    vfprintf(stderr, format, arguments);
    fputs("\nTry: trainer --help\n", stderr);
    va_end(arguments);
    exit(2);
}

static void print_help(void) {
    puts("Usage: trainer [OPTIONS]\n\n"
         "Trains nothing, in the way PyTorch would on an Ascend NPU, and checks that nobody disturbs it.\n"
         "SIGUSR1 ends the run after the current step. The exit status is 0 only if all checks held.\n");
    for (const struct option *option = table; option < table + COUNT_OF(table); option++) {
        printf("  %s %-*s %s\n", option->name, (int)(41 - strlen(option->name)), option->placeholder, option->help);
    }
}

static bool is_one_of(const char *word, const char *choices) {
    for (const char *choice = choices;; choice++) {
        size_t length = strcspn(choice, "|");
        if (length == strlen(word) && strncmp(choice, word, length) == 0) {
            return true;
        }
        choice += length;
        if (*choice == '\0') {
            return false;
        }
    }
}

static void store_value(const struct option *option, const char *value) {
    char *end;
    if (option->number != NULL) {
        *option->number = strtol(value, &end, 10);
        if (end == value || *end != '\0' || *option->number < option->minimum || *option->number > LARGEST_NUMBER) {
            reject("%s needs a whole number from %ld, not '%s'", option->name, option->minimum, value);
        }
    } else if (option->milliseconds != NULL) {
        *option->milliseconds = strtod(value, &end);
        if (*end != '\0' || !(*option->milliseconds > 0 && *option->milliseconds <= LARGEST_NUMBER)) {
            reject("%s needs a positive number, not '%s'", option->name, value);
        }
    } else if (strchr(option->placeholder, '|') != NULL && !is_one_of(value, option->placeholder)) {
        reject("%s needs one of %s, not '%s'", option->name, option->placeholder, value);
    } else {
        *option->text = value;
    }
}

static const struct option *find_option(const char *argument) {
    size_t length = strcspn(argument, "=");
    for (const struct option *option = table; option < table + COUNT_OF(table); option++) {
        if (strlen(option->name) == length && strncmp(option->name, argument, length) == 0) {
            return option;
        }
    }
    reject("unknown option '%s'", argument);
}

static void check_combinations(void) {
    if (options.hang_rank != NEVER && options.hang_at_step == NEVER) {
        options.hang_at_step = 3;
    } else if (options.hang_at_step != NEVER && options.hang_rank == NEVER) {
        options.hang_rank = 0;
    }
    long world_size = options.ranks > 0 ? options.ranks : setting("WORLD_SIZE", 1);
    if (options.slow_rank >= world_size || options.hang_rank >= world_size) {
        reject("the highest rank is %ld", world_size - 1);
    }
    if (options.grid > 0 && world_size % options.grid != 0) {
        reject("--grid must divide the number of ranks, %ld", world_size);
    }
    if (options.grid == 0 && strcmp(options.slow_cause, "link") == 0) {
        reject("--slow-cause link needs --grid");
    }
    if (options.no_optimizer && (options.accumulate > 1 || options.optimizers > 1 || options.nested_optimizer)) {
        reject("--no-optimizer excludes --accumulate, --optimizers and --nested-optimizer");
    }
    if (options.throw_errors && !stand_in_can_throw()) {
        reject("--throw is not available in a build against a sysroot");
    }
}

void parse_options(int count, char **arguments) {
    for (int index = 1; index < count; index++) {
        if (strcmp(arguments[index], "--help") == 0 || strcmp(arguments[index], "-h") == 0) {
            print_help();
            exit(0);
        }
        const struct option *option = find_option(arguments[index]);
        const char *equals = strchr(arguments[index], '=');
        if (option->flag != NULL && equals != NULL) {
            reject("%s takes no value", option->name);
        } else if (option->flag != NULL) {
            *option->flag = true;
        } else if (equals != NULL) {
            store_value(option, equals + 1);
        } else if (++index < count) {
            store_value(option, arguments[index]);
        } else {
            reject("%s needs a value", option->name);
        }
    }
    check_combinations();
}
