/* The last part of stand_in.c: what tests use to play the trainer, stall the GPU, inject errors and
 * count. A stream handle of 0 or 1 is the default stream of device 0. */

/* The trainer's stream. It is not counted as a leak. */
stream* stand_in_new_stream(int device) {
  begin();
  stream* made = new_stream(&contexts[device], false);
  trainer_streams++;
  leave(SUCCESS);
  return made;
}

/* A kernel that copies device memory to `to` when its turn comes. */
int stand_in_read(void* on, void* to, const void* from, size_t bytes) {
  begin();
  if (bytes) find_block(from, bytes, false);
  enqueue(stream_in(contexts, on),
          (operation){.kind = READ, .to = to, .from = from, .bytes = bytes});
  return leave(SUCCESS);
}

/* A kernel that runs until stand_in_finish is given the number that this returns. */
int stand_in_stall(void* on) {
  static int gates;
  begin();
  require(gates < MOST, "too many stalls");
  enqueue(stream_in(contexts, on), (operation){.kind = GATE, .gate = gates});
  return leave(gates++);
}

int stand_in_finish(int gate) {
  begin();
  open_gates[gate] = true;
  return leave(SUCCESS);
}

int stand_in_hold_copies(int held) {
  begin();
  copies_held = held;
  return leave(SUCCESS);
}

int stand_in_synchronize(void* on) {
  begin();
  await_stream(stream_in(contexts, on));
  return leave(sticky);
}

/* Returns once every stream has done all that it can without the test's help. */
int stand_in_settle(void) {
  begin();
  for (int i = 0; i < stream_count;) {
    if (streams[i].first && can_run(streams[i].first)) {
      pthread_cond_wait(&changed, &lock);
      i = 0;
    } else {
      i++;
    }
  }
  return leave(SUCCESS);
}

/* Orders the stream with the default one, as cudaStreamCreate does. */
int stand_in_make_blocking(void* on) {
  begin();
  stream_in(contexts, on)->blocking = true;
  return leave(SUCCESS);
}

int stand_in_capture(void* on, int capturing) {
  begin();
  stream_in(contexts, on)->capturing = capturing;
  return leave(SUCCESS);
}

/* After `skip` more calls, `function` fails once, or with DO_NOTHING only claims success. */
int stand_in_inject(const char* function, int code, int skip) {
  begin();
  snprintf(injected.function, sizeof injected.function, "%s", function);
  injected.code = code;
  injected.skip = skip;
  return leave(SUCCESS);
}

/* A kernel has faulted: queued work is dropped, and every later call gives this code. */
int stand_in_break(int code) {
  begin();
  sticky = code;
  return leave(SUCCESS);
}

/* The device whose context is current on this thread, or -1. */
int stand_in_current_device(void) { return depth ? (int)(current() - contexts) : -1; }

int64_t stand_in_count(const char* what) {
  begin();
  int64_t bytes[2] = {0, 0}, live_streams = -trainer_streams, live_events = 0;
  for (int i = 0; i < block_count; i++)
    bytes[blocks[i].pinned] += blocks[i].alive * blocks[i].bytes;
  for (int i = 0; i < event_count; i++) live_events += events[i].alive;
  for (stream* each = streams; each < streams + stream_count; each++) {
    live_streams += each->alive && each != each->context->legacy;
  }
  const struct {
    const char* name;
    int64_t value;
  } counts[] = {
      {"device_bytes", bytes[0]},
      {"pinned_bytes", bytes[1]},
      {"streams", live_streams},
      {"events", live_events},
      {"context_0", contexts[0].references},
      {"context_1", contexts[1].references},
      {"allocations", allocations},
      {"copies", copies},
      {"queries", queries},
      {"blocked_frees", blocked_frees},
      {"frees_on_main_thread", frees_on_main_thread},
      {"capture_mode", capture_mode},
  };
  leave(SUCCESS);
  for (size_t i = 0; i < sizeof counts / sizeof *counts; i++) {
    if (!strcmp(counts[i].name, what)) return counts[i].value;
  }
  require(false, "no such count");
  return -1;
}
