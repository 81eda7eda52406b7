/* A CUDA runtime with eight H100s, whose memory is the host's and whose kernels do nothing.
 *
 * Functions leave out the trailing arguments that they ignore. standin.py adds every other function
 * that torch calls, as one that does nothing and succeeds.
 */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

static __thread int current_device;

int cudaGetDeviceCount(int *count) { *count = 8; return cudaSuccess; }
int cudaGetDevice(int *device) { *device = current_device; return cudaSuccess; }
int cudaSetDevice(int device) { current_device = device; return cudaSuccess; }
int cudaDeviceGetAttribute(int *value) { *value = 1; return cudaSuccess; }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 (stand-in)",
      .major = 9,
      .multiProcessorCount = 132,
      .warpSize = 32,
      .totalGlobalMem = 80ul << 30,
      .memoryBusWidth = 5120,
      .l2CacheSize = 50 << 20,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
  };
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *active = 1;
  return cudaSuccess;
}

int cudaMalloc(void **memory, size_t bytes) {
  return posix_memalign(memory, 512, bytes) ? cudaErrorMemoryAllocation : cudaSuccess;
}
int cudaHostAlloc(void **memory, size_t bytes) { return cudaMalloc(memory, bytes); }
int cudaFree(void *memory) { free(memory); return cudaSuccess; }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
  memmove(to, from, bytes);
  return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
int cudaStreamGetCaptureInfo(void *stream, int *status) {
  return cudaStreamIsCapturing(stream, status);
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}
