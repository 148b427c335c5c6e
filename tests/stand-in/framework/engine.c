// The autograd engine: the caller waits while pt_autograd_0 runs the nodes, and gets any exception rethrown.
#include "abi/torch.h"
#include "common/exceptions.h"
#include "common/truth.h"

#include <stdlib.h>

struct graph_task {
    const struct cxx_vector *nodes;
    struct origin origin;
    bool threw;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct graph_task *pending;

// The compiler's split-off cold part, which shares the real function's prefix and is not an entry point.
__attribute__((used)) static void engine_execute_cold(void) __asm__(MANGLED_EXECUTE ".cold");

static void engine_execute_cold(void) {
    abort();
}

static void run_nodes(void *argument) {
    const struct graph_task *task = argument;
    *stand_in_origin() = task->origin;
    for (const struct backward_node *node = task->nodes->begin; node != task->nodes->end; node++) {
        stand_in_recorded_call(SCOPE_BACKWARD_NODE, node->name, node->apply, node->argument);
    }
}

static void serve_graph_tasks(UNUSED void *argument) {
    pthread_mutex_lock(&lock);
    for (;;) {
        while (pending == NULL) {
            wait_on(&changed, &lock);
        }
        pending->threw = stand_in_catch(run_nodes, pending);
        pending = NULL;
        pthread_cond_broadcast(&changed);
    }
}

static void start_worker(void) {
    start_thread("pt_autograd_0", serve_graph_tasks, NULL);
}

struct cxx_vector engine_execute(UNUSED void *engine, const struct cxx_vector *roots,
                                 UNUSED const struct cxx_vector *inputs, UNUSED bool keep_graph,
                                 UNUSED bool create_graph, UNUSED bool accumulate,
                                 UNUSED const struct cxx_vector *outputs) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    pthread_once(&started, start_worker);
    struct graph_task task = {.nodes = roots, .origin = *stand_in_origin()};
    pthread_mutex_lock(&lock);
    pending = &task;
    pthread_cond_broadcast(&changed);
    while (pending != NULL) {
        wait_on(&changed, &lock);
    }
    pthread_mutex_unlock(&lock);
    if (task.threw) {
        stand_in_throw();
    }
    return (struct cxx_vector){0};
}
