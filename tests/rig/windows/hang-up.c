// Preloaded into Wine's programs, so that a killed one's connections end, as they do on Windows.
// When a program is killed in the middle of a send, Wine 10's server keeps its socket open for ever.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_DESCRIPTORS = 4096 };
static pid_t program;

__attribute__((constructor)) static void remember(void) { program = getpid(); }

// Wine ends a killed program this way. So it does its own forks, which share our sockets.
void _exit(int status) {
    for (int fd = 0; fd < MOST_DESCRIPTORS && getpid() == program; fd++) {
        int family = 0;
        socklen_t size = sizeof family;
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &size);
        if (family == AF_INET || family == AF_INET6) shutdown(fd, SHUT_RDWR);
    }
    for (;;) syscall(SYS_exit_group, status);
}
