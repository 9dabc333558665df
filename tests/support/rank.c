/* A rank that does what each line of its input says, and answers "COMMAND STATUS" on its output. */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unhang.h>
#include <unistd.h>

static unhang_guard* guards[4];
static int depth;
static unhang_section* section;
static int64_t collectives = UNHANG_UNKNOWN, waiting_for = UNHANG_UNKNOWN;
static int64_t entered = UNHANG_UNKNOWN, awaited;
static long steps;

static void carry_out(char* line);
/* Another file may add commands. */
long obey_more(const char* command, char* text) __attribute__((weak));

static void say(const char* what, long number) { dprintf(STDOUT_FILENO, "%s %ld\n", what, number); }

/* Not with stdio, whose reads wait for stdout's lock, and whose buffer a forked child would share.
 */
static int read_line(char* line, size_t capacity) {
  size_t length = 0;
  char next = '\0';
  while (read(STDIN_FILENO, &next, 1) == 1 && next != '\n')
    if (length + 1 < capacity) line[length++] = next;
  line[length] = '\0';
  return next == '\n';
}

static unhang_guard* guard(void) { return guards[depth - 1]; }

static void block(void) {
  for (;;) pause();
}

/* HOOK_clean, HOOK_abort and HOOK_save say how a hook behaves: "hang", "fail", "exit", or "wait",
 * which obeys commands until "go on". */
static unhang_status hook(const char* name, const char* variable) {
  const char* how = getenv(variable) ? getenv(variable) : "";
  char line[256];
  say(name, depth);
  if (!strcmp(how, "hang")) block();
  if (!strcmp(how, "exit")) exit(0);
  while (!strcmp(how, "wait") && read_line(line, sizeof line) && strcmp(line, "go on"))
    carry_out(line);
  return strcmp(how, "fail") ? UNHANG_OK : unhang_set_error("the hook broke");
}

static unhang_status clean(void* context) { return (void)context, hook("clean", "HOOK_clean"); }
static unhang_status abort_group(void* context) {
  return (void)context, hook("abort", "HOOK_abort");
}
static unhang_status second_clean(void* context) {
  return (void)context, hook("clean", "HOOK_second");
}
static unhang_status dump(void* context) {
  return (void)context, usleep(700000), hook("dumped", "HOOK_dump");
}
static unhang_status save(void* context) { return (void)context, hook("save", "HOOK_save"); }

static void print_stacks(int32_t exiting, void* context) {
  (void)context;
  dprintf(STDERR_FILENO, "stacks, exiting=%d\n", exiting);
}

static void probe(unhang_probe* found, void* context) {
  (void)context;
  found->collectives = __atomic_load_n(&collectives, __ATOMIC_RELAXED);
  found->waiting_for = __atomic_load_n(&waiting_for, __ATOMIC_RELAXED);
  const unhang_group group = {.size = sizeof group,
                              .name = "world",
                              .entered = __atomic_load_n(&entered, __ATOMIC_RELAXED),
                              .awaited = __atomic_load_n(&awaited, __ATOMIC_RELAXED)};
  if (found->wants_groups && group.entered >= 0) unhang_probe_add_group(found, &group);
}

static void own_handler(int signal) { (void)!write(STDOUT_FILENO, "handled 1\n", signal ? 10 : 0); }

static void exit_well(int signal) { exit(signal ? 0 : 1); }

static struct sigaction before_chaining;

static void chain(int signal, siginfo_t* info, void* context) {
  (void)!write(STDOUT_FILENO, "chained 1\n", 10);
  before_chaining.sa_sigaction(signal, info, context);
}

static sigjmp_buf landing;

static void jump(int number) { siglongjmp(landing, number); }

/* How many of two signals reach a handler that never returns. */
static long count_jumps(int number) {
  volatile long jumps = 0, raised = 0;
  signal(number, jump);
  unhang_watch_signals();
  if (sigsetjmp(landing, 1)) jumps++;
  while (raised++ < 2) raise(number);
  return jumps;
}

static unhang_status enter(long context) {
  const unhang_hook more[] = {
      {.kind = UNHANG_HOOK_CLEAN, .run = getenv("HOOK_second") ? second_clean : NULL},
      {.kind = UNHANG_HOOK_DUMP, .run = getenv("HOOK_dump") ? dump : NULL}};
  unhang_guard_options options = {
      .size = sizeof options,
      .clean = clean,
      .abort = abort_group,
      .on_failure = getenv("HOOK_save") ? save : NULL,
      .print_stacks = print_stacks,
      .probe = probe,
      .flags = getenv("SAVE_WHEN_STUCK") ? UNHANG_GUARD_SAVE_WHEN_STUCK : 0,
      .hooks = more,
      .hook_count = 2,
      .context = (void*)context};
  unhang_status status = unhang_guard_new(&options, &guards[depth]);
  depth += status == UNHANG_OK;
  steps = 0;
  return status;
}

/* Steps until `count` or anything but OK, and fails as a trainer would. */
static unhang_status train(long count, useconds_t pause_us) {
  unhang_status status = UNHANG_OK;
  for (; status == UNHANG_OK && count != 0; count--, steps++) {
    usleep(pause_us);
    status = unhang_guard_step(guard());
  }
  if (status == UNHANG_FAILED) {
    unhang_guard_fail(guard(), unhang_last_error());
    exit(1);
  }
  return status;
}

static void* start_child(void* pid) {
  if ((*(pid_t*)pid = fork()) == 0) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    alarm(60);
    block();
  }
  return NULL;
}

/* The thread that starts it ends at once, which would trip PR_SET_PDEATHSIG. */
static pid_t child(void) {
  pid_t pid;
  pthread_t thread;
  pthread_create(&thread, NULL, start_child, &pid);
  pthread_join(thread, NULL);
  return pid;
}

static long use_in_forked_child(void) {
  int status;
  if (fork() == 0) {
    unhang_status inherited = unhang_guard_step(guard());
    unhang_section_free(section);
    unhang_guard_free(guard());
    exit(unhang_guard_active() || unhang_step() ? 99 : inherited);
  }
  wait(&status);
  return WEXITSTATUS(status);
}

static long count_entries(const char* path) {
  long count = -2;
  DIR* directory = opendir(path);
  while (readdir(directory)) count++;
  closedir(directory);
  return count;
}

static unhang_status endless(void** item, void* context) {
  *item = context;
  return UNHANG_OK;
}

/* Reads ahead until something cancels that. */
static unhang_status consume(void) {
  unhang_source source = {.size = sizeof source, .next = endless};
  unhang_prefetch* prefetch;
  void* item;
  unhang_status status = unhang_prefetch_new(&source, NULL, &prefetch);
  say("consuming", status);
  while (status == UNHANG_OK && !usleep(1000))
    status = unhang_prefetch_next(prefetch, &item, UNHANG_FOREVER);
  dprintf(STDERR_FILENO, "the wait said: %s\n", unhang_last_error());
  unhang_prefetch_free(prefetch);
  return status;
}

static void* hold_stdio(void* unused) {
  flockfile(stdout);
  flockfile(stderr);
  block();
  return unused;
}

/* Returns once another thread holds both locks. */
static long lock_stdio(void) {
  pthread_t thread;
  const int error = pthread_create(&thread, NULL, hold_stdio, NULL);
  while (!error && ftrylockfile(stderr) == 0) {
    funlockfile(stderr);
    usleep(100);
  }
  return error;
}

static void* carry_out_and_free(void* line) {
  carry_out(line);
  free(line);
  return NULL;
}

static long on_another_thread(const char* line) {
  pthread_t thread;
  return pthread_create(&thread, NULL, carry_out_and_free, strdup(line)) || pthread_detach(thread);
}

static long open_and_close_sections(long count) {
  unhang_section** all = calloc((size_t)count, sizeof *all);
  long failures = 0;
  for (long i = 0; i < count; i++) failures += unhang_protect(1000 + i, 0, &all[i]) != UNHANG_OK;
  for (long i = 0; i < count; i++) unhang_section_free(all[i]);
  free(all);
  return failures;
}

/* Closes every descriptor from 3 to `last`, and then puts the file "mine" on those that were open.
 */
static long take_descriptors(int last) {
  long taken = 0;
  const int mine = open("mine", O_WRONLY | O_CREAT | O_APPEND, 0600);
  for (int fd = 3; fd <= last; fd++)
    if (fd != mine && fcntl(fd, F_GETFD) != -1) taken += dup2(mine, fd) == fd;
  return taken;
}

/* The trainer enters a collective of all ranks, or returns from it for -1. No engine is behind it.
 */
static unhang_status record(long operation) {
  static unhang_recorder* recorder;
  static uint64_t ticket;
  if (!recorder) {
    const unhang_group world = {.size = sizeof world,
                                .name = "world",
                                .member_count = (size_t)atoi(getenv("WORLD_SIZE")),
                                .rank = atoi(getenv("RANK"))};
    unhang_recorder_new(&world, &recorder);
  }
  const unhang_call call = {
      .size = sizeof call, .operation = operation, .state = UNHANG_CALL_BLOCKED};
  return operation < 0 ? unhang_recorder_update(recorder, ticket, UNHANG_CALL_DONE, 0)
                       : unhang_recorder_add(recorder, &call, &ticket);
}

static long obey(const char* command, char* text) {
  char* rest;
  long number = strtol(text, &rest, 10), second = strtol(rest, NULL, 10);
  unhang_failure failure = {.size = sizeof failure, .message = text, .traceback = "the traceback"};
#define ON(name) if (!strcmp(command, name))
  ON("enter") return enter(number);
  ON("lifeline") return unhang_guard_lifeline(guard(), number);
  ON("train") return train(number, (useconds_t)second);
  ON("step") return unhang_step();
  ON("steps") return steps;
  ON("label") return unhang_set_label(text);
  ON("finish") return unhang_guard_finish(guard());
  ON("fail") return unhang_guard_fail_with(guard(), &failure);
  ON("name")
  return failure.flags = UNHANG_ERROR_UNDESCRIBED, unhang_guard_fail_with(NULL, &failure);
  ON("thread") return on_another_thread(text);
  ON("sections") return open_and_close_sections(number);
  ON("entered") return __atomic_store_n(&entered, number, __ATOMIC_RELAXED), 0;
  ON("awaited") return __atomic_store_n(&awaited, number, __ATOMIC_RELAXED), 0;
  ON("leave-group") return unhang_leave_group("world");
  ON("watch") return unhang_watch_signals(), 0;
  ON("jumps") return count_jumps((int)number);
  ON("chain") {
    const struct sigaction action = {.sa_sigaction = chain, .sa_flags = SA_SIGINFO};
    return sigaction((int)number, &action, &before_chaining);
  }
  ON("ignore") return signal((int)number, SIG_IGN) == SIG_ERR;
  ON("call") return record(number);
  ON("close") return close((int)number);
  ON("log-to") return dup2(open("log", O_WRONLY | O_CREAT | O_APPEND, 0600), (int)number);
  ON("is-open") return fcntl((int)number, F_GETFD) != -1;
  ON("take") return take_descriptors((int)number);
  ON("free") return unhang_guard_free(guards[--depth]), 0;
  ON("disarm") return unhang_guard_disarm(NULL);
  ON("protect") return unhang_protect(number, (uint64_t)second, &section);
  ON("unprotect") return unhang_section_free(section), section = NULL, 0;
  ON("child") return child();
  ON("adopt") return unhang_guard_adopt(guard(), number);
  ON("fork") return use_in_forked_child();
  ON("consume") return consume();
  ON("collectives") return __atomic_store_n(&collectives, number, __ATOMIC_RELAXED), 0;
  ON("waiting") return __atomic_store_n(&waiting_for, number, __ATOMIC_RELAXED), 0;
  ON("handle") return signal((int)number, own_handler) == own_handler;
  ON("exit-on") return signal((int)number, exit_well) == SIG_ERR;
  // An emulator has a thread of its own.
  ON("threads") return count_entries("/proc/self/task") - (getenv("TEST_EMULATOR") != NULL);
  ON("descriptors") return count_entries("/proc/self/fd");
  ON("print") return printf("%s 0\n", text) < 0;
  ON("lock") return lock_stdio();
  ON("hang-at-exit") return atexit(block);
  ON("sleep") return usleep((useconds_t)number);
  ON("raise") return raise((int)number);
  ON("block") block();
  ON("spin") for (;;) continue;
  ON("exit") exit((int)number);
  ON("_exit") _exit((int)number);
  if (obey_more) return obey_more(command, text);
  abort();
}

static void carry_out(char* line) {
  char* text = line + strcspn(line, " ");
  if (*text) *text++ = '\0';
  unhang_clear_error();
  long status = obey(line, text);
  if (status == UNHANG_INVALID && *unhang_last_error())
    dprintf(STDERR_FILENO, "%s\n", unhang_last_error());
  say(line, status);
}

int main(void) {
  char line[4096];
  while (read_line(line, sizeof line)) carry_out(line);
  block();
}
