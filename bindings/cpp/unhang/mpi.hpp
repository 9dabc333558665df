// The guard for an MPI job, with Open MPI or MPICH at any thread level. MPI_Finalize is called only
// after success, MPI_Abort only once no rank holds the exit, and both only on the caller's thread.
#pragma once

#include <unhang/mpi.h>

#include <cstdio>
#include <memory>
#include <thread>

#include <unhang.hpp>

namespace unhang::mpi {

/// This process's place in `comm`. The local rank is the launcher's, where that can be trusted.
inline Rank rank(MPI_Comm comm) {
  if (const char* const problem = unhang_mpi_problem_with_(comm)) {
    throw Error(UNHANG_INVALID, problem);
  }
  int number = 0;
  int size = 1;
  MPI_Comm_rank(comm, &number);
  MPI_Comm_size(comm, &size);
  Rank place{number, size};
  auto launched = detail::sized<unhang_rank_info>();
  if (unhang_rank_detect(&launched) == UNHANG_OK && launched.rank == number &&
      launched.world_size == size && launched.local_rank != UNHANG_UNKNOWN) {
    place.local_rank = launched.local_rank;
  }
  return place;
}

/// `unhang::run` for an MPI job. Every rank of `comm` calls it after MPI_Init, as it would a
/// collective, and `comm` must last until `options.clean`, which may free it.
///
/// After success it runs `options.clean`, then MPI_Finalize, and returns 0. After a failure it runs
/// `options.on_failure` and `options.abort`, then MPI_Abort with UNHANG_EXIT_FAILED, which does not
/// return. Where MPI cannot be aborted, it returns what `unhang::run` does. Inside another
/// `mpi::run` it leaves MPI to that one.
template <class Body>
[[nodiscard]] int run(MPI_Comm comm, GuardOptions options, Body body) {
  detail::Engine engine;
  engine.enter = [comm](const unhang_guard_options* raw, unhang_guard** guard) {
    return unhang_mpi_guard_new(comm, raw, guard);
  };
  std::optional<Guard> guard;
  try {
    guard.emplace(options, engine);
  } catch (...) {
    detail::print_failure(std::current_exception());
    return unhang_mpi_give_up_(comm);
  }
  return detail::run_body(*guard, body);
}

template <class Body>
[[nodiscard]] int run(MPI_Comm comm, Body body) {
  return run(comm, GuardOptions{}, std::move(body));
}

}  // namespace unhang::mpi
