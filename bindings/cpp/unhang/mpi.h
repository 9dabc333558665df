/* The guard for an MPI job, for C99 and later:
 *
 *   MPI_Init(&argc, &argv);
 *   return unhang_mpi_run(MPI_COMM_WORLD, NULL, train, &model);
 *
 * It works at any thread level, as only the thread that enters the guard calls MPI. This file only
 * lends the program's own MPI to the library, which decides what to call. */
#ifndef UNHANG_MPI_H
#define UNHANG_MPI_H

#ifndef MPI_VERSION
#include <mpi.h>
#endif

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unhang.h>

#ifdef __cplusplus
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wold-style-cast"
#pragma GCC diagnostic ignored "-Wzero-as-null-pointer-constant"
#endif

/* Names that end in an underscore are not for programs. */

typedef struct {
  MPI_Comm comm;
  MPI_Request gather;
} unhang_mpi_state_;

/* Makes errors on a communicator return, and gives the handler to put back. */
static inline MPI_Errhandler unhang_mpi_hush_(MPI_Comm comm) {
  MPI_Errhandler earlier = MPI_ERRHANDLER_NULL;
  if (MPI_Comm_get_errhandler(comm, &earlier) != MPI_SUCCESS) return MPI_ERRHANDLER_NULL;
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  return earlier;
}

static inline void unhang_mpi_restore_(MPI_Comm comm, MPI_Errhandler earlier) {
  if (earlier == MPI_ERRHANDLER_NULL) return;
  MPI_Comm_set_errhandler(comm, earlier);
  MPI_Errhandler_free(&earlier);
}

static inline unhang_status unhang_mpi_status_(const char* call, int code) {
  char text[MPI_MAX_ERROR_STRING] = "", line[MPI_MAX_ERROR_STRING + 40];
  int length = 0;
  if (code == MPI_SUCCESS) return UNHANG_OK;
  MPI_Error_string(code, text, &length);
  snprintf(line, sizeof line, "%.24s failed: %s", call, text);
  return unhang_set_error(line);
}

static inline unhang_status unhang_mpi_start_gather_(const char* own, char* all, void* context) {
  unhang_mpi_state_* const state = (unhang_mpi_state_*)context;
  const MPI_Errhandler earlier = unhang_mpi_hush_(state->comm);
  const int code = MPI_Iallgather(own, UNHANG_CARD_CAPACITY, MPI_CHAR, all, UNHANG_CARD_CAPACITY,
                                  MPI_CHAR, state->comm, &state->gather);
  unhang_mpi_restore_(state->comm, earlier);
  return unhang_mpi_status_("MPI_Iallgather", code);
}

static inline unhang_status unhang_mpi_test_gather_(void* context) {
  unhang_mpi_state_* const state = (unhang_mpi_state_*)context;
  const MPI_Errhandler earlier = unhang_mpi_hush_(state->comm);
  int is_done = 0;
  const int code = MPI_Test(&state->gather, &is_done, MPI_STATUS_IGNORE);
  unhang_mpi_restore_(state->comm, earlier);
  return code == MPI_SUCCESS && !is_done ? UNHANG_TIMEOUT : unhang_mpi_status_("MPI_Test", code);
}

/* MPI 3 raises the name service's errors on the world, and MPI 4 on MPI_COMM_SELF. */
#define UNHANG_MPI_NAME_CALL_(code, call)                        \
  const MPI_Errhandler world = unhang_mpi_hush_(MPI_COMM_WORLD); \
  const MPI_Errhandler self = unhang_mpi_hush_(MPI_COMM_SELF);   \
  const int code = call;                                         \
  unhang_mpi_restore_(MPI_COMM_SELF, self);                      \
  unhang_mpi_restore_(MPI_COMM_WORLD, world)

static inline unhang_status unhang_mpi_publish_(const char* name, const char* text, void* context) {
  UNHANG_MPI_NAME_CALL_(code, MPI_Publish_name(name, MPI_INFO_NULL, text));
  (void)context;
  return unhang_mpi_status_("MPI_Publish_name", code);
}

static inline unhang_status unhang_mpi_unpublish_(const char* name, const char* text,
                                                  void* context) {
  UNHANG_MPI_NAME_CALL_(code, MPI_Unpublish_name(name, MPI_INFO_NULL, text));
  (void)context;
  return unhang_mpi_status_("MPI_Unpublish_name", code);
}

static inline unhang_status unhang_mpi_lookup_(const char* name, char* text, void* context) {
  char port[MPI_MAX_PORT_NAME + UNHANG_MPI_NAME_CAPACITY] = "";
  UNHANG_MPI_NAME_CALL_(code, MPI_Lookup_name(name, MPI_INFO_NULL, port));
  (void)context;
  memcpy(text, port, UNHANG_MPI_NAME_CAPACITY);
  return code == MPI_SUCCESS ? UNHANG_OK : UNHANG_UNAVAILABLE;
}

/* MPI_Finalize first deletes the attributes of MPI_COMM_SELF, with all of MPI still usable. So
 * `wait` runs on every rank, even on one whose own code calls MPI_Finalize. Only Open MPI needs it:
 * its mpirun can deadlock if a job is aborted while some ranks wait for it in MPI_Finalize. */
static inline void unhang_mpi_before_finalize_(MPI_Comm_delete_attr_function* wait) {
#ifdef OPEN_MPI
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, wait, &key, NULL);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, NULL);
  MPI_Comm_free_keyval(&key);
#endif
  (void)wait;
}

/* It sleeps, as MPI_Barrier would spin for as long as rank 0 takes over its last checkpoint. */
static inline int unhang_mpi_wait_for_the_world_(MPI_Comm comm, int key, void* value, void* extra) {
  const MPI_Errhandler earlier = unhang_mpi_hush_(MPI_COMM_WORLD);
  MPI_Request request = MPI_REQUEST_NULL;
  int is_done = MPI_Ibarrier(MPI_COMM_WORLD, &request) != MPI_SUCCESS;
  while (!is_done && MPI_Test(&request, &is_done, MPI_STATUS_IGNORE) == MPI_SUCCESS) {
    poll(NULL, 0, !is_done);
  }
  unhang_mpi_restore_(MPI_COMM_WORLD, earlier);
  (void)comm, (void)key, (void)value, (void)extra;
  return MPI_SUCCESS;
}

static inline void unhang_mpi_finalize_together_(void* context) {
  (void)context;
  unhang_mpi_before_finalize_(unhang_mpi_wait_for_the_world_);
}

static inline unhang_status unhang_mpi_finalize_(void* context) {
  char line[48];
  const int code = MPI_Finalize();
  (void)context;
  snprintf(line, sizeof line, "MPI_Finalize returned error %d", code);
  return code == MPI_SUCCESS ? UNHANG_OK : unhang_set_error(line);
}

static inline void unhang_mpi_abort_(int32_t status, void* context) {
  (void)context;
  MPI_Abort(MPI_COMM_WORLD, status);
}

static inline int32_t unhang_mpi_is_finalized_(void* context) {
  int is_finalized = 0;
  (void)context;
  MPI_Finalized(&is_finalized);
  return is_finalized;
}

static inline void unhang_mpi_release_(void* context) { free(context); }

/* Fills `engine`. Its context, which holds the members too, is the caller's to free or hand over.
 */
static inline unhang_status unhang_mpi_lend_(MPI_Comm comm, unhang_mpi_engine* engine) {
  int size = 0;
  MPI_Group own, all;
  memset(engine, 0, sizeof *engine);
  MPI_Comm_size(comm, &size);
  unhang_mpi_state_* const state =
      (unhang_mpi_state_*)malloc(sizeof *state + 2 * (size_t)size * sizeof(int));
  if (!state) return unhang_set_error("there is no memory for the guard"), UNHANG_EXHAUSTED;
  int* const ranks = (int*)(state + 1);
  for (int rank = 0; rank < size; rank++) ranks[rank] = rank;
  MPI_Comm_group(comm, &own);
  MPI_Comm_group(MPI_COMM_WORLD, &all);
  MPI_Group_translate_ranks(own, size, ranks, all, ranks + size);
  MPI_Group_free(&own);
  MPI_Group_free(&all);
  state->comm = comm;
  engine->size = sizeof *engine;
  MPI_Comm_rank(comm, &engine->rank);
  MPI_Comm_size(MPI_COMM_WORLD, &engine->world_size);
  engine->members = ranks + size;
  engine->member_count = (size_t)size;
  engine->start_gather = unhang_mpi_start_gather_;
  engine->test_gather = unhang_mpi_test_gather_;
  engine->publish = unhang_mpi_publish_;
  engine->unpublish = unhang_mpi_unpublish_;
  engine->lookup = unhang_mpi_lookup_;
  engine->finalize_together = unhang_mpi_finalize_together_;
  engine->finalize = unhang_mpi_finalize_;
  engine->abort = unhang_mpi_abort_;
  engine->is_finalized = unhang_mpi_is_finalized_;
  engine->context = state;
  engine->release_context = unhang_mpi_release_;
  return UNHANG_OK;
}

#ifndef UNHANG_MPI_IN_THE_LIBRARY_

/* Before main, so that the record has every call and every communicator. */
__attribute__((constructor)) static void unhang_mpi_on_load_(void) { unhang_mpi_interpose(); }

/* Why there can be no guard on `comm`, or NULL. */
static inline const char* unhang_mpi_problem_with_(MPI_Comm comm) {
  int is_initialized = 0, is_between_groups = 0;
  MPI_Initialized(&is_initialized);
  if (!is_initialized || unhang_mpi_is_finalized_(NULL)) {
    return "MPI is not running; call MPI_Init first, and MPI_Finalize never";
  }
  if (comm == MPI_COMM_NULL) return "the communicator is MPI_COMM_NULL; pass MPI_COMM_WORLD";
  MPI_Comm_test_inter(comm, &is_between_groups);
  if (!is_between_groups) return NULL;
  return "an intercommunicator has no single numbering of its ranks; pass what "
         "MPI_Intercomm_merge gives";
}

/* For a guard that could not be entered, as the other ranks would wait for this one. */
static inline int unhang_mpi_give_up_(MPI_Comm comm) {
  fflush(NULL);
  if (!unhang_mpi_problem_with_(comm)) MPI_Abort(MPI_COMM_WORLD, UNHANG_EXIT_FAILED);
  return UNHANG_EXIT_FAILED;
}

/* unhang_guard_new for an MPI job. Every rank of `comm` calls it after MPI_Init, as it would a
 * collective, and `comm` must last until the options' `clean`, which may free it.
 *
 * unhang_guard_finish or exit(0) then runs `clean` and MPI_Finalize. unhang_guard_fail or any other
 * exit runs `on_failure`, `abort` and MPI_Abort. Inside another such guard it leaves MPI to that.
 */
static inline unhang_status unhang_mpi_guard_new(MPI_Comm comm, const unhang_guard_options* options,
                                                 unhang_guard** guard) {
  unhang_mpi_engine engine;
  const char* const problem = unhang_mpi_problem_with_(comm);
  if (problem) return unhang_set_error(problem), UNHANG_INVALID;
  unhang_status status = unhang_mpi_lend_(comm, &engine);
  if (status == UNHANG_OK) status = unhang_guard_new_on_mpi(&engine, options, guard);
  if (status != UNHANG_OK) free(engine.context);
  return status;
}

/* Calls `body(context)` under such a guard, in place of MPI_Finalize, and gives the status for main
 * to return. The body returns 0 after success. Any other status fails the job, and MPI_Abort then
 * ends it with UNHANG_EXIT_FAILED. `options` may be NULL. */
static inline int unhang_mpi_run(MPI_Comm comm, const unhang_guard_options* options,
                                 int (*body)(void* context), void* context) {
  unhang_guard* guard = NULL;
  if (unhang_mpi_guard_new(comm, options, &guard) != UNHANG_OK) {
    unhang_progress_print(unhang_last_error());
    return unhang_mpi_give_up_(comm);
  }
  const int status = unhang_guard_leave(guard, body(context));
  unhang_guard_free(guard);
  return status;
}

#endif

#ifdef __cplusplus
#pragma GCC diagnostic pop
#endif

#endif
