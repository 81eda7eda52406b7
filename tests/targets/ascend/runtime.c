// CANN's runtime and HCCL, for eight NPUs on which every kernel and every collective does nothing.
// Device memory is host memory that is never touched, and a copy to the host gives zeros.
// unpack.py adds each other function that torch_npu names, as one that only succeeds.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define NOTHING(name) int name(void) { return 0; }
#define HANDLE(name) void *name(void) { return fresh(); }
#define COUNT(counter) __atomic_add_fetch(&counter, 1, __ATOMIC_RELAXED)

enum { DEVICES = 8, NO_CONTEXT = 107002, DEVICE_TO_HOST = 2, PAGE = 4096 };
static const size_t MEMORY = (size_t)64 << 30;

// What the tests read.
long standin_launches, standin_collectives, standin_replays, standin_aborts, standin_allocated;

static __thread int current = -1;
static long handles;
static void *fresh(void) { return (void *)(COUNT(handles) << 6); }

// Devices.

const char *aclGetRecentErrMsg(void) { return "CANN is a stand-in here"; }
const char *aclrtGetSocName(void) { return "Ascend910B3"; }
int aclrtGetDeviceCount(unsigned *count) { *count = DEVICES; return 0; }
int aclrtSetDevice(int device) { current = device; return 0; }
int aclrtGetDevice(int *device) { *device = current; return current < 0 ? NO_CONTEXT : 0; }
int aclrtGetCurrentContext(intptr_t *context) { *context = current + 1; return 0; }
int aclrtSetCurrentContext(intptr_t context) { current = context - 1; return 0; }
int aclrtDeviceGetUuid(int device, char *uuid) { memset(uuid, device + 1, 16); return 0; }
int aclrtGetLogicDevIdByUserDevId(int device, int *logical) { *logical = device; return 0; }
int aclGetDeviceCapability(int device, int kind, int64_t *value) { *value = 20; return 0; }
int aclrtGetDeviceInfo(int device, int kind, int64_t *value) { *value = 20; return 0; }
int aclGetCompileoptSize(void) { return 16; }
int aclGetCompileopt(int option, char *value, size_t size) { strcpy(value, "disable"); return 0; }

// Memory.

int aclrtGetMemInfo(int kind, size_t *free, size_t *total) {
  *total = MEMORY, *free = MEMORY - standin_allocated;
  return 0;
}

static int map(void **memory, size_t size) {
  size_t *block = mmap(0, size + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *block = size, *memory = (char *)block + PAGE;
  return 0;
}

static size_t unmap(void *memory) {
  size_t *block = (size_t *)((char *)memory - PAGE), size = *block;
  munmap(block, size + PAGE);
  return size;
}

int aclrtMalloc(void **memory, size_t size) { standin_allocated += size; return map(memory, size); }
int aclrtMallocAlign32(void **memory, size_t size) { return aclrtMalloc(memory, size); }
int aclrtFree(void *memory) { standin_allocated -= unmap(memory); return 0; }
int aclrtMallocHost(void **memory, size_t size) { return map(memory, size); }
int aclrtFreeHost(void *memory) { unmap(memory); return 0; }

int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) {
  if (kind == DEVICE_TO_HOST) memset(to, 0, size);
  return 0;
}

int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size, int kind) {
  return aclrtMemcpy(to, room, from, size, kind);
}

// Streams, events and ACL graphs.

int aclrtCreateStream(void **stream) { *stream = fresh(); return 0; }
int aclrtCreateStreamWithConfig(void **stream) { *stream = fresh(); return 0; }
int aclrtCreateEventWithFlag(void **event) { *event = fresh(); return 0; }
int aclrtCreateEventExWithFlag(void **event) { *event = fresh(); return 0; }
int aclrtQueryEventStatus(void *event, int *status) { *status = 1; return 0; }
int aclrtQueryEventWaitStatus(void *event, int *status) { *status = 0; return 0; }
int aclrtStreamQuery(void *stream, int *status) { *status = 0; return 0; }

static void *captured_stream, *capture;

int aclmdlRICaptureBegin(void *stream) { captured_stream = stream, capture = fresh(); return 0; }
int aclmdlRICaptureEnd(void *stream, void **graph) { *graph = capture, captured_stream = 0; return 0; }
int aclmdlRIExecuteAsync(void) { COUNT(standin_replays); return 0; }

int aclmdlRICaptureGetInfo(void *stream, int *is_active, void **graph) {
  *is_active = stream == captured_stream;
  if (graph) *graph = capture;
  return 0;
}

// Kernels.

#define KERNEL(name) int name(void) { COUNT(standin_launches); return 0; }

HANDLE(aclCreateTensor) HANDLE(aclCreateTensorList) HANDLE(aclCreateScalar) HANDLE(aclCreateScalarList)
HANDLE(aclCreateIntArray) HANDLE(aclCreateBoolArray) HANDLE(aclCreateFloatArray)
HANDLE(aclCreateTensorDesc) HANDLE(aclCreateDataBuffer) HANDLE(aclopCreateAttr)
KERNEL(aclopCompileAndExecute) KERNEL(aclopCompileAndExecuteV2)

// HCCL. A communicator is its name.

#define COLLECTIVE(name) int name(void) { COUNT(standin_collectives); return 0; }

enum { NAME_IN_CONFIG = 32, NAME_LENGTH = 128 };

int HcclGetCommConfigCapability(void) { return 4; }
int HcclGetCommName(const char *communicator, char *name) { strcpy(name, communicator); return 0; }
int HcclGetCommAsyncError(void *communicator, int *error) { *error = 0; return 0; }
int HcclCommDestroy(void) { COUNT(standin_aborts); return 0; }

int HcclCommInitRootInfoConfig(int ranks, void *root, int rank, const char *config, char **communicator) {
  *communicator = strndup(config + NAME_IN_CONFIG, NAME_LENGTH);
  return 0;
}

COLLECTIVE(HcclAllGather) COLLECTIVE(HcclAllReduce) COLLECTIVE(HcclAlltoAll) COLLECTIVE(HcclAlltoAllV)
COLLECTIVE(HcclBroadcast)
