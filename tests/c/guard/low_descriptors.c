/* Preloaded, it says when a thread of the library's uses a descriptor among the program's own. */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static void check(const char* call, int fd) {
  char thread[16] = "";
  prctl(PR_GET_NAME, thread);
  if (fd > 2 && fd < 512 && strncmp(thread, "unhang-", 7) == 0)
    dprintf(2, "low descriptor: %s of %d on %s\n", call, fd, thread);
}

ssize_t read(int fd, void* bytes, size_t count) {
  check("read", fd);
  return syscall(SYS_read, fd, bytes, count);
}

ssize_t write(int fd, const void* bytes, size_t count) {
  check("write", fd);
  return syscall(SYS_write, fd, bytes, count);
}

struct dirent64* readdir64(DIR* folder) {
  check("readdir", dirfd(folder));
  return ((struct dirent64 * (*)(DIR*)) dlsym(RTLD_NEXT, "readdir64"))(folder);
}
