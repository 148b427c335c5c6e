// The client's buffers.
//
// A buffer goes back only when a record finds it 80% full, each on a new thread, or on FlushAll. It goes to
// whichever callback is registered by then, which need not belong to the client that gave it.
#include "mspti/internal.h"

#include <stdlib.h>
#include <string.h>

struct buffer {
    struct buffer *next;
    uint8_t *data;
    size_t size;
    size_t valid_size;
    pthread_t courier;
};

static buffer_request *_Atomic request_buffer;
static buffer_complete *_Atomic complete_buffer;

// Every record needs this lock, and the request callback and FlushAll's last delivery run under it.
static pthread_mutex_t record_lock = PTHREAD_MUTEX_INITIALIZER;
static struct buffer *current;

static pthread_mutex_t delivery_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t buffer_filled = PTHREAD_COND_INITIALIZER;
static struct buffer *full_buffers;
static struct buffer *buffers_under_way;

uint32_t garbage(void) {
    static __thread uint32_t state = 0xdeadbeef;
    state = state * 1664525 + 1013904223;
    return state;
}

static void push(struct buffer **list, struct buffer *buffer) {
    buffer->next = *list;
    *list = buffer;
}

static struct buffer *pop(struct buffer **list) {
    struct buffer *buffer = *list;
    if (buffer != NULL) {
        *list = buffer->next;
    }
    return buffer;
}

static void deliver(void *argument) {
    const struct buffer *buffer = argument;
    complete_buffer(buffer->data, buffer->size, buffer->valid_size);
}

static void send_full_buffers(void) {
    for (struct buffer *buffer; (buffer = pop(&full_buffers)) != NULL;) {
        buffer->courier = start_thread("ActivityManager", deliver, buffer);
        push(&buffers_under_way, buffer);
    }
}

static void manage_deliveries(UNUSED void *argument) {
    pthread_mutex_lock(&delivery_lock);
    for (;;) {
        send_full_buffers();
        wait_at_most(&buffer_filled, &delivery_lock, 60 * SECOND);
    }
}

static void start_manager(void) {
    note_manager_thread();
    start_thread("ActivityManager", manage_deliveries, NULL);
}

int msptiActivityRegisterCallbacks(buffer_request *request, buffer_complete *complete) {
    static pthread_once_t started = PTHREAD_ONCE_INIT;
    if (request == NULL || complete == NULL) {
        return MSPTI_INVALID_PARAMETER;
    }
    complete_buffer = complete;
    request_buffer = request;
    pthread_once(&started, start_manager);
    return MSPTI_OK;
}

static void renew_buffer_if_needed(void) {
    if (current != NULL && current->valid_size * 5 >= current->size * 4) {
        pthread_mutex_lock(&delivery_lock);
        push(&full_buffers, current);
        pthread_cond_signal(&buffer_filled);
        pthread_mutex_unlock(&delivery_lock);
        current = NULL;
    }
    if (current == NULL) {
        size_t record_limit = 0;
        current = allocate(sizeof *current);
        request_buffer(&current->data, &current->size, &record_limit);
    }
}

void emit_record(const void *record, size_t size) {
    static pthread_once_t first_record = PTHREAD_ONCE_INIT;
    uint32_t kind;
    memcpy(&kind, record, sizeof kind);
    if (!is_enabled(kind) || request_buffer == NULL) {
        return;
    }
    pthread_once(&first_record, add_fragile_destructor);
    pthread_mutex_lock(&record_lock);
    renew_buffer_if_needed();
    if (current->data != NULL && size <= current->size - current->valid_size) {
        memcpy(current->data + current->valid_size, record, size);
        current->valid_size += size;
    }
    pthread_mutex_unlock(&record_lock);
}

int msptiActivityFlushAll(UNUSED uint32_t flags) {
    sleep_for(setting("STAND_IN_FLUSH_BLOCK_MS", 0) * MILLISECOND);

    pthread_mutex_lock(&delivery_lock);
    struct buffer *unsent = full_buffers;
    full_buffers = NULL;
    for (struct buffer *buffer; (buffer = pop(&buffers_under_way)) != NULL; free(buffer)) {
        pthread_join(buffer->courier, NULL);
    }
    pthread_mutex_unlock(&delivery_lock);
    for (struct buffer *buffer; (buffer = pop(&unsent)) != NULL; free(buffer)) {
        deliver(buffer);
    }

    pthread_mutex_lock(&record_lock);
    if (current != NULL) {
        deliver(current);
        free(current);
        current = NULL;
    }
    pthread_mutex_unlock(&record_lock);
    return MSPTI_OK;
}

// The period never delivers a buffer that is not full, so it has no effect.
EXPORT int msptiActivityFlushPeriod(UNUSED uint32_t milliseconds) {
    return MSPTI_OK;
}

static size_t record_size(uint32_t kind) {
    switch (kind) {
    case KIND_MARKER:
        return sizeof(struct marker_record);
    case KIND_KERNEL:
        return sizeof(struct kernel_record);
    case KIND_COMMUNICATION:
        return sizeof(struct communication_record);
    case KIND_API:
    case KIND_ACL_API:
    case KIND_NODE_API:
    case KIND_RUNTIME_API:
        return sizeof(struct api_record);
    default:
        return 0;
    }
}

// The cursor belongs to the thread and not to the buffer, so a walk that stops early spoils the next one.
int msptiActivityGetNextRecord(uint8_t *buffer, size_t valid_size, void **record) {
    static __thread size_t cursor;
    if (buffer == NULL) {
        return MSPTI_INVALID_PARAMETER;
    }
    if (cursor >= valid_size) {
        cursor = 0;
        return MSPTI_END_OF_BUFFER;
    }
    uint32_t kind;
    memcpy(&kind, buffer + cursor, sizeof kind);
    if (record_size(kind) == 0) {
        return MSPTI_INNER_ERROR;
    }
    *record = buffer + cursor;
    cursor += record_size(kind);
    return MSPTI_OK;
}
