// A library that calls MPI, and that a program opens once it runs.
#include <mpi.h>
#include <stdio.h>

void meet(void) { MPI_Barrier(MPI_COMM_WORLD); }

void start_and_end(void) { MPI_Init(NULL, NULL), meet(), MPI_Finalize(); }

#ifdef AS_A_TOOL
int MPI_Barrier(MPI_Comm comm) { return puts("tool-barrier"), PMPI_Barrier(comm); }
#endif

// For a program that does not link MPI itself.
void abort_on_rank_one(void) {
  int rank = 0;
  MPI_Init(NULL, NULL);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 1) MPI_Abort(MPI_COMM_WORLD, 7);
  meet();
}
