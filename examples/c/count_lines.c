// Counts a file's lines, with its blocks read ahead on another thread, under a guard.
//
//   cc count_lines.c $(pkg-config --cflags --libs unhang) -o count_lines && ./count_lines FILE

#include <unhang.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  size_t length;
  char bytes[1 << 16];
} Block;

// Runs on the prefetcher's thread. A failure reaches the consumer after the blocks before it.
static unhang_status read_block(void** item, void* file) {
  Block* block = malloc(sizeof *block);
  if (block == NULL) return unhang_set_error("no memory for a block");
  block->length = fread(block->bytes, 1, sizeof block->bytes, file);
  if (block->length > 0) {
    *item = block;
    return UNHANG_OK;
  }
  const unhang_status status = ferror(file) ? unhang_set_error(strerror(errno)) : UNHANG_CLOSED;
  free(block);
  return status;
}

// For the blocks that were read ahead and never taken.
static void free_block(void* block, void* file) {
  (void)file;
  free(block);
}

static void close_file(void* file) { fclose(file); }

static unhang_status count_lines(unhang_prefetch* blocks, size_t* lines) {
  void* item;
  unhang_status status;
  while ((status = unhang_prefetch_next(blocks, &item, UNHANG_FOREVER)) == UNHANG_OK) {
    Block* block = item;
    for (size_t i = 0; i < block->length; ++i) *lines += block->bytes[i] == '\n';
    free(block);
    if ((status = unhang_step()) != UNHANG_OK) break;  // Fails once another rank has.
  }
  return status == UNHANG_CLOSED ? UNHANG_OK : status;
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: count_lines FILE\n");
    return 2;
  }
  FILE* file = fopen(argv[1], "rb");
  if (file == NULL) {
    fprintf(stderr, "count_lines: cannot read '%s': %s\n", argv[1], strerror(errno));
    return 2;
  }

  const unhang_source source = {.size = sizeof source,
                                .next = read_block,
                                .release = free_block,
                                .context = file,
                                .release_context = close_file};
  unhang_guard* guard = NULL;
  unhang_prefetch* blocks = NULL;
  if (unhang_guard_new(NULL, &guard) != UNHANG_OK ||
      unhang_prefetch_new(&source, NULL, &blocks) != UNHANG_OK) {
    fprintf(stderr, "count_lines: %s\n", unhang_last_error());
    fclose(file);  // A call that fails takes nothing.
    return UNHANG_EXIT_FAILED;
  }

  size_t lines = 0;
  unhang_status status = count_lines(blocks, &lines);
  if (status == UNHANG_OK) {
    printf("%zu lines\n", lines);
    status = unhang_guard_finish(guard);
  } else {
    unhang_guard_fail(guard, unhang_last_error());  // Prints the error before any teardown.
  }
  unhang_prefetch_free(blocks);
  unhang_guard_free(guard);
  return status == UNHANG_OK ? 0 : UNHANG_EXIT_FAILED;
}
