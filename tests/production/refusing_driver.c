// Preloaded, this makes NVIDIA's driver refuse memory that is free, as it does under WSL2. While the
// file $REFUSE_FILE exists, allocations of a mebibyte or more fail with the status $REFUSE_CODE.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// Each of these calls has the size as its second argument, and no more than four in all.
typedef int (*Allocate)(void*, size_t, void*, void*);
#define CALLS(X) X(cuMemAlloc) X(cuMemCreate) X(cuMemHostAlloc) X(cuMemHostRegister)

#define DEFINE(name)                                                   \
  static Allocate real_##name;                                         \
  static int refusing_##name(void* a, size_t size, void* c, void* d) { \
    if (size >= 1 << 20 && access(getenv("REFUSE_FILE"), F_OK) == 0) { \
      return atoi(getenv("REFUSE_CODE"));                              \
    }                                                                  \
    return real_##name(a, size, c, d);                                 \
  }
CALLS(DEFINE)

static int (*real_get_address)(const char*, void**, int, uint64_t, void*);
static void* wrap(const char* name, void* function);

// The CUDA runtime finds the driver's calls through this one.
static int get_address(const char* name, void** function, int version, uint64_t flags, void* why) {
  const int status = real_get_address(name, function, version, flags, why);
  if (status == 0 && *function) *function = wrap(name, *function);
  return status;
}

static void* wrap(const char* name, void* function) {
#define WRAP(call) \
  if (strcmp(name, #call) == 0) return real_##call = function, refusing_##call;
  CALLS(WRAP)
  if (strncmp(name, "cuGetProcAddress", 16) != 0) return function;
  if (!real_get_address) real_get_address = function;
  return get_address;
}

void* dlsym(void* library, const char* name) {
  static void* (*real)(void*, const char*);
  if (!real) real = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.34");
  // This must stay a tail call, since RTLD_NEXT depends on who the caller is.
  if (strncmp(name, "cu", 2) != 0) return real(library, name);
  void* function = real(library, name);
  return function ? wrap(name, function) : NULL;
}
