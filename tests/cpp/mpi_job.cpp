// MPI jobs for test_mpi.py: `job SCENARIO [multiple]`, on four ranks.
#include <unhang/mpi.hpp>

#include <dlfcn.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <map>

using namespace std::chrono_literals;

namespace {

int rank;
std::string scenario;
MPI_Comm freed = MPI_COMM_NULL;
const std::thread::id main_thread = std::this_thread::get_id();

void say(const char* what) {
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  std::printf("%s %d %.3f\n", what, rank, now.count());
  std::fflush(stdout);
}

void note_thread() {
  if (std::this_thread::get_id() != main_thread) say("wrong-thread");
}

void all_reduce() {
  int sum = 1;
  MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  if (sum != 4) say("wrong-sum");
}

void train(int steps) {
  for (int step = 0; step < steps; ++step) all_reduce(), unhang::step();
}

// Steps until every rank has joined, so that what follows does not race with the set-up.
void train_until_connected(unhang::Guard& guard) {
  for (int is_up = 0; is_up == 0; unhang::step()) {
    is_up = guard.wait_for_lifeline(10ms);
    MPI_Allreduce(MPI_IN_PLACE, &is_up, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
  }
  MPI_Barrier(MPI_COMM_WORLD);  // Or a rank's last step could come after another's fault.
}

void fail_on(int failing_rank) {
  if (rank != failing_rank) return;
  say("fault");
  throw std::length_error("tensor 7 is too long");
}

struct Finalizer {
  ~Finalizer() { MPI_Finalize(); }
};

void one_rank_throws(unhang::Guard& guard) {
  train_until_connected(guard);
  fail_on(2);
  train(1);
}

// The usual way, without a guard. An alarm tells of the hang.
int finalize_in_a_destructor() {
  try {
    const Finalizer finalizer;
    train(1);
    std::signal(SIGALRM, [](int) { say("hung"); });
    alarm(2);
    fail_on(2);
    train(1);
  } catch (const std::exception& error) {
    std::fputs(error.what(), stderr);
  }
  return 1;
}

// Attributes are deleted in reverse, so this one goes after the guard's.
void note_meeting_the_launcher() {
#ifdef OPEN_MPI
  int key = 0;
  const auto note = [](MPI_Comm, int, void*, void*) { return say("wrong-early-finalize"), 0; };
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, note, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
#endif
}

int guard_two_halves() {
  MPI_Comm half;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &half);
  return unhang::mpi::run(half, [](unhang::Guard& guard) {
    if (!guard.wait_for_lifeline(20s)) say("wrong-lifeline");
    if (rank >= 2) std::this_thread::sleep_for(1s);
  });
}

// Ranks 2 and 3 are one group, whose second rank fails while rank 0 saves in another group. Rank 1
// has no guard, or fails too in a group of its own.
int fail_beside_a_save() {
  MPI_Comm group;
  MPI_Comm_split(MPI_COMM_WORLD, std::min(rank, 2), rank, &group);
  if (rank == 1 && scenario == "beside-a-save") return all_reduce(), pause();
  return unhang::mpi::run(group, [group](unhang::Guard& guard) {
    if (!guard.wait_for_lifeline(20s)) say("wrong-lifeline");
    if (rank != 0) return all_reduce(), fail_on(1), fail_on(3), void(MPI_Barrier(group));
    auto section = guard.protect();
    all_reduce();
    std::this_thread::sleep_for(4s);  // Longer than the grace and Open MPI's own kill together.
    say("saved");
    section.close();
    std::this_thread::sleep_for(60s);
  });
}

// Rank 1 enters once rank 3 is inside, so the others' gather is still open when `clean` comes.
int free_the_communicator_in_clean() {
  MPI_Comm own;
  MPI_Comm_dup(MPI_COMM_WORLD, &own);
  unhang::GuardOptions options;
  options.join = 200ms;
  options.clean = [&own] { MPI_Comm_free(&own); };
  if (rank == 1) MPI_Recv(nullptr, 0, MPI_INT, 3, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  return unhang::mpi::run(own, options, [](unhang::Guard&) {
    if (rank == 3) MPI_Send(nullptr, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
  });
}

// Rank 0 faces three ranks, so a gather would bring it more cards than its own group has.
int guard_an_intercommunicator() {
  MPI_Comm group, bridge;
  MPI_Comm_split(MPI_COMM_WORLD, rank > 0, rank, &group);
  MPI_Intercomm_create(group, 0, MPI_COMM_WORLD, rank > 0 ? 0 : 1, 0, &bridge);
  const int status = unhang::mpi::run(bridge, [](unhang::Guard&) { say("wrong-body"); });
  MPI_Finalize();
  return status;
}

const std::map<std::string, void (*)(unhang::Guard&)> bodies = {
    {"healthy", [](unhang::Guard&) { train(3); }},
    {"refused-gather", [](unhang::Guard&) { train(3); }},
    {"late-and-brief", [](unhang::Guard&) {}},
    {"throw", one_rank_throws},
    {"late-throw", one_rank_throws},
    {"throw-at-once", [](unhang::Guard&) { fail_on(2), train(1); }},
    {"disabled-throw", [](unhang::Guard&) { train(1), fail_on(2), train(1); }},
    {"finalizer-inside",
     [](unhang::Guard& guard) {
       const Finalizer finalizer;
       one_rank_throws(guard);
     }},
    {"throw-on-a-thread",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       std::thread(fail_on, 2).join();
       train(1);
     }},
    {"throw-after-the-rest-finish",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       if (rank == 2) std::this_thread::sleep_for(300ms);
       fail_on(2);
     }},
    {"one-finalizes-by-itself",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       if (rank == 1) MPI_Finalize();
     }},
    {"slow-rank-zero",
     [](unhang::Guard&) {
       train(3);
       if (rank == 0) std::this_thread::sleep_for(15s), say("saved");
     }},
    {"protected",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       if (rank != 0) return train(1), fail_on(2), train(1);
       const auto section = guard.protect();
       all_reduce();
       std::this_thread::sleep_for(3s);  // Longer than the grace, and than Open MPI's own kill.
       say("saved");
     }},
    {"followers-end-first",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       fail_on(2);
       std::this_thread::sleep_for(60s);
     }},
    {"clean-throws", [](unhang::Guard& guard) { train_until_connected(guard); }},
    {"preempted",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       if (rank == 3) std::raise(SIGUSR1);
       int steps = 0;
       do all_reduce(), ++steps;
       while (guard.step());
       say(("stopped-at-" + std::to_string(steps)).c_str());
     }},
    {"terminated",
     [](unhang::Guard& guard) {
       train_until_connected(guard);
       if (rank == 0) say("ready");
       do all_reduce(), std::this_thread::sleep_for(10ms);
       while (guard.step());
       const auto section = guard.protect();
       std::this_thread::sleep_for(4s);
       say("saved");
     }},
    {"nested-in-a-library",
     [](unhang::Guard&) {
       void* const library = dlopen(std::getenv("PLUGIN"), RTLD_NOW);
       int status = -1;
       reinterpret_cast<void (*)(void*)>(dlsym(library, "run_on_mpi"))(&status);
       dlclose(library);
       if (status != 0) say("wrong-status");
       train(1);
     }},
    {"nested-then-exit",
     [](unhang::Guard&) {
       const int status = unhang::mpi::run(MPI_COMM_WORLD, [](unhang::Guard&) { train(1); });
       train(1);
       std::exit(status);
     }},
};

}  // namespace

// MPI's profiling interface lets a program stand before the library's functions.
extern "C" {

int MPI_Iallgather(const void* in, int in_count, MPI_Datatype in_type, void* out, int out_count,
                   MPI_Datatype out_type, MPI_Comm comm, MPI_Request* request) {
  note_thread();
  if (scenario == "refused-gather") in_count = out_count = -1;
  return PMPI_Iallgather(in, in_count, in_type, out, out_count, out_type, comm, request);
}

int MPI_Test(MPI_Request* request, int* is_done, MPI_Status* status) {
  note_thread();
  return PMPI_Test(request, is_done, status);
}

int MPI_Comm_free(MPI_Comm* comm) {
  freed = *comm;
  return PMPI_Comm_free(comm);
}

int MPI_Comm_get_errhandler(MPI_Comm comm, MPI_Errhandler* handler) {
  if (comm == freed) say("wrong-communicator");
  return PMPI_Comm_get_errhandler(comm, handler);
}

int MPI_Abort(MPI_Comm comm, int status) {
  note_thread();
  say("abort");
  return PMPI_Abort(comm, status);
}

int MPI_Finalize() {
  note_thread();
  MPI_Errhandler handler;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &handler);
  if (handler != MPI_ERRORS_ARE_FATAL) say("wrong-handler");
  say("finalize");
  return PMPI_Finalize();
}
}

int main(int argc, char** argv) {
  scenario = argv[1];
  if (getenv("TEST_STDOUT") && !freopen(getenv("TEST_STDOUT"), "a", stdout)) return 2;
  if (scenario == "before-init") return unhang::mpi::run(MPI_COMM_WORLD, bodies.at("healthy"));
  int level = 0;
  MPI_Init_thread(&argc, &argv, argc > 2 ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (scenario == "stock") return finalize_in_a_destructor();
  if (scenario == "halves") return guard_two_halves();
  if (scenario.rfind("beside-a-save", 0) == 0) return fail_beside_a_save();
  if (scenario == "clean-frees") return free_the_communicator_in_clean();
  if (scenario == "intercommunicator") return guard_an_intercommunicator();

  if (scenario == "throw-after-the-rest-finish") note_meeting_the_launcher();
  unhang::GuardOptions options;
  options.stop_signals = {SIGUSR1};
  if (scenario == "followers-end-first") options.abort = [] { std::this_thread::sleep_for(5s); };
  if (scenario == "clean-throws") options.clean = [] { fail_on(2); };
  if (scenario == "terminated") options.stop_signals = {SIGTERM};
  if (scenario == "finalizer-inside") options.deadline = 1500ms;
  if (scenario.rfind("late", 0) == 0) {
    // Rank 1 enters only once rank 3 is inside, so a guard that waited for it would hang.
    options.join = 200ms;
    if (rank == 1) MPI_Recv(nullptr, 0, MPI_INT, 3, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  if (scenario == "disabled-on-one") {
    if (rank == 1) setenv("UNHANG_DISABLE", "1", 1);
    options.join = 200ms;
    scenario = "healthy";
  }
  return unhang::mpi::run(MPI_COMM_WORLD, options, [](unhang::Guard& guard) {
    if (scenario.rfind("late", 0) == 0 && rank == 3) {
      MPI_Send(nullptr, 0, MPI_INT, 1, 0, MPI_COMM_WORLD);
    }
    bodies.at(scenario)(guard);
  });
}
