/* The wrappers of unhang_mpi.c for one ABI, as a table. build.rs compiles it into libunhang once
 * for each, and src/capi/mpi_interposer.rs binds a program's imports to it. It defines no MPI
 * symbol. */
#include "abi.h"

#define UNHANG_MPI_IN_THE_LIBRARY_
#include <time.h>
#include <unhang/mpi.h>

typedef struct {
  void* (*find)(const char* symbol);
  uint64_t* (*repeats_of)(const unhang_recorder* recorder);
  int (*awaits_mpi)(void);
  int (*connect)(const unhang_mpi_engine* engine, const char* library);
  int (*search)(void);
  int (*finalize)(void);
  int (*should_wait_in_finalize)(uint64_t waited_ms);
} Core;

typedef struct {
  const char* name;
  void (*function)(void);
  void* real;
} Wrapper;

typedef struct {
  const char* mark;
  const Wrapper* wrappers;
  size_t wrapper_count;
  int (*load)(const Core* core);
  void (*catch_up)(int is_at_the_start);
} Abi;

static const Core* core;
/* Whether some ranks have yet to be found. Only one thread at a time then calls MPI. */
static int is_searching;

#define ONLY_THE_WRAPPERS
#define WRAPPER(name, parameters, ...) static int(*PMPI_##name) parameters;
#include "unhang_mpi.c"
#undef WRAPPER
#undef ONLY_THE_WRAPPERS

static uint64_t milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

/* The probe keeps MPI going, as another rank may yet need this one's buffered sends or windows. */
static int wait_for_the_job(MPI_Comm comm, int key, void* value, void* extra) {
  const uint64_t start = milliseconds();
  for (int is_found; core->should_wait_in_finalize(milliseconds() - start); poll(NULL, 0, 2)) {
    for (int round = 0; round < 100; round++) {
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &is_found, MPI_STATUS_IGNORE);
    }
  }
  (void)comm, (void)key, (void)value, (void)extra;
  return MPI_SUCCESS;
}

static void connect_ranks(void) {
  unhang_mpi_engine engine;
  int level = MPI_THREAD_MULTIPLE;
  if (!core->awaits_mpi() || unhang_mpi_lend_(MPI_COMM_WORLD, &engine) != UNHANG_OK) return;
  if (!core->connect(&engine, EITHER("Open MPI", "MPICH"))) return;
  unhang_mpi_before_finalize_(wait_for_the_job);
  /* A lookup swaps error handlers, which another thread's call must not see. */
  MPI_Query_thread(&level);
  is_searching = level != MPI_THREAD_MULTIPLE;
}

static int finalize(void) {
  if (is_searching) is_searching = 0;
  return core->finalize() ? MPI_SUCCESS : PMPI_Finalize();
}

#define AFTER_START connect_ranks
#define BEFORE_CALL() \
  if (__builtin_expect(is_searching, 0)) is_searching = core->search()
#define MAY_REPEAT (!is_searching)
#define REPEATS_OF core->repeats_of
#define FINALIZE finalize
#define WRAPPER(name, parameters, ...) \
  static int unhang_MPI_##name parameters { __VA_ARGS__ }
#include "unhang_mpi.c"
#undef WRAPPER

#define ONLY_THE_WRAPPERS
#define WRAPPER(name, ...) {"PMPI_" #name, (void (*)(void))unhang_MPI_##name, &PMPI_##name},
static const Wrapper wrappers[] = {
#include "unhang_mpi.c"
};

static int fill(void* variable, const char* symbol) {
  void* const address = core->find(symbol);
  memcpy(variable, &address, sizeof address);
  return address != NULL;
}

/* Gives whether this MPI has all that is needed. A function that it lacks is not wrapped. */
static int load(const Core* given) {
  int has_all = 1;
  core = given;
  for (size_t index = 0; index < sizeof wrappers / sizeof *wrappers; index++) {
    fill(wrappers[index].real, wrappers[index].name);
  }
#define LOAD_HANDLE(name, symbol, value) EITHER(has_all &= fill(&name, #symbol);, )
#define LOAD_FUNCTION(name, parameters)         \
  has_all &= fill(&PMPI_##name, "PMPI_" #name); \
  MPI_##name = PMPI_##name;
  HANDLES(LOAD_HANDLE)
  FUNCTIONS(LOAD_FUNCTION)
  return has_all;
}

static void catch_up(int is_at_the_start) {
  int is_initialized = 0;
  MPI_Initialized(&is_initialized);
  if (!is_initialized || unhang_mpi_is_finalized_(NULL)) return;
  if (world) return connect_ranks();
  if (!is_at_the_start) unhang_recorder_doubt(NULL, UNHANG_DOUBT_INCOMPLETE);
  started(MPI_SUCCESS);
}

const Abi EITHER(unhang_open_mpi_abi, unhang_mpich_abi) = {
    EITHER("ompi_mpi_comm_world", "MPIR_Dup_fn"), wrappers, sizeof wrappers / sizeof *wrappers,
    load, catch_up};
