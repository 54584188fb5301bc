/* Lets a pool allocator tell cuguard about its blocks, so that an overrun from one into the next is caught.
 * Without cuguard these do nothing. There is nothing to link, except -ldl before glibc 2.34. */
#ifndef CUGUARD_H
#define CUGUARD_H

#include <stddef.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

/* The pool hands out `size` bytes at `start`, out of the `reserved` that it set aside for them. */
static inline void cuguard_allocated(const void *start, size_t size, size_t reserved) {
  typedef void (*function)(const void *, size_t, size_t);
#ifdef _WIN32
  /* Looked up each time, since cuguard may be attached later. */
  HMODULE library = GetModuleHandleA("cuguard.dll");
  function found = library ? (function)GetProcAddress(library, "cuguard_block_allocated") : NULL;
#else
  static function declare;
  static int is_looked_up;
  if (!__atomic_load_n(&is_looked_up, __ATOMIC_ACQUIRE)) {
    __atomic_store_n(&declare, (function)dlsym(NULL, "cuguard_block_allocated"), __ATOMIC_RELAXED);
    __atomic_store_n(&is_looked_up, 1, __ATOMIC_RELEASE);
  }
  function found = __atomic_load_n(&declare, __ATOMIC_RELAXED);
#endif
  if (found) found(start, size, reserved);
}

/* No launch or copy made from now on may use the block. Work that is already queued still may. */
static inline void cuguard_freed(const void *start) { cuguard_allocated(start, 0, 0); }

#endif
