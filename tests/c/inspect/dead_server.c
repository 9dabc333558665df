/* Preloaded, it stands in for a dead file server: opening a path with "dead" in it never returns.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int open64(const char* path, int flags, ...) {
  while (strstr(path, "/dead.so")) pause();
  return (int)syscall(SYS_openat, AT_FDCWD, path, flags, 0600);
}
