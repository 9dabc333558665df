// An extension of your own that uses unhang: a C++ thread makes tensors and puts them into a
// torch.ops.unhang queue, with no need of the GIL.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/full.h>
#include <torch/library.h>

#include <unhang/prefetch.hpp>

namespace {

/// Calls torch.ops.unhang.NAME, which `unhang.torch.load_ops()` has registered.
torch::jit::Stack call(const std::string& name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(("unhang::" + name).c_str(), "").callBoxed(stack);
  return stack;
}

void put_squares(const at::Tensor& producer, std::int64_t count) {
  try {
    TORCH_CHECK(count >= 0, "count is ", count, "; give 0 or more");
    for (std::int64_t n = 0; n < count; ++n) {
      const std::vector<at::Tensor> batch{at::full({4}, n * n)};
      if (!call("put", {producer, batch, c10::IValue()})[0].toBool()) return;
    }
    call("close", {producer});
  } catch (const c10::Error& error) {
    call("fail", {producer, error.msg()});
  }
}

/// The feeding thread is read-ahead, so it is cancelled at exit and when the job fails.
std::optional<unhang::Prefetch<int>> feeder;

void start(const at::Tensor& producer, std::int64_t count) {
  const auto feed = [producer, count]() -> std::optional<int> {
    put_squares(producer, count);
    return std::nullopt;
  };
  feeder.emplace(unhang::prefetch(feed, unhang::PrefetchOptions{1, "squares"}));
}

void stop() { feeder.reset(); }

}  // namespace

TORCH_LIBRARY(squares, m) {
  m.def("start(Tensor(a!) producer, int count) -> ()", &start);
  m.def("stop() -> ()", &stop);
}
