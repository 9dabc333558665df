// Makes ranks that finish early wait for the rest before they reach Open MPI's launcher. mpirun can
// deadlock, and so never exit, if a job is aborted while some ranks wait for it in MPI_Finalize.
//
// MPI_Finalize first deletes the attributes of MPI_COMM_SELF, with all of MPI still usable. A wait
// there matches on every rank, even on one whose own code calls MPI_Finalize.
#pragma once

#include <mpi.h>

#include <chrono>
#include <thread>

#include <unhang/detail/mpi_cards.hpp>

namespace unhang::detail {

/// It sleeps, as MPI_Barrier would spin for as long as rank 0 takes over its last checkpoint.
inline int wait_for_the_world(MPI_Comm, int, void*, void*) {
  const MpiErrorsReturn scope(MPI_COMM_WORLD);
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Ibarrier(MPI_COMM_WORLD, &request) != MPI_SUCCESS) return MPI_SUCCESS;
  int is_done = 0;
  while (MPI_Test(&request, &is_done, MPI_STATUS_IGNORE) == MPI_SUCCESS && is_done == 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return MPI_SUCCESS;
}

/// Every rank of MPI_COMM_WORLD calls it, or none.
inline void finalize_together() {
#ifdef OPEN_MPI
  unhang_keep_until_exit(reinterpret_cast<void*>(wait_for_the_world));
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, wait_for_the_world, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
  MPI_Comm_free_keyval(&key);
#endif
}

}  // namespace unhang::detail
