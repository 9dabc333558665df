// Loading the library changes nothing in a process, and closing it leaves it mapped.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

// Prints the number of threads, and which signals are blocked, ignored and caught.
static void print_state(void) {
  FILE* status = fopen("/proc/self/status", "r");
  for (char line[256]; fgets(line, sizeof line, status) != NULL;) {
    const int is_about_signals = strncmp(line, "Sig", 3) == 0 && line[3] != 'Q';
    if (is_about_signals || strncmp(line, "Threads", 7) == 0) fputs(line, stdout);
  }
  fclose(status);
  puts("--");
}

int main(int argc, char** argv) {
  print_state();
  void* library = dlopen(argv[argc - 1], RTLD_NOW);
  if (library == NULL) return puts(dlerror()), 1;
  print_state();
  dlclose(library);
  return dlopen("libunhang.so.0", RTLD_NOW | RTLD_NOLOAD) == NULL;
}
