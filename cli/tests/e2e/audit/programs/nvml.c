/* A stand-in for libnvidia-ml.so.1, with two GPUs.
 *
 * The process whose id is in the file `gpu.pid` has 1 GiB on GPU 0. On GPU 1 it adds 32 MiB a
 * second, beside 40 other processes. With NVML_LOST set, GPU 0 has fallen off the bus.
 *
 * The declarations follow nvml.h. Built with -DWITH_HEADER, it is checked against that header.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef WITH_HEADER
#include <nvml.h>
#else
typedef enum {
    NVML_SUCCESS = 0,
    NVML_ERROR_UNINITIALIZED = 1,
    NVML_ERROR_INVALID_ARGUMENT = 2,
    NVML_ERROR_INSUFFICIENT_SIZE = 7,
    NVML_ERROR_GPU_IS_LOST = 15,
} nvmlReturn_t;
typedef struct nvmlDevice_st *nvmlDevice_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
typedef struct {
    unsigned int pid;
    unsigned long long usedGpuMemory;
    unsigned int gpuInstanceId, computeInstanceId;
} nvmlProcessInfo_t;
#define NVML_VALUE_NOT_AVAILABLE (-1)
#endif

enum { DEVICES = 2, OTHER_PROCESSES = 40, FIRST_OTHER_PID = 5000000 };
static const unsigned long long MIB = 1 << 20, TOTAL = 80ULL << 30;
static char devices[DEVICES];
static double started;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static int index_of(nvmlDevice_t device) { return (char *)device - devices; }

static unsigned long long target_bytes(nvmlDevice_t device) {
    return index_of(device) ? 2 * MIB * (unsigned long long)(16 * (now() - started)) : 1024 * MIB;
}

nvmlReturn_t nvmlInit_v2(void) { return started = now(), NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t result) {
    return result == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "Unknown Error";
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned int *count) {
    if (!started) return NVML_ERROR_UNINITIALIZED;
    return *count = DEVICES, NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device) {
    if (index >= DEVICES) return NVML_ERROR_INVALID_ARGUMENT;
    if (index == 0 && getenv("NVML_LOST")) return NVML_ERROR_GPU_IS_LOST;
    return *device = (nvmlDevice_t)&devices[index], NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned int length) {
    unsigned int needed = snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012d", index_of(device));
    return needed < length ? NVML_SUCCESS : NVML_ERROR_INSUFFICIENT_SIZE;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned long long used = target_bytes(device) + index_of(device) * OTHER_PROCESSES * 1024 * MIB;
    *memory = (nvmlMemory_t){.total = TOTAL, .free = TOTAL - used, .used = used};
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned int *count,
                                                     nvmlProcessInfo_t *infos) {
    unsigned int pid = 0, room = *count, others = index_of(device) * OTHER_PROCESSES;
    FILE *file = fopen("gpu.pid", "r");
    int has_target = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    *count = others + has_target;
    if (room < *count) return NVML_ERROR_INSUFFICIENT_SIZE;
    for (unsigned int at = 0; at < *count; at++) {
        unsigned long long bytes = at % 2 ? 1024 * MIB : (unsigned long long)NVML_VALUE_NOT_AVAILABLE;
        infos[at] = (nvmlProcessInfo_t){.pid = at < others ? FIRST_OTHER_PID + at : pid,
                                        .usedGpuMemory = at < others ? bytes : target_bytes(device),
                                        .gpuInstanceId = 0xFFFFFFFF,
                                        .computeInstanceId = 0xFFFFFFFF};
    }
    return NVML_SUCCESS;
}
