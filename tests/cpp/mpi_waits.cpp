// Four ranks that hang in the way that argv[1] names. test_mpi_waits.py reads the finding.
#include <mpi.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <thread>

#include <unhang/mpi.hpp>

extern "C" void witness(unsigned rank, unsigned world_size);

namespace {

int rank, next, previous;
int in[64], out[64];
const MPI_Comm& world() {
  static const MPI_Comm comm = MPI_COMM_WORLD;
  return comm;
}

void expect(bool is_right) {
  if (!is_right) std::puts("wrong-result"), std::fflush(stdout);
}
void sum(MPI_Comm comm) { MPI_Allreduce(out, in, 1, MPI_INT, MPI_SUM, comm); }
void receive(int from) { MPI_Recv(in, 1, MPI_INT, from, 0, world(), MPI_STATUS_IGNORE); }
void ring() { receive(next); }

MPI_Comm split(MPI_Comm parent, int color) {
  MPI_Comm made;
  MPI_Comm_split(parent, color, -rank, &made);
  return made;
}

// Calls that are written differently on different ranks, and match.
void legal_differences() {
  MPI_Datatype pair;
  MPI_Type_contiguous(2, MPI_INT, &pair);
  MPI_Type_commit(&pair);
  MPI_Bcast(in, rank == 1 ? 1 : 2, rank == 1 ? pair : MPI_INT, 0, world());
  MPI_Bcast(in, rank == 1 ? 1 : 2, rank == 1 ? MPI_2INT : MPI_INT, 0, world());
  if (rank == 0) MPI_Gather(MPI_IN_PLACE, 9, MPI_DOUBLE, in, 1, pair, 0, world());
  if (rank != 0) MPI_Gather(out, 2, MPI_INT, nullptr, 7, MPI_DOUBLE, 0, world());
  const int counts[] = {0, 1, 2, 3}, offsets[] = {0, 0, 1, 3};
  MPI_Allgatherv(out, rank, MPI_INT, in, counts, offsets, MPI_INT, world());
  expect(in[0] == 1 && in[2] == 2 && in[5] == 3);
#if MPI_VERSION >= 4
  if (rank == 2) MPI_Allreduce_c(out, in, 1, MPI_INT, MPI_SUM, world());
  if (rank != 2) sum(world());
#endif
}

// Every way to end a request, more of them than a record holds, and on a communicator that is gone.
void requests() {
  MPI_Request all[200];
  MPI_Status statuses[200];
  MPI_Comm copy;
  MPI_Comm_dup(world(), &copy);
  for (int way = 0; way < 7; way++) {
    const int pairs = way == 0 ? 100 : 2;
    int got[100], which[200], count = 0, is_done = 0;
    for (int at = 0; at < pairs; at++) {
      MPI_Irecv(&got[at], 1, MPI_INT, previous, at, way == 6 ? copy : world(), &all[2 * at]);
      MPI_Isend(out, 1, MPI_INT, next, at, way == 6 ? copy : world(), &all[2 * at + 1]);
    }
    if (way == 6) MPI_Comm_free(&copy);
    while (way == 1 && count != MPI_UNDEFINED) MPI_Waitany(4, all, &count, MPI_STATUS_IGNORE);
    while (way == 2 && count != MPI_UNDEFINED) MPI_Waitsome(4, all, &count, which, statuses);
    while (way == 3 && count != MPI_UNDEFINED) MPI_Testsome(4, all, &count, which, statuses);
    while (way == 4 && is_done == 0) MPI_Testall(4, all, &is_done, statuses);
    if (way == 5) MPI_Request_free(&all[1]);
    MPI_Waitall(2 * pairs, all, statuses);
    expect(got[pairs - 1] == previous);
  }
  MPI_Sendrecv(out, 1, MPI_INT, next, 0, in, 9, MPI_INT, previous, 0, world(), MPI_STATUS_IGNORE);
  MPI_Send(out, 1, MPI_INT, MPI_PROC_NULL, 0, world());
}

const std::map<std::string, void (*)()> scenarios = {
    {"chain",
     [] {
       const MPI_Comm rows = split(world(), rank / 2), columns = split(world(), rank % 2);
       if (rank == 3) pause();
       sum(rows);
       sum(columns);
     }},
    {"order",
     [] {
       MPI_Comm first = split(world(), 0), second = first;
       for (int depth = 0; depth < 12; depth++) MPI_Comm_dup(second, &second);
       sum(rank == 1 ? second : first);
     }},
    {"operation", [] { rank == 2 ? void(MPI_Barrier(world())) : sum(world()); }},
    {"root", [] { MPI_Bcast(in, 1, MPI_INT, rank == 1 ? 2 : 1, world()); }},
    {"finalize", [] { rank == 3 ? void() : sum(world()); }},
    {"ring", [] { legal_differences(), requests(), receive(previous); }},
    {"any_source", [] { receive(rank == 0 ? MPI_ANY_SOURCE : next); }},
    {"sends", [] { MPI_Ssend(out, 1, MPI_INT, next, 0, world()); }},
    {"thread", [] { sum(world()), rank == 1 ? std::thread(ring).join() : ring(); }},
    {"listener", [] { std::thread(ring).join(); }},
    {"dispatcher",
     [] {
       int found = 0;
       std::thread(MPI_Iprobe, next, 0, world(), &found, MPI_STATUS_IGNORE).join();
       ring();
     }},
    {"persistent",
     [] {
       MPI_Request request;
       if (rank == 1) MPI_Send_init(out, 1, MPI_INT, 0, 0, world(), &request);
       ring();
     }},
    {"unlisted", [] { rank == 1 ? void(MPI_Probe(next, 0, world(), MPI_STATUS_IGNORE)) : ring(); }},
    {"healthy", [] { legal_differences(), requests(); }},
};

}  // namespace

int main(int argc, char** argv) {
  int level = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_SERIALIZED, &level);
  MPI_Comm_rank(world(), &rank);
  next = (rank + 1) % 4, previous = (rank + 3) % 4;
  for (int& value : out) value = rank;
  witness(static_cast<unsigned>(rank), 4);
  return unhang::mpi::run(world(), [&](unhang::Guard& guard) {
    // The guard's own collective is then over.
    expect(guard.wait_for_lifeline(std::chrono::seconds(60)));
    scenarios.at(argv[1])();
  });
}
