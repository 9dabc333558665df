// The MPI twin of train.py.
#include <mpi.h>
#include <signal.h>
#include <unistd.h>

#include <fstream>
#include <random>
#include <stdexcept>
#include <string>

namespace {

int rank, size;
MPI_Comm second;
float one = 1, total;

void go_wrong(const std::string& trouble) {
  if (trouble == "exception") throw std::runtime_error("injected");
  if (trouble == "crash") *reinterpret_cast<volatile int*>(8) = 1;  // crash
  if (trouble == "kill") raise(SIGKILL);
  while (trouble == "stuck") pause();  // stuck
  if (trouble == "mismatch") {
    MPI_Bcast(&total, 1, MPI_FLOAT, (rank + 1) % size, MPI_COMM_WORLD);  // mismatch
  }
  if (trouble == "cycle") MPI_Allreduce(&one, &total, 1, MPI_FLOAT, MPI_SUM, second);  // cycle
  if (trouble == "slow") usleep(30'000);                                               // slow
}

void vary(std::mt19937& own, std::mt19937& shared) {
  const unsigned pauses[] = {0, 50'000, 1'500'000};
  usleep(pauses[std::discrete_distribution<>({40, 10, 1})(own)]);
  const unsigned shape = shared() % 3;
  MPI_Request requests[2];
  float totals[2];
  if (shape == 1) {
    const MPI_Comm groups[] = {MPI_COMM_WORLD, second};
    const unsigned first = own() % 2;
    for (const unsigned it : {first, 1 - first}) {
      MPI_Iallreduce(&one, &totals[it], 1, MPI_FLOAT, MPI_SUM, groups[it], &requests[it]);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
  }
  if (shape == 2) {
    MPI_Isend(&one, 1, MPI_FLOAT, (rank + 1) % size, 0, MPI_COMM_WORLD, requests);
    MPI_Recv(totals, 1, MPI_FLOAT, (rank + size - 1) % size, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Wait(requests, MPI_STATUS_IGNORE);
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_dup(MPI_COMM_WORLD, &second);
  std::ofstream(std::to_string(rank) + ".pid") << getpid();
  const std::string trouble = argv[1];
  const int culprit = std::stoi(argv[2]), at = std::stoi(argv[3]), steps = std::stoi(argv[4]);
  std::mt19937 shared(std::stoi(argv[5])), own(std::stoi(argv[5]) + 1 + rank);

  for (int step = 0; step < steps; ++step) {
    if (trouble == "none") vary(own, shared);
    usleep(trouble == "slow" ? 60'000 : 2'000);
    if (rank == culprit && step >= at) {
      std::ofstream("begun").close();
      go_wrong(trouble);
    }
    MPI_Allreduce(&one, &total, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (total != static_cast<float>(size)) return 3;
    MPI_Allreduce(&one, &total, 1, MPI_FLOAT, MPI_SUM, second);
  }
  MPI_Finalize();
}
