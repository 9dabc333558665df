/* A stand-in for the CUDA driver, for tests on machines with no GPU. It never ships.
 *
 * It is as unkind as the real one may be. Each stream is a thread, copies read their source late,
 * allocations do not start on a page, frees wait for every stream, and freed memory is never mapped
 * again, so a late touch faults. Any misuse (no current context, a dead handle, freeing what is in
 * use, a call after the driver's exit handler) aborts with a message.
 *
 * Functions named stand_in_* are for the tests: see stand_in.py. One lock guards all state. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ERRORS(X)         \
  X(INVALID_VALUE, 1)     \
  X(OUT_OF_MEMORY, 2)     \
  X(NOT_INITIALIZED, 3)   \
  X(DEINITIALIZED, 4)     \
  X(STUB_LIBRARY, 34)     \
  X(NO_DEVICE, 100)       \
  X(INVALID_DEVICE, 101)  \
  X(INVALID_HANDLE, 400)  \
  X(NOT_READY, 600)       \
  X(ILLEGAL_ADDRESS, 700) \
  X(STREAM_CAPTURE_IMPLICIT, 906)
#define AS_ENUM(name, value) name = value,
enum { DO_NOTHING = -1, SUCCESS = 0, ERRORS(AS_ENUM) };
enum {
  DEVICES = 2,
  MOST = 4096,
  RELAXED = 2,
  SKEW = 512,
  NON_BLOCKING = 1,
  DISABLE_TIMING = 2,
  WRITE_COMBINED = 4
};

typedef struct stream stream;
typedef struct {
  stream* stream;
  uint64_t count;
} mark; /* the first `count` operations of a stream */
typedef struct {
  int references;
  stream* legacy;
} context;
typedef struct {
  bool alive;
  context* context;
  mark mark;
} event;
typedef struct {
  bool alive, pinned;
  char* start;
  size_t bytes;
  context* context;
} block;
typedef struct operation {
  enum { COPY, READ, WAIT, GATE } kind;
  void* to;
  const void* from;
  size_t bytes;
  mark mark;
  int gate;
  struct operation* next;
} operation;
struct stream {
  bool alive, blocking, capturing;
  context* context;
  uint64_t queued, done;
  operation *first, *last;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static context contexts[DEVICES];
static stream streams[MOST];
static event events[MOST];
static block blocks[MOST];
static int stream_count, event_count, block_count, trainer_streams;
static pid_t initialised_in;
static bool deinitialised, copies_held, open_gates[MOST];
static int sticky;
static struct {
  char function[64];
  int code, skip;
} injected;
static int64_t allocations, copies, blocked_frees, queries, frees_on_main_thread;
static __thread context* stack[16];
static __thread int depth;
static __thread unsigned capture_mode;

static void require(bool holds, const char* rule) {
  if (holds) return;
  fprintf(stderr, "stand-in driver: %s\n", rule);
  abort();
}

static int leave(int code) {
  pthread_cond_broadcast(&changed);
  pthread_mutex_unlock(&lock);
  return code;
}

static void begin(void) {
  require(!initialised_in || initialised_in == getpid(), "called in a forked child");
  pthread_mutex_lock(&lock);
}

static int refusal(const char* function) {
  require(initialised_in, "called before cuInit");
  require(!deinitialised, "called after the exit handler");
  if (!injected.code || strcmp(injected.function, function) || injected.skip-- > 0) return SUCCESS;
  int code = injected.code;
  injected.code = SUCCESS;
  return code;
}

#define ENTER() \
  begin();      \
  for (int code = refusal(__func__); code;) return leave(code == DO_NOTHING ? SUCCESS : code)
#define ENTER_CONTEXT() \
  ENTER();              \
  require(depth > 0 && current()->references > 0, "no context is current")
#define ENTER_HEALTHY() \
  ENTER_CONTEXT();      \
  if (sticky) return leave(sticky)

static context* current(void) { return stack[depth - 1]; }

/* The real driver would invalidate the other thread's graph. */
static void require_safe_for_capture(void) {
  for (int i = 0; i < stream_count; i++) {
    require(!streams[i].capturing || capture_mode == RELAXED, "unsafe call during a capture");
  }
}

/* ---- streams ---- */

static bool reached(mark at) { return !at.stream || at.stream->done >= at.count; }

static void await_stream(stream* target) {
  for (mark end = {target, target->queued}; !reached(end);) pthread_cond_wait(&changed, &lock);
}

static bool can_run(const operation* op) {
  if (sticky) return true;
  if (op->kind == COPY) return !copies_held;
  if (op->kind == GATE) return open_gates[op->gate];
  return op->kind != WAIT || reached(op->mark);
}

static void* run_stream(void* argument) {
  stream* self = argument;
  pthread_mutex_lock(&lock);
  while (self->alive || self->first) {
    operation* op = self->first;
    if (!op || !can_run(op)) {
      pthread_cond_wait(&changed, &lock);
      continue;
    }
    if (op->bytes && !sticky) {
      pthread_mutex_unlock(&lock);
      usleep(200);
      memcpy(op->to, op->from, op->bytes);
      pthread_mutex_lock(&lock);
    }
    copies += op->kind == COPY;
    self->first = op->next;
    self->done++;
    free(op);
    pthread_cond_broadcast(&changed);
  }
  pthread_mutex_unlock(&lock);
  return NULL;
}

static stream* new_stream(context* owner, bool blocking) {
  require(stream_count < MOST, "too many streams");
  stream* made = &streams[stream_count++];
  *made = (stream){.alive = true, .blocking = blocking, .context = owner};
  pthread_t thread;
  require(pthread_create(&thread, NULL, run_stream, made) == 0, "cannot start a thread");
  pthread_detach(thread);
  return made;
}

static stream* stream_in(context* owner, void* handle) {
  require((uintptr_t)handle != 2, "the per-thread stream differs from thread to thread");
  if ((uintptr_t)handle < 2)
    return owner->legacy ? owner->legacy : (owner->legacy = new_stream(owner, true));
  stream* found = handle;
  require(found >= streams && found < streams + stream_count && found->alive, "not a live stream");
  return found;
}

static void append(stream* to, operation op) {
  operation* copy = malloc(sizeof op);
  require(copy, "out of memory");
  *copy = op;
  *(to->first ? &to->last->next : &to->first) = copy;
  to->last = copy;
  to->queued++;
  pthread_cond_broadcast(&changed);
}

/* The legacy stream and each blocking stream wait for each other. */
static void enqueue(stream* to, operation op) {
  stream* legacy = to->context->legacy;
  for (stream* other = streams; other < streams + stream_count; other++) {
    bool paired = other != to && other->context == to->context && (to == legacy || other == legacy);
    if (paired && to->blocking && other->blocking && other->first) {
      append(to, (operation){.kind = WAIT, .mark = {other, other->queued}});
    }
  }
  append(to, op);
}

int cuStreamCreate(stream** out, unsigned flags) {
  ENTER_HEALTHY();
  *out = new_stream(current(), !(flags & NON_BLOCKING));
  return leave(SUCCESS);
}

int cuStreamDestroy_v2(void* handle) {
  ENTER_CONTEXT();
  stream_in(current(), handle)->alive = false;
  return leave(sticky);
}

int cuStreamQuery(void* handle) {
  ENTER_HEALTHY();
  require_safe_for_capture();
  return leave(stream_in(current(), handle)->first ? NOT_READY : SUCCESS);
}

int cuStreamIsCapturing(void* handle, unsigned* status) {
  ENTER_HEALTHY();
  const stream* asked = stream_in(current(), handle);
  for (stream* each = streams; each < streams + stream_count; each++) {
    if (asked == each->context->legacy && each->blocking && each->capturing)
      return leave(STREAM_CAPTURE_IMPLICIT);
  }
  *status = asked->capturing;
  return leave(SUCCESS);
}

/* ---- events ---- */

static event* live(event* handle) {
  require(handle >= events && handle < events + event_count && handle->alive, "not a live event");
  return handle;
}

int cuEventCreate(event** out, unsigned flags) {
  ENTER_HEALTHY();
  require(flags == DISABLE_TIMING, "events that keep time are slow");
  require(event_count < MOST, "too many events");
  *out = &events[event_count++];
  **out = (event){.alive = true, .context = current()};
  return leave(SUCCESS);
}

int cuEventDestroy_v2(event* handle) {
  ENTER_CONTEXT();
  live(handle)->alive = false;
  return leave(sticky);
}

int cuEventRecord(event* handle, void* on) {
  ENTER_HEALTHY();
  stream* target = stream_in(current(), on);
  if (live(handle)->context != target->context) return leave(INVALID_HANDLE);
  require(!target->capturing, "an event was recorded into a graph");
  enqueue(target, (operation){.kind = WAIT});
  handle->mark = (mark){target, target->queued};
  return leave(SUCCESS);
}

int cuEventQuery(event* handle) {
  ENTER_HEALTHY();
  require_safe_for_capture();
  queries++;
  return leave(reached(live(handle)->mark) ? SUCCESS : NOT_READY);
}

int cuStreamWaitEvent(void* on, event* handle, unsigned flags) {
  ENTER_HEALTHY();
  require(flags == 0, "cuStreamWaitEvent takes no flags outside a capture");
  enqueue(stream_in(current(), on), (operation){.kind = WAIT, .mark = live(handle)->mark});
  return leave(SUCCESS);
}

/* ---- memory ---- */

static bool holds(const block* in, const void* start, size_t bytes) {
  const char* at = start;
  return in->alive && at >= in->start && at + bytes <= in->start + in->bytes;
}

static block* find_block(const void* start, size_t bytes, bool pinned) {
  for (block* each = blocks; each < blocks + block_count; each++) {
    if (each->pinned == pinned && holds(each, start, bytes)) return each;
  }
  require(false, pinned ? "not live pinned memory" : "not live device memory");
  return NULL;
}

static int allocate(void** out, size_t bytes, bool pinned) {
  require_safe_for_capture();
  if (bytes == 0) return INVALID_VALUE;
  if (bytes > (size_t)4 << 30) return OUT_OF_MEMORY;
  char* start =
      mmap(NULL, SKEW + bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return OUT_OF_MEMORY;
  madvise(start, SKEW + bytes, MADV_DONTFORK);
  start += SKEW;
  require(block_count < MOST, "too many allocations");
  blocks[block_count++] = (block){true, pinned, start, bytes, current()};
  allocations++;
  *out = start;
  return SUCCESS;
}

/* Stricter than the real driver, which only "may" wait for the work that uses the memory. */
static int release(void* start, bool pinned) {
  require_safe_for_capture();
  block* found = find_block(start, 1, pinned);
  require(found->start == start, "not the start of an allocation");
  frees_on_main_thread += gettid() == getpid();
  for (stream* each = streams; each < streams + stream_count && !sticky; each++) {
    for (operation* op = each->first; op; op = op->next) {
      require(!holds(found, op->to, 1) && !holds(found, op->from, 1),
              "freed memory that is in use");
    }
  }
  blocked_frees++;
  pthread_mutex_unlock(&lock);
  usleep(2000);
  pthread_mutex_lock(&lock);
  for (stream* each = streams; each < streams + stream_count; each++) {
    await_stream(each);
  }
  blocked_frees--;
  found->alive = false;
  mmap(found->start - SKEW, SKEW + found->bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED,
       -1, 0);
  return sticky;
}

int cuMemAlloc_v2(void** out, size_t bytes) {
  ENTER_HEALTHY();
  return leave(allocate(out, bytes, false));
}

int cuMemHostAlloc(void** out, size_t bytes, unsigned flags) {
  ENTER_HEALTHY();
  require(!(flags & WRITE_COMBINED), "write-combined memory is slow to read");
  return leave(allocate(out, bytes, true));
}

int cuMemFree_v2(void* start) {
  ENTER_CONTEXT();
  return leave(release(start, false));
}

int cuMemFreeHost(void* start) {
  ENTER_CONTEXT();
  return leave(release(start, true));
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, void* on) {
  ENTER_HEALTHY();
  stream* target = stream_in(current(), on);
  find_block(from, bytes, true);
  require(find_block(to, bytes, false)->context == target->context, "a copy to another device");
  enqueue(target, (operation){.kind = COPY, .to = to, .from = from, .bytes = bytes});
  return leave(SUCCESS);
}

int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
  ENTER_HEALTHY();
  stream* legacy = stream_in(current(), NULL);
  find_block(from, bytes, false);
  enqueue(legacy, (operation){.kind = READ, .to = to, .from = from, .bytes = bytes});
  await_stream(legacy);
  return leave(sticky);
}

/* ---- devices and contexts ---- */

static void deinitialise(void) {
  if (initialised_in != getpid()) return;
  pthread_mutex_lock(&lock);
  deinitialised = true;
  bool stalled = false;
  for (int i = 0; i < stream_count; i++) stalled |= streams[i].first != NULL;
  require(!blocked_frees || stalled, "exit while a thread is freeing memory");
  pthread_mutex_unlock(&lock);
}

int cuInit(unsigned flags) {
  const char* error = getenv("STAND_IN_INIT_ERROR");
  if (error) return atoi(error);
  if (initialised_in && initialised_in != getpid()) return NOT_INITIALIZED;
  begin();
  if (!initialised_in) atexit(deinitialise);
  initialised_in = getpid();
  return leave(flags ? INVALID_VALUE : SUCCESS);
}

int cuGetErrorName(int code, const char** name) {
#define AS_NAME(error, value) code == value ? "CUDA_ERROR_" #error:
  *name = ERRORS(AS_NAME) NULL;
  return *name ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGetCount(int* count) {
  ENTER();
  *count = DEVICES;
  return leave(SUCCESS);
}

int cuDeviceGet(int* device, int ordinal) {
  ENTER();
  *device = ordinal;
  return leave(ordinal >= 0 && ordinal < DEVICES ? SUCCESS : INVALID_DEVICE);
}

int cuDevicePrimaryCtxRetain(context** out, int device) {
  ENTER();
  *out = &contexts[device];
  contexts[device].references++;
  return leave(SUCCESS);
}

int cuDevicePrimaryCtxRelease_v2(int device) {
  ENTER();
  require(contexts[device].references-- > 0, "released a context that was not retained");
  return leave(SUCCESS);
}

int cuCtxPushCurrent_v2(context* handle) {
  ENTER();
  require(handle->references > 0 && depth < 16, "pushed a dead context, or too many");
  stack[depth++] = handle;
  return leave(SUCCESS);
}

int cuCtxPopCurrent_v2(context** out) {
  ENTER();
  require(depth > 0, "popped an empty stack");
  *out = stack[--depth];
  return leave(SUCCESS);
}

#ifndef OLD_DRIVER
int cuThreadExchangeStreamCaptureMode(unsigned* mode) {
  ENTER();
  unsigned before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return leave(SUCCESS);
}
#endif

#include "stand_in_controls.h"
