/* Leaks, and sends itself signals all the while. It aborts if one of them is lost. */
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static volatile sig_atomic_t received;
static void *volatile kept;

static void count(int signal) { received += signal == SIGUSR1; }

int main(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGUSR1, count);
    for (int sent = 1; sent < 30000; sent++) {
        kept = memset(malloc(32 << 10), 1, 32 << 10);
        raise(SIGUSR1);
        if (received != sent) abort();
        usleep(10000);
    }
}
