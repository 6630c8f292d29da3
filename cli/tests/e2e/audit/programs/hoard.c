/* A library that keeps what it allocates. It is built stripped, with no frame pointers. */
#include <stdlib.h>
#include <string.h>

static void *volatile kept;

static __attribute__((noinline)) void keep(size_t bytes) {
    void **block = malloc(bytes);
    if (!block) abort();
    memset(block, 1, bytes);
    *block = kept;
    kept = block;
}

void hoard(size_t bytes) {
    for (size_t done = 0; done < bytes; done += 1024) keep(1024 - 8); /* less malloc's header */
}
