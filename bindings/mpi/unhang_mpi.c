/* Records a program's MPI calls through the profiling interface, so that unhang can tell who waits
 * for whom, and names an MPI_Abort or a fatal error. libunhang holds it for Open MPI and MPICH (see
 * interposer.c). For a static or another MPI, compile it into the program, as C or C++.
 *
 * It makes no collective and sends no message, so it may be in only some ranks. Arguments and
 * results pass through unchanged. A rank in a call that is not listed here looks as if it were
 * outside MPI, and whatever could put a count wrong adds a doubt, so neither gives a proof. */
#ifndef WRAPPER
#include <mpi.h>
#define WRAPPER(name, parameters, ...) \
  int MPI_##name parameters { __VA_ARGS__ }
#define AFTER_START()
#define BEFORE_CALL()
#define MAY_REPEAT 0
#define REPEATS_OF(recorder) NULL
#define FINALIZE PMPI_Finalize
#define IS_IN_THE_PROGRAM
#endif

#ifndef ONLY_THE_WRAPPERS
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unhang.h>

#ifdef IS_IN_THE_PROGRAM
/* Fortran's bindings may call PMPI directly. */
extern void fortran_init(void) __asm__("mpi_init_") __attribute__((weak));
#endif

/* Fatal errors. A handler of ours stands wherever MPI_ERRORS_ARE_FATAL would, and looks like it. */

/* One that the program has asked for, and one that it has merely left in place. */
static MPI_Errhandler chosen_handler, default_handler;
static int has_handlers;
/* What the program has given the world. */
enum { ENDS_THE_JOB, RETURNS, ITS_OWN };
static int world_handler;

static void fail_fatally(MPI_Comm comm, int code, const char* call) {
  char text[MPI_MAX_ERROR_STRING] = "", line[MPI_MAX_ERROR_STRING + 80];
  int length = 0, kind = code;
  PMPI_Error_string(code, text, &length);
  PMPI_Error_class(code, &kind);
  snprintf(line, sizeof line, "%s%s%.64s", text, call ? ", in " : "", call ? call : "");
  /* These two are how a peer's death shows. */
  const int is_vague = kind == MPI_ERR_OTHER || kind == MPI_ERR_INTERN;
  unhang_mpi_aborting(kind, line, is_vague ? UNHANG_ERROR_FROM_ENGINE : 0);
  PMPI_Abort(comm, kind);
}

static void on_fatal_error(MPI_Comm* comm, int* code, ...) {
  const char* call = NULL;
#ifdef OPEN_MPI
  va_list more;
  va_start(more, code);
  call = va_arg(more, const char*);
  va_end(more);
#endif
  fail_fatally(*comm, *code, call);
}

#ifdef OPEN_MPI
#define on_error_by_default on_fatal_error
#else
/* In MPICH, a communicator that has been given no handler uses the world's. */
static void on_error_by_default(MPI_Comm* comm, int* code, ...) {
  const int handler = __atomic_load_n(&world_handler, __ATOMIC_RELAXED);
  if (handler == ENDS_THE_JOB) on_fatal_error(comm, code);
  if (handler == ITS_OWN) PMPI_Comm_call_errhandler(MPI_COMM_WORLD, *code);
}
#endif

static int set_handler(MPI_Comm comm, MPI_Errhandler handler, MPI_Errhandler ours) {
  const int is_fatal = handler == MPI_ERRORS_ARE_FATAL;
  const int is_ours = has_handlers && (handler == chosen_handler || handler == default_handler);
  const int kind = is_fatal || is_ours            ? ENDS_THE_JOB
                   : handler == MPI_ERRORS_RETURN ? RETURNS
                                                  : ITS_OWN;
  if (comm == MPI_COMM_WORLD) __atomic_store_n(&world_handler, kind, __ATOMIC_RELAXED);
  return PMPI_Comm_set_errhandler(comm, is_fatal && has_handlers ? ours : handler);
}

/* The caller will free what it gets, so MPI itself has to hand that out. */
static int get_handler(MPI_Comm comm, MPI_Errhandler* handler) {
  const int code = PMPI_Comm_get_errhandler(comm, handler);
  if (code != MPI_SUCCESS || !has_handlers) return code;
  const MPI_Errhandler ours = *handler;
  if (ours != chosen_handler && ours != default_handler) return code;
  PMPI_Errhandler_free(handler);
  PMPI_Comm_set_errhandler(comm, MPI_ERRORS_ARE_FATAL);
  PMPI_Comm_get_errhandler(comm, handler);
  return PMPI_Comm_set_errhandler(comm, ours);
}

static void catch_fatal_errors(void) {
  const MPI_Comm both[] = {MPI_COMM_WORLD, MPI_COMM_SELF};
  has_handlers = PMPI_Comm_create_errhandler(on_fatal_error, &chosen_handler) == MPI_SUCCESS &&
                 PMPI_Comm_create_errhandler(on_error_by_default, &default_handler) == MPI_SUCCESS;
  for (int index = 0; index < 2; index++) {
    MPI_Errhandler handler;
    if (PMPI_Comm_get_errhandler(both[index], &handler) != MPI_SUCCESS) continue;
    set_handler(both[index], handler, default_handler);
    PMPI_Errhandler_free(&handler);
  }
}

/* Communicators */

/* A collective that the same thread may repeat. Any other has the operation 0. */
typedef struct {
  MPI_Count count;
  MPI_Datatype type;
  int operation, root;
  uintptr_t thread;
} Signature;

typedef struct {
  /* The last collective's. MPI lets only one thread at a time make those on a communicator. */
  Signature last;
  /* The recorder's `Repeats`: a count, and a return address. */
  uint64_t* repeats;
  unhang_recorder* recorder;
  char name[48];
  int rank;
  /* How many communicators have been made from it, which is the same on all its members. */
  unsigned children;
  /* The communicator itself, and its requests, which may outlive it. */
  int users;
} Group;

static Group* world;
static int group_key = MPI_KEYVAL_INVALID;

static void release(Group* group) {
  if (__atomic_sub_fetch(&group->users, 1, __ATOMIC_ACQ_REL) > 0) return;
  unhang_recorder_free(group->recorder);
  free(group);
}

static int forget_group(MPI_Comm comm, int key, void* group, void* unused) {
  (void)comm, (void)key, (void)unused;
  release((Group*)group);
  return MPI_SUCCESS;
}

static Group* new_group(MPI_Comm comm, const char* name, const int32_t* members, int size) {
  Group* group = (Group*)calloc(1, sizeof *group);
  if (!group) return NULL;
  snprintf(group->name, sizeof group->name, "%s", name);
  PMPI_Comm_rank(comm, &group->rank);
  group->users = 1;
  unhang_group described;
  memset(&described, 0, sizeof described);
  described.size = sizeof described;
  described.name = group->name;
  described.member_count = (size_t)size;
  described.members = members;
  described.rank = group->rank;
  if (unhang_recorder_new(&described, &group->recorder) != UNHANG_OK) {
    free(group);
    return NULL;
  }
  group->repeats = REPEATS_OF(group->recorder);
  return group;
}

/* NULL for a communicator that has no agreed name, such as an intercommunicator. */
static Group* look_up_group(MPI_Comm comm) {
  if (!world || comm == MPI_COMM_NULL || comm == MPI_COMM_SELF) return NULL;
  void* group = NULL;
  int is_found = 0;
  if (PMPI_Comm_get_attr(comm, group_key, &group, &is_found) == MPI_SUCCESS && is_found) {
    return (Group*)group;
  }
  unhang_recorder_doubt(NULL, UNHANG_DOUBT_INCOMPLETE);
  return NULL;
}

static inline Group* group_of(MPI_Comm comm) {
  return comm == MPI_COMM_WORLD ? world : look_up_group(comm);
}

static int started(int code) {
  int size = 0;
  if (code != MPI_SUCCESS || world) return code;
#ifdef IS_IN_THE_PROGRAM
  if (fortran_init) unhang_recorder_doubt(NULL, UNHANG_DOUBT_INCOMPLETE);
#endif
  PMPI_Comm_size(MPI_COMM_WORLD, &size);
  PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, forget_group, &group_key, NULL);
  world = new_group(MPI_COMM_WORLD, "world", NULL, size);
  catch_fatal_errors();
  AFTER_START();
  return code;
}

/* "world/2@4" is the second communicator made from the world, in the part that rank 4 leads. */
static void name_child(char* name, size_t capacity, const Group* parent, int leader) {
  char whole[sizeof parent->name + 24];
  snprintf(whole, sizeof whole, "%s/%u@%d", parent->name, parent->children, leader);
  if (strlen(whole) < capacity) {
    strcpy(name, whole);
    return;
  }
  unsigned long long hash = 14695981039346656037u; /* FNV-1a */
  for (const char* at = whole; *at; at++) hash = (hash ^ (unsigned char)*at) * 1099511628211u;
  snprintf(name, capacity, "%016llx", hash);
}

static void adopt(Group* parent, MPI_Comm comm) {
  int size = 0;
  parent->children++;
  if (comm == MPI_COMM_NULL || PMPI_Comm_size(comm, &size) != MPI_SUCCESS) return;
  int* ranks = (int*)calloc((size_t)size, 2 * sizeof(int));
  if (!ranks) return;
  int* members = ranks + size;
  for (int rank = 0; rank < size; rank++) ranks[rank] = rank;
  MPI_Group own, all;
  PMPI_Comm_group(comm, &own);
  PMPI_Comm_group(MPI_COMM_WORLD, &all);
  PMPI_Group_translate_ranks(own, size, ranks, all, members);
  PMPI_Group_free(&own);
  PMPI_Group_free(&all);
  char name[sizeof parent->name];
  name_child(name, sizeof name, parent, members[0]);
  Group* group = new_group(comm, name, members, size);
  if (group) PMPI_Comm_set_attr(comm, group_key, group);
  free(ranks);
}

/* Calls */

/* A call that is being made. With no group, it is not recorded. */
typedef struct {
  Group* group;
  unhang_call call;
} Call;

typedef struct {
  Group* group;
  uint64_t ticket, doubts;
  int is_receive;
} Posted;

static inline Call plain(MPI_Comm comm, int64_t operation) {
  Call made;
  memset(&made, 0, sizeof made);
  made.group = group_of(comm);
  made.call.size = sizeof made.call;
  made.call.operation = operation;
  return made;
}

static inline Call message(MPI_Comm comm, int64_t operation, int peer, int tag) {
  Call made = plain(comm, operation);
  if (peer == MPI_PROC_NULL) made.group = NULL;
  made.call.peer = peer == MPI_ANY_SOURCE ? UNHANG_UNKNOWN : peer;
  made.call.tag = tag == MPI_ANY_TAG ? UNHANG_UNKNOWN : tag;
  return made;
}

/* A collective whose sizes differ by rank, so that some may have nothing to wait for. */
static inline Call ragged(MPI_Comm comm, int64_t operation, int root) {
  Call made = plain(comm, operation);
  made.call.peer = root;
  made.call.doubts = UNHANG_DOUBT_MAY_NOT_WAIT;
  return made;
}

/* Only type signatures have to match. Bytes, pairs and derived types can share one with another
 * type, so they have no name here, and are compared by size alone. */
static inline const char* type_name(MPI_Datatype type, MPI_Count size) {
  if (type == MPI_FLOAT) return "float32";
  if (type == MPI_DOUBLE) return "float64";
  if (type == MPI_INT || type == MPI_INT32_T) return "int32";
  if (type == MPI_LONG || type == MPI_LONG_LONG || type == MPI_INT64_T) {
    return size == 8 ? "int64" : "int32";
  }
  return "";
}

/* A collective in which each rank's part is `count` of `type`. */
static inline Call sized(MPI_Comm comm, int64_t operation, int root, MPI_Count count,
                         MPI_Datatype type) {
  Call made = ragged(comm, operation, root);
  MPI_Count size = 0;
  if (!made.group || count <= 0 || type == MPI_DATATYPE_NULL || type == MPI_PACKED) return made;
  if (PMPI_Type_size_x(type, &size) != MPI_SUCCESS || size <= 0) return made;
  made.call.doubts = 0;
  made.call.bytes = (uint64_t)count * (uint64_t)size;
  strcpy(made.call.datatype, type_name(type, size));
  return made;
}

/* A gather or a scatter: the root's count and type mean something only there, and so do the rest's.
 */
static inline Call rooted(MPI_Comm comm, int64_t operation, int root, MPI_Count root_count,
                          MPI_Datatype root_type, MPI_Count count, MPI_Datatype type) {
  const Group* group = group_of(comm);
  return group && group->rank == root ? sized(comm, operation, root, root_count, root_type)
                                      : sized(comm, operation, root, count, type);
}

#define POST(made, state) post(made, state, __builtin_return_address(0))

static inline Posted post(Call made, int64_t state, const void* return_address) {
  BEFORE_CALL();
  Posted posted = {made.group, 0, made.call.doubts, made.call.operation == UNHANG_OP_RECEIVE};
  made.call.state = state;
  made.call.return_address = return_address;
  if (!made.group) return posted;
  unhang_recorder_add(made.group->recorder, &made.call, &posted.ticket);
  if (!posted.is_receive && made.call.operation != UNHANG_OP_SEND) made.group->last.operation = 0;
  return posted;
}

static inline void mark(const Posted* posted, int64_t state, uint64_t doubts) {
  if (!posted->ticket) return;
  unhang_recorder_update(posted->group->recorder, posted->ticket, state, posted->doubts | doubts);
}

static inline void doubt(const Group* group, uint64_t doubts) {
  if (group) unhang_recorder_doubt(group->recorder, doubts);
}

/* A call that failed may not have been made. */
static inline int end(Posted posted, int code) {
  if (code != MPI_SUCCESS) doubt(posted.group, UNHANG_DOUBT_INCOMPLETE);
  mark(&posted, UNHANG_CALL_DONE, 0);
  return code;
}

#if defined(__has_builtin) && !defined(__clang__)
#if __has_builtin(__builtin_thread_pointer) && __GNUC__ >= 11
#define THIS_THREAD ((uintptr_t)__builtin_thread_pointer())
#endif
#endif
#ifndef THIS_THREAD
#define THIS_THREAD ((uintptr_t)pthread_self())
#endif

static inline int is_repeat(const Group* group, int operation, int root, MPI_Count count,
                            MPI_Datatype type) {
  return group && group->last.operation == operation && group->last.count == count &&
         group->last.type == type && group->last.root == root && group->last.thread == THIS_THREAD;
}

__attribute__((cold, noinline)) static int spoil(int code) {
  unhang_recorder_doubt(NULL, UNHANG_DOUBT_INCOMPLETE);
  return code;
}

/* Only a type with a name may be repeated, as the handle of any other may pass to a new type. */
__attribute__((noinline)) static Posted post_first(MPI_Comm comm, int operation, int root,
                                                   MPI_Count count, MPI_Datatype type,
                                                   const void* return_address) {
  const Call made = sized(comm, operation, root, count, type);
  const Posted posted = post(made, UNHANG_CALL_BLOCKED, return_address);
  const Signature signature = {count, type, operation, root, THIS_THREAD};
  if (MAY_REPEAT && posted.ticket && made.call.datatype[0]) made.group->last = signature;
  return posted;
}

/* Requests. MPI gives one handle to all that end at once, and gives a handle out again as soon as a
 * wait has ended it. So a wait takes its entries out of the table, and puts back those left open.
 */

typedef struct Request {
  struct Request* next;
  MPI_Request handle;
  Posted posted;
  /* Its place in the array that is being waited for. */
  int index;
} Request;

static Request* requests[1024];
static pthread_mutex_t requests_lock = PTHREAD_MUTEX_INITIALIZER;

static Request** bucket(MPI_Request handle) {
  return &requests[(uint64_t)(uintptr_t)handle * 0x9e3779b97f4a7c15u >> 54];
}

static void put(Request* request) {
  pthread_mutex_lock(&requests_lock);
  request->next = *bucket(request->handle);
  *bucket(request->handle) = request;
  pthread_mutex_unlock(&requests_lock);
}

static int keep(Posted posted, int code, const MPI_Request* handle) {
  if (!posted.ticket) return code;
  Request* request = code == MPI_SUCCESS ? (Request*)malloc(sizeof *request) : NULL;
  if (!request) {
    end(posted, MPI_ERR_OTHER);
    return code;
  }
  __atomic_add_fetch(&posted.group->users, 1, __ATOMIC_RELAXED);
  request->handle = *handle;
  request->posted = posted;
  put(request);
  return code;
}

static Request* take(int count, const MPI_Request* handles) {
  Request* taken = NULL;
  pthread_mutex_lock(&requests_lock);
  for (int index = 0; handles && index < count; index++) {
    Request** link = bucket(handles[index]);
    while (*link && (*link)->handle != handles[index]) link = &(*link)->next;
    Request* request = *link;
    if (!request) continue;
    *link = request->next;
    request->index = index;
    request->next = taken;
    taken = request;
  }
  pthread_mutex_unlock(&requests_lock);
  return taken;
}

static Request* block(Request* taken, uint64_t doubts) {
  for (Request* it = taken; it; it = it->next) mark(&it->posted, UNHANG_CALL_BLOCKED, doubts);
  return taken;
}

/* A receive that is cancelled or let go of ends without having taken a message. */
static Request* abandon(Request* taken, int even_a_send) {
  if (taken && (even_a_send || taken->posted.is_receive)) {
    doubt(taken->posted.group, UNHANG_DOUBT_UNCOUNTED);
  }
  return taken;
}

static int settle(Request* taken, int code, const MPI_Request* handles) {
  while (taken) {
    Request* request = taken;
    taken = request->next;
    if (handles[request->index] == MPI_REQUEST_NULL) {
      end(request->posted, code);
      release(request->posted.group);
      free(request);
    } else {
      mark(&request->posted, UNHANG_CALL_PENDING, 0);
      put(request);
    }
  }
  return code;
}

#endif

/* The wrappers. Parameters and arguments come in brackets. */

#ifdef __cplusplus
extern "C" {
#endif

/* clang-format off */
#define BARE(...) __VA_ARGS__

#undef HELPER
#ifdef ONLY_THE_WRAPPERS
#define HELPER(...)
#else
#define HELPER BARE
#endif

#define BLOCKING(name, parameters, arguments, call) \
  WRAPPER(name, parameters, \
    const Posted posted = POST(call, UNHANG_CALL_BLOCKED); \
    return end(posted, PMPI_##name arguments);)

#define IMMEDIATE(name, parameters, arguments, call) \
  WRAPPER(name, (BARE parameters, MPI_Request* request), \
    const Posted posted = POST(call, UNHANG_CALL_PENDING); \
    return keep(posted, PMPI_##name(BARE arguments, request), request);)

#define BOTH(name, immediate, parameters, arguments, call) \
  BLOCKING(name, parameters, arguments, call) \
  IMMEDIATE(immediate, parameters, arguments, call)

#define REPEAT(group, call, address) { \
    uint64_t* const words = group->repeats; \
    __atomic_store_n(&words[1], (uintptr_t)address, __ATOMIC_RELAXED); \
    __atomic_store_n(&words[0], words[0] + 3, __ATOMIC_RELEASE); \
    const int code = call; \
    __atomic_store_n(&words[0], words[0] - 1, __ATOMIC_RELEASE); \
    return __builtin_expect(code == MPI_SUCCESS, 1) ? MPI_SUCCESS : spoil(code); \
  }

/* A loop of tiny collectives would feel the whole cost of recording each, and even the registers
 * that a longer function saves. */
#define OFTEN(name, immediate, parameters, arguments, operation, root, n, t) \
  HELPER(__attribute__((noinline)) static int slowly_##name(BARE parameters, const void* address) { \
    const Group* const group = group_of(comm); \
    if (is_repeat(group, operation, root, n, t)) REPEAT(group, PMPI_##name arguments, address) \
    const Posted posted = post_first(comm, operation, root, n, t, address); \
    return end(posted, PMPI_##name arguments); \
  }) \
  WRAPPER(name, parameters, \
    if (__builtin_expect(comm == MPI_COMM_WORLD && is_repeat(world, operation, root, n, t), 1)) \
      REPEAT(world, PMPI_##name arguments, __builtin_return_address(0)) \
    return slowly_##name(BARE arguments, __builtin_return_address(0));) \
  IMMEDIATE(immediate, parameters, arguments, sized(comm, operation, root, n, t))

/* It makes a request whose sends are not seen. */
#define UNCOUNTED(name, parameters, arguments) \
  WRAPPER(name, (BARE parameters, MPI_Request* request), \
    doubt(group_of(comm), UNHANG_DOUBT_UNCOUNTED); \
    return PMPI_##name(BARE arguments, request);)

#define EXCHANGE(name, parameters, arguments) \
  WRAPPER(name, (BARE parameters, MPI_Status* status), \
    const Posted out = POST(message(comm, UNHANG_OP_SEND, to, stag), UNHANG_CALL_BLOCKED); \
    const Posted in = POST(message(comm, UNHANG_OP_RECEIVE, from, rtag), UNHANG_CALL_BLOCKED); \
    return end(out, end(in, PMPI_##name(BARE arguments, status)));)

#define MAKES_GROUP(name, parameters, arguments) \
  WRAPPER(name, (MPI_Comm comm, BARE parameters), \
    const Posted posted = POST(plain(comm, UNHANG_OP_NEW_GROUP), UNHANG_CALL_BLOCKED); \
    const int code = end(posted, PMPI_##name(comm, BARE arguments)); \
    if (posted.group) adopt(posted.group, code == MPI_SUCCESS ? *made : MPI_COMM_NULL); \
    return code;)

#define SETTLES(name, parameters, arguments, entries) \
  WRAPPER(name, parameters, \
    Request* const taken = entries; \
    return settle(taken, PMPI_##name arguments, handles);)

#define SEND(name, immediate, init, N) \
  BOTH(name, immediate, (const void* s, N n, MPI_Datatype t, int to, int tag, MPI_Comm comm), \
       (s, n, t, to, tag, comm), message(comm, UNHANG_OP_SEND, to, tag)) \
  UNCOUNTED(init, (const void* s, N n, MPI_Datatype t, int to, int tag, MPI_Comm comm), \
            (s, n, t, to, tag, comm))

#define REDUCTION(name, immediate, N, operation) \
  OFTEN(name, immediate, (const void* s, void* r, N n, MPI_Datatype t, MPI_Op op, MPI_Comm comm), \
        (s, r, n, t, op, comm), operation, 0, n, t)

#define FROM(N) const void* s, N sn, MPI_Datatype st
#define INTO(N) void* r, N rn, MPI_Datatype rt
#define FROM_V(N, D) const void* s, const N sn[], const D sd[], MPI_Datatype st
#define INTO_V(N, D) void* r, const N rn[], const D rd[], MPI_Datatype rt

#define EXCHANGES(WRAP, name, in_place, N) \
  WRAP(name, (FROM(N), int to, int stag, INTO(N), int from, int rtag, MPI_Comm comm), \
       (s, sn, st, to, stag, r, rn, rt, from, rtag, comm)) \
  WRAP(in_place, (INTO(N), int to, int stag, int from, int rtag, MPI_Comm comm), \
       (r, rn, rt, to, stag, from, rtag, comm))

/* Every call that has a count of type N and offsets of type D. MPI 4 has each twice, and one rank
 * may use one form while its peer uses the other. */
#define COUNTED_CALLS(C, N, D) \
  SEND(Send##C, Isend##C, Send_init##C, N) \
  SEND(Bsend##C, Ibsend##C, Bsend_init##C, N) \
  SEND(Rsend##C, Irsend##C, Rsend_init##C, N) \
  SEND(Ssend##C, Issend##C, Ssend_init##C, N) \
  BLOCKING(Recv##C, (INTO(N), int from, int tag, MPI_Comm comm, MPI_Status* status), \
           (r, rn, rt, from, tag, comm, status), message(comm, UNHANG_OP_RECEIVE, from, tag)) \
  IMMEDIATE(Irecv##C, (INTO(N), int from, int tag, MPI_Comm comm), \
            (r, rn, rt, from, tag, comm), message(comm, UNHANG_OP_RECEIVE, from, tag)) \
  EXCHANGES(EXCHANGE, Sendrecv##C, Sendrecv_replace##C, N) \
  REDUCTION(Allreduce##C, Iallreduce##C, N, UNHANG_OP_ALL_REDUCE) \
  REDUCTION(Reduce_scatter_block##C, Ireduce_scatter_block##C, N, UNHANG_OP_REDUCE_SCATTER) \
  REDUCTION(Scan##C, Iscan##C, N, UNHANG_OP_SCAN) \
  REDUCTION(Exscan##C, Iexscan##C, N, UNHANG_OP_SCAN) \
  BOTH(Reduce##C, Ireduce##C, \
       (const void* s, INTO(N), MPI_Op op, int root, MPI_Comm comm), \
       (s, r, rn, rt, op, root, comm), sized(comm, UNHANG_OP_REDUCE, root, rn, rt)) \
  BOTH(Reduce_scatter##C, Ireduce_scatter##C, \
       (const void* s, void* r, const N rn[], MPI_Datatype t, MPI_Op op, MPI_Comm comm), \
       (s, r, rn, t, op, comm), ragged(comm, UNHANG_OP_REDUCE_SCATTER, 0)) \
  OFTEN(Bcast##C, Ibcast##C, (INTO(N), int root, MPI_Comm comm), \
        (r, rn, rt, root, comm), UNHANG_OP_BROADCAST, root, rn, rt) \
  BOTH(Gather##C, Igather##C, (FROM(N), INTO(N), int root, MPI_Comm comm), \
       (s, sn, st, r, rn, rt, root, comm), rooted(comm, UNHANG_OP_GATHER, root, rn, rt, sn, st)) \
  BOTH(Scatter##C, Iscatter##C, (FROM(N), INTO(N), int root, MPI_Comm comm), \
       (s, sn, st, r, rn, rt, root, comm), rooted(comm, UNHANG_OP_SCATTER, root, sn, st, rn, rt)) \
  BOTH(Allgather##C, Iallgather##C, (FROM(N), INTO(N), MPI_Comm comm), \
       (s, sn, st, r, rn, rt, comm), sized(comm, UNHANG_OP_ALL_GATHER, 0, rn, rt)) \
  BOTH(Alltoall##C, Ialltoall##C, (FROM(N), INTO(N), MPI_Comm comm), \
       (s, sn, st, r, rn, rt, comm), sized(comm, UNHANG_OP_ALL_TO_ALL, 0, rn, rt)) \
  BOTH(Gatherv##C, Igatherv##C, (FROM(N), INTO_V(N, D), int root, MPI_Comm comm), \
       (s, sn, st, r, rn, rd, rt, root, comm), ragged(comm, UNHANG_OP_GATHER, root)) \
  BOTH(Scatterv##C, Iscatterv##C, (FROM_V(N, D), INTO(N), int root, MPI_Comm comm), \
       (s, sn, sd, st, r, rn, rt, root, comm), ragged(comm, UNHANG_OP_SCATTER, root)) \
  BOTH(Allgatherv##C, Iallgatherv##C, (FROM(N), INTO_V(N, D), MPI_Comm comm), \
       (s, sn, st, r, rn, rd, rt, comm), ragged(comm, UNHANG_OP_ALL_GATHER, 0)) \
  BOTH(Alltoallv##C, Ialltoallv##C, (FROM_V(N, D), INTO_V(N, D), MPI_Comm comm), \
       (s, sn, sd, st, r, rn, rd, rt, comm), ragged(comm, UNHANG_OP_ALL_TO_ALL, 0)) \
  BOTH(Alltoallw##C, Ialltoallw##C, \
       (const void* s, const N sn[], const D sd[], const MPI_Datatype st[], \
        void* r, const N rn[], const D rd[], const MPI_Datatype rt[], MPI_Comm comm), \
       (s, sn, sd, st, r, rn, rd, rt, comm), ragged(comm, UNHANG_OP_ALL_TO_ALL, 0))

COUNTED_CALLS(, int, int)
#if MPI_VERSION >= 4
COUNTED_CALLS(_c, MPI_Count, MPI_Aint)
EXCHANGES(UNCOUNTED, Isendrecv, Isendrecv_replace, int)
EXCHANGES(UNCOUNTED, Isendrecv_c, Isendrecv_replace_c, MPI_Count)
#endif

BOTH(Barrier, Ibarrier, (MPI_Comm comm), (comm), plain(comm, UNHANG_OP_BARRIER))

MAKES_GROUP(Comm_dup, (MPI_Comm* made), (made))
MAKES_GROUP(Comm_dup_with_info, (MPI_Info info, MPI_Comm* made), (info, made))
MAKES_GROUP(Comm_create, (MPI_Group group, MPI_Comm* made), (group, made))
MAKES_GROUP(Comm_split, (int color, int key, MPI_Comm* made), (color, key, made))
MAKES_GROUP(Comm_split_type, (int type, int key, MPI_Info info, MPI_Comm* made),
            (type, key, info, made))
MAKES_GROUP(Cart_create, (int n, const int dims[], const int wraps[], int reorder, MPI_Comm* made),
            (n, dims, wraps, reorder, made))
MAKES_GROUP(Cart_sub, (const int kept[], MPI_Comm* made), (kept, made))

SETTLES(Wait, (MPI_Request* handles, MPI_Status* s), (handles, s), block(take(1, handles), 0))
SETTLES(Waitall, (int n, MPI_Request handles[], MPI_Status s[]), (n, handles, s),
        block(take(n, handles), 0))
SETTLES(Waitany, (int n, MPI_Request handles[], int* which, MPI_Status* s), (n, handles, which, s),
        block(take(n, handles), UNHANG_DOUBT_ANY_REQUEST))
SETTLES(Waitsome, (int n, MPI_Request handles[], int* count, int which[], MPI_Status s[]),
        (n, handles, count, which, s), block(take(n, handles), UNHANG_DOUBT_ANY_REQUEST))
SETTLES(Test, (MPI_Request* handles, int* done, MPI_Status* s), (handles, done, s), take(1, handles))
SETTLES(Testall, (int n, MPI_Request handles[], int* done, MPI_Status s[]), (n, handles, done, s),
        take(n, handles))
SETTLES(Testany, (int n, MPI_Request handles[], int* which, int* done, MPI_Status* s),
        (n, handles, which, done, s), take(n, handles))
SETTLES(Testsome, (int n, MPI_Request handles[], int* count, int which[], MPI_Status s[]),
        (n, handles, count, which, s), take(n, handles))
SETTLES(Cancel, (MPI_Request* handles), (handles), abandon(take(1, handles), 1))
SETTLES(Request_free, (MPI_Request* handles), (handles), abandon(take(1, handles), 0))

/* A thread that only looks for messages may yet answer one, and so free a rank that waits. */
#define PROBES(name, parameters, arguments) \
  WRAPPER(name, parameters, \
    if (world) unhang_recorder_doubt(world->recorder, 0); \
    return PMPI_##name arguments;)
PROBES(Probe, (int from, int tag, MPI_Comm comm, MPI_Status* s), (from, tag, comm, s))
PROBES(Iprobe, (int from, int tag, MPI_Comm comm, int* found, MPI_Status* s),
       (from, tag, comm, found, s))

WRAPPER(Init, (int* argc, char*** argv), return started(PMPI_Init(argc, argv));)
WRAPPER(Init_thread, (int* argc, char*** argv, int required, int* provided),
  return started(PMPI_Init_thread(argc, argv, required, provided));)
WRAPPER(Finalize, (void),
  const Posted posted = POST(plain(MPI_COMM_WORLD, UNHANG_OP_FINALIZE), UNHANG_CALL_BLOCKED);
  return end(posted, FINALIZE());)
WRAPPER(Abort, (MPI_Comm comm, int code),
  unhang_mpi_aborting(code, NULL, 0);
  return PMPI_Abort(comm, code);)
WRAPPER(Comm_set_errhandler, (MPI_Comm comm, MPI_Errhandler handler),
  return set_handler(comm, handler, chosen_handler);)
WRAPPER(Comm_get_errhandler, (MPI_Comm comm, MPI_Errhandler* handler),
  return get_handler(comm, handler);)
/* clang-format on */

#ifdef __cplusplus
}
#endif
