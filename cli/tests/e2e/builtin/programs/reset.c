/* Preloaded, this breaks every second TCP connection of UCX just as it opens, and has the next try
 * refused, as a peer that dies at that moment would. */
#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdint.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static const uint64_t UCX_GREETING = 0xCAFEBABE12345678;
static __thread int has_died;

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
    static unsigned greetings;
    if (length >= sizeof UCX_GREETING && !memcmp(bytes, &UCX_GREETING, sizeof UCX_GREETING) &&
        greetings++ % 2 == 0) {
        has_died = write(2, "a connection is broken\n", 23) > 0;
        shutdown(socket, SHUT_RDWR);
    }
    return sendto(socket, bytes, length, flags, NULL, 0);
}

int connect(int socket, __CONST_SOCKADDR_ARG to, socklen_t length) {
    struct sockaddr_in nobody = {AF_INET, htons(1), {htonl(INADDR_LOOPBACK)}, {0}};
    int is_refused = has_died;
    has_died = 0;
    if (is_refused) return syscall(SYS_connect, socket, &nobody, sizeof nobody);
    return syscall(SYS_connect, socket, to.__sockaddr__, length);
}
