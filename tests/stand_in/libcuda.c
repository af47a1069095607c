/* As much of CUDA's driver as kernelmill calls by itself, on the host's memory.
   It lists one GPU, named by GPU_NAME, and the function that REFUSED names is not supported. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

typedef unsigned long long u64;
typedef struct { char bytes[64]; } Handle;
typedef struct { int type, handles, location, device; } Properties;
typedef struct { int location, device, flags; } Access;
enum { INVALID = 1, NOT_SUPPORTED = 801 };

static int refuse(void) { return NOT_SUPPORTED; }
static int is_on_device(Properties *given) { return given->type == 1 && given->location == 1 && !given->device; }

int cuGetProcAddress_v2(const char *name, void **found, int version, u64 flags, int *status) {
    Dl_info self;
    dladdr(refuse, &self);
    *found = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    if (getenv("REFUSED") && !strcmp(name, getenv("REFUSED"))) *found = refuse;
    return 0;
}

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int at) { *device = at; return 0; }
int cuDeviceGetName(char *name, int room, int device) { strcpy(name, getenv("GPU_NAME")); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xb0, 16); uuid[1] = 0; return 0; }
int cuDeviceTotalMem(size_t *bytes, int device) { *bytes = 10ull << 30; return 0; }
int cuCtxResetPersistingL2Cache(void) { return 0; }

int cuMemAlloc(void **memory, size_t size) { *memory = malloc(size); return size % (2 << 20) ? INVALID : 0; }
int cuMemFree(void *memory) { free(memory); return 0; }
int cuIpcGetMemHandle(Handle *handle, void *memory) {
    memset(handle, 0, sizeof *handle);
    memcpy(handle->bytes + 56, &memory, 8);
    return 0;
}
int cuIpcOpenMemHandle(void **memory, Handle handle, unsigned flags) {
    memcpy(memory, handle.bytes + 56, 8);
    return flags == 1 ? 0 : INVALID;
}

int cuMemGetAllocationGranularity(size_t *page, Properties *given, int option) {
    *page = 1 << 16;
    return is_on_device(given) && !option ? 0 : INVALID;
}
int cuMemAddressReserve(void **memory, size_t size, size_t alignment, u64 at, u64 flags) {
    *memory = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return 0;
}
int cuMemCreate(u64 *handle, size_t size, Properties *given, u64 flags) {
    *handle = size;
    return is_on_device(given) ? 0 : INVALID;
}
int cuMemMap(void *memory, size_t size, size_t offset, u64 handle, u64 flags) { return handle == size ? 0 : INVALID; }
int cuMemSetAccess(void *memory, size_t size, Access *access, size_t count) {
    if (count != 1 || access->location != 1 || access->device || access->flags != 3) return INVALID;
    return mprotect(memory, size, PROT_READ | PROT_WRITE);
}
