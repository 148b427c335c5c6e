// The functions behind mstx. A marker with a stream gives a host record at once and a device record later.
//
// Only a host record of an instant or a start has a name and a domain.
#include "abi/acl.h"
#include "mspti/internal.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_DOMAIN "default"

struct open_range {
    struct open_range *next;
    uint64_t id;
    struct stream *stream;
};

struct domain_switch {
    struct domain_switch *next;
    const char *domain;
    atomic_bool disabled;
};

static struct domain_switch *_Atomic domain_switches;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct open_range *open_ranges;
static _Atomic uint64_t marker_count;

static const char *keep(const char *text) {
    return name_of_hash(remember_name(text, strlen(text)));
}

static void emit_marker(uint32_t flag, uint64_t id, const char *name, const char *domain, struct stream *stream) {
    struct marker_record record = {
        .kind = KIND_MARKER,
        .flag = stream != NULL ? flag << MARKER_DEVICE_SHIFT : flag,
        .source = SOURCE_HOST,
        .time = realtime_now(),
        .id = id,
        .process_or_device = getpid(),
        .thread_or_stream = thread_id(),
        .name = name,
        .domain = domain,
        .padding = garbage(),
    };
    if (stream != NULL) {
        struct device_marker marker = {id, record.flag, MARKER_TAG};
        LOWER("libascendcl.so", aclrtProfTrace)(&marker, sizeof marker, stream);
    }
    emit_record(&record, sizeof record);
}

void on_marker_entry(uint32_t device, const struct marker_entry *entry) {
    struct marker_record record = {
        .kind = KIND_MARKER,
        .flag = entry->flag,
        .source = SOURCE_DEVICE,
        .time = realtime_of_counter(device, entry->counter),
        .id = entry->id,
        .process_or_device = device,
        .thread_or_stream = entry->stream,
        .name = "",
        .domain = "",
        .padding = garbage(),
    };
    emit_record(&record, sizeof record);
}

// A domain's handle is its name.
static const char *create_domain(const char *name) {
    return name != NULL ? keep(name) : NULL;
}

static struct domain_switch *switch_of(const char *domain) {
    struct domain_switch *entry = domain_switches;
    while (entry != NULL && strcmp(entry->domain, domain) != 0) {
        entry = entry->next;
    }
    return entry;
}

static bool is_recorded(const char *domain) {
    const struct domain_switch *entry = domain != NULL ? switch_of(domain) : NULL;
    return is_enabled(KIND_MARKER) && domain != NULL && (entry == NULL || !entry->disabled);
}

#if GENERATION > CANN_A
static int switch_domain(const char *domain, bool disabled) {
    if (domain == NULL) {
        return MSPTI_INVALID_PARAMETER;
    }
    pthread_mutex_lock(&lock);
    if (switch_of(domain) == NULL) {
        struct domain_switch entry = {.next = domain_switches, .domain = keep(domain)};
        domain_switches = duplicate(&entry, sizeof entry);
    }
    switch_of(domain)->disabled = disabled;
    pthread_mutex_unlock(&lock);
    return MSPTI_OK;
}

EXPORT int msptiActivityEnableMarkerDomain(const char *domain) {
    return switch_domain(domain, false);
}

EXPORT int msptiActivityDisableMarkerDomain(const char *domain) {
    return switch_domain(domain, true);
}
#endif

static void mark_in(const char *domain, const char *message, struct stream *stream) {
    if (is_recorded(domain) && message != NULL) {
        emit_marker(MARKER_INSTANT, ++marker_count, keep(message), domain, stream);
    }
}

static uint64_t start_range_in(const char *domain, const char *message, struct stream *stream) {
    if (!is_recorded(domain) || message == NULL) {
        return 0;
    }
    uint64_t id = ++marker_count;
    emit_marker(MARKER_START, id, keep(message), domain, stream);
    pthread_mutex_lock(&lock);
    open_ranges = duplicate(&(struct open_range){open_ranges, id, stream}, sizeof *open_ranges);
    pthread_mutex_unlock(&lock);
    return id;
}

static void end_range_in(const char *domain, uint64_t id) {
    pthread_mutex_lock(&lock);
    struct open_range **link = &open_ranges;
    while (*link != NULL && (*link)->id != id) {
        link = &(*link)->next;
    }
    struct open_range *range = *link;
    if (range != NULL) {
        *link = range->next;
    }
    pthread_mutex_unlock(&lock);
    if (range != NULL && is_recorded(domain)) {
        emit_marker(MARKER_END, id, "", "", range->stream);
    }
    free(range);
}

static void mark(const char *message, struct stream *stream) {
    mark_in(DEFAULT_DOMAIN, message, stream);
}

static uint64_t start_range(const char *message, struct stream *stream) {
    return start_range_in(DEFAULT_DOMAIN, message, stream);
}

static void end_range(uint64_t id) {
    end_range_in(DEFAULT_DOMAIN, id);
}

int inject_markers(mstx_table_getter *get_table) {
    static const struct mstx_slots functions = {
        .core[MSTX_MARK] = mark,
        .core[MSTX_RANGE_START] = start_range,
        .core[MSTX_RANGE_END] = end_range,
        .domains[MSTX_DOMAIN_CREATE] = create_domain,
        .domains[MSTX_DOMAIN_MARK] = mark_in,
        .domains[MSTX_DOMAIN_RANGE_START] = start_range_in,
        .domains[MSTX_DOMAIN_RANGE_END] = end_range_in,
    };
    return mstx_fill_tables(get_table, &functions);
}
