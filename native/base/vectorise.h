#pragma once

// Compiles a function, and all that it calls, once more for AVX2, and picks one when loaded: a
// wheel has to run on any x86-64. It must not throw, and sanitizers crash in the picker.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#define HOTROWS_VECTORISED __attribute__((flatten, target_clones("avx2", "default")))
#else
#define HOTROWS_VECTORISED
#endif
