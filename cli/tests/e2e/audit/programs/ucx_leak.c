/* Reproduces the leak of UCX's invalidation queue on a stock UCX, with no
 * RDMA device.
 *
 * UCX patches libc's munmap so that its registration cache hears of every
 * unmap in the process. From 1.17 to 1.20 each one is appended to a queue that
 * only a later cache lookup drains. An engine registers its KV pool once and
 * never looks up again, so the queue grows for ever, in chunks that UCX takes
 * with syscall(SYS_mmap): behind the back of malloc and of LD_PRELOAD.
 *
 * This program frees everything it allocates. Any growth is UCX's.
 *
 *   cc -O2 -o ucx_leak ucx_leak.c -lucp -lucs
 *   LD_LIBRARY_PATH=<ucx>/lib ./ucx_leak [seconds] [unmaps/s] [pool MiB]
 */
#define _GNU_SOURCE
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { TICKS_PER_SECOND = 100, SCRATCH_BYTES = 256 << 10 };

static void check(ucs_status_t status, const char *what) {
    if (status == UCS_OK) return;
    fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
    exit(1);
}

static void *map_anonymous(size_t bytes) {
    void *p = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (p == MAP_FAILED) { perror("mmap"); exit(1); }
    return p;
}

static long rss_kib(void) {
    long pages = 0;
    FILE *f = fopen("/proc/self/statm", "r");
    if (!f || fscanf(f, "%*d %ld", &pages) != 1) { perror("statm"); exit(1); }
    fclose(f);
    return pages * (sysconf(_SC_PAGESIZE) / 1024);
}

/* What a heap profiler would report: all that malloc has handed out. */
static long heap_kib(void) {
    struct mallinfo2 m = mallinfo2();
    return (long)((m.uordblks + m.hblkhd) / 1024);
}

int main(int argc, char **argv) {
    long seconds = argc > 1 ? atol(argv[1]) : 10;
    long rate = argc > 2 ? atol(argv[2]) : 50000;
    long pool_mib = argc > 3 ? atol(argv[3]) : 256;
    if (seconds < 2 || rate < TICKS_PER_SECOND || pool_mib < 1) {
        fprintf(stderr, "usage: %s [seconds >= 2] [unmaps/s >= 100] [pool MiB >= 1]\n", argv[0]);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);

    /* Start UCX and register the "KV pool" once, as a decode engine does. */
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    check(ucp_init(&features, NULL, &context), "ucp_init");

    ucp_worker_h worker;
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "ucp_worker_create");

    size_t pool_bytes = (size_t)pool_mib << 20;
    void *pool = memset(map_anonymous(pool_bytes), 1, pool_bytes);
    ucp_mem_h registration;
    ucp_mem_map_params_t region = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = pool, .length = pool_bytes};
    check(ucp_mem_map(context, &region, &registration), "ucp_mem_map");
    printf("ucx=%s pid=%d pool=%p\n", ucp_get_version_string(), getpid(), pool);

    /* "Decode": map and unmap scratch buffers that UCX has never registered.
     * Progressing the worker, as an engine does, does not drain the queue. */
    long unmaps = 0, rss_base = 0, heap_base = 0, unmaps_base = 0;
    struct timespec start, base = {0}, now = {0};
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long second = 1; second <= seconds; second++) {
        for (long tick = 1; tick <= TICKS_PER_SECOND; tick++) {
            for (long i = 0; i < rate / TICKS_PER_SECOND; i++, unmaps++)
                munmap(map_anonymous(SCRATCH_BYTES), SCRATCH_BYTES);
            ucp_worker_progress(worker);
            long ns = start.tv_nsec + tick * (1000000000 / TICKS_PER_SECOND);
            struct timespec due = {start.tv_sec + second - 1 + ns / 1000000000, ns % 1000000000};
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL);
        }
        clock_gettime(CLOCK_MONOTONIC, &now);
        printf("t=%ld unmaps=%ld rss_kib=%ld heap_kib=%ld\n", second, unmaps, rss_kib(), heap_kib());
        if (second == 1) /* the first second is warm-up */
            base = now, rss_base = rss_kib(), heap_base = heap_kib(), unmaps_base = unmaps;
    }
    double minutes = (now.tv_sec - base.tv_sec + (now.tv_nsec - base.tv_nsec) / 1e9) / 60;
    double grown = (rss_kib() - rss_base) * 1024.0;
    printf("result ucx=%s rss_mb_per_min=%.1f bytes_per_unmap=%.1f heap_growth_kib=%ld\n",
           ucp_get_version_string(), grown / 1e6 / minutes, grown / (unmaps - unmaps_base),
           heap_kib() - heap_base);

    check(ucp_mem_unmap(context, registration), "ucp_mem_unmap");
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    return munmap(pool, pool_bytes);
}
