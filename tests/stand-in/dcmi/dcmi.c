// The driver's management library. Two devices share a card. Each value tells which device it is of.
#include "common/support.h"

#include <string.h>

#define DEVICE_COUNT 8
#define BAD_PARAMETER (-8001)
#define NOT_SUPPORTED (-8255)
#define FIRST_CARD 4
#define AI_CORE 2
#define AI_CORE_CLOCK 7
#define AI_CORE_MAX_CLOCK 9

struct hbm {
    uint64_t size;
    uint32_t frequency;
    uint64_t used;
    int32_t temperature;
    uint32_t bandwidth;
};

struct packet_totals {
    uint64_t mac_pauses[2];
    uint64_t pfc_sent[9];
    uint64_t pfc_received[9];
    uint64_t sent_packets, sent_bytes, sent_bad[2];
    uint64_t received_packets, received_bytes, received_bad[2];
    uint64_t roce_received_kinds[2], roce_received, roce_received_errors;
    uint64_t roce_sent_reliable, roce_sent, others[8];
    uint64_t retries, rest[15];
};
_Static_assert(sizeof(struct packet_totals) == 464, "the vendor's size");

struct hccs_bandwidth {
    int32_t milliseconds;
    double sent, received;
    double by_link[32];
};

struct pcie_bandwidth {
    int32_t milliseconds;
    struct {
        uint32_t least, most, mean;
    } sent[3], latency, received[3];
};

struct chip_info {
    char type[32], name[32], version[32];
    uint32_t cores;
};

static bool is_950(void) {
    return setting("STAND_IN_DCMI_950", 0);
}

static bool is_hot(int device) {
    return setting("STAND_IN_DCMI_HOT_DEVICE", -1) == device;
}

static int device_of(int card, int chip) {
    int device = 2 * (card - FIRST_CARD) + chip;
    return chip >= 0 && chip < 2 && device >= 0 && device < DEVICE_COUNT ? device : -1;
}

EXPORT int dcmi_init(void) {
    return 0;
}

EXPORT int dcmiv2_init(void) {
    return is_950() ? 0 : NOT_SUPPORTED;
}

EXPORT int dcmi_get_card_list(int *count, int *cards, int capacity) {
    for (*count = 0; *count < DEVICE_COUNT / 2 && *count < capacity; ++*count) {
        cards[*count] = FIRST_CARD + *count;
    }
    return 0;
}

EXPORT int dcmi_get_device_num_in_card(UNUSED int card, int *count) {
    *count = 2;
    return 0;
}

EXPORT int dcmi_get_card_id_device_id_from_logicid(int *card, int *chip, uint32_t device) {
    *card = FIRST_CARD + device / 2;
    *chip = device % 2;
    return device < DEVICE_COUNT ? 0 : BAD_PARAMETER;
}

// STAND_IN_DCMI_PID runs on the last device, whatever it calls that.
EXPORT int dcmi_get_device_resource_info(int card, int chip, int32_t *processes, int *count) {
    processes[0] = setting("STAND_IN_DCMI_PID", 0);
    *count = processes[0] != 0 && device_of(card, chip) == DEVICE_COUNT - 1;
    return 0;
}

EXPORT int dcmiv2_get_device_utilization_rate(int device, int type, uint32_t *percent) {
    *percent = setting("STAND_IN_DCMI_UTILISATION", 50 + device);
    return device < 0 || type != AI_CORE ? BAD_PARAMETER : 0;
}

EXPORT int dcmiv2_get_device_hbm_info(int device, struct hbm *hbm) {
    *hbm = (struct hbm){65536, 1600, 30000 + device, 45, 20 + device};
    return device < 0 ? BAD_PARAMETER : 0;
}

EXPORT int dcmiv2_get_device_power_info(int device, int *tenths) {
    *tenths = 3005 + 10 * device;
    return device < 0 ? BAD_PARAMETER : 0;
}

EXPORT int dcmiv2_get_device_temperature(int device, int *degrees) {
    *degrees = is_hot(device) ? 97 : 60 + device;
    return device < 0 ? BAD_PARAMETER : 0;
}

EXPORT int dcmi_get_device_utilization_rate(int card, int chip, int type, uint32_t *percent) {
    return is_950() ? NOT_SUPPORTED : dcmiv2_get_device_utilization_rate(device_of(card, chip), type, percent);
}

EXPORT int dcmi_get_device_hbm_info(int card, int chip, struct hbm *hbm) {
    return dcmiv2_get_device_hbm_info(device_of(card, chip), hbm);
}

EXPORT int dcmi_get_device_power_info(int card, int chip, int *tenths) {
    return dcmiv2_get_device_power_info(device_of(card, chip), tenths);
}

EXPORT int dcmi_get_device_temperature(int card, int chip, int *degrees) {
    return dcmiv2_get_device_temperature(device_of(card, chip), degrees);
}

EXPORT int dcmi_get_device_chip_info(int card, int chip, struct chip_info *info) {
    *info = (struct chip_info){"Ascend", "910B2", "V1", 24};
    return device_of(card, chip) < 0 ? BAD_PARAMETER : 0;
}

EXPORT int dcmi_get_device_frequency(int card, int chip, int type, uint32_t *megahertz) {
    *megahertz = type == AI_CORE_CLOCK && is_hot(device_of(card, chip)) ? 1000 : 1800;
    return type == AI_CORE_CLOCK || type == AI_CORE_MAX_CLOCK ? 0 : BAD_PARAMETER;
}

// It sends 1000 MB/s and receives 2000.
EXPORT int dcmi_get_netdev_pkt_stats_info(UNUSED int card, UNUSED int chip, int port, struct packet_totals *totals) {
    *totals = (struct packet_totals){.sent_bytes = raw_now(), .received_bytes = 2 * raw_now(), .retries = 7};
    return port == 0 ? 0 : BAD_PARAMETER;
}

EXPORT int dcmi_get_hccs_link_bandwidth_info(UNUSED int card, UNUSED int chip, struct hccs_bandwidth *result) {
    if (result->milliseconds < 1 || result->milliseconds > 1000) {
        return BAD_PARAMETER;
    }
    sleep_for(result->milliseconds * MILLISECOND);
    *result = (struct hccs_bandwidth){.milliseconds = result->milliseconds, .sent = 12.5, .received = 13.5};
    return 0;
}

EXPORT int dcmi_get_pcie_link_bandwidth_info(UNUSED int card, UNUSED int chip, struct pcie_bandwidth *result) {
    sleep_for(result->milliseconds * MILLISECOND);
    memset(result, 0, sizeof *result);
    result->sent[0].mean = 3;
    result->received[0].mean = 4;
    return 0;
}
