// An MPI job in which rank 1 is stuck on a lock and rank 2 in a regular expression.
#include <iostream>
#include <mutex>
#include <regex>
#include <string>

#include <unhang.hpp>
#include <unhang/mpi.hpp>

static void take_twice() {
  static std::mutex lock;
  lock.lock();
  lock.lock();  // the lock
}

static bool match() {
  const std::regex slow("(a+)+$");
  return std::regex_match(std::string(60, 'a') + "b", slow);  // the expression
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return unhang::mpi::run(MPI_COMM_WORLD, [&](unhang::Guard& guard) {
    guard.step();
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) std::cout << unhang::status().json() << std::endl;
    if (rank == 1) take_twice();
    if (rank == 2) match();
    MPI_Barrier(MPI_COMM_WORLD);  // the barrier
  });
}
