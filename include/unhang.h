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
 * What a call that can fail returns: `UNHANG_OK`, or one of the statuses after it.
 */
typedef int32_t unhang_status;

/**
 * A callback that cannot fail, such as the one that releases a context.
 */
typedef void (*unhang_context_fn)(void *context);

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
 * Forgets this thread's last error, and lets go of its object.
 */
void unhang_clear_error(void);

/**
 * Finds this process's rank in its launcher's variables. With none it is rank 0 of 1.
 *
 * Set `out->size` first. The variables are read at each call, so no thread may be changing them.
 * Returns `UNHANG_OK`, or `UNHANG_INVALID` with a message that names the variable that is wrong.
 */
unhang_status unhang_rank_detect(struct unhang_rank_info *out);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* UNHANG_H */
