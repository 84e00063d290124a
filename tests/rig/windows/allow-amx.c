// Preloaded into Wine's programs. Windows lets any program use a Xeon's matrix instructions, but
// Linux kills one that has not asked first, and the Windows engine does not know how to ask.
#include <sys/syscall.h>
#include <unistd.h>

enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

// On a processor without them this fails, and nothing is needed.
__attribute__((constructor)) static void ask(void) {
    syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA);
}
