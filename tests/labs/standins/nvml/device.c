// What a GPU is, and who uses it. Structures are laid out as pynvml declares them.
#include <limits.h>
#include <stdio.h>

#include "standin.h"

typedef struct {
    char legacy_bus_id[16];
    unsigned domain, bus, slot, device_id, subsystem_id;
    char bus_id[32];
} PciInfo;

typedef struct {
    unsigned version;
    unsigned long long total, reserved, free, used;
} Memory;

typedef struct {
    unsigned gpu, memory;
} Utilization;

typedef struct {
    unsigned pid;
    unsigned long long memory_bytes;
    unsigned gpu_instance, compute_instance;
} Process;

enum { MIB = 1 << 20, GRAPHICS_PID = 900 };

TEXT_CALL(nvmlDeviceGetUUID, "uuid")
TEXT_CALL(nvmlDeviceGetName, "model")
TEXT_CALL(nvmlDeviceGetSerial, "serial")
TEXT_CALL(nvmlDeviceGetVbiosVersion, "vbios_version")
NUMBER_CALL(nvmlDeviceGetMinorNumber, "minor_number")
NUMBER_CALL(nvmlDeviceGetArchitecture, "architecture")
NUMBER_CALL(nvmlDeviceGetComputeMode, "compute_mode")
NUMBER_CALL(nvmlDeviceGetMaxMigDeviceCount, "mig_slots")
NUMBER_CALL(nvmlDeviceGetGpuInstanceId, "gpu_instance")

Status nvmlDeviceGetPciInfo_v3(Device device, PciInfo *pci) {
    TRY(begin("nvmlDeviceGetPciInfo", device));
    *pci = (PciInfo){0};
    sscanf(gpu_value(device, "pci_address"), "%x:%x:%x", &pci->domain, &pci->bus, &pci->slot);
    snprintf(pci->bus_id, sizeof pci->bus_id, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->slot);
    return SUCCESS;
}

static Status copy_mib_as_bytes(const char *value, unsigned long long *bytes) {
    unsigned mib;
    TRY(copy_number(value, &mib));
    *bytes = (unsigned long long)mib * MIB;
    return SUCCESS;
}

Status nvmlDeviceGetMemoryInfo_v2(Device device, Memory *memory) {
    TRY(begin("nvmlDeviceGetMemoryInfo", device));
    if (memory->version != VERSION(Memory, 2)) return ARGUMENT_VERSION_MISMATCH;
    TRY(copy_mib_as_bytes(gpu_value(device, "memory_total_mib"), &memory->total));
    TRY(copy_mib_as_bytes(gpu_value(device, "memory_reserved_mib"), &memory->reserved));
    TRY(copy_mib_as_bytes(gpu_value(device, "memory_used_mib"), &memory->used));
    memory->free = memory->total - memory->reserved - memory->used;
    return SUCCESS;
}

Status nvmlDeviceGetUtilizationRates(Device device, Utilization *percent) {
    TRY(begin(__func__, device));
    TRY(copy_number(gpu_value(device, "memory_utilization_percent"), &percent->memory));
    return copy_number(gpu_value(device, "utilization_percent"), &percent->gpu);
}

Status nvmlDeviceGetMigMode(Device device, unsigned *current, unsigned *pending) {
    TRY(begin(__func__, device));
    TRY(copy_number(gpu_value(device, "mig"), current));
    return copy_number(gpu_value(device, "mig_pending"), pending);
}

Status nvmlDeviceGetMigDeviceHandleByIndex(Device device, unsigned index, Device *mig) {
    TRY(begin(__func__, device));
    *mig = mig_at(device, index);
    return gpu_value(*mig, "uuid") ? SUCCESS : NOT_FOUND;
}

// `count` holds the room in `processes` on the way in, and the number of processes on the way out.
Status nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    TRY(begin("nvmlDeviceGetComputeRunningProcesses", device));
    unsigned room = *count;
    TRY(copy_number(gpu_value(device, "process_count"), count));
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned n = 0; n < *count; n++) {
        // All ones is NVML's "not available".
        processes[n] = (Process){0, ULLONG_MAX, UINT_MAX, UINT_MAX};
        copy_number(lookup("gpu%u.process%u.pid", index_of(device), n), &processes[n].pid);
        const char *memory = lookup("gpu%u.process%u.memory_mib", index_of(device), n);
        copy_mib_as_bytes(memory, &processes[n].memory_bytes);
    }
    return SUCCESS;
}

Status nvmlDeviceGetGraphicsRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
    TRY(begin("nvmlDeviceGetGraphicsRunningProcesses", device));
    unsigned long long bytes;
    TRY(copy_mib_as_bytes(gpu_value(device, "graphics_mib"), &bytes));
    unsigned room = *count;
    *count = bytes > 0;
    if (*count > room) return INSUFFICIENT_SIZE;
    if (*count) processes[0] = (Process){.pid = GRAPHICS_PID, .memory_bytes = bytes};
    return SUCCESS;
}
