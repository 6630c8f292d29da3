/* Leaks beside system calls that a signal would cut short, and exits with 1 at the first thing that
 * would not have happened without an audit.
 *
 *   calls [ignored-]WAY
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#define VISIBLE __attribute__((noipa))

enum { STEP = 128 << 10, PIECES = 4, TICK_MS = 20, TICKS = 15000 };

static int ends[2], events;
static volatile sig_atomic_t handled;
static sigset_t blocked;

static void expect(const char *what, long result, long expected) {
    if (result == expected) return;
    fprintf(stderr, "%s gave %ld, and not %ld (%s)\n", what, result, expected, strerror(errno));
    _exit(1);
}

static char *fresh(void) {
    return mmap(NULL, STEP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static inline __attribute__((always_inline)) void touch(void) {
    volatile char *start = fresh();
    for (size_t at = 0; at < STEP; at += 8) start[at] = 1;
}

static void wait_for_nothing(void) {
    expect("epoll_wait", epoll_wait(events, &(struct epoll_event){0}, 1, TICK_MS), 0);
}

/* The other end of a socket or a pipe moves each step in pieces, so that the leaking thread blocks
 * with a part of its data moved. */
static void *feed(void *unused) {
    static char piece[STEP / PIECES];
    for (;; usleep(1000 * TICK_MS / PIECES))
        expect("send", send(ends[1], piece, sizeof piece, 0), sizeof piece);
    return unused;
}

static void *drain(void *unused) {
    static char piece[STEP / PIECES];
    for (;; usleep(1000 * TICK_MS / PIECES)) expect("read", read(ends[0], piece, sizeof piece) > 0, 1);
    return unused;
}

/* In these, the kernel touches the pages. */
VISIBLE void leak_in_recv(void) { expect("recv", recv(ends[0], fresh(), STEP, MSG_WAITALL), STEP); }

VISIBLE void leak_in_getrandom(void) {
    expect("getrandom", getrandom(fresh(), STEP, 0), STEP);
    wait_for_nothing();
}

/* In these, a call follows right after the last write. */
VISIBLE void leak_before_write(void) {
    static char data[STEP];
    touch();
    expect("write", write(ends[1], data, STEP), STEP);
}

/* A read of /dev/zero ends after any page at which a signal is pending. */
VISIBLE void leak_between_reads(void) {
    static char zeroes[8192];
    volatile char *start = fresh();
    for (size_t at = 0; at < STEP; at += 8) {
        start[at] = 1;
        expect("read", read(ends[0], zeroes, sizeof zeroes), sizeof zeroes);
    }
    wait_for_nothing();
}

VISIBLE void leak_with_handlers(void) {
    touch();
    wait_for_nothing();
    expect("the count of handled signals", handled, 0);
}

VISIBLE void leak_with_blocked_signals(void) {
    touch();
    expect("sigtimedwait", sigtimedwait(&blocked, NULL, &(struct timespec){0, TICK_MS * 1000000}), -1);
    expect("sigtimedwait's error", errno, EAGAIN);
}

VISIBLE void leak_before_wait(void) {
    touch();
    wait_for_nothing();
}

static void receive(void) {
    static char data[STEP];
    expect("recv", recv(ends[0], data, STEP, MSG_WAITALL), STEP);
}

VISIBLE void leak_after_recv(void) {
    receive();
    touch();
}

/* The kernel hands a signal to another thread while the main one is stopped. */
VISIBLE void leak_beside_recv(void) {
    touch();
    usleep(1000 * TICK_MS);
}

static void *keep_receiving(void *unused) {
    for (;;) receive();
    return unused;
}

/* The kernel drops these signals as they are sent, unless the thread is traced. */
static void send_ignored_signals_from_a_child(void) {
    const int ignored[] = {SIGWINCH, SIGURG, SIGCHLD, SIGUSR1};
    pid_t parent = getpid();
    signal(SIGUSR1, SIG_IGN);
    if (fork()) return;
    for (unsigned sent = 0; getppid() == parent; usleep(1000)) kill(parent, ignored[sent++ % 4]);
    _exit(0);
}

static void start(void *(*thread)(void *)) {
    expect("pthread_create", pthread_create(&(pthread_t){0}, NULL, thread, NULL), 0);
}

static void count(int signal) { handled += signal > 0; }

int main(int argc, char **argv) {
    const char *way = argc > 1 ? argv[1] : "";
    void (*leak)(void);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    events = epoll_create1(0);
    int is_signalled = !strncmp(way, "ignored-", 8);
    if (is_signalled) way += 8, send_ignored_signals_from_a_child();
    expect("socketpair", socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    if (!strcmp(way, "recv")) {
        leak = is_signalled ? leak_after_recv : leak_in_recv, start(feed);
    } else if (!strcmp(way, "elsewhere")) {
        leak = leak_beside_recv, start(keep_receiving), start(feed);
    } else if (!strcmp(way, "getrandom")) {
        leak = leak_in_getrandom;
    } else if (!strcmp(way, "write")) {
        expect("pipe", pipe(ends), 0);
        leak = leak_before_write, start(drain);
    } else if (!strcmp(way, "between-reads")) {
        ends[0] = open("/dev/zero", O_RDONLY);
        leak = leak_between_reads;
    } else if (!strcmp(way, "handlers")) {
        for (int number = 1; number < SIGRTMIN; number++) signal(number, count);
        leak = leak_with_handlers;
    } else if (!strcmp(way, "all-blocked")) {
        sigfillset(&blocked);
        sigprocmask(SIG_BLOCK, &blocked, NULL);
        leak = leak_with_blocked_signals;
    } else if (!strcmp(way, "wait")) {
        leak = leak_before_wait;
    } else {
        return fprintf(stderr, "no way '%s'\n", way), 2;
    }
    for (int tick = 0; tick < TICKS; tick++) leak();
}
