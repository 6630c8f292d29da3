/* Samples one of its own page faults as the auditor would, and writes perf's record to stdout.
 *
 * `program` is this file's build, and `record.bin` is its output on Linux 6.1 under
 * `qemu-system-aarch64 -cpu max`, which signs return addresses:
 *
 *   aarch64-linux-gnu-gcc -O2 -no-pie -fomit-frame-pointer -Wl,-z,max-page-size=4096 -o program record.c
 */
#include <alloca.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define VISIBLE __attribute__((noipa))
#define SIGNED __attribute__((target("branch-protection=pac-ret")))

/* Its return address is only in the link register. */
VISIBLE int leaf(volatile char *page) { return *page = 1; }

VISIBLE SIGNED int signs_its_return_address(char *page) {
    volatile char locals[200] = {0};
    return leaf(page) + locals[7];
}

VISIBLE int has_no_frame_pointer(char *page) { return signs_its_return_address(page) + 1; }

/* Its frame has no fixed size, so it can be unwound only by the frame pointer. */
VISIBLE int uses_alloca(char *page, int bytes) {
    volatile char *locals = alloca(bytes);
    locals[0] = 0;
    return has_no_frame_pointer(page) + locals[0];
}

int main(void) {
    long page_bytes = sysconf(_SC_PAGESIZE);
    struct perf_event_attr attributes = {
        .type = PERF_TYPE_SOFTWARE,
        .size = sizeof attributes,
        .config = PERF_COUNT_SW_PAGE_FAULTS_MIN,
        .sample_period = 1,
        .sample_type = PERF_SAMPLE_IDENTIFIER | PERF_SAMPLE_IP | PERF_SAMPLE_TID | PERF_SAMPLE_TIME |
                       PERF_SAMPLE_ADDR | PERF_SAMPLE_REGS_USER | PERF_SAMPLE_STACK_USER,
        .sample_regs_user = 3 | 15ULL << 29,
        .sample_stack_user = 512,
        .disabled = 1,
        .exclude_kernel = 1,
    };
    int event = syscall(SYS_perf_event_open, &attributes, 0, -1, -1, 0);
    struct perf_event_mmap_page *ring = mmap(0, 2 * page_bytes, PROT_WRITE | PROT_READ, MAP_SHARED, event, 0);
    char *pages = mmap(0, 2 * page_bytes, PROT_WRITE | PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED || pages == MAP_FAILED) return 1;
    /* The first call takes the faults of the code and the stack. */
    uses_alloca(pages, 48);
    ioctl(event, PERF_EVENT_IOC_ENABLE, 0);
    uses_alloca(pages + page_bytes, 48);
    ioctl(event, PERF_EVENT_IOC_DISABLE, 0);
    return write(1, (char *)ring + page_bytes, ring->data_head) <= 0;
}
