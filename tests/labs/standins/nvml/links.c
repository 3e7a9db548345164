// PCIe, NVLink and the fabric.
#include <stddef.h>
#include <string.h>

#include "standin.h"

typedef struct {
    unsigned version;
    unsigned char cluster[16];
    unsigned status, clique;
    unsigned char state;
    unsigned health_mask;
    unsigned char health_summary;  // version 3 adds it
} Fabric;

enum { FABRIC_V2 = offsetof(Fabric, health_summary) | 2 << 24 };

NUMBER_CALL(nvmlDeviceGetCurrPcieLinkGeneration, "pcie_generation")
NUMBER_CALL(nvmlDeviceGetCurrPcieLinkWidth, "pcie_width")
NUMBER_CALL(nvmlDeviceGetMaxPcieLinkGeneration, "pcie_max_generation")
NUMBER_CALL(nvmlDeviceGetMaxPcieLinkWidth, "pcie_max_width")
NUMBER_CALL(nvmlDeviceGetPcieReplayCounter, "pcie_replays")

Status nvmlDeviceGetNvLinkState(Device device, unsigned link, unsigned *active) {
    TRY(begin(__func__, device));
    return copy_number(lookup("gpu%u.link%u.active", index_of(device), link), active);
}

Status nvmlDeviceGetNvLinkErrorCounter(Device device, unsigned link, unsigned kind,
                                       unsigned long long *count) {
    TRY(begin(__func__, device));
    return copy_long_number(lookup("gpu%u.link%u.counter%u", index_of(device), link, kind), count);
}

// A script without a health summary stands for a driver that knows only version 2.
Status nvmlDeviceGetGpuFabricInfoV(Device device, Fabric *fabric) {
    TRY(begin(__func__, device));
    unsigned state, health;
    TRY(copy_number(gpu_value(device, "fabric_state"), &state));
    if (fabric->version == VERSION(Fabric, 3) && !copy_number(gpu_value(device, "fabric_health"), &health)) {
        fabric->health_summary = health;
    } else if (fabric->version != FABRIC_V2) {
        return ARGUMENT_VERSION_MISMATCH;
    }
    fabric->state = state;
    unsigned cluster;
    TRY(copy_number(gpu_value(device, "fabric_cluster"), &cluster));
    memset(fabric->cluster, cluster, sizeof fabric->cluster);
    TRY(copy_number(gpu_value(device, "fabric_clique"), &fabric->clique));
    TRY(copy_number(gpu_value(device, "fabric_mask"), &fabric->health_mask));
    return copy_number(gpu_value(device, "fabric_status"), &fabric->status);
}

// Version 1 is version 2 without its first and last members.
Status nvmlDeviceGetGpuFabricInfo(Device device, unsigned char *fabric) {
    TRY(begin(__func__, device));
    unsigned state;
    TRY(copy_number(gpu_value(device, "fabric_state"), &state));
    fabric[offsetof(Fabric, state) - sizeof(unsigned)] = state;
    unsigned *result = (unsigned *)(fabric + offsetof(Fabric, status) - sizeof(unsigned));
    return copy_number(gpu_value(device, "fabric_status"), result);
}
