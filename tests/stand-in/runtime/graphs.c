// Captured graphs. Their kernels keep the ids they got on the graph's own stream, and are reported once, not at
// every replay.
#include "common/truth.h"
#include "runtime/kernels.h"

struct graph {
    struct graph *next;
    struct stream *own_stream;
    uint32_t capturing_thread;
    struct task *first;
    struct task **tail;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct graph *graphs;

static void announce(const struct graph *graph, struct task *task) {
    const struct kernel_task *kernel = (struct kernel_task *)task;
    report_track(task, PERSISTENT, graph->capturing_thread, kernel->function->type, reported_name_hash(kernel));
}

void announce_graphs(void) {
    pthread_mutex_lock(&lock);
    for (const struct graph *graph = graphs; graph != NULL; graph = graph->next) {
        for (struct task *task = graph->first; task != NULL; task = task->next) {
            announce(graph, task);
        }
    }
    pthread_mutex_unlock(&lock);
}

void capture_kernel(struct graph *graph, struct kernel_task *kernel) {
    kernel->is_in_graph = true;
    number_task(&kernel->task, graph->own_stream);
    pthread_mutex_lock(&lock);
    graph->capturing_thread = thread_id();
    *graph->tail = &kernel->task;
    graph->tail = &kernel->task.next;
    pthread_mutex_unlock(&lock);
    if (stand_in_profiling(SWITCH_TASK_TRACK)) {
        announce(graph, &kernel->task);
    }
}

int rtStreamBeginCapture(struct stream *stream, UNUSED int mode) {
    if (stream == NULL || stream->capture != NULL) {
        return ERROR_PARAMETER;
    }
    struct graph *graph = allocate(sizeof *graph);
    graph->own_stream = new_stream(stream->device);
    graph->tail = &graph->first;
    pthread_mutex_lock(&lock);
    graph->next = graphs;
    graphs = graph;
    pthread_mutex_unlock(&lock);
    stream->capture = graph;
    return 0;
}

int rtStreamEndCapture(struct stream *stream, struct graph **graph) {
    if (stream == NULL || stream->capture == NULL) {
        return ERROR_PARAMETER;
    }
    *graph = stream->capture;
    stream->capture = NULL;
    return 0;
}

// The status is 1 while the stream is being captured, and otherwise 0.
int rtStreamGetCaptureInfo(struct stream *stream, int *status, struct graph **graph) {
    struct graph *capture = stream == NULL ? NULL : stream->capture;
    if (status != NULL) {
        *status = capture != NULL;
    }
    if (graph != NULL) {
        *graph = capture;
    }
    return 0;
}

int rtModelExecute(struct graph *graph, struct stream *stream, UNUSED uint32_t flags) {
    uint64_t begin = raw_now();
    stream = stand_in_resolve_stream(stream);
    if (stream == NULL) {
        return ERROR_NO_CONTEXT;
    }
    uint64_t launch = new_launch_id();
    for (const struct task *task = graph->first; task != NULL; task = task->next) {
        struct kernel_task *kernel = duplicate(task, sizeof *kernel);
        kernel->task.next = NULL;
        kernel->launch = launch;
        kernel->step = stand_in_origin()->step;
        stand_in_submit_task(&kernel->task, stream);
    }
    finish_launch(CALL_GRAPH_EXECUTE, launch, begin);
    return 0;
}
