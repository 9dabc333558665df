// An MPI program that knows nothing of unhang: `trainer SCENARIO`. Rank 1 is the one that goes
// wrong. As C++ it can throw. WITH_WRAPPERS gives it profiling wrappers, WITH_SECTION a protected
// section, and WITH_GUARD a guard of its own.
#include <assert.h>
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef __cplusplus
#include <stdexcept>
#endif
#if defined(WITH_GUARD) && defined(__cplusplus)
#include <unhang/mpi.hpp>
#elif defined(WITH_GUARD)
#include <unhang/mpi.h>
#elif defined(WITH_SECTION)
#include <unhang.h>
#endif

static const char* scenario;
static int rank, size;
static MPI_Comm early;

static int is(const char* name) { return strcmp(scenario, name) == 0; }

static void say(const char* what) {
  printf("%s %d\n", what, rank);
  fflush(stdout);
}

static void expect(int holds, const char* otherwise) {
  if (!holds) say(otherwise);
}

#ifdef WITH_WRAPPERS
int MPI_Init(int* argc, char*** argv) { return puts("own-init"), PMPI_Init(argc, argv); }

int MPI_Finalize(void) { return say("own-finalize"), PMPI_Finalize(); }

int MPI_Allreduce(const void* in, void* out, int n, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  return say("own-sum"), PMPI_Allreduce(in, out, n, type, op, comm);
}
#endif

static void sum(MPI_Comm comm) {
  double total = 1;
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, comm);  // the sum
  expect(total == size, "wrong-sum");
}

static void pass_round(void) {
  int in = -1;
  MPI_Request requests[3];
  MPI_Status statuses[3];
  MPI_Irecv(&in, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, early, &requests[0]);
  MPI_Isend(&rank, 1, MPI_INT, (rank + 1) % size, 5, early, &requests[1]);
  MPI_Isend(&rank, 1, MPI_INT, MPI_PROC_NULL, 5, early, &requests[2]);
  MPI_Waitall(3, requests, statuses);
  expect(in == (rank + size - 1) % size && statuses[0].MPI_TAG == 5, "wrong-message");
}

static int send_nonsense(void) { return MPI_Send(&rank, -1, MPI_INT, 0, 0, MPI_COMM_WORLD); }

static void handle_an_error(void) {
  MPI_Errhandler earlier;
  MPI_Comm_get_errhandler(MPI_COMM_WORLD, &earlier);
  expect(earlier == MPI_ERRORS_ARE_FATAL, "wrong-handler");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  expect(send_nonsense() != MPI_SUCCESS, "wrong-success");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, earlier);
  MPI_Errhandler_free(&earlier);
}

static int (*barrier)(MPI_Comm) = MPI_Barrier;

static int own_barrier(MPI_Comm comm) { return say("own-barrier"), MPI_Barrier(comm); }

static void own_handler(MPI_Comm* comm, int* code, ...) { (void)comm, (void)code, say("handled"); }

static void* sum_on_a_thread(void* unused) { return sum(early), unused; }

// Habits that are legal, and easy for an interposer to break.
static void be_unusual(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, sum_on_a_thread, NULL);
  sum(MPI_COMM_WORLD);
  pthread_join(thread, NULL);
  barrier(MPI_COMM_WORLD);
  int status = 0;
  if (fork() == 0) _exit(9);
  expect(wait(&status) > 0 && WEXITSTATUS(status) == 9, "wrong-child");
}

// MPICH gives an error on a communicator that has no handler to the world's.
static void handle_through_the_world(void) {
  MPI_Errhandler handler;
  MPI_Comm_create_errhandler(own_handler, &handler);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
  MPI_Send(&rank, -1, MPI_INT, 0, 0, early);
}

static void go_wrong(void) {
  if (is("stuck")) pause();  // the stuck line
  if (is("abort")) MPI_Abort(MPI_COMM_WORLD, 7);
  if (is("fatal")) send_nonsense();
  if (is("exit")) exit(3);
  if (is("unfinalized")) exit(0);
  if (is("crash")) *(volatile int*)strchr(scenario, '?') = 0;
  if (is("kill")) raise(SIGKILL);
  assert(!is("assert"));
#ifdef __cplusplus
  if (is("throw")) throw std::length_error("tensor 7 is too long");
#endif
}

// Rank 0 saves until it has heard of the failure, and then for longer than a launcher would wait.
static void save_through_the_failure(void) {
#if defined(WITH_GUARD) || defined(WITH_SECTION)
  if (!getenv("TEST_SAVES")) return;
  unhang_section* section = NULL;
  static unhang_cause cause;
  cause.size = sizeof cause;
  if (rank == 0) unhang_protect(0, 0, &section);
  sum(MPI_COMM_WORLD);
  if (rank != 0) return;
  while (unhang_guard_cause(NULL, &cause) != UNHANG_OK) usleep(1000);
  sleep(2);
  say("saved");
  unhang_section_free(section);
#endif
}

static int train(void* unused) {
  (void)unused;
  pass_round();
  if (!is("uneven")) handle_an_error();  // A call that fails spoils every proof.
  sum(early);
  if (getenv("TEST_PLUGIN")) {
    void (*meet)(void);
    *(void**)&meet = dlsym(dlopen(getenv("TEST_PLUGIN"), RTLD_LAZY), "meet");
    // The others make the same call from here, so a record that lacked it would be out of step.
    rank == 1 ? meet() : (void)MPI_Barrier(MPI_COMM_WORLD);
  }
  if (is("unusual")) be_unusual();
  if (is("handler")) handle_through_the_world();
  save_through_the_failure();
  if (rank == 1) go_wrong();
  if (rank == 1 && is("returns")) return 4;
  for (int left = rank == 1 && is("uneven") ? 2 : 3; left > 0; left--) sum(MPI_COMM_WORLD);
  if (is("none-finalizes")) exit(0);
  return 0;
}

static void finalize(void) { MPI_Finalize(); }

int main(int argc, char** argv) {
  scenario = argv[1];
  if (getenv("TEST_STDOUT") && !freopen(getenv("TEST_STDOUT"), "a", stdout)) return 2;
  if (is("finalize-at-exit")) atexit(finalize);
  int level = 0;
  if (is("unusual")) barrier = own_barrier;
  is("unusual") ? MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &level)
                : MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  MPI_Comm_dup(MPI_COMM_WORLD, &early);
#if defined(WITH_GUARD) && defined(__cplusplus)
  return unhang::mpi::run(MPI_COMM_WORLD, [](unhang::Guard&) { return train(nullptr); });
#elif defined(WITH_GUARD)
  return unhang_mpi_run(MPI_COMM_WORLD, NULL, train, NULL);
#else
  train(NULL);
  if (!is("finalize-at-exit")) finalize();
  say("done");
  return 0;
#endif
}
