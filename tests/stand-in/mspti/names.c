// The strings behind hashes and type numbers. Only those given since the library was loaded are known.
#include "mspti/internal.h"

#include <string.h>

#define BUCKET_COUNT 1024

struct name {
    struct name *next;
    uint64_t key;
    char text[];
};

// Entries are only ever added, at the front, so readers need no lock.
typedef struct name *_Atomic name_table[BUCKET_COUNT];

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static name_table hashed_names;
static name_table type_names;

static const char *find(name_table table, uint64_t key) {
    for (const struct name *name = table[key % BUCKET_COUNT]; name != NULL; name = name->next) {
        if (name->key == key) {
            return name->text;
        }
    }
    return "";
}

static void add(name_table table, uint64_t key, const char *text, size_t length) {
    pthread_mutex_lock(&lock);
    if (length > 0 && *find(table, key) == '\0') {
        struct name *name = allocate(sizeof *name + length + 1);
        memcpy(name->text, text, length);
        name->key = key;
        name->next = table[key % BUCKET_COUNT];
        table[key % BUCKET_COUNT] = name;
    }
    pthread_mutex_unlock(&lock);
}

static uint64_t type_key(uint16_t level, uint32_t type) {
    return (uint64_t)level << 32 | type;
}

uint64_t remember_name(const char *text, size_t length) {
    uint64_t hash = profiler_hash(text, length);
    add(hashed_names, hash, text, length);
    return hash;
}

const char *name_of_hash(uint64_t hash) {
    return find(hashed_names, hash);
}

int remember_type_name(uint16_t level, uint32_t type, const char *name, size_t length) {
    add(type_names, type_key(level, type), name, length);
    return 0;
}

const char *name_of_type(uint16_t level, uint32_t type) {
    return find(type_names, type_key(level, type));
}
