// Four ranks in two rows and two columns. Each step does what the file argv[1] names at that
// moment.
#include <chrono>
#include <fstream>
#include <optional>
#include <string>
#include <thread>

#include <unhang.hpp>
#include <unhang/mpi.hpp>

using namespace std::chrono_literals;

static std::string order(const char* path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

static void compute() { std::this_thread::sleep_for(40ms); }

static void augment() { std::this_thread::sleep_for(40ms); }  // the extra work

static void spin() {
  for (const auto end = std::chrono::steady_clock::now() + 60ms;
       std::chrono::steady_clock::now() < end;) {
  }
}

static void load(const char* path) {
  while (order(path) == "chain") std::this_thread::sleep_for(100ms);  // the stuck line
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0, in = 0, out = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm row, column;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &row);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &column);
  return unhang::mpi::run(MPI_COMM_WORLD, [&](unhang::Guard& guard) {
    const auto read = [] { return std::this_thread::sleep_for(120ms), std::optional(1); };
    auto batches = unhang::prefetch(read, {1, "batches"});
    for (;; guard.step()) {
      char word[16] = {};
      if (rank == 0) order(argv[1]).copy(word, sizeof word - 1);
      MPI_Bcast(word, sizeof word, MPI_CHAR, 0, MPI_COMM_WORLD);
      const std::string now = word;
      compute();
      if (now == "work" && rank == 1) augment();
      if (now == "spin" && rank == 0) spin();
      if (now == "loader" && rank == 2) batches.next();  // the next batch
      if (now == "chain" && rank == 3) load(argv[1]);
      if (now == "mismatch" && rank == 2) MPI_Barrier(MPI_COMM_WORLD);  // the barrier
      if (now == "cycle" && rank % 3 == 0) MPI_Barrier(column);         // the wrong order
      if (now == "cycle") MPI_Barrier(row), MPI_Barrier(column);        // the right order
      if (now == "chain") MPI_Barrier(row), MPI_Barrier(column);
      MPI_Allreduce(&out, &in, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);  // the sum
    }
  });
}
