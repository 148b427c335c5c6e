// Creates, watches and destroys communicators.
//
// The shared file is unlinked as soon as all ranks have it. Each rank holds a lock on one byte of it, which the
// kernel drops when the rank dies; that works across PID namespaces.
#include "hccl/communicator.h"

#include "runtime/schedule.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define RANK_LIMIT 1024
#define JOIN_TIMEOUT (120 * SECOND)
#define LIVENESS_PERIOD (200 * MILLISECOND)

// From one rank to another. Neither end is more than one batch ahead of the other.
#define CHANNEL_DEPTH (2 * BATCH_ITEM_LIMIT)
struct channel {
    // These two are for the sender and for the receiver.
    _Atomic uint64_t posted_counts[2];
    uint64_t arrivals[2][CHANNEL_DEPTH];
    char data[CHANNEL_DEPTH][256];
};

struct meeting_place {
    atomic_uint joined_count;
    // A futex, changed whenever a collective has all its ranks.
    atomic_uint completions;
    _Atomic uint64_t shared_word;
    struct {
        _Atomic uint64_t posted_count;
        uint64_t arrivals[2];
        uint64_t signatures[2];
    } ranks[RANK_LIMIT];
    struct channel channels[BATCH_RANK_LIMIT][BATCH_RANK_LIMIT];
    char contributions[];
};

// A page of its own, so that it can be made inaccessible.
struct hccl_handle {
    struct communicator *communicator;
};

struct communicator *communicator_of(struct hccl_handle *handle) {
    return handle->communicator;
}

void *contribution(const struct communicator *communicator, uint32_t rank, uint64_t position) {
    return communicator->place->contributions + (2 * rank + position % 2) * LARGEST_CONTRIBUTION;
}

uint64_t last_arrival(const struct communicator *communicator, uint64_t position) {
    uint64_t last = 0;
    for (uint32_t rank = 0; rank < communicator->size; rank++) {
        if (communicator->place->ranks[rank].posted_count <= position ||
            communicator->place->ranks[rank].signatures[position % 2] !=
                communicator->place->ranks[0].signatures[position % 2]) {
            return 0;
        }
        last = later(last, communicator->place->ranks[rank].arrivals[position % 2]);
    }
    return last;
}

static void wake_watchers(struct meeting_place *place) {
    place->completions++;
    syscall(SYS_futex, &place->completions, FUTEX_WAKE, INT_MAX);
}

void post_arrival(struct communicator *communicator, uint64_t position, uint64_t time, uint64_t signature) {
    struct meeting_place *place = communicator->place;
    place->ranks[communicator->rank].arrivals[position % 2] = time;
    place->ranks[communicator->rank].signatures[position % 2] = signature;
    place->ranks[communicator->rank].posted_count = position + 1;
    if (communicator->size > 1 && last_arrival(communicator, position) != 0) {
        wake_watchers(place);
    }
}

static struct channel *channel_of(struct communicator *communicator, const struct hccl_transfer *transfer) {
    bool sends = transfer->direction == HCCL_SEND;
    uint32_t own = communicator->rank;
    return &communicator->place->channels[sends ? own : transfer->peer][sends ? transfer->peer : own];
}

static size_t moved_size(const struct channel *channel, size_t size) {
    return size < sizeof channel->data[0] ? size : sizeof channel->data[0];
}

uint64_t post_transfer(struct communicator *communicator, const struct hccl_transfer *transfer, size_t size,
                       uint64_t time) {
    struct channel *channel = channel_of(communicator, transfer);
    uint64_t place = channel->posted_counts[transfer->direction];
    if (transfer->direction == HCCL_SEND) {
        memcpy(channel->data[place % CHANNEL_DEPTH], transfer->buffer, moved_size(channel, size));
    }
    channel->arrivals[transfer->direction][place % CHANNEL_DEPTH] = time;
    channel->posted_counts[transfer->direction] = place + 1;
    wake_watchers(communicator->place);
    return place;
}

uint64_t finish_transfer(struct communicator *communicator, const struct hccl_transfer *transfer, size_t size,
                         uint64_t place) {
    const struct channel *channel = channel_of(communicator, transfer);
    if (channel->posted_counts[HCCL_SEND] <= place || channel->posted_counts[HCCL_RECEIVE] <= place) {
        return 0;
    }
    size_t slot = place % CHANNEL_DEPTH;
    if (transfer->direction == HCCL_RECEIVE) {
        memcpy(transfer->buffer, channel->data[slot], moved_size(channel, size));
    }
    return later(channel->arrivals[HCCL_SEND][slot], channel->arrivals[HCCL_RECEIVE][slot]);
}

static struct flock lock_of_rank(uint32_t rank) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

static void notice_departures(struct communicator *communicator) {
    for (uint32_t rank = 0; rank < communicator->size; rank++) {
        struct flock probe = lock_of_rank(rank);
        if (rank == communicator->rank || fcntl(communicator->file, F_GETLK, &probe) != 0 || probe.l_type != F_UNLCK) {
            continue;
        }
        uint64_t reached = communicator->place->ranks[rank].posted_count;
        if (reached < communicator->doomed_from) {
            communicator->doomed_from = reached;
        }
    }
}

static void watch_peers(void *argument) {
    struct communicator *communicator = argument;
    uint64_t checked_at = raw_now();
    while (!communicator->closing) {
        unsigned seen = communicator->place->completions;
        if (raw_now() - checked_at >= LIVENESS_PERIOD && !setting("STAND_IN_SILENT_DEATH", 0)) {
            notice_departures(communicator);
            checked_at = raw_now();
        }
        stand_in_advance();
        struct timespec timeout = {.tv_nsec = LIVENESS_PERIOD};
        syscall(SYS_futex, &communicator->place->completions, FUTEX_WAIT, seen, &timeout);
    }
}

static struct meeting_place *map_place(int file, uint32_t rank_count) {
    size_t size = sizeof(struct meeting_place) + 2 * rank_count * LARGEST_CONTRIBUTION;
    int flags = MAP_NORESERVE | (file < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    void *place = MAP_FAILED;
    if (file < 0 || ftruncate(file, size) == 0) {
        place = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, file, 0);
    }
    if (place == MAP_FAILED) {
        die("cannot map a communicator: %s", strerror(errno));
    }
    return place;
}

static bool join_peers(struct communicator *communicator) {
    char path[PATH_MAX];
    const char *directory = access("/dev/shm", W_OK) == 0 ? "/dev/shm" : P_tmpdir;
    snprintf(path, sizeof path, "%s/stand-in-hccl-%s", directory, communicator->name);
    communicator->file = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    struct flock own = lock_of_rank(communicator->rank);
    if (communicator->file < 0 || fcntl(communicator->file, F_SETLK, &own) != 0) {
        die("cannot join %s as rank %u: %s", path, communicator->rank, strerror(errno));
    }
    struct meeting_place *place = communicator->place = map_place(communicator->file, communicator->size);
    if (++place->joined_count == communicator->size) {
        unlink(path);
    }
    uint64_t deadline = raw_now() + JOIN_TIMEOUT;
    while (place->joined_count < communicator->size) {
        if (raw_now() > deadline) {
            unlink(path);
            return false;
        }
        sleep_for(MILLISECOND);
    }
    communicator->watcher = start_thread("hccl_watcher", watch_peers, communicator);
    return true;
}

int HcclGetRootInfo(struct hccl_root_info *root) {
    int32_t device = 0;
    rtGetDevice(&device);
    memset(root, 0, sizeof *root);
    snprintf(root->name, sizeof root->name, "127.0.0.1%%lo_60000_%d_%" PRIu64, device, realtime_now() / MICROSECOND);
    return 0;
}

int HcclCommInitRootInfo(uint32_t size, const struct hccl_root_info *root, uint32_t rank, struct hccl_handle **handle) {
    if (size > RANK_LIMIT || rank >= size) {
        return HCCL_ERROR_PARAMETER;
    }
    struct communicator *communicator = allocate(sizeof *communicator);
    memcpy(communicator->name, root->name, sizeof communicator->name - 1);
    communicator->rank = rank;
    communicator->size = size;
    communicator->doomed_from = UINT64_MAX;
    if (size == 1) {
        communicator->place = map_place(-1, size);
    } else if (!join_peers(communicator)) {
        return HCCL_ERROR_TIMEOUT;
    }
    *handle = mmap(NULL, sizeof **handle, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*handle == MAP_FAILED) {
        die("out of memory");
    }
    (*handle)->communicator = communicator;
    return 0;
}

EXPORT int HcclCommInitRootInfoConfig(uint32_t size, const struct hccl_root_info *root, uint32_t rank,
                                      UNUSED void *configuration, struct hccl_handle **handle) {
    return HcclCommInitRootInfo(size, root, rank, handle);
}

// The communicator itself stays, since tasks that have yet to retire refer to it.
int HcclCommDestroy(struct hccl_handle *handle) {
    struct communicator *communicator = communicator_of(handle);
    if (communicator->size > 1) {
        communicator->closing = true;
        wake_watchers(communicator->place);
        pthread_join(communicator->watcher, NULL);
        close(communicator->file);
    }
    mprotect(handle, sizeof *handle, PROT_NONE);
    return 0;
}

int HcclGetCommName(struct hccl_handle *handle, char *name) {
    if (handle == NULL || name == NULL) {
        return HCCL_ERROR_POINTER;
    }
    strcpy(name, communicator_of(handle)->name);
    return 0;
}

int HcclGetRankId(struct hccl_handle *handle, uint32_t *rank) {
    if (handle == NULL || rank == NULL) {
        return HCCL_ERROR_POINTER;
    }
    *rank = communicator_of(handle)->rank;
    return 0;
}

int HcclGetRankSize(struct hccl_handle *handle, uint32_t *size) {
    if (handle == NULL || size == NULL) {
        return HCCL_ERROR_POINTER;
    }
    *size = communicator_of(handle)->size;
    return 0;
}

EXPORT int HcclGetCommAsyncError(UNUSED struct hccl_handle *handle, int *error) {
    *error = 0;
    return 0;
}

EXPORT uint32_t HcclGetCommConfigCapability(void) {
    return 0;
}

EXPORT int HcclSetConfig(UNUSED int option, UNUSED int value) {
    return 0;
}

_Atomic uint64_t *stand_in_shared_word(struct hccl_handle *handle) {
    return &communicator_of(handle)->place->shared_word;
}

const _Atomic uint64_t *stand_in_finished_count(struct hccl_handle *handle) {
    return &communicator_of(handle)->finished_count;
}
