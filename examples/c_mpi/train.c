// Fits y = 3x - 1 on every rank of an MPI job, under the guard:
//
//   mpicc train.c $(pkg-config --cflags --libs unhang) -o train
//   mpirun -n 4 ./train weights.txt
//
// SIGUSR1, sent to any rank, stops all of them at one step, and the weights are still saved.
#include <signal.h>
#include <stdio.h>
#include <unhang/mpi.h>

static int save(const char* path, const double weights[2]) {
  unhang_section* section = NULL;
  unhang_protect(0, 0, &section);  // No rank exits until this is freed.
  FILE* file = fopen(path, "w");
  const int is_saved = file && (fprintf(file, "%f %f\n", weights[0], weights[1]), !fclose(file));
  unhang_section_free(section);
  return is_saved;
}

static int train(void* path) {
  int rank = 0, ranks = 1;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  double weights[2] = {0, 0};
  for (int step = 0; step < 30; step++) {
    const double x = (step * ranks + rank) * 7 % 17 / 8.0 - 1;
    const double error = weights[0] * x + weights[1] - (3 * x - 1);
    double gradient[2] = {error * x, error};
    MPI_Allreduce(MPI_IN_PLACE, gradient, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < 2; i++) weights[i] -= 0.8 * gradient[i] / ranks;

    const unhang_status status = unhang_step();
    if (status == UNHANG_STOP) break;
    if (status != UNHANG_OK) return 1;  // Another rank has failed, and the guard has said why.
  }
  if (rank != 0 || save(path, weights)) return 0;
  // Returning 1 would do, but this gives every rank the reason.
  const unhang_failure failure = {.size = sizeof failure, .message = "cannot write the weights"};
  unhang_guard_fail_with(NULL, &failure);
  return 1;
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const int32_t stop_signals[] = {SIGUSR1};
  const unhang_guard_options options = {
      .size = sizeof options, .stop_signals = stop_signals, .stop_signal_count = 1};
  return unhang_mpi_run(MPI_COMM_WORLD, &options, train, argc > 1 ? argv[1] : "weights.txt");
}
