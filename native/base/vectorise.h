// This header defines the attribute that enables AVX2 in the CPU backend's hot loops.
#pragma once

// HOTROWS_VECTORISED compiles a function and all that it calls twice, with and without AVX2,
// because a wheel has to run on any x86-64. The dynamic loader picks a version. Such a function
// must not throw. Sanitized builds omit the attribute, because sanitizers crash in the code that
// picks.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__) && \
    !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
#define HOTROWS_VECTORISED __attribute__((flatten, target_clones("avx2", "default")))
#else
#define HOTROWS_VECTORISED
#endif
