/* unhang's C API. Generated from src/capi/ by scripts/header.sh: edit it there.
 * SPDX-License-Identifier: MIT OR Apache-2.0
 *
 * These rules hold for every function, unless its own comment says otherwise.
 *
 * Threads    Any thread may call it. A handle may be used by several threads at once, except to
 *            free it. A callback runs with no library lock held, and may call the library.
 * Ownership  Strings and options are copied. Unless a call returns UNHANG_OK, the caller still owns
 *            every item and context that it passed. Each one that the library took is released
 *            exactly once. A _free function accepts NULL, and never waits without a bound.
 * Statuses   Besides those that it lists, a call may give UNHANG_INVALID (a bad argument),
 *            UNHANG_EXHAUSTED (the system refused a resource), UNHANG_FORKED (the handle was
 *            inherited through fork) or UNHANG_INTERNAL. unhang_last_error() says more.
 * Structs    Zero the struct, then set `size` to its sizeof. Zero is the default in every field, and
 *            NULL options are all defaults.
 * Timeouts   Milliseconds on the monotonic clock: 0 tries once, UNHANG_FOREVER waits. */

#ifndef UNHANG_H
#define UNHANG_H

#include <stddef.h>
#include <stdint.h>

/**
 * The first number of this header's version. `unhang_version` gives the library's.
 */
#define UNHANG_VERSION_MAJOR 0

/**
 * Its second number.
 */
#define UNHANG_VERSION_MINOR 1

/**
 * Its third number.
 */
#define UNHANG_VERSION_PATCH 0

/**
 * The three as one: major * 10000 + minor * 100 + patch.
 */
#define UNHANG_VERSION_NUMBER 100

/**
 * A timeout or a limit that never runs out.
 */
#define UNHANG_FOREVER 9223372036854775807

/**
 * A real zero, in an options field where 0 means the default.
 */
#define UNHANG_ZERO -2147483647

/**
 * A number that is not known.
 */
#define UNHANG_UNKNOWN -1

/**
 * A capacity or a depth without a bound. It equals SIZE_MAX.
 */
#define UNHANG_UNBOUNDED 18446744073709551615ull

/**
 * A flag of queues and pools: a failure of the job cancels it, as it does read-ahead.
 */
#define UNHANG_CANCEL_ON_FAILURE 1

/**
 * A flag of queues: its users let go of one lock, such as Python's GIL, only to wait here. They
 * then take turns in runs of items, so that the lock seldom changes hands.
 */
#define UNHANG_QUEUE_SHARES_A_LOCK 8

/**
 * A flag of queues: `unhang_producer_set_capacity` may be called. Such a queue is a little slower.
 */
#define UNHANG_QUEUE_RESIZABLE 16

/**
 * A flag of maps: results come as they are completed, and not in the source's order.
 */
#define UNHANG_MAP_UNORDERED 2

/**
 * A flag of maps: the source gets a thread of its own. Otherwise the workers take turns at it, and
 * a source that blocks holds one of them.
 */
#define UNHANG_MAP_SOURCE_THREAD 4

/**
 * Text for a person, with libraries' frames folded.
 */
#define UNHANG_FORM_TEXT 0

/**
 * Text with every frame of every thread.
 */
#define UNHANG_FORM_FULL_TEXT 1

/**
 * One JSON object, as `unhang status --json` prints it.
 */
#define UNHANG_FORM_JSON 2

/**
 * An SVG picture.
 */
#define UNHANG_FORM_SVG 3

/**
 * A queue, until both its ends are freed.
 */
#define UNHANG_KIND_QUEUE 1

/**
 * A pool of workers.
 */
#define UNHANG_KIND_POOL 2

/**
 * A prefetcher.
 */
#define UNHANG_KIND_PREFETCH 3

/**
 * A map on a pool.
 */
#define UNHANG_KIND_MAP 4

/**
 * One thread of another object.
 */
#define UNHANG_KIND_THREAD 5

/**
 * A progress bar.
 */
#define UNHANG_KIND_PROGRESS 6

/**
 * A feed of batches to a GPU.
 */
#define UNHANG_KIND_FEED 7

/**
 * At work, or ready for it.
 */
#define UNHANG_STATE_RUNNING 1

/**
 * It takes nothing new.
 */
#define UNHANG_STATE_CLOSED 2

/**
 * It was told to stop.
 */
#define UNHANG_STATE_CANCELLED 3

/**
 * User code failed.
 */
#define UNHANG_STATE_FAILED 4

/**
 * It was told to stop, and user code kept a thread past the deadline.
 */
#define UNHANG_STATE_STUCK 5

/**
 * Rank 0 draws the bar.
 */
#define UNHANG_SHOW_RANK_ZERO 1

/**
 * Each node's first rank draws the bar, labelled. Where the local rank is unknown, rank 0 does.
 */
#define UNHANG_SHOW_EACH_NODE 2

/**
 * Every rank draws the bar, labelled.
 */
#define UNHANG_SHOW_ALL 3

/**
 * No rank draws the bar.
 */
#define UNHANG_SHOW_NEVER 4

/**
 * Stacked bars, redrawn in place.
 */
#define UNHANG_STYLE_TERMINAL 1

/**
 * All bars on one line, redrawn with a carriage return alone.
 */
#define UNHANG_STYLE_NOTEBOOK 2

/**
 * Whole lines at a slow pace, with no escape code.
 */
#define UNHANG_STYLE_LOG 3

/**
 * Wipe the bar when it closes. In a log it then gets a last line only if it has had another.
 */
#define UNHANG_PROGRESS_TRANSIENT 1

/**
 * Write large numbers with k, M and G for powers of 1000.
 */
#define UNHANG_PROGRESS_DECIMAL 2

/**
 * Write large numbers with k, M and G for powers of 1024. It beats `UNHANG_PROGRESS_DECIMAL`.
 */
#define UNHANG_PROGRESS_BINARY 4

/**
 * Draw with '#' only, as is done anyway on a terminal whose locale is not UTF-8.
 */
#define UNHANG_PROGRESS_ASCII 8

/**
 * The exit status of the rank that failed.
 */
#define UNHANG_EXIT_FAILED 1

/**
 * The exit status of a rank that followed it. The guard turns a follower's `exit(1)` into this.
 */
#define UNHANG_EXIT_FOLLOWED 75

/**
 * The exit status after `stall_timeout`, a proven deadlock, or a `clean` that never returned.
 */
#define UNHANG_EXIT_STALLED 124

/**
 * A failure flag: the engine raised it, so it may be the effect of another failure. The wording of
 * Gloo and NCCL is recognised without it.
 */
#define UNHANG_ERROR_FROM_ENGINE 1

/**
 * A failure flag: the caller sees to printing the traceback.
 */
#define UNHANG_ERROR_PRINTED 2

/**
 * A failure flag: only arm, tell and print, as the stack has yet to unwind. Fail again afterwards.
 */
#define UNHANG_ERROR_UNWINDING 4

/**
 * A failure flag: as `UNHANG_ERROR_UNWINDING`, before any code that describes the error has run.
 * The message is only its type's name, which is the cause if no description comes within 2 s.
 */
#define UNHANG_ERROR_UNDESCRIBED 8

/**
 * A cause: an error left a rank's guard.
 */
#define UNHANG_CAUSE_ERROR 1

/**
 * A cause: the engine gave an error, and nothing explains it better.
 */
#define UNHANG_CAUSE_ENGINE 2

/**
 * A cause: a rank's process ended without a word.
 */
#define UNHANG_CAUSE_LOST 3

/**
 * A cause: a host has stopped answering, and the steps have stopped too.
 */
#define UNHANG_CAUSE_UNREACHABLE 4

/**
 * A cause: no rank advanced within `stall_timeout`.
 */
#define UNHANG_CAUSE_STALL 5

/**
 * A cause: a rank finished while others waited for its next collective.
 */
#define UNHANG_CAUSE_UNEVEN 6

/**
 * A cause: every rank finished, and a `clean` hook never returned.
 */
#define UNHANG_CAUSE_TEARDOWN 7

/**
 * A cause: ranks are blocked in different calls at one place in a group's order.
 */
#define UNHANG_CAUSE_MISMATCH 8

/**
 * A cause: ranks wait for each other in a cycle.
 */
#define UNHANG_CAUSE_DEADLOCK 9

/**
 * A cause: a rank's launcher has ended, and `UNHANG_ON_ORPHAN` is `exit`.
 */
#define UNHANG_CAUSE_ORPHANED 10

/**
 * When the deadline passes, end the process.
 */
#define UNHANG_ON_DEADLINE_EXIT 1

/**
 * When the deadline passes, only say so.
 */
#define UNHANG_ON_DEADLINE_REPORT 2

/**
 * A guard flag: `unhang_guard_connect` will set the lifeline up, so its lack is not reported.
 */
#define UNHANG_GUARD_CONNECT_LATER 1

/**
 * A guard flag: `abort` ends every rank with status 1, so a rank that only followed gives 1 too.
 */
#define UNHANG_GUARD_ABORT_ENDS_JOB 2

/**
 * A guard flag: a stall does not call `print_stacks`, as its report has every rank's stacks.
 */
#define UNHANG_GUARD_NO_STALL_STACKS 4

/**
 * A guard flag: if the trainer has not noticed a failure within its grace, as in a collective that
 * never returns, `on_failure` runs on a library thread. `UNHANG_SAVE_WHEN_STUCK=1` sets it too. The
 * trainer may be anywhere meanwhile, and may hold any lock, and the hook must not use the engine.
 */
#define UNHANG_GUARD_SAVE_WHEN_STUCK 8

/**
 * A hook's kind: as the option `clean`.
 */
#define UNHANG_HOOK_CLEAN 1

/**
 * A hook's kind: as the option `abort`.
 */
#define UNHANG_HOOK_ABORT 2

/**
 * A hook's kind: as the option `on_failure`.
 */
#define UNHANG_HOOK_ON_FAILURE 3

/**
 * A hook's kind: it writes the engine's own diagnostics. After a failure it runs on a library thread,
 * even while the trainer is stuck, and holds every rank's exit for up to 10 s.
 */
#define UNHANG_HOOK_DUMP 4

/**
 * A card is ASCII, and fits in this many bytes with its NUL.
 */
#define UNHANG_CARD_CAPACITY 1024

/**
 * A section flag: it needs every rank, so it holds nothing once one has failed.
 */
#define UNHANG_PROTECT_COLLECTIVE 1

/**
 * A section flag: it goes on while its thread does other things, as an asynchronous save does.
 * Leaving the guard waits for it, and a step on that thread still reports a failure.
 */
#define UNHANG_PROTECT_BACKGROUND 2

/**
 * A section flag, with `UNHANG_PROTECT_COLLECTIVE`: it needs only the other ranks' background
 * threads, so it does hold the exit after an error. After a lost rank or a stall it holds nothing.
 */
#define UNHANG_PROTECT_SURVIVES_ERRORS 4

/**
 * A flag of `unhang_script_ended`: had the script gone on, it might have made a process group.
 */
#define UNHANG_SCRIPT_MAY_MAKE_GROUP 1

/**
 * A collective that has no name here. It is compared with nothing.
 */
#define UNHANG_OP_OTHER 0

/**
 * A send to one peer.
 */
#define UNHANG_OP_SEND 1

/**
 * A receive from one peer, or from any.
 */
#define UNHANG_OP_RECEIVE 2

/**
 * A barrier.
 */
#define UNHANG_OP_BARRIER 3

/**
 * A broadcast from the root.
 */
#define UNHANG_OP_BROADCAST 4

/**
 * An all-reduce.
 */
#define UNHANG_OP_ALL_REDUCE 5

/**
 * A reduction to the root.
 */
#define UNHANG_OP_REDUCE 6

/**
 * An all-gather.
 */
#define UNHANG_OP_ALL_GATHER 7

/**
 * A gather to the root.
 */
#define UNHANG_OP_GATHER 8

/**
 * A scatter from the root.
 */
#define UNHANG_OP_SCATTER 9

/**
 * A reduce-scatter.
 */
#define UNHANG_OP_REDUCE_SCATTER 10

/**
 * An all-to-all.
 */
#define UNHANG_OP_ALL_TO_ALL 11

/**
 * A prefix reduction.
 */
#define UNHANG_OP_SCAN 12

/**
 * A collective that makes a group out of this one, and waits for all members.
 */
#define UNHANG_OP_NEW_GROUP 13

/**
 * The collective that ends the engine.
 */
#define UNHANG_OP_FINALIZE 14

/**
 * The call has ended on this rank.
 */
#define UNHANG_CALL_DONE 0

/**
 * The call is posted, and the rank does not wait for it.
 */
#define UNHANG_CALL_PENDING 1

/**
 * The rank waits for the call: inside it, in a wait, or by synchronising its stream.
 */
#define UNHANG_CALL_BLOCKED 2

/**
 * The rank made calls that its record lacks.
 */
#define UNHANG_DOUBT_INCOMPLETE 1

/**
 * A second thread has called the engine. A recorder notices this by itself.
 */
#define UNHANG_DOUBT_OTHER_THREAD 2

/**
 * The call is asynchronous, and the rank is only thought to wait for it.
 */
#define UNHANG_DOUBT_NOT_WAITED_FOR 4

/**
 * The wait ends with any one of the calls that it is blocked in.
 */
#define UNHANG_DOUBT_ANY_REQUEST 8

/**
 * The wait has a limit of its own. The engine's default timeout is none.
 */
#define UNHANG_DOUBT_OWN_LIMIT 16

/**
 * The program shortened the group's timeout, and so may mean to recover.
 */
#define UNHANG_DOUBT_SHORT_TIMEOUT 32

/**
 * The collective may end here before all members have entered it, as when some give no data.
 */
#define UNHANG_DOUBT_MAY_NOT_WAIT 64

/**
 * The group's sends and receives are not all counted.
 */
#define UNHANG_DOUBT_UNCOUNTED 128

/**
 * A flag of `unhang_guard_process`: it enters no guard in a program that can enter its own.
 */
#define UNHANG_PROCESS_UNLESS_LINKED 1

/**
 * A text of MPI's name service fits in this many bytes with its NUL.
 */
#define UNHANG_MPI_NAME_CAPACITY 256

/**
 * Where every rank of a job was when it was asked. It never changes.
 */
typedef struct unhang_answer unhang_answer;

/**
 * A snapshot of everything that is alive.
 */
typedef struct unhang_census unhang_census;

/**
 * The end of a queue that items come out of.
 */
typedef struct unhang_consumer unhang_consumer;

/**
 * A fixed ring of pinned host slots and device buffers on one GPU.
 *
 * An error from the driver carries the driver's name for it, and ends the feed: every later
 * acquire, send and next gives that error.
 */
typedef struct unhang_feed unhang_feed;

/**
 * A batch on the GPU, or on its way there. It stays valid until it is freed, even if its feed is
 * cancelled or freed first.
 */
typedef struct unhang_feed_batch unhang_feed_batch;

/**
 * Pinned host memory for a worker to fill with one batch.
 */
typedef struct unhang_feed_slot unhang_feed_slot;

/**
 * Wraps the life of a process group. It runs `clean` or `abort`, never both.
 */
typedef struct unhang_guard unhang_guard;

/**
 * A job that was submitted to a pool.
 */
typedef struct unhang_job unhang_job;

/**
 * A function that is being mapped over a source.
 */
typedef struct unhang_map unhang_map;

/**
 * The right to initialise a key, from `unhang_once_begin`.
 */
typedef struct unhang_once_claim unhang_once_claim;

/**
 * A pool of worker threads.
 */
typedef struct unhang_pool unhang_pool;

/**
 * A source that is being read ahead.
 */
typedef struct unhang_prefetch unhang_prefetch;

/**
 * The end of a queue that items go into.
 */
typedef struct unhang_producer unhang_producer;

/**
 * A progress bar.
 */
typedef struct unhang_progress unhang_progress;

/**
 * Records this rank's calls on one group, so that unhang can tell who waits for whom.
 */
typedef struct unhang_recorder unhang_recorder;

/**
 * An open protected section.
 */
typedef struct unhang_section unhang_section;

/**
 * Tells the ranks of other guarded jobs whether this process is in a protected section. It is for
 * jobs that one launcher ends together, as `MPI_Abort` does those on parts of `MPI_COMM_WORLD`.
 */
typedef struct unhang_section_server unhang_section_server;

/**
 * An object's first failure, which is printed on stderr unless somebody collects it.
 *
 * The library does the same for its own queues, jobs, prefetchers, maps and feeds. There it leaves
 * out what fails after a stop, or in a callback that was given `UNHANG_CANCELLED` or returns it.
 */
typedef struct unhang_uncollected unhang_uncollected;

/**
 * What a call that can fail returns: `UNHANG_OK`, or one of the statuses after it.
 */
typedef int32_t unhang_status;

/**
 * A callback that cannot fail, such as the one that releases a context.
 */
typedef void (*unhang_context_fn)(void *context);

/**
 * Releases an item that nobody will receive. It may run on any thread.
 */
typedef void (*unhang_release_fn)(void *item, void *context);

/**
 * How to make a queue.
 */
typedef struct unhang_queue_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * The most items that it holds: 16 by default, or `UNHANG_UNBOUNDED`. A huge capacity costs no
   * memory up front.
   */
  size_t capacity;
  /**
   * Releases each item that no consumer will get. It runs in the last `unhang_consumer_free`, or
   * in a put that races with it.
   */
  unhang_release_fn release;
  /**
   * Passed to `release`.
   */
  void *context;
  /**
   * Runs when the last handle of either end is freed.
   */
  unhang_context_fn release_context;
  /**
   * Its name in the census.
   */
  const char *name;
  /**
   * Any of `UNHANG_CANCEL_ON_FAILURE`, `UNHANG_QUEUE_SHARES_A_LOCK` and `UNHANG_QUEUE_RESIZABLE`.
   */
  uint64_t flags;
} unhang_queue_options;

/**
 * One object at one moment. Set `size`, and the library fills in the rest.
 */
typedef struct unhang_stats {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * Unique in this process, and larger for a younger object.
   */
  uint64_t id;
  /**
   * An `UNHANG_KIND_` value.
   */
  int32_t kind;
  /**
   * An `UNHANG_STATE_` value.
   */
  int32_t state;
  /**
   * The time since it was made.
   */
  int64_t age_ns;
  /**
   * The bound on its items. For a pool, its workers.
   */
  uint64_t capacity;
  /**
   * Items that wait for a consumer. For a pool, jobs that are not done.
   */
  uint64_t queued;
  /**
   * Items put in. For a pool, jobs submitted.
   */
  uint64_t produced;
  /**
   * Items taken out. For a pool, jobs done.
   */
  uint64_t consumed;
  /**
   * Time spent waiting for room. When this grows, the consumer is the slow side.
   */
  int64_t producer_wait_ns;
  /**
   * Time spent waiting for items, or by a pool's workers for work. When this grows, the producer
   * is the slow side.
   */
  int64_t consumer_wait_ns;
  /**
   * Its threads that still run. Each is listed by itself too.
   */
  uint64_t threads;
  /**
   * Page-locked host memory that it holds.
   */
  uint64_t pinned_bytes;
  /**
   * GPU memory that it holds.
   */
  uint64_t device_bytes;
  /**
   * The name that it was given, or else its kind's. A long one is cut and marked.
   */
  char name[128];
} unhang_stats;

/**
 * Sets `*item` and returns `UNHANG_OK`, returns `UNHANG_CLOSED` at the end of the epoch, or fails
 * with `unhang_set_error`. Any other status is a failure too.
 */
typedef unhang_status (*unhang_next_fn)(void **item, void *context);

/**
 * A callback that returns `UNHANG_OK`, or fails with `return unhang_set_error("why");`.
 */
typedef unhang_status (*unhang_hook_fn)(void *context);

/**
 * Where a prefetcher or a map gets its items. Only `next` is required.
 */
typedef struct unhang_source {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * Gives the next item, which the library then owns. It never runs twice at once.
   */
  unhang_next_fn next;
  /**
   * Starts the next epoch and returns `UNHANG_OK`, or returns `UNHANG_CLOSED` if there is none.
   * A map reads one epoch, and never calls it.
   */
  unhang_hook_fn restart;
  /**
   * Frees `next` from a blocking read, which may be just about to start. It runs at most once, on
   * the thread that cancels, never during or after `close`, and must not block.
   */
  unhang_context_fn interrupt;
  /**
   * Runs once, after the last `next`, on the source's own thread where it has one.
   */
  unhang_context_fn close;
  /**
   * Releases each item that was read and will not be used, on any thread, also after `close`.
   */
  unhang_release_fn release;
  /**
   * Passed to each callback.
   */
  void *context;
  /**
   * Runs after all the others, on any thread.
   */
  unhang_context_fn release_context;
} unhang_source;

/**
 * Runs first on a new thread. It returns `UNHANG_OK`, or fails with `unhang_set_error`.
 */
typedef unhang_status (*unhang_start_fn)(size_t worker_index, void *context);

/**
 * Runs last on a thread.
 */
typedef void (*unhang_stop_fn)(size_t worker_index, void *context);

/**
 * Code that runs on each thread of a pool or a prefetcher. Every callback is optional.
 */
typedef struct unhang_thread_hooks {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * Runs first. A failure breaks the pool or the prefetcher, and later results carry it.
   */
  unhang_start_fn start;
  /**
   * Runs last, if `start` succeeded.
   */
  unhang_stop_fn stop;
  /**
   * Runs before the thread spins or sleeps in the library, also inside a callback. Python lets go
   * of the GIL here. Threads with this hook take turns with their consumer in runs of items.
   */
  unhang_context_fn before_wait;
  /**
   * Runs after each `before_wait`, before any other callback on that thread.
   */
  unhang_context_fn after_wait;
  /**
   * Passed to each callback, from several threads at once in a pool.
   */
  void *context;
  /**
   * Runs when the last thread has stopped, on any thread.
   */
  unhang_context_fn release_context;
} unhang_thread_hooks;

/**
 * How to make a prefetcher.
 */
typedef struct unhang_prefetch_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * The most items that are queued: 16 by default, or `UNHANG_UNBOUNDED`. The thread holds at
   * most one more.
   */
  size_t depth;
  /**
   * Its name, and its thread's.
   */
  const char *name;
  /**
   * Code to run on its thread.
   */
  const struct unhang_thread_hooks *hooks;
  /**
   * How long `unhang_prefetch_free` waits: 1 s by default. With `UNHANG_ZERO` it only signals,
   * and reports nothing.
   */
  int64_t stop_timeout_ms;
} unhang_prefetch_options;

/**
 * How far a prefetcher's consumer has come, which is what a checkpoint needs.
 */
typedef struct unhang_position {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * How many ends of epochs it has been given. A source without `restart` stays in epoch 0.
   */
  uint64_t epoch;
  /**
   * The items that it has been given since the last of those.
   */
  uint64_t consumed_in_epoch;
  /**
   * All the items that it has been given. What is only read ahead does not count.
   */
  uint64_t consumed;
} unhang_position;

/**
 * How to make a pool.
 */
typedef struct unhang_pool_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * How many threads, at most 4096. By default, the cores that the process may use.
   */
  size_t workers;
  /**
   * Its name. Its threads are NAME-0, NAME-1 and so on.
   */
  const char *name;
  /**
   * Code to run on each of its threads.
   */
  const struct unhang_thread_hooks *hooks;
  /**
   * How long `unhang_pool_free` waits: 1 s by default. With `UNHANG_ZERO` it only closes the
   * pool, and reports nothing.
   */
  int64_t stop_timeout_ms;
  /**
   * `UNHANG_CANCEL_ON_FAILURE`, or 0.
   */
  uint64_t flags;
} unhang_pool_options;

/**
 * Sets `*output` and returns `UNHANG_OK`, or fails with `unhang_set_error`. It owns `input`
 * whatever it returns.
 */
typedef unhang_status (*unhang_apply_fn)(void *input, void **output, void *context);

/**
 * How to make a map. Only `apply` is required.
 */
typedef struct unhang_map_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * Runs for each item, on several workers at once.
   */
  unhang_apply_fn apply;
  /**
   * Releases each output that no consumer will get, on any thread.
   */
  unhang_release_fn release;
  /**
   * Passed to `apply` and `release`.
   */
  void *context;
  /**
   * Runs when the map is freed and no `apply` is under way, on any thread.
   */
  unhang_context_fn release_context;
  /**
   * The most items that are taken from the source and not yet consumed. By default twice the
   * workers, and at least 16.
   */
  size_t in_flight;
  /**
   * Its name in the census.
   */
  const char *name;
  /**
   * `UNHANG_MAP_UNORDERED`, `UNHANG_MAP_SOURCE_THREAD`, both or neither.
   */
  uint64_t flags;
  /**
   * Code to run on the source's thread. Without `UNHANG_MAP_SOURCE_THREAD` it is only released.
   */
  const struct unhang_thread_hooks *source_hooks;
  /**
   * How long `unhang_map_free` waits: 1 s by default. With `UNHANG_ZERO` it only signals, and
   * reports nothing.
   */
  int64_t stop_timeout_ms;
} unhang_map_options;

/**
 * Options for `unhang_ask`.
 */
typedef struct unhang_ask_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * A rank or a launcher on this host. 0 is the caller's own job, or with no guard open the
   * calling process.
   */
  int64_t pid;
  /**
   * 1 adds the native frames of running threads on this host. They are sent a signal, so one that
   * has just entered poll or nanosleep may return early.
   */
  int64_t native;
  /**
   * From 1,000 to 600,000: sample every rank for this long, to find a slow one. 0 does not. The
   * caller's own job can be sampled only from another thread than the main one.
   */
  int64_t sample_ms;
} unhang_ask_options;

/**
 * A process's place in its job. `unhang_rank_detect` fills one, and options take one.
 */
typedef struct unhang_rank_info {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * The index among all the job's processes.
   */
  int32_t rank;
  /**
   * How many processes the job has, or `UNHANG_UNKNOWN`. In options, 0 is unknown too.
   */
  int32_t world_size;
  /**
   * The index among the job's processes on this host, or `UNHANG_UNKNOWN`.
   */
  int32_t local_rank;
  /**
   * Zero.
   */
  int32_t reserved;
  /**
   * The variables that were used, such as "RANK, WORLD_SIZE", or "". Options ignore it.
   */
  char source[96];
} unhang_rank_info;

/**
 * The options of `unhang_progress_new`.
 */
typedef struct unhang_progress_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * The text before the bar. Its control characters are shown, not obeyed.
   */
  const char *label;
  /**
   * The count at which the work is done, or 0 if that is unknown.
   */
  uint64_t total;
  /**
   * The count to resume from. It has no part in the rate.
   */
  uint64_t initial;
  /**
   * What is counted; by default "it".
   */
  const char *unit;
  /**
   * This process's rank; by default it is detected.
   */
  const struct unhang_rank_info *rank;
  /**
   * A `UNHANG_SHOW_` value; by default as the variable `UNHANG_PROGRESS` says, or rank 0.
   */
  int32_t show;
  /**
   * A `UNHANG_STYLE_` value; by default as on a terminal if it is one, and else as in a log.
   */
  int32_t style;
  /**
   * `UNHANG_PROGRESS_` flags.
   */
  uint64_t flags;
  /**
   * Where to draw; by default stderr. The library takes a copy, so the caller may close it.
   */
  int32_t descriptor;
  /**
   * The most columns to use; by default the terminal's.
   */
  uint32_t width;
  /**
   * If not 0, nothing is written, and the caller takes the text with `unhang_progress_read`. The
   * number is the caller's own name for the destination: bars with the same one share it.
   */
  uint64_t capture;
  /**
   * The row on a terminal, with `UNHANG_ZERO` for the top one; by default the first free one.
   */
  int64_t position;
  /**
   * How many units one count stands for; by default 1.
   */
  double multiplier;
  /**
   * Show nothing until this long has passed.
   */
  int64_t delay_ms;
  /**
   * The time between redraws; by default 100, and at least 10.
   */
  int64_t interval_ms;
  /**
   * The time between a log's lines; by default `UNHANG_PROGRESS_LOG_INTERVAL` seconds, or 30 s.
   */
  int64_t log_interval_ms;
} unhang_progress_options;

/**
 * What the collective engine can tell about this rank. The two counts start as `UNHANG_UNKNOWN`.
 */
typedef struct unhang_probe {
  /**
   * The size of the library's struct.
   */
  size_t size;
  /**
   * How many collectives this rank has started. A change counts as a step for the stall report.
   */
  int64_t collectives;
  /**
   * A finished rank for which this one is waiting in a collective. The job fails as uneven input
   * if that holds for 3 s, with an unchanged count that is above every finished rank's.
   * A probe that lists its groups leaves it alone.
   */
  int64_t waiting_for;
  /**
   * Set by the library: 1 if it has a use for `unhang_probe_add_group` this time, or else 0.
   */
  int64_t wants_groups;
  /**
   * The library's own.
   */
  void *groups;
} unhang_probe;

/**
 * Carries each rank's card to the others, through the engine's store or a collective.
 *
 * A card holds a secret: keep it out of logs. One left by an earlier run does no harm.
 */
typedef struct unhang_rendezvous {
  /**
   * `sizeof(unhang_rendezvous)`.
   */
  size_t size;
  /**
   * Offers this rank's card, in place of any earlier one. It runs once, on the thread that passed
   * this struct. The card is "" if there is no new lifeline, so that a collective still has every
   * rank; a store should then keep what it has.
   */
  unhang_status (*publish)(const char *card, void *context);
  /**
   * Copies a rank's card, with its NUL, or returns `UNHANG_TIMEOUT` if it is not there yet. It
   * runs on a library thread, one call at a time, and may run before `publish` returns.
   */
  unhang_status (*lookup)(int32_t rank, char *card, size_t capacity, void *context);
  /**
   * Passed to both.
   */
  void *context;
  /**
   * Releases `context`, on any thread, once the lifeline is closed.
   */
  unhang_context_fn release_context;
} unhang_rendezvous;

/**
 * One of several hooks of a kind. This struct never grows.
 */
typedef struct unhang_hook {
  /**
   * An `UNHANG_HOOK_` value.
   */
  int64_t kind;
  /**
   * The function.
   */
  unhang_hook_fn run;
  /**
   * Passed to it. It must last until the options' `release_context` runs.
   */
  void *context;
  /**
   * A hook whose kind and identity an open guard has too is left to that guard. Zeros stand for
   * the function and its context.
   */
  uint64_t identity[2];
} unhang_hook;

/**
 * A guard's hooks and limits. A limit is in milliseconds, or `UNHANG_ZERO` or `UNHANG_FOREVER`.
 * What is left zero comes from the variable named, or else is the default.
 */
typedef struct unhang_guard_options {
  /**
   * `sizeof(unhang_guard_options)`.
   */
  size_t size;
  /**
   * Tears the process group down after success, on the thread that leaves the guard.
   */
  unhang_hook_fn clean;
  /**
   * Tears it down after a failure, on that thread, once no rank holds the exit.
   */
  unhang_hook_fn abort;
  /**
   * Runs first after a failure, on that thread, as a protected section.
   */
  unhang_hook_fn on_failure;
  /**
   * Prints every thread's stack, on a library thread. If `exiting`, the process ends in 0.2 s
   * by default.
   */
  void (*print_stacks)(int32_t exiting, void *context);
  /**
   * Flushes output other than C's stdio, on a library thread, before the guard ends the process.
   */
  unhang_context_fn flush;
  /**
   * Fills `probe`. It runs now and then on a library thread, and on the thread that leaves.
   */
  void (*probe)(struct unhang_probe *probe, void *context);
  /**
   * Passed to each hook.
   */
  void *context;
  /**
   * Releases `context`, on any thread, once the guard is freed and no deadline of its runs.
   */
  unhang_context_fn release_context;
  /**
   * How long a rank has to notice another's failure: `UNHANG_GRACE`, 1 s.
   */
  int64_t grace_ms;
  /**
   * How long it then has to unwind: `UNHANG_DEADLINE`, 10 s.
   */
  int64_t deadline_ms;
  /**
   * How long a section holds the exit after a failure: `UNHANG_PROTECT`, 10 minutes.
   */
  int64_t protect_ms;
  /**
   * How long no rank may advance before a report: `UNHANG_STALL_REPORT`, 5 minutes.
   */
  int64_t stall_report_ms;
  /**
   * How long before that fails the job: `UNHANG_STALL_TIMEOUT`, never.
   */
  int64_t stall_timeout_ms;
  /**
   * How long `clean` may take, once all have finished, before a report: `UNHANG_FINISH_REPORT`,
   * 1 minute.
   */
  int64_t finish_report_ms;
  /**
   * How long before that fails the job: `UNHANG_FINISH_TIMEOUT`, 10 minutes.
   */
  int64_t finish_timeout_ms;
  /**
   * How long entering waits for the other ranks: `UNHANG_JOIN`, 3 s.
   */
  int64_t join_ms;
  /**
   * How long a host may be silent before it is reported: `UNHANG_UNREACHABLE`, 60 s.
   */
  int64_t unreachable_ms;
  /**
   * This process's rank, or NULL to detect it.
   */
  const struct unhang_rank_info *rank;
  /**
   * Sets the lifeline up, or NULL.
   */
  const struct unhang_rendezvous *rendezvous;
  /**
   * Signals that ask every rank to stop at one step: `UNHANG_STOP_SIGNALS`, none.
   */
  const int32_t *stop_signals;
  /**
   * How many of them there are.
   */
  size_t stop_signal_count;
  /**
   * A shared directory that sets the lifeline up without `rendezvous`: `UNHANG_RENDEZVOUS`.
   */
  const char *rendezvous_directory;
  /**
   * The lifeline's interfaces or addresses, with commas between: `UNHANG_INTERFACE`, all.
   */
  const char *network_interface;
  /**
   * The lifeline's ports, such as "20000-20100": `UNHANG_PORTS`, any.
   */
  const char *ports;
  /**
   * Where to write a failure's JSON report: `UNHANG_REPORT`, nowhere.
   */
  const char *report_path;
  /**
   * `UNHANG_ON_DEADLINE_EXIT` or `UNHANG_ON_DEADLINE_REPORT`: `UNHANG_ON_DEADLINE`, exit.
   */
  int32_t on_deadline;
  /**
   * Non-zero makes reporting the default, as suits a notebook.
   */
  int32_t interactive;
  /**
   * `UNHANG_GUARD_` flags.
   */
  uint64_t flags;
  /**
   * More hooks, which run in this order after the one above of their kind. An error skips none of
   * the rest. The first is the result, and the others are printed.
   */
  const struct unhang_hook *hooks;
  /**
   * How many of them there are.
   */
  size_t hook_count;
  /**
   * What the ranks are numbered within, if that is not the whole job. Every report then names it.
   */
  const char *scope;
} unhang_guard_options;

/**
 * An error on its way out of a guard.
 */
typedef struct unhang_failure {
  /**
   * `sizeof(unhang_failure)`.
   */
  size_t size;
  /**
   * What went wrong.
   */
  const char *message;
  /**
   * Where, or NULL. Only the rank that failed first prints it.
   */
  const char *traceback;
  /**
   * The status to end with if the deadline passes, from 1 to 255, in place of 1.
   */
  int32_t exit_status;
  /**
   * `UNHANG_ERROR_` flags.
   */
  uint32_t flags;
} unhang_failure;

/**
 * The failure that ended the job. All but `is_local` and `exit_status` is the same on every rank.
 */
typedef struct unhang_cause {
  /**
   * `sizeof(unhang_cause)`, set by the caller.
   */
  size_t size;
  /**
   * An `UNHANG_CAUSE_` value. Later releases may add more.
   */
  int32_t kind;
  /**
   * The rank at fault.
   */
  int32_t rank;
  /**
   * How many steps it had taken, or `UNHANG_UNKNOWN`.
   */
  int64_t step;
  /**
   * 1 if the error was raised on this rank.
   */
  int32_t is_local;
  /**
   * The status with which this rank should end.
   */
  int32_t exit_status;
  /**
   * The host of the rank at fault.
   */
  char host[256];
  /**
   * The error's text.
   */
  char message[4096];
  /**
   * The one line that every rank prints.
   */
  char summary[4608];
} unhang_cause;

/**
 * One call to the engine. Give only what the engine requires to be equal on all members: ranks that
 * are stuck in calls that differ are a proven mismatch, which ends the job.
 */
typedef struct unhang_call {
  /**
   * `sizeof(unhang_call)`.
   */
  size_t size;
  /**
   * One of the `UNHANG_OP_` constants.
   */
  int64_t operation;
  /**
   * One of the `UNHANG_CALL_` constants.
   */
  int64_t state;
  /**
   * The root, or the peer of a send or a receive, as a rank in the group. `UNHANG_UNKNOWN` for a
   * root that is not known, and for a receive from any source. Other operations ignore it.
   */
  int32_t peer;
  /**
   * A send's or a receive's tag. A receive that takes any has a negative one.
   */
  int32_t tag;
  /**
   * A collective's size, or 0 if members may differ in it.
   */
  uint64_t bytes;
  /**
   * The name of a collective's type, or empty if members may differ in it. It may fill the array.
   */
  char datatype[16];
  /**
   * `UNHANG_DOUBT_` flags. A wait with a doubt is reported, and never ends the job.
   */
  uint64_t doubts;
  /**
   * For a probe only, as a recorder counts by itself. From 1: a collective's place in the group's
   * order, or a send's or a receive's place among this rank's with that peer. A send or a receive
   * that is not counted has 0.
   */
  uint64_t number;
  /**
   * For a probe only: where the program made the call, such as "train.py:93", or NULL.
   */
  const char *site;
  /**
   * For a recorder only: the address that the call returns to, as `__builtin_return_address(0)`
   * gives it in a wrapper, or NULL. It gives the line of a rank that spins in the engine.
   */
  const void *return_address;
} unhang_call;

/**
 * Where this rank is in one process group's order of collectives.
 */
typedef struct unhang_group {
  /**
   * `sizeof(unhang_group)`.
   */
  size_t size;
  /**
   * From 1 to 64 bytes, the same on all members, and never used for another group of the job.
   * A finding's summary shows it up to its first '#'.
   */
  const char *name;
  /**
   * How many collectives this rank has called or queued on it. Sends and receives must not count.
   */
  int64_t entered;
  /**
   * The number, from 1, of the oldest one that the trainer is blocked on, or 0.
   */
  int64_t awaited;
  /**
   * How many members it has. With 0, the fields below are ignored, and unhang cannot tell who
   * waits for whom in this group.
   */
  size_t member_count;
  /**
   * The job's rank of each member, in the group's order. NULL stands for 0, 1, 2 and so on.
   */
  const int32_t *members;
  /**
   * This rank's rank in the group: its index in `members`.
   */
  int64_t rank;
  /**
   * `UNHANG_DOUBT_` flags that hold for all of this rank's calls on it.
   */
  uint64_t doubts;
  /**
   * How many `calls` there are, at most 256.
   */
  size_t call_count;
  /**
   * An array, in any order, of every call that is pending or blocked, and the last few
   * collectives. If receives are numbered, it also has the last send to each peer, and the last
   * receive from each.
   */
  const struct unhang_call *calls;
} unhang_group;

/**
 * One communicator of the caller's MPI. `unhang/mpi.h` fills it. Every function is needed, returns
 * MPI's errors, and but for `is_finalized` runs only on the thread that entered the guard.
 */
typedef struct unhang_mpi_engine {
  /**
   * `sizeof(unhang_mpi_engine)`.
   */
  size_t size;
  /**
   * This process's rank in the communicator.
   */
  int32_t rank;
  /**
   * The size of `MPI_COMM_WORLD`.
   */
  int32_t world_size;
  /**
   * Each member's rank in `MPI_COMM_WORLD`, or a negative number if it has none.
   */
  const int32_t *members;
  /**
   * How many of them there are.
   */
  size_t member_count;
  /**
   * Starts a nonblocking all-gather of `UNHANG_CARD_CAPACITY` bytes from each rank.
   */
  unhang_status (*start_gather)(const char *own, char *all, void *context);
  /**
   * Tests it, and returns `UNHANG_TIMEOUT` while it goes on.
   */
  unhang_hook_fn test_gather;
  /**
   * `MPI_Publish_name`.
   */
  unhang_status (*publish)(const char *name, const char *text, void *context);
  /**
   * `MPI_Unpublish_name`.
   */
  unhang_status (*unpublish)(const char *name, const char *text, void *context);
  /**
   * `MPI_Lookup_name`, into `UNHANG_MPI_NAME_CAPACITY` bytes.
   */
  unhang_status (*lookup)(const char *name, char *text, void *context);
  /**
   * Has `MPI_Finalize` start with a barrier, if the launcher needs one. All ranks call it, or none.
   */
  unhang_context_fn finalize_together;
  /**
   * `MPI_Finalize`.
   */
  unhang_hook_fn finalize;
  /**
   * `MPI_Abort` on `MPI_COMM_WORLD`.
   */
  void (*abort)(int32_t status, void *context);
  /**
   * `MPI_Finalized`.
   */
  int32_t (*is_finalized)(void *context);
  /**
   * Passed to each.
   */
  void *context;
  /**
   * Releases `context`, on any thread.
   */
  unhang_context_fn release_context;
} unhang_mpi_engine;

/**
 * A `std::terminate_handler`.
 */
typedef void (*unhang_terminate_fn)(void);

/**
 * `std::set_terminate`.
 */
typedef unhang_terminate_fn (*unhang_set_terminate_fn)(unhang_terminate_fn handler);

/**
 * Options of `unhang_feed_new`.
 */
typedef struct unhang_feed_options {
  /**
   * The struct's sizeof.
   */
  size_t size;
  /**
   * How many batches can be filled, in flight or held at once: 1 to 4096. The default is 4.
   */
  size_t slots;
  /**
   * The name in the census and in messages.
   */
  const char *name;
} unhang_feed_options;

/**
 * Success.
 */
#define UNHANG_OK 0

/**
 * The clean end of a stream.
 */
#define UNHANG_CLOSED 1

/**
 * The object was cancelled.
 */
#define UNHANG_CANCELLED 2

/**
 * The time ran out. The call may be made again.
 */
#define UNHANG_TIMEOUT 3

/**
 * User code, or another rank, failed.
 */
#define UNHANG_FAILED 4

/**
 * An argument or a variable is wrong.
 */
#define UNHANG_INVALID 5

/**
 * This machine or this job lacks what the call needs.
 */
#define UNHANG_UNAVAILABLE 6

/**
 * The system refused a thread, memory or a descriptor.
 */
#define UNHANG_EXHAUSTED 7

/**
 * The handle was inherited through fork. It can only be freed.
 */
#define UNHANG_FORKED 8

/**
 * Initialisers wait for each other.
 */
#define UNHANG_CYCLE 9

/**
 * The ranks have agreed to stop at this step. This is no error.
 */
#define UNHANG_STOP 10

/**
 * A bug in unhang.
 */
#define UNHANG_INTERNAL 11

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * The library's version, such as "0.1.0". The string is static.
 */
const char *unhang_version(void);

/**
 * A status's name, such as "UNHANG_CLOSED", or "unknown status". The string is static.
 */
const char *unhang_status_name(unhang_status status);

/**
 * The message of this thread's last call that did not return `UNHANG_OK`, as UTF-8, or "".
 *
 * The library owns the string. It lasts until this thread's next call into the library.
 */
const char *unhang_last_error(void);

/**
 * Forgets this thread's last error, and lets go of its object.
 */
void unhang_clear_error(void);

/**
 * Sets this thread's last error, and returns `UNHANG_FAILED` for a callback to pass on.
 *
 * The message is copied. One that is not UTF-8 is mended, and one over 64 KiB is cut and marked.
 */
unhang_status unhang_set_error(const char *message);

/**
 * As `unhang_set_error`, with an object, such as an exception, that travels with the failure.
 *
 * `kind` names the object's language, such as "c++" or "python". The library always takes
 * `detail`, and calls `release` on it, from any thread, when the failure's last holder lets go.
 */
unhang_status unhang_set_error_detail(const char *message,
                                      const char *kind,
                                      void *detail,
                                      unhang_context_fn release);

/**
 * The object that came with this thread's last error, or NULL if there is none of this `kind`.
 *
 * It is borrowed until this thread's next error or `unhang_clear_error`.
 */
void *unhang_last_error_detail(const char *kind);

/**
 * Makes a queue. The caller frees both `*producer` and `*consumer`.
 *
 * An item is any pointer-sized value, NULL too. The end and a failure travel beside the items.
 */
unhang_status unhang_queue_new(const struct unhang_queue_options *options,
                               struct unhang_producer **producer,
                               struct unhang_consumer **consumer);

/**
 * Waits for room, and adds `item`. The queue owns the item only on `UNHANG_OK`.
 *
 * Otherwise: `UNHANG_TIMEOUT`; `UNHANG_CLOSED` after a close; `UNHANG_FAILED` after a failure;
 * `UNHANG_CANCELLED` after a cancel, or once no consumer is left; `UNHANG_EXHAUSTED` if there is no
 * memory for the queue to grow.
 */
unhang_status unhang_producer_put(struct unhang_producer *producer, void *item, int64_t timeout_ms);

/**
 * Makes one more producer, which the caller frees. A busy thread is fastest with its own.
 */
unhang_status unhang_producer_clone(struct unhang_producer *producer,
                                    struct unhang_producer **clone);

/**
 * Changes the bound, and wakes the puts that now fit. It never blocks, and any thread may call it.
 *
 * Items beyond a lower bound stay, and puts wait until they are gone. `UNHANG_INVALID` for 0, or if
 * the queue was made without `UNHANG_QUEUE_RESIZABLE`.
 */
unhang_status unhang_producer_set_capacity(struct unhang_producer *producer, size_t capacity);

/**
 * Ends the stream for all producers, and wakes those that wait. It never blocks.
 *
 * Consumers get every item that a put accepted, and then `UNHANG_CLOSED`. On a queue that has
 * ended already it does nothing.
 */
unhang_status unhang_producer_close(struct unhang_producer *producer);

/**
 * Ends the stream with a failure. It never blocks, and `message` is copied.
 *
 * Consumers get what is queued, and then `UNHANG_FAILED` from every get. The first failure is
 * kept. `UNHANG_CLOSED` or `UNHANG_CANCELLED` means that it came too late for any consumer to see.
 */
unhang_status unhang_producer_fail(struct unhang_producer *producer, const char *message);

/**
 * As `unhang_producer_fail`, with this thread's last error and its object, which the queue takes.
 */
unhang_status unhang_producer_fail_with_last_error(struct unhang_producer *producer);

/**
 * The same as `unhang_consumer_cancel`, from this end.
 */
unhang_status unhang_producer_cancel(struct unhang_producer *producer);

/**
 * Fills `stats` with the queue's line of the census.
 */
unhang_status unhang_producer_stats(struct unhang_producer *producer, struct unhang_stats *stats);

/**
 * Frees a producer. The last one closes the queue. It never blocks.
 */
void unhang_producer_free(struct unhang_producer *producer);

/**
 * Waits for an item. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
 *
 * Otherwise: `UNHANG_TIMEOUT`; `UNHANG_CLOSED` or `UNHANG_FAILED` after the last item;
 * `UNHANG_CANCELLED` at once after a cancel, unless the queue had failed before.
 */
unhang_status unhang_consumer_get(struct unhang_consumer *consumer,
                                  void **item,
                                  int64_t timeout_ms);

/**
 * Makes one more consumer, which the caller frees. Each item goes to one consumer.
 */
unhang_status unhang_consumer_clone(struct unhang_consumer *consumer,
                                    struct unhang_consumer **clone);

/**
 * Gives `UNHANG_CANCELLED` to every waiter on both ends, and to every later put and get.
 *
 * It only signals: what is queued is released when the last consumer is freed.
 */
unhang_status unhang_consumer_cancel(struct unhang_consumer *consumer);

/**
 * How many items are queued. NULL, or a handle inherited through fork, gives 0.
 */
size_t unhang_consumer_length(struct unhang_consumer *consumer);

/**
 * Fills `stats` with the queue's line of the census.
 */
unhang_status unhang_consumer_stats(struct unhang_consumer *consumer, struct unhang_stats *stats);

/**
 * Frees a consumer. The last one cancels the queue, and releases what is queued on this thread.
 */
void unhang_consumer_free(struct unhang_consumer *consumer);

/**
 * Starts a thread that reads `source` ahead. The caller frees `*prefetch`.
 *
 * On `UNHANG_OK` it owns the contexts of the source and the hooks, and will close the source.
 */
unhang_status unhang_prefetch_new(const struct unhang_source *source,
                                  const struct unhang_prefetch_options *options,
                                  struct unhang_prefetch **prefetch);

/**
 * Waits for an item. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
 *
 * Otherwise: `UNHANG_CLOSED` once at the end of each epoch, and for ever after the last;
 * `UNHANG_FAILED` for ever, after the items before the failure, and likewise `UNHANG_EXHAUSTED` if
 * the items outgrew the memory; `UNHANG_CANCELLED`; `UNHANG_TIMEOUT`. The end of an epoch advances
 * the position's `epoch`, and the last end does not.
 */
unhang_status unhang_prefetch_next(struct unhang_prefetch *prefetch,
                                   void **item,
                                   int64_t timeout_ms);

/**
 * Fills `position`. It is exact while no `unhang_prefetch_next` is under way.
 */
unhang_status unhang_prefetch_position(struct unhang_prefetch *prefetch,
                                       struct unhang_position *position);

/**
 * Gives `UNHANG_CANCELLED` to every waiter, and interrupts the source. It only signals.
 */
unhang_status unhang_prefetch_cancel(struct unhang_prefetch *prefetch);

/**
 * Waits until the source is closed and the thread is gone. On that thread it returns at once.
 *
 * After a cancel, `UNHANG_TIMEOUT` names the thread, and the census shows it as stuck.
 */
unhang_status unhang_prefetch_wait(struct unhang_prefetch *prefetch, int64_t timeout_ms);

/**
 * Fills `stats` with the prefetcher's line of the census.
 */
unhang_status unhang_prefetch_stats(struct unhang_prefetch *prefetch, struct unhang_stats *stats);

/**
 * Cancels the prefetcher, releases what was read ahead, and waits for its thread.
 *
 * A thread that is still in a callback after `stop_timeout_ms` is reported on stderr, and cleans up
 * when it returns. The source's own callbacks may call this.
 */
void unhang_prefetch_free(struct unhang_prefetch *prefetch);

/**
 * Starts a pool. The caller frees `*pool`.
 *
 * If the system refuses a thread, the others end before they run a hook: `UNHANG_EXHAUSTED`.
 */
unhang_status unhang_pool_new(const struct unhang_pool_options *options, struct unhang_pool **pool);

/**
 * Queues `run(context)` for a worker, and never blocks. The caller frees `*job`.
 *
 * The job is finished, at the latest when the process exits, unless it is cancelled first. Either
 * way `release_context` runs once. `job` may be NULL; a failure that no wait has returned is printed
 * on stderr. A pool that takes no more gives `UNHANG_CLOSED`, `UNHANG_CANCELLED`, or the
 * `UNHANG_FAILED` of its start hook. With no memory for another job it gives `UNHANG_EXHAUSTED`.
 */
unhang_status unhang_pool_submit(struct unhang_pool *pool,
                                 unhang_hook_fn run,
                                 void *context,
                                 unhang_context_fn release_context,
                                 struct unhang_job **job);

/**
 * Waits until the job has run and its context is released. It may be called again.
 *
 * It gives `UNHANG_OK`, the job's `UNHANG_FAILED`, `UNHANG_TIMEOUT`, or `UNHANG_CANCELLED` for a
 * job that will never run, whose context a cancelled pool may release later. A worker of the same
 * pool runs the job itself if no other is free, even past the timeout, so jobs may wait for jobs.
 */
unhang_status unhang_job_wait(struct unhang_job *job, int64_t timeout_ms);

/**
 * Cancels a job that has not started, and releases its context on this thread.
 *
 * One that has started runs on, and `unhang_cancelled` tells it. A wait says which it was.
 */
unhang_status unhang_job_cancel(struct unhang_job *job);

/**
 * Frees a job's handle. The job goes on.
 */
void unhang_job_free(struct unhang_job *job);

/**
 * Refuses new jobs and maps. Submitted jobs and live maps go on, and then the threads end.
 */
unhang_status unhang_pool_close(struct unhang_pool *pool);

/**
 * Closes the pool, cancels its maps, and drops the jobs that have not started. It only signals.
 */
unhang_status unhang_pool_cancel(struct unhang_pool *pool);

/**
 * Waits until the submitted jobs are done and, if the pool is closed with no live map, its threads
 * are gone. On one of those it returns at once.
 *
 * A stopped map has `stop_timeout_ms` (1 s with `UNHANG_ZERO`), counted from its stop. After that
 * its threads are reported on stderr, and the wait succeeds without them.
 *
 * After a cancel, `UNHANG_TIMEOUT` names the threads, and the census shows them as stuck.
 */
unhang_status unhang_pool_wait(struct unhang_pool *pool, int64_t timeout_ms);

/**
 * Fills `stats` with the pool's line of the census.
 */
unhang_status unhang_pool_stats(struct unhang_pool *pool, struct unhang_stats *stats);

/**
 * Closes the pool, and waits as `unhang_pool_wait` does for up to `stop_timeout_ms`.
 *
 * Submitted jobs are finished all the same, and live maps keep the threads. A worker that is still
 * in cancelled work is reported on stderr, and cleans up when it returns. A job may call this.
 */
void unhang_pool_free(struct unhang_pool *pool);

/**
 * On a pool's thread, which of its workers this is, counted from 0. Elsewhere -1.
 */
int64_t unhang_worker_index(void);

/**
 * Starts to map `options->apply` over `source`. The caller frees `*map`, before or after the pool.
 *
 * On `UNHANG_OK` it owns every context that it was given, and will close the source. It holds a
 * worker only while it has work for one. A pool that takes no more gives `UNHANG_CLOSED`,
 * `UNHANG_CANCELLED`, or the `UNHANG_FAILED` of its start hook.
 */
unhang_status unhang_map_new(struct unhang_pool *pool,
                             const struct unhang_source *source,
                             const struct unhang_map_options *options,
                             struct unhang_map **map);

/**
 * Waits for a result. On `UNHANG_OK` the caller owns `*item`; otherwise it is NULL.
 *
 * Otherwise: `UNHANG_CLOSED` after the last result; `UNHANG_FAILED` for ever, after the results
 * before the failure; `UNHANG_CANCELLED`; `UNHANG_TIMEOUT`. A worker of the same pool does the work
 * itself if no other is free, even past the timeout, so maps may nest. While the map's workers fill
 * every core, a waiting consumer lets results gather for up to 1 ms.
 */
unhang_status unhang_map_next(struct unhang_map *map, void **item, int64_t timeout_ms);

/**
 * Gives `UNHANG_CANCELLED` to every waiter, and interrupts the source. It only signals.
 */
unhang_status unhang_map_cancel(struct unhang_map *map);

/**
 * Waits until the source is closed and no thread is at work for the map. From one of the map's own
 * callbacks it returns at once.
 *
 * If no worker is free, it starts a thread to close a cancelled source that has none. After a
 * cancel, `UNHANG_TIMEOUT` names the threads, and the census shows them as stuck.
 */
unhang_status unhang_map_wait(struct unhang_map *map, int64_t timeout_ms);

/**
 * Fills `stats` with the map's line of the census.
 */
unhang_status unhang_map_stats(struct unhang_map *map, struct unhang_stats *stats);

/**
 * Cancels the map, releases its results, and waits as `unhang_map_wait` does.
 *
 * A thread that is still in a callback after `stop_timeout_ms` is reported on stderr, and cleans up
 * when it returns. The map's own callbacks may call this.
 */
void unhang_map_free(struct unhang_map *map);

/**
 * Asks a job where every rank is, as `unhang status` does. The other ranks need not call it.
 *
 * It waits a few seconds for a rank that does not answer, which is no error. Free `*out` with
 * `unhang_answer_free`. Returns `UNHANG_OK`, `UNHANG_UNAVAILABLE` if `pid` has no job that can be
 * asked, or `UNHANG_INVALID` if it has several or an option is wrong.
 */
unhang_status unhang_ask(const struct unhang_ask_options *options, struct unhang_answer **out);

/**
 * Writes an answer in one of the `UNHANG_FORM_` forms.
 *
 * As with snprintf, `buffer` gets what fits and a NUL, and `*length`, if given, the whole length.
 */
unhang_status unhang_answer_write(const struct unhang_answer *answer,
                                  int32_t form,
                                  char *buffer,
                                  size_t capacity,
                                  size_t *length);

/**
 * Frees an answer.
 */
void unhang_answer_free(struct unhang_answer *answer);

/**
 * Runs the `unhang` command, and returns its exit status. It is for the main function of a
 * binding's own command: it writes to descriptors 1 and 2, and may fork. `run` replaces the process.
 *
 * `arguments` are `count` strings, without the program's name. `findings`, which may be NULL, are
 * lines that `doctor` prints after its own. All are only borrowed.
 */
int32_t unhang_command(const char *const *arguments,
                       size_t count,
                       const char *findings);

/**
 * Lists every live object and thread, oldest first. The guard and its threads are not listed.
 *
 * The caller frees `*census`. It is a copy, and keeps nothing alive.
 */
unhang_status unhang_census_new(struct unhang_census **census);

/**
 * How many objects the census lists. NULL gives 0.
 */
size_t unhang_census_count(const struct unhang_census *census);

/**
 * Fills `stats` with one object. An index past the end is `UNHANG_INVALID`.
 */
unhang_status unhang_census_get(const struct unhang_census *census,
                                size_t index,
                                struct unhang_stats *stats);

/**
 * Writes the census as a JSON array of objects with the fields of `unhang_stats`.
 *
 * As with snprintf, `buffer` gets what fits and a NUL, and `*length`, if given, the whole length.
 */
unhang_status unhang_census_json(const struct unhang_census *census,
                                 char *buffer,
                                 size_t capacity,
                                 size_t *length);

/**
 * Frees a census.
 */
void unhang_census_free(struct unhang_census *census);

/**
 * A kind's name, such as "queue", or "unknown". The string is static.
 */
const char *unhang_kind_name(int32_t kind);

/**
 * A state's name, such as "stuck", or "unknown". The string is static.
 */
const char *unhang_state_name(int32_t state);

/**
 * Cancels every queue, pool, prefetcher, map and feed. Objects made later work.
 *
 * It only signals: it never blocks, releases nothing, and runs no callback but `interrupt`.
 */
unhang_status unhang_cancel_all(void);

/**
 * As `unhang_cancel_all`, for prefetchers, maps, feeds and whatever has `UNHANG_CANCEL_ON_FAILURE`.
 */
unhang_status unhang_cancel_read_ahead(void);

/**
 * Waits until the jobs of every pool that is not cancelled are done, and those that they submit.
 *
 * Called from a job, it does not wait for that job. `UNHANG_TIMEOUT` names the busy pools.
 */
unhang_status unhang_wait_for_jobs(int64_t timeout_ms);

/**
 * As `unhang_wait_for_jobs`, for a language runtime that must finish its jobs before `exit` would.
 *
 * If no job can start for a second, the maps that hold their workers are cancelled, and after
 * another all read-ahead is. The time adds up over calls that return `UNHANG_TIMEOUT`. After
 * 4 s it prints which jobs it waits for, and their stacks.
 */
unhang_status unhang_finish_jobs(int64_t timeout_ms);

/**
 * Waits, under one deadline, until every thread that was told to stop is gone, but for the caller.
 *
 * `UNHANG_TIMEOUT` names the threads that are left, and the census then shows them as stuck.
 */
unhang_status unhang_wait_for_threads(int64_t timeout_ms);

/**
 * Inside a job, a source or a mapped function: 1 if that work has been cancelled. Otherwise 0.
 *
 * A callback that runs for long should ask now and then, and return early.
 */
int32_t unhang_cancelled(void);

/**
 * Makes one that has no failure yet. Any thread may use it. The caller frees `*uncollected`.
 */
unhang_status unhang_uncollected_new(struct unhang_uncollected **uncollected);

/**
 * Copies `report`, and prints it when the handle is freed or the process exits, if it has not been
 * collected by then. After an earlier note or a collect it does nothing.
 */
unhang_status unhang_uncollected_note(struct unhang_uncollected *uncollected, const char *report);

/**
 * Says that somebody has been given the failure. It may come before the note, or be repeated.
 */
unhang_status unhang_uncollected_collect(struct unhang_uncollected *uncollected);

/**
 * Frees the handle, and prints the report if it is still owed. A forked child prints nothing.
 */
void unhang_uncollected_free(struct unhang_uncollected *uncollected);

/**
 * Prints every failure that nobody has collected, as `exit` would. Call it before `_exit` or `exec`.
 *
 * None is printed again. It waits at most a second for stderr, and is not for a signal handler.
 */
void unhang_print_uncollected(void);

/**
 * Finds this process's rank in its launcher's variables. With none it is rank 0 of 1.
 *
 * Set `out->size` first. The variables are read at each call, so no thread may be changing them.
 * Returns `UNHANG_OK`, or `UNHANG_INVALID` with a message that names the variable that is wrong.
 */
unhang_status unhang_rank_detect(struct unhang_rank_info *out);

/**
 * Checks a rank that the caller has filled in, as every call that takes one does.
 *
 * `rank` is only borrowed. Returns `UNHANG_OK`, or `UNHANG_INVALID` with a message that names the field.
 */
unhang_status unhang_rank_check(const struct unhang_rank_info *rank);

/**
 * Runs `init` on this thread, unless it has already succeeded for `key` in this process.
 *
 * No lock is held while it runs, so different keys run side by side and may nest. `context` is only
 * borrowed. A forked child keeps the keys that were done, and starts afresh those that were running.
 *
 * Returns `UNHANG_OK` once the key is done; `UNHANG_FAILED` if this call's `init` failed, which lets
 * the next caller try; `UNHANG_TIMEOUT` if another thread is still running it; or `UNHANG_CYCLE`,
 * with a message that names the keys, if the wait could never end.
 */
unhang_status unhang_once(const char *key,
                          unhang_hook_fn init,
                          void *context,
                          int64_t timeout_ms);

/**
 * The first half of `unhang_once`, for callers that would rather not pass a callback.
 *
 * On `UNHANG_OK`, `*claim` is NULL if the key is done. Otherwise the caller owns the claim, runs
 * the initialiser, and passes the claim to `unhang_once_end`, all on this thread. The other statuses
 * are `UNHANG_TIMEOUT` and `UNHANG_CYCLE`.
 */
unhang_status unhang_once_begin(const char *key,
                                int64_t timeout_ms,
                                struct unhang_once_claim **claim);

/**
 * Frees a claim, which may be NULL. If `done` is not 0 the key is done; if it is, the next caller tries.
 */
void unhang_once_end(struct unhang_once_claim *claim,
                     int32_t done);

/**
 * Frees the memory of a key that is done, so that its next caller initialises it again.
 *
 * Returns `UNHANG_OK`, for an unknown key too, or `UNHANG_INVALID` while the key is running.
 */
unhang_status unhang_once_forget(const char *key);

/**
 * Opens a bar, which the caller owns until `unhang_progress_free`.
 *
 * On a rank that does not draw, and where stderr is closed, the bar only counts. A wrong variable
 * gives a warning, not an error. The first bar on a destination starts a thread, which ends with the
 * last. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_new(const struct unhang_progress_options *options,
                                  struct unhang_progress **progress);

/**
 * Counts work, and never waits for output. NULL is ignored.
 *
 * Most callers ignore the result. It is 1 when `unhang_progress_read` has news (captured text, or
 * `UNHANG_FORKED` for an inherited bar) or `unhang_progress_set_line` is due, and else 0.
 */
int32_t unhang_progress_add(struct unhang_progress *progress, uint64_t count);

/**
 * The count so far, or 0 for NULL.
 */
uint64_t unhang_progress_count(struct unhang_progress *progress);

/**
 * 1 if this rank draws the bar, and else 0.
 */
int32_t unhang_progress_is_shown(struct unhang_progress *progress);

/**
 * Moves the count. Before any work has been counted this is a resume, with no part in the rate.
 *
 * Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_set_count(struct unhang_progress *progress, uint64_t count);

/**
 * Changes the count at which the work is done; 0 is unknown. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_set_total(struct unhang_progress *progress, uint64_t total);

/**
 * Changes the text before the bar. It is copied, and NULL clears it. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_set_label(struct unhang_progress *progress, const char *label);

/**
 * Changes the text after the rate. It is copied, and NULL clears it. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_set_note(struct unhang_progress *progress, const char *note);

/**
 * Shows the caller's own line in place of the library's, or for NULL the library's again.
 *
 * It is copied, and cut to the width. An empty one draws nothing, not even a last line, and waits
 * as `unhang_progress_hide` does. `unhang_progress_add` gives 1 whenever the next is due. Returns
 * `UNHANG_OK`.
 */
unhang_status unhang_progress_set_line(struct unhang_progress *progress, const char *line);

/**
 * Starts again from 0, with a fresh clock. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_reset(struct unhang_progress *progress);

/**
 * Has the bar redrawn in its turn, though nothing has changed but the time. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_refresh(struct unhang_progress *progress);

/**
 * Takes the bar off its screen until it next changes, waiting a second at most. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_hide(struct unhang_progress *progress);

/**
 * Takes the text that is ready for this bar's `capture` destination, which is often none.
 *
 * Call it when `unhang_progress_add` says so, and after any other call, `unhang_progress_close` too.
 * It fills the caller's buffer as `snprintf` does. If `*length` is not below `capacity` the text has
 * been kept, so call again with more room. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_read(struct unhang_progress *progress,
                                   char *buffer,
                                   size_t capacity,
                                   size_t *length);

/**
 * Writes the bar's last line, waiting a second at most. From then on the bar only counts.
 *
 * It may be called again, and while other threads use the bar. NULL is ignored.
 */
void unhang_progress_close(struct unhang_progress *progress);

/**
 * Closes the bar and frees it. In a forked child it writes nothing.
 */
void unhang_progress_free(struct unhang_progress *progress);

/**
 * Prints a line on stderr, above any bars there, on whichever rank calls it.
 *
 * Control characters are spelt out. If stderr is closed, or stays full for a second, the line is
 * dropped. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_print(const char *message);

/**
 * Takes every bar off its screen until `unhang_progress_resume`, so that the caller can print there
 * itself. Pauses nest. It waits a second at most. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_pause(void);

/**
 * Ends one `unhang_progress_pause`, from any thread. Returns `UNHANG_OK`.
 */
unhang_status unhang_progress_resume(void);

/**
 * Enters a guard, and waits up to `join_ms` for the other ranks. The caller frees `*guard`.
 *
 * Leave it with `unhang_guard_finish` or `unhang_guard_fail`. Inside it, `exit(0)` finishes and any
 * other status fails. If there can be no lifeline, it says why and works within this process.
 *
 * A guard inside another joins it: its finish runs only its own `clean`, its failure fails the job,
 * and its limits apply while it is open. A hook with the same function and context as an outer one
 * is left to that one. A new guard after a failure disarms the old deadline, and one that another
 * thread enters during the last `clean` starts a job of its own.
 *
 * Under `UNHANG_DISABLE=1` a guard only runs `clean`, on both paths.
 */
unhang_status unhang_guard_new(const struct unhang_guard_options *options,
                               struct unhang_guard **guard);

/**
 * Sets the lifeline up after entering, and waits up to `join_ms`. A NULL `rank` is detected.
 *
 * A lifeline that is up with this rank and world size is kept. Trouble is printed, not returned.
 */
unhang_status unhang_guard_connect(struct unhang_guard *guard,
                                   const struct unhang_rank_info *rank,
                                   const struct unhang_rendezvous *rendezvous);

/**
 * Waits until every rank has joined the lifeline.
 *
 * Gives `UNHANG_TIMEOUT`, `UNHANG_FAILED` if the job failed first, `UNHANG_UNAVAILABLE` if there is
 * no lifeline, or `UNHANG_INVALID` if ranks claim one number or disagree on the world size.
 */
unhang_status unhang_guard_lifeline(struct unhang_guard *guard, int64_t timeout_ms);

/**
 * Counts a step. All ranks must call it equally often if they use stop signals.
 *
 * Gives `UNHANG_STOP` from the agreed stop step on, or `UNHANG_FAILED`, with the cause as the
 * message, once any rank has failed. After a signal or a failure it may wait for the other ranks,
 * for at most 10 s.
 */
unhang_status unhang_guard_step(struct unhang_guard *guard);

/**
 * `unhang_guard_step` on the active guard, or `UNHANG_OK` without one.
 */
unhang_status unhang_step(void);

/**
 * Says where this rank is, such as "eval", for the stall report. NULL or "" clears it.
 */
unhang_status unhang_guard_set_label(struct unhang_guard *guard, const char *label);

/**
 * `unhang_guard_set_label` on the active guard, or nothing without one.
 */
unhang_status unhang_set_label(const char *label);

/**
 * Has the kernel kill a child of this process when this process ends, however it ends.
 *
 * That outlasts the guard. Any other `pid` gives `UNHANG_INVALID`.
 */
unhang_status unhang_guard_adopt(struct unhang_guard *guard, int64_t pid);

/**
 * The success path: waits for sections that are still open elsewhere, tells the other ranks, and
 * runs `clean` on this thread.
 *
 * If `clean` or any rank has failed, it takes the failure path and gives `UNHANG_FAILED`.
 */
unhang_status unhang_guard_finish(struct unhang_guard *guard);

/**
 * Leaves the guard as a trainer that returned `status`: 0 finishes it, and any other fails it.
 *
 * Gives the status for main to return: 0, `UNHANG_EXIT_FOLLOWED`, or that of this rank's failure.
 */
int32_t unhang_guard_leave(struct unhang_guard *guard, int32_t status);

/**
 * 1 if `rank` is known to have finished, or else 0. A NULL guard is the active one.
 */
int32_t unhang_guard_rank_finished(struct unhang_guard *guard, int32_t rank);

/**
 * 1 if a guard is open or its deadline still runs, or else 0.
 */
int32_t unhang_guard_active(void);

/**
 * The active guard's stop signals: bit N-1 is set for signal N.
 */
uint64_t unhang_stop_signals(void);

/**
 * Has the active guard look at once for signal handlers that the program has installed.
 *
 * A rank whose handler gets SIGINT, SIGTERM, SIGHUP, SIGUSR1 or SIGUSR2 before a failure is left
 * time to save. The guard looks when it is entered, and then every second.
 */
void unhang_watch_signals(void);

/**
 * 1 if `UNHANG_DISABLE` turns guards into a pass-through, or else 0.
 */
int32_t unhang_guard_disabled(void);

/**
 * Frees a guard. One that is still open counts as finished, and runs no hook. It never disarms.
 */
void unhang_guard_free(struct unhang_guard *guard);

/**
 * The failure path. It arms the deadline, tells the other ranks, prints the error, runs
 * `on_failure`, cancels read-ahead, waits until no rank holds the exit, and runs `abort`.
 *
 * Hooks run on this thread, and its own sections end. It gives `UNHANG_OK` with the deadline still
 * armed, so go on to exit, or disarm. On a guard that has been left it does nothing.
 */
unhang_status unhang_guard_fail(struct unhang_guard *guard, const char *message);

/**
 * `unhang_guard_fail` with more to say. A NULL guard fails every open one, or gives
 * `UNHANG_UNAVAILABLE` if none is active.
 */
unhang_status unhang_guard_fail_with(struct unhang_guard *guard,
                                     const struct unhang_failure *failure);

/**
 * `UNHANG_FAILED`, with the cause as the message, if another rank has failed, or else `UNHANG_OK`.
 *
 * Like a step, it tells the guard that the trainer has noticed. It never waits.
 */
unhang_status unhang_guard_check(void);

/**
 * Fills `cause`, or gives `UNHANG_UNAVAILABLE` if nothing has failed. A NULL guard is the active one.
 */
unhang_status unhang_guard_cause(struct unhang_guard *guard,
                                 struct unhang_cause *cause);

/**
 * Gives 1, and fills `cause`, if this thread's last error stands for the job's failure, or else 0.
 *
 * That is so after `UNHANG_FAILED` from a step, a check or the end of a guard, on the rank that
 * failed too, and after `UNHANG_CANCELLED` once another rank has failed. It never waits, and leaves
 * the last error as it is. A binding raises its `PeerFailed` exactly then.
 */
int32_t unhang_last_error_cause(struct unhang_cause *cause);

/**
 * Ends the deadline that a failure armed, and leaves the lifeline. With no failure it does nothing.
 * A NULL guard is the active one.
 */
unhang_status unhang_guard_disarm(struct unhang_guard *guard);

/**
 * Lists one group, from inside the `probe` hook that was given `probe`.
 *
 * The job fails as uneven input if this rank awaits, for 3 s, a collective that a member has left
 * the group without entering. Leave a group out if its count is not exact.
 */
unhang_status unhang_probe_add_group(struct unhang_probe *probe, const struct unhang_group *group);

/**
 * Tells the other ranks that this one makes no more collectives on a group. Call it before the group
 * is destroyed, unless an error is on its way out. Finishing the last guard does it for every group.
 *
 * It runs the `probe` hook on this thread. NULL stands for every group that the hook lists. Without
 * an active guard it does nothing.
 */
unhang_status unhang_leave_group(const char *name);

/**
 * Opens a section, such as a checkpoint, that holds back SIGTERM and, after a failure, the exit of
 * every rank. The caller frees `*section`, which is NULL if the guard is disabled.
 *
 * `limit_ms` runs from the failure, and 0 is the guard's own limit. Until the section ends, a step
 * on this thread reports no failure, and read-ahead is not cancelled. On the main thread, one that
 * is not collective also holds back the first SIGINT.
 */
unhang_status unhang_guard_protect(struct unhang_guard *guard,
                                   int64_t limit_ms,
                                   uint64_t flags,
                                   struct unhang_section **section);

/**
 * `unhang_guard_protect` on the active guard. Without one, it gives `UNHANG_OK` and NULL.
 */
unhang_status unhang_protect(int64_t limit_ms, uint64_t flags, struct unhang_section **section);

/**
 * Ends a section, from any thread. A SIGTERM that was held is delivered now.
 */
void unhang_section_free(struct unhang_section *section);

/**
 * Says that this rank is about to wait for the others at c10d's TCP store, for at most `timeout_ms`.
 *
 * Until the lifeline is whole, a library thread then reports the ranks that fail or do not come. A
 * NULL `host` stands for `MASTER_ADDR` and `MASTER_PORT`, and a NULL `rank` is detected. It does
 * nothing without an active guard, or after the process's first group.
 */
unhang_status unhang_startup_begin(const char *host,
                                   int32_t port,
                                   const struct unhang_rank_info *rank,
                                   int64_t timeout_ms);

/**
 * Says that the wait is over: with a group, after `unhang_guard_connect`, or else with an error.
 */
unhang_status unhang_startup_end(int32_t has_group);

/**
 * Says that the script has ended, and that only its threads and exit handlers are left.
 *
 * A rank that they keep alive is then reported as exiting. If the guard has failed on this rank
 * before the lifeline was whole, a library thread tells the others through the store, and holds the
 * exit meanwhile. Only with `UNHANG_SCRIPT_MAY_MAKE_GROUP` does it wait for ranks that have yet to come.
 */
unhang_status unhang_script_ended(uint64_t flags);

/**
 * Waits for that thread, as `exit` does and `_exit` does not. It may give `UNHANG_TIMEOUT`.
 */
unhang_status unhang_script_wait_until_told(int64_t timeout_ms);

/**
 * Notes that the thread `name` has died of `error`, a summary of one line. `place` is where it was
 * raised, such as "data.py:31 in read", or NULL. The texts are copied.
 *
 * It fails nothing and prints nothing. A report on this rank shows the last few. Any thread may call
 * it, with or without a guard.
 */
unhang_status unhang_thread_died(const char *name,
                                 const char *error,
                                 const char *place);

/**
 * Starts the record of a group, on which no call has been made yet. It needs no guard.
 *
 * Set the group's `name`, `member_count` and `rank`, and `members` and `doubts` if need be.
 */
unhang_status unhang_recorder_new(const struct unhang_group *group,
                                  struct unhang_recorder **recorder);

/**
 * Records a call, just before it is made. It allocates nothing, and makes no system call.
 *
 * Give a blocking call `UNHANG_CALL_BLOCKED` and an asynchronous one `UNHANG_CALL_PENDING`, and end
 * either with `unhang_recorder_update`. Record every collective and every send on the group, or
 * else add `UNHANG_DOUBT_INCOMPLETE`. A call that is refused adds it, and gets the ticket 0.
 */
unhang_status unhang_recorder_add(const struct unhang_recorder *recorder,
                                  const struct unhang_call *call,
                                  uint64_t *ticket);

/**
 * Gives an open call a new state, one of the `UNHANG_CALL_` constants, and new doubts.
 *
 * One thread at a time may use a ticket, and `UNHANG_CALL_DONE` uses it up.
 */
unhang_status unhang_recorder_update(const struct unhang_recorder *recorder,
                                     uint64_t ticket,
                                     int64_t state,
                                     uint64_t doubts);

/**
 * Adds `UNHANG_DOUBT_` flags to a group's record for good. NULL stands for every recorder that this
 * process has or will have. With a recorder, it also counts this thread among those that use the
 * engine, so give 0 for a call that is not recorded.
 */
unhang_status unhang_recorder_doubt(const struct unhang_recorder *recorder, uint64_t doubts);

/**
 * Ends the record of a group that is destroyed.
 */
void unhang_recorder_free(struct unhang_recorder *recorder);

/**
 * Keeps what is at `address` until the process ends. An object that must never be destroyed stays
 * where a leak checker can see it, and the shared library that has a function stays loaded.
 */
void unhang_keep_until_exit(const void *address);

/**
 * `unhang_guard_new` for every rank of a communicator, which all call it as they would a collective.
 *
 * The rank, the scope and, unless the options give one, the rendezvous come from MPI. `MPI_Finalize`
 * follows `clean` and `MPI_Abort` follows `abort`, both only on this thread. Inside another such
 * guard, it leaves MPI to that one.
 */
unhang_status unhang_guard_new_on_mpi(const struct unhang_mpi_engine *engine,
                                      const struct unhang_guard_options *options,
                                      struct unhang_guard **guard);

/**
 * Puts unhang's wrappers between Open MPI or MPICH and the objects that are loaded now, beneath any
 * wrappers of theirs. They record each call, and name an `MPI_Abort` or a fatal error.
 *
 * `unhang/mpi.h` calls it as the program is loaded. It calls no MPI function, and does nothing
 * under `UNHANG_DISABLE`, with another MPI, or in a program that has `unhang_mpi.c` compiled in.
 */
void unhang_mpi_interpose(void);

/**
 * Takes the active guard's failure path, ahead of an `MPI_Abort` with this `code`.
 *
 * `error` is MPI's text for a fatal error, or NULL if the program asked for the abort. `flags` may
 * be `UNHANG_ERROR_FROM_ENGINE`, for an error that another rank's death could have caused.
 */
unhang_status unhang_mpi_aborting(int32_t code, const char *error, uint32_t flags);

/**
 * Guards the rest of this process, as `unhang run` does, until `MPI_Finalize` or the exit.
 *
 * It interposes as `unhang_mpi_interpose` does, and connects the ranks once MPI has started, with no
 * collective. If MPI is running, call it on the thread that started it, before any communication.
 * It enters one guard however often it is called, and none under `UNHANG_DISABLE`.
 */
unhang_status unhang_guard_process(uint64_t flags);

/**
 * Has this thread call `poll(context)` at each step, before it opens a section, and while it waits
 * for the lifeline. It is for a rendezvous that is still under way when `publish` returns.
 *
 * NULL ends that, also from inside `poll`. Until then, `poll` and `context` must stay valid.
 */
void unhang_set_rendezvous_poll(unhang_context_fn poll, void *context);

/**
 * Starts a thread that answers on a UDP port. The caller frees `*server`.
 *
 * `network_interface` is as the guard's option, or NULL. Gives `UNHANG_UNAVAILABLE` with no port.
 */
unhang_status unhang_section_server_new(const char *network_interface,
                                        struct unhang_section_server **server);

/**
 * Copies the text by which others can ask it, as `snprintf` does: at most 255 bytes, with no space.
 */
unhang_status unhang_section_server_address(struct unhang_section_server *server,
                                            char *buffer,
                                            size_t capacity,
                                            size_t *length);

/**
 * Waits until no section is open at those addresses, nor on any rank of the active guard.
 * A collective one does not count, nor one whose limit has passed since the failure.
 *
 * Call it from `on_failure`, on the rank that failed: that hook's section holds this job's exit
 * meanwhile, and its limit bounds the wait. A server that is silent for 2 s is not waited for.
 */
unhang_status unhang_section_server_wait(struct unhang_section_server *server,
                                         const char *const *addresses,
                                         size_t count);

/**
 * Stops the thread, and frees the server.
 */
void unhang_section_server_free(struct unhang_section_server *server);

/**
 * Makes `std::terminate` take the active guard's failure path. `unhang.hpp` calls it for each guard.
 *
 * `report` runs first, on the terminating thread, to fail the guard with the current exception's
 * text. Its library stays loaded. A rank that only followed then exits with its status, and any
 * other goes on to the handler that the program had before.
 */
unhang_status unhang_catch_terminate(unhang_set_terminate_fn set_terminate,
                                     unhang_terminate_fn report);

/**
 * Makes this process ignore `signals`, unless the rank, its parent or itself sends them.
 *
 * Launchers send a stop signal to a rank's children too, which the rank needs until it has saved.
 * Pass what `unhang_stop_signals` gave in the rank. Block them while the child is started: this
 * unblocks them on the calling thread. Call it again after installing a handler for one. Forked
 * children keep the behaviour. It gives `UNHANG_INVALID` for a signal that cannot request a stop.
 */
unhang_status unhang_child_ignore_signals(int64_t rank_pid, uint64_t signals);

/**
 * Ends this process with `_exit(1)` when the rank ends, however it ends, or at once if it has.
 *
 * It starts a thread. Unlike `unhang_guard_adopt` it also serves a child of a fork server.
 */
unhang_status unhang_child_exit_with(int64_t rank_pid);

/**
 * Counts the GPUs that this process sees. This starts the driver, but makes no context.
 *
 * Gives `UNHANG_UNAVAILABLE`, and a count of 0, if there is no driver or no GPU.
 */
unhang_status unhang_cuda_device_count(int32_t *count);

/**
 * Makes a feed on the GPU numbered `device`, for batches of up to `slot_bytes`.
 *
 * All pinned and device memory is allocated here, in the device's primary context. No call on a
 * feed changes the calling thread's current context.
 *
 * Gives `UNHANG_UNAVAILABLE` if there is no driver, `UNHANG_INVALID` if there is no such device,
 * `UNHANG_EXHAUSTED` if memory is refused, or `UNHANG_FAILED` for another error of the driver.
 */
unhang_status unhang_feed_new(int32_t device,
                              size_t slot_bytes,
                              const struct unhang_feed_options *options,
                              struct unhang_feed **feed);

/**
 * Waits for a slot to fill. The caller frees it, whether or not it is sent.
 *
 * Gives `UNHANG_TIMEOUT`, `UNHANG_CLOSED`, `UNHANG_CANCELLED` or `UNHANG_FAILED`.
 */
unhang_status unhang_feed_acquire(struct unhang_feed *feed,
                                  struct unhang_feed_slot **slot,
                                  int64_t timeout_ms);

/**
 * Waits for the oldest submitted batch, but not for its copy. The caller frees it.
 *
 * Gives `UNHANG_TIMEOUT` or `UNHANG_CANCELLED`; or, after the batches that are queued,
 * `UNHANG_CLOSED` or `UNHANG_FAILED`.
 */
unhang_status unhang_feed_next(struct unhang_feed *feed,
                               struct unhang_feed_batch **batch,
                               int64_t timeout_ms);

/**
 * How many batches the consumer holds: those that came from `unhang_feed_next`, or whose address
 * has been asked for, and that are not yet freed. Each keeps a slot from the workers.
 */
size_t unhang_feed_held(struct unhang_feed *feed);

/**
 * Ends the stream: acquire and submit give `UNHANG_CLOSED`, and so does next after the batches
 * that are queued. It never blocks.
 */
unhang_status unhang_feed_close(struct unhang_feed *feed);

/**
 * As `unhang_feed_close`, but the stream ends in `UNHANG_FAILED` with this message.
 *
 * Gives `UNHANG_CLOSED` or `UNHANG_CANCELLED` if the feed has ended, so that nobody will see it.
 */
unhang_status unhang_feed_fail(struct unhang_feed *feed, const char *message);

/**
 * As `unhang_feed_fail`, with this thread's last error, such as one from `unhang_set_error_detail`.
 */
unhang_status unhang_feed_fail_with_last_error(struct unhang_feed *feed);

/**
 * Wakes every waiter with `UNHANG_CANCELLED`, or with the failure if there has been one, and drops
 * the batches that are queued. It never blocks.
 */
unhang_status unhang_feed_cancel(struct unhang_feed *feed);

/**
 * Waits until the feed's memory is freed, or gives `UNHANG_TIMEOUT`.
 *
 * The feed's own thread frees it once the feed has ended, every slot and batch has been freed, and
 * the GPU has finished with them.
 */
unhang_status unhang_feed_wait(struct unhang_feed *feed, int64_t timeout_ms);

/**
 * Fills `stats` with the feed's line of the census.
 */
unhang_status unhang_feed_stats(struct unhang_feed *feed, struct unhang_stats *stats);

/**
 * Cancels the feed and frees the handle. It does not wait for the GPU: see `unhang_feed_wait`.
 */
void unhang_feed_free(struct unhang_feed *feed);

/**
 * The slot's memory: `slot_bytes` bytes, aligned to 4096, or NULL after an error.
 *
 * It may be used until the slot is sent, submitted or discarded. After that it belongs to another
 * batch, though it stays mapped until the slot is freed.
 */
void *unhang_feed_slot_data(struct unhang_feed_slot *slot);

/**
 * Starts copying the slot's first `bytes` to the GPU, and queues the batch for `unhang_feed_next`.
 * `tag` is any number, and travels with the batch.
 *
 * Gives `UNHANG_CLOSED`, `UNHANG_CANCELLED` or `UNHANG_FAILED`. A batch that is too large gives
 * `UNHANG_INVALID`, and leaves the slot as it was.
 */
unhang_status unhang_feed_slot_submit(struct unhang_feed_slot *slot, size_t bytes, uint64_t tag);

/**
 * As `unhang_feed_slot_submit`, but the caller gets the batch, and passes it on in an order of its
 * own: as the output of an ordered map, say. This works on a closed feed too.
 */
unhang_status unhang_feed_slot_send(struct unhang_feed_slot *slot,
                                    size_t bytes,
                                    uint64_t tag,
                                    struct unhang_feed_batch **batch);

/**
 * Gives an unsent slot back to the feed now, as freeing its last handle would.
 */
unhang_status unhang_feed_slot_discard(struct unhang_feed_slot *slot);

/**
 * Makes another handle to the same slot. The caller frees it.
 */
unhang_status unhang_feed_slot_clone(struct unhang_feed_slot *slot,
                                     struct unhang_feed_slot **clone);

/**
 * Frees a handle. The last one discards a slot that was not sent.
 */
void unhang_feed_slot_free(struct unhang_feed_slot *slot);

/**
 * Gives the batch's device address, and makes `stream` wait for the copy. The caller does not wait.
 *
 * `stream` is a `CUstream` or `cudaStream_t` on the feed's device, or NULL for the default stream.
 * It must outlive the batch. Call this once for each stream that will use the batch, and launch
 * that work before the batch is freed. Gives `UNHANG_FAILED` if the context is broken.
 */
unhang_status unhang_feed_batch_data(struct unhang_feed_batch *batch, void *stream, void **data);

/**
 * The size that the batch was sent with.
 */
size_t unhang_feed_batch_bytes(struct unhang_feed_batch *batch);

/**
 * The tag that the batch was sent with.
 */
uint64_t unhang_feed_batch_tag(struct unhang_feed_batch *batch);

/**
 * Makes another handle to the same batch. The caller frees it.
 */
unhang_status unhang_feed_batch_clone(struct unhang_feed_batch *batch,
                                      struct unhang_feed_batch **clone);

/**
 * Frees a handle. The last one gives the slot back, without waiting: the buffer is overwritten
 * only after the work that is now on the streams given to `unhang_feed_batch_data`.
 */
void unhang_feed_batch_free(struct unhang_feed_batch *batch);

/**
 * Prints `heading` on stderr, and under it a stack in the form of Python's tracebacks.
 *
 * That is the stack of the thread with that kernel id, from its job's function on. For 0 it is
 * every thread's Python frames. It needs no GIL, and any thread may call it. Returns `UNHANG_OK`.
 */
unhang_status unhang_print_stacks(const char *heading, uint32_t thread);

/**
 * Writes this process's threads and their stacks as JSON, whose form is not fixed.
 *
 * `native` says whose native frames to give: 0 nobody's, 1 sleeping threads', 2 running threads'
 * too, which are sent a signal. What is not known after `timeout_ms` is left out. As with snprintf,
 * `buffer` gets what fits and a NUL, and `*length`, if given, the whole length. Any thread may call.
 */
unhang_status unhang_inspect(int32_t native,
                             int64_t timeout_ms,
                             char *buffer,
                             size_t capacity,
                             size_t *length);

/**
 * Shows the process `pid` as part of this rank, under a name such as "worker 2".
 *
 * Its stacks are shown once it has called `unhang_child_answer`. If it ends, it is shown as ended,
 * until `unhang_expect_worker_end`. A name that is in use gets a number. It needs no guard, any
 * thread may call it, and it gives `UNHANG_INVALID` for a bad id or no name.
 *
 * # Safety
 *
 * `name` is a C string or NULL.
 */
unhang_status unhang_add_worker(int64_t pid, const char *name);

/**
 * Says that this worker has been told to end. It is shown while it lives, and then forgotten.
 *
 * An id that was never added is ignored.
 */
unhang_status unhang_expect_worker_end(int64_t pid);

/**
 * Shows the calling thread as waiting for this worker, until it calls this again with 0.
 */
unhang_status unhang_set_awaited_worker(int64_t pid);

/**
 * In a worker: gives its stacks whenever its rank is asked, for the rest of its life.
 *
 * It starts one thread, which sleeps until then, and answers only this user and root. If `entry`
 * names a function, the main thread's stack is shown from below it, without the frames that a fork
 * has copied from the rank. If the worker crashes, its rank's next failure says where. A second
 * call only covers the handlers for a crash that the worker has installed since. It gives
 * `UNHANG_EXHAUSTED` if the system refuses the thread or its socket.
 *
 * # Safety
 *
 * `entry` is a C string or NULL.
 */
unhang_status unhang_child_answer(const char *entry);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UNHANG_H */
