/* More commands for rank.c: ways to die, and handlers that a program may have for them. */
#define _GNU_SOURCE
#include <assert.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unhang.h>
#include <unistd.h>

enum { PAGE = 4096, MIB = 1 << 20 };

static int* volatile nowhere;
static volatile int zero;

static int read_null(void) { return *nowhere; }
static int divide(void) {
  return raise(0) + 7 / zero + raise(SIGFPE);
} /* ARM's division gives 0. */
static int give_up(void) { abort(); }
static int check_shape(void) { return assert(zero == 3), 0; }

static int run_garbage(void) {
#ifdef __x86_64__
  __asm__("ud2");
#else
  __asm__(".inst 0");
#endif
  return 0;
}

static int call_null(void) {
  int (*volatile function)(void) = NULL;
  return function() + 1;
}

static int recurse(int depth) {
  volatile char frame[256] = {1};
  return zero ? 0 : recurse(depth + 1) + frame[0];
}

static unhang_status recurse_as_job(void* unused) { return (void)unused, recurse(0); }

static int recurse_in_pool(void) {
  unhang_pool* pool;
  unhang_job* job;
  unhang_pool_new(NULL, &pool);
  unhang_pool_submit(pool, recurse_as_job, NULL, NULL, &job);
  return unhang_job_wait(job, UNHANG_FOREVER);
}

static int read_shard(const volatile char* bytes) { return bytes[2 * PAGE]; }

static int read_cut_file(const char* path) {
  const int fd = open(path, O_RDWR | O_CREAT, 0600);
  if (ftruncate(fd, 4 * PAGE)) return -1;
  const char* bytes = mmap(NULL, 4 * PAGE, PROT_READ, MAP_SHARED, fd, 0);
  return ftruncate(fd, 100) || read_shard(bytes);
}

static int fill_shared_memory(void) {
  const int fd = shm_open("/batch", O_RDWR | O_CREAT, 0600);
  if (shm_unlink("/batch") || ftruncate(fd, 4 * MIB)) return -1;
  return !memset(mmap(NULL, 4 * MIB, PROT_WRITE, MAP_SHARED, fd, 0), 1, 4 * MIB);
}

/* The allocator finds the damage while it holds its lock. */
static int corrupt_heap(void) {
  char* volatile block = malloc(16 * PAGE);
  char* volatile next = malloc(16 * PAGE);
  memset(block + malloc_usable_size(block), 0xff, sizeof(size_t));
  free(block);
  return next == NULL;
}

static pthread_barrier_t together;

static void* crash_together(void* unused) {
  pthread_barrier_wait(&together);
  return read_null() ? unused : NULL;
}

static int crash_on_two_threads(void) {
  pthread_t thread;
  pthread_barrier_init(&together, NULL, 2);
  pthread_create(&thread, NULL, crash_together, NULL);
  pthread_barrier_wait(&together);
  return run_garbage();
}

static int crash_in_child(void) {
  int status;
  if (fork() == 0) _exit(read_null());
  return wait(&status) > 0 ? WTERMSIG(status) : -1;
}

static int use_memory(long mib) {
  for (long i = 0; i < mib; i++) memset(malloc(MIB), 1, MIB);
  return 0;
}

/* Gives the signal that ends it. */
static int run_worker(char* text) {
  int go[2], status;
  if (pipe(go)) return -1;
  const pid_t pid = fork();
  if (pid == 0) {
    if (read(go[0], &status, 1) != 1 || unhang_child_answer(NULL)) _exit(1);
    _exit(*text ? use_memory(atol(text)) : read_null());
  }
  if (unhang_add_worker(pid, "worker 2") || write(go[1], "", 1) != 1) return -1;
  return waitpid(pid, &status, 0) == pid ? WTERMSIG(status) : -1;
}

static char* guarded_page;
static sigjmp_buf landing;
static struct sigaction earlier;

static void unprotect(int signal) { mprotect(guarded_page, PAGE, signal ? PROT_WRITE : 0); }
static void jump(int signal) { siglongjmp(landing, signal); }
static void note(int signal) { (void)!write(STDOUT_FILENO, "handled 1\n", signal ? 10 : 0); }
static void leave(int signal) { _exit(100 + signal); }

static void chain_and_note(int signal, siginfo_t* info, void* context) {
  if (earlier.sa_handler != SIG_DFL) earlier.sa_sigaction(signal, info, context);
  note(signal);
}

static void (*plain_earlier)(int);

/* As a call with one argument leaves them, the other two are garbage. */
static void call_plainly(int signal) {
  note(signal);
  if (plain_earlier != SIG_DFL) ((void (*)(int, long, long))(void*)plain_earlier)(signal, 8, 8);
}

static void chain_and_jump(int signal, siginfo_t* info, void* context) {
  chain_and_note(signal, info, context);
  jump(signal);
}

static int wait_unblocked(int number) {
  sigset_t one, none;
  sigemptyset(&none), sigemptyset(&one), sigaddset(&one, number);
  return sigprocmask(SIG_BLOCK, &one, NULL) || raise(number) || sigsuspend(&none);
}

static int install(const char* how, int number) {
  struct sigaction action = {0};
  if (!strncmp(how, "mend", 4)) action.sa_handler = unprotect;
  if (!strncmp(how, "jump", 4)) action.sa_handler = jump;
  if (!strncmp(how, "note", 4)) action.sa_handler = note;
  if (!strncmp(how, "leave", 5)) action.sa_handler = leave;
  if (!strncmp(how, "chain", 5)) action.sa_sigaction = chain_and_note, action.sa_flags = SA_SIGINFO;
  if (strstr(how, "and jump")) action.sa_sigaction = chain_and_jump;
  if (!strcmp(how, "plain")) return (plain_earlier = signal(number, call_plainly)) == SIG_ERR;
  if (!strcmp(how, "restore")) return signal(number, signal(number, note)) == SIG_ERR;
  if (strstr(how, "once")) action.sa_flags |= (int)SA_RESETHAND;
  return sigaction(number, &action, &earlier);
}

/* How many of these faults it lives through, with either of the handlers that recover. */
static long fault(long count) {
  volatile long survived = 0;
  guarded_page = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  for (; survived < count; survived++) {
    mprotect(guarded_page, PAGE, PROT_NONE);
    if (!sigsetjmp(landing, 1)) *(volatile char*)guarded_page = 1;
  }
  return survived;
}

static int allow_core(void) {
  struct rlimit limit;
  getrlimit(RLIMIT_CORE, &limit);
  limit.rlim_cur = limit.rlim_max < MIB ? limit.rlim_max : MIB;
  return setrlimit(RLIMIT_CORE, &limit);
}

long obey_more(const char* command, char* text) {
  char* rest;
  const long number = strtol(text, &rest, 10);
#define ON(name) if (!strcmp(command, name))
  ON("null") return read_null();
  ON("wild") return call_null();
  ON("divide") return divide();
  ON("garbage") return run_garbage();
  ON("abort") return give_up();
  ON("assert") return check_shape();
  ON("recurse") return recurse(0);
  ON("recurse-in-pool") return recurse_in_pool();
  ON("cut") return read_cut_file(text);
  ON("fill-shm") return fill_shared_memory();
  ON("corrupt") return corrupt_heap();
  ON("two-threads") return crash_on_two_threads();
  ON("child-crashes") return crash_in_child();
  ON("worker") return run_worker(text);
  ON("use") return use_memory(number);
  ON("install") return install(rest + 1, (int)number);
  ON("suspend") return wait_unblocked((int)number);
  ON("fault") return fault(number);
  ON("allow-core") return allow_core();
  ON("watchdog") return pthread_setname_np(pthread_self(), "pt_nccl_watchdg") || give_up();
  _exit(99);
}
