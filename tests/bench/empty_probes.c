// Attaches by uprobe_multi where the kernel has it, and else by a perf event, as npu-trace does.
#include "empty_probes.h"

#include "common/support.h"

#include <errno.h>
#include <link.h>
#include <linux/bpf.h>
#include <linux/perf_event.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PROGRAM_FILE "/proc/self/exe"
#define UPROBE_EVENT_TYPE "/sys/bus/event_source/devices/uprobe/type"

// Headers before Linux 6.6 lack both.
#define ATTACH_UPROBE_MULTI 48
struct multi_link_request {
    uint32_t program, target, attach_type, link_flags;
    uint64_t path, offsets, reference_counters, cookies;
    uint32_t count, on_return, pid, padding;
};

static uint64_t file_offset(const void *instruction) {
    extern const char __executable_start[];
    uint64_t address = (const char *)instruction - __executable_start;
    const ElfW(Phdr) *segments = (const void *)getauxval(AT_PHDR);
    for (const ElfW(Phdr) *segment = segments; segment < segments + getauxval(AT_PHNUM); segment++) {
        if (segment->p_type == PT_LOAD && address - segment->p_vaddr < segment->p_filesz) {
            return address - segment->p_vaddr + segment->p_offset;
        }
    }
    die("%p is not in this program", instruction);
}

static int load_program(uint32_t attach_type) {
    const struct bpf_insn return_zero[] = {{.code = BPF_ALU64 | BPF_MOV | BPF_K}, {.code = BPF_JMP | BPF_EXIT}};
    union bpf_attr request;
    memset(&request, 0, sizeof request);
    request.prog_type = BPF_PROG_TYPE_KPROBE;
    request.expected_attach_type = attach_type;
    request.insns = (uintptr_t)return_zero;
    request.insn_cnt = COUNT_OF(return_zero);
    request.license = (uintptr_t) "Dual MIT/GPL";
    int program = syscall(SYS_bpf, BPF_PROG_LOAD, &request, sizeof request);
    if (program < 0) {
        die("cannot load a BPF program: %s", strerror(errno));
    }
    return program;
}

static int attach_by_link(uint64_t offset, bool on_return) {
    struct multi_link_request request = {
        .program = load_program(ATTACH_UPROBE_MULTI),
        .attach_type = ATTACH_UPROBE_MULTI,
        .path = (uintptr_t)PROGRAM_FILE,
        .offsets = (uintptr_t)&offset,
        .count = 1,
        .on_return = on_return,
        .pid = getpid(),
    };
    int link = syscall(SYS_bpf, BPF_LINK_CREATE, &request, sizeof request);
    close(request.program);
    return link;
}

static int attach_by_perf_event(uint64_t offset, bool on_return) {
    struct perf_event_attr request = {
        .size = sizeof request, .config = on_return, .uprobe_path = (uintptr_t)PROGRAM_FILE, .probe_offset = offset};
    FILE *type = fopen(UPROBE_EVENT_TYPE, "r");
    if (type == NULL || fscanf(type, "%u", &request.type) != 1) {
        die("cannot read %s", UPROBE_EVENT_TYPE);
    }
    fclose(type);
    int program = load_program(0);
    int event = syscall(SYS_perf_event_open, &request, getpid(), -1, -1, 0);
    if (event < 0 || ioctl(event, PERF_EVENT_IOC_SET_BPF, program) != 0) {
        die("cannot attach a probe: %s", strerror(errno));
    }
    close(program);
    return event;
}

int attach_empty_probe(const void *instruction, bool on_return) {
    uint64_t offset = file_offset(instruction);
    int link = setting("NPU_TRACE_NO_UPROBE_MULTI", 0) ? -1 : attach_by_link(offset, on_return);
    return link >= 0 ? link : attach_by_perf_event(offset, on_return);
}
