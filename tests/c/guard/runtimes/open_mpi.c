/* Rank 1 crashes, in a guard that was entered before MPI_Init or after it, or in none. */
#include <assert.h>
#include <mpi.h>
#include <string.h>
#include <unhang.h>
#include <unistd.h>

static int* volatile nowhere;

static int read_null(void) { return *nowhere; }

int main(int argc, char** argv) {
  unhang_guard *outer, *guard;
  const unhang_guard_options early = {.size = sizeof early, .flags = UNHANG_GUARD_CONNECT_LATER};
  const unhang_guard_options meeting = {.size = sizeof meeting, .rendezvous_directory = "cards"};
  int rank;
  if (!strcmp(argv[1], "before")) unhang_guard_new(&early, &outer);
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (unhang_guard_new(&meeting, &guard) || unhang_guard_lifeline(guard, 30000)) return 2;
  unhang_section* section;
  const int fails_assert = !strcmp(argv[1], "assert");
  if (rank == 0 && fails_assert) unhang_protect(0, 0, &section);
  MPI_Barrier(MPI_COMM_WORLD);
  assert(rank == 0 || !fails_assert);
  if (rank == 1) return read_null();
  if (fails_assert) {
    sleep(3); /* Longer than mpirun leaves a rank once another has died. */
    if (write(STDOUT_FILENO, "saved\n", 6) == 6) unhang_section_free(section);
  }
  for (;;) pause();
}
