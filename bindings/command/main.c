// The native `unhang` program. All that it does is in the library, as it is for Python's command.

#include <unhang.h>

int main(int argc, char** argv) {
  return unhang_command((const char* const*)argv + 1, argc > 0 ? (size_t)argc - 1 : 0, NULL);
}
