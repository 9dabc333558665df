// Plays the steps on its command line against copies of plugin.cpp, for test_plugins.py.
// A step is `PATH:FUNCTION`, `PATH:close`, `PATH:check`, or one of the host's own.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <map>

#include <unhang.hpp>

namespace {

std::map<std::string, void*> plugins;
union {
  int pipe[2];
  unhang_consumer* consumer;
} passed;

void call(const std::string& path, const std::string& name, void* data) {
  if (plugins[path] == nullptr) plugins[path] = dlopen(path.c_str(), RTLD_NOW);
  reinterpret_cast<void (*)(void*)>(dlsym(plugins[path], name.c_str()))(data);
}

// The job fails, and code in the plugin destroys the producer that the job has captured.
void abandon_a_producer(const std::string& path) {
  auto queue = unhang::make_queue<int>();
  std::shared_ptr<void> held(new auto(std::move(queue.producer)),
                             [path](void* it) { call(path, "destroy_a_producer", it); });
  unhang::Pool pool(1);
  const auto job = pool.submit([held = std::move(held)] { throw std::range_error("job's own"); });
  try {
    queue.consumer.next();
  } catch (const std::range_error& error) {
    std::puts(error.what());
  }
}

void play(const std::string& path, const std::string& step) {
  if (step == "close") {
    dlclose(std::exchange(plugins[path], nullptr));
  } else if (step == "check") {
    void* const found = dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
    std::puts(found != nullptr ? "loaded" : "unloaded");
    if (found != nullptr) dlclose(found);
  } else if (step == "abandon") {
    abandon_a_producer(path);
  } else if (step == "throw") {
    throw std::out_of_range("from the host");
  } else if (step == "pipe") {
    if (pipe(passed.pipe) != 0) _exit(2);
  } else if (step == "write") {
    if (write(passed.pipe[1], "", 1) != 1) _exit(2);
  } else if (step == "free") {
    unhang_consumer_free(passed.consumer);
  } else if (step == "clear") {
    unhang_clear_error();
  } else if (step == "disarm") {
    unhang_guard_disarm(nullptr);
  } else {
    call(path, step, &passed);
  }
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  std::set_terminate([] { std::puts("own handler"), _exit(9); });
  for (int index = 1; index < argc; ++index) {
    const std::string word = argv[index];
    const std::size_t colon = word.rfind(':');
    play(word.substr(0, colon), word.substr(colon + 1));
  }
}
