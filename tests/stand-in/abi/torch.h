// libtorch_cpu.so and libtorch_npu.so: the few functions a tracer looks at, under their real mangled names.
//
// The C types are chosen to be passed as the C++ ones are. A class returned by value is a structure of three words,
// which gets the hidden result pointer: the first argument on x86-64, x8 on aarch64.
#pragma once

#include "abi/runtime.h"

#include <string.h>

#define MANGLED_STRING "NSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
#define MANGLED_ENTER "_ZN5torch8autograd8profiler25record_function_enter_newERK" MANGLED_STRING "RKSt8optionalIS7_E"
#define MANGLED_EXECUTE \
    "_ZN5torch8autograd6Engine7executeERKSt6vectorINS0_4EdgeESaIS3_EERKS2_IN2at6TensorESaIS9_EEbbbS7_"
#define MANGLED_RUN(version) "_ZN6at_npu6native9OpCommand10RunOpApi" version "ERK" MANGLED_STRING "RKSt8functionIFivEEb"

struct cxx_string {
    const char *data;
    size_t length;
    char local[16];
};

struct cxx_vector {
    void *begin;
    void *end;
    void *capacity;
};

struct cxx_function {
    void *captures[2];
    void *manager;
    int (*invoke)(const struct cxx_function *function);
};

static inline void set_string(struct cxx_string *string, const char *text) {
    string->length = strlen(text);
    string->data = string->length < sizeof string->local ? strcpy(string->local, text) : text;
}

// libtorch_cpu.so

enum record_scope { SCOPE_OPERATOR = 0, SCOPE_BACKWARD_NODE = 1, SCOPE_USER = 7, SCOPE_COUNT = 10 };

struct range {
    struct record *record;
    void *unused[2];
};

struct backward_node {
    const char *name;
    void (*apply)(void *argument);
    void *argument;
};

EXPORT struct range record_function_enter(const struct cxx_string *name, const void *arguments) __asm__(MANGLED_ENTER);
// Calls the local record_function_exit_new, and returns the CLOCK_REALTIME at which that began.
EXPORT uint64_t stand_in_close_range(const struct range *range);
// Runs the body as an operator or a backward node, which RecordFunction callbacks see.
EXPORT void stand_in_recorded_call(enum record_scope scope, const char *name, void (*body)(void *), void *argument);
// Runs the roots, which are backward nodes, on pt_autograd_0.
EXPORT struct cxx_vector engine_execute(void *engine, const struct cxx_vector *roots, const struct cxx_vector *inputs,
                                        bool keep_graph, bool create_graph, bool accumulate,
                                        const struct cxx_vector *outputs) __asm__(MANGLED_EXECUTE);

struct work;
EXPORT uint8_t type_of_work(const struct work *work) __asm__("_ZNK4c10d4Work14retrieveOpTypeEv");

// libtorch_npu.so

enum work_type {
    WORK_BROADCAST = 0,
    WORK_ALL_REDUCE = 1,
    WORK_ALL_GATHER = 4,
    WORK_REDUCE_SCATTER = 9,
    WORK_ALL_TO_ALL = 10,
    WORK_SEND = 12,
    WORK_RECEIVE = 13,
};

struct npu_stream {
    struct stream *stream;
};

struct npu_graph {
    struct graph *graph;
    struct stream *stream;
};

// c10d::Work, as far as its getter shows it, and then WorkHCCL.
struct work {
    const void *table;
    uint64_t locks[13];
    int rank;
    uint8_t type;
    struct cxx_vector devices;
    uint64_t timeout_ms;
    uint64_t start_time;
    uint64_t sequence;
};

struct cxx_list {
    struct cxx_list *next;
    struct cxx_list *previous;
};

// c10d::Backend, and then ProcessGroupHCCL.
struct process_group {
    const void *table;
    uint64_t references;
    int rank;
    int size;
    int debug_level;
    struct cxx_string name;
    pthread_mutex_t lock;
    pthread_cond_t work_added;
    struct cxx_list unfinished;
    uint64_t sequence;
    struct group_status *status;
    void *status_owner;
    struct npu_stream stream;
    struct event *input_ready;
    struct event *finished;
    const _Atomic uint64_t *finished_count;
};

EXPORT void stand_in_start_queue(int32_t device);
// Queues work that is no operator, such as a copy or an event.
EXPORT void stand_in_enqueue(const struct cxx_function *function);
EXPORT void stand_in_drain_queue(void);

EXPORT void run_op_api_v2(const struct cxx_string *name, const struct cxx_function *function,
                          bool synchronous) __asm__(MANGLED_RUN("V2"));
EXPORT void run_op_api_v3(const struct cxx_string *name, const struct cxx_function *function, bool synchronous,
                          struct npu_stream *stream) __asm__(MANGLED_RUN("V3") "PN7c10_npu9NPUStreamE");
EXPORT bool npu_synchronize_device(bool check_error) __asm__("_ZN7c10_npu20npuSynchronizeDeviceEb");
EXPORT void npu_stream_synchronize(const struct npu_stream *stream) __asm__("_ZNK7c10_npu9NPUStream11synchronizeEv");
EXPORT void npu_graph_replay(struct npu_graph *graph) __asm__("_ZN7c10_npu8NPUGraph6replayEv");

// Starts the group's watchdog, which learns from the count how many of its collectives the device has finished.
EXPORT void stand_in_group_start(struct process_group *group, long name, const _Atomic uint64_t *finished_count);
// Queues a collective on the group's stream, after the work so far on the compute stream.
EXPORT void stand_in_group_run(struct process_group *group, struct stream *compute, enum work_type type,
                               const char *name, const struct cxx_function *function);
// Makes the compute stream wait for the group's latest collective.
EXPORT void stand_in_group_wait(struct process_group *group, struct stream *compute);
