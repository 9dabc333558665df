// Run under `unhang run`, on two ranks: the time of an 8-byte all-reduce through the wrappers, and
// straight to MPI. Short blocks of each take turns, so both see the same machine. Rank 0 prints the
// median of each, in ns. With a second argument, each call differs from the one before.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { CALLS = 100 };

typedef int Allreduce(const void*, void*, int, MPI_Datatype, MPI_Op, MPI_Comm);

static double block(Allreduce* volatile all_reduce, int is_varied) {
  Allreduce* const call = all_reduce;
  double in = 1, out;
  const double start = MPI_Wtime();
  for (int index = 0; index < CALLS; index++) {
    const MPI_Datatype type = is_varied && index % 2 ? MPI_INT64_T : MPI_DOUBLE;
    call(&in, &out, 1, type, MPI_SUM, MPI_COMM_WORLD);
  }
  return (MPI_Wtime() - start) / CALLS * 1e9;
}

static int by_value(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  Allreduce* const ways[2] = {MPI_Allreduce, (Allreduce*)dlsym(RTLD_DEFAULT, "MPI_Allreduce")};
  if (ways[0] == ways[1]) return fputs("MPI_Allreduce is not wrapped\n", stderr), 1;
  const int blocks = atoi(argv[1]);
  double* const times[2] = {calloc(blocks, sizeof(double)), calloc(blocks, sizeof(double))};
  for (int index = 0; index < 2 * blocks; index++) {
    const int way = (index ^ index >> 1) & 1;
    times[way][index / 2] = block(ways[way], argc > 2);
  }
  for (int way = 0; way < 2 && rank == 0; way++) {
    qsort(times[way], blocks, sizeof(double), by_value);
    printf("%.2f\n", times[way][blocks / 2]);
  }
  return MPI_Finalize();
}
