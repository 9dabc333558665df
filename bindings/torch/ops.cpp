// torch.ops.unhang: a queue and a prefetcher of tensors. Each end is a handle, a one-byte tensor
// that owns it, so dropping the handle frees the end. No operator needs the GIL.

#include <map>
#include <memory>
#include <mutex>
#include <variant>
#include <vector>

#include <pthread.h>
#include <unhang/prefetch.hpp>
#include <unhang/queue.hpp>

#include "torch_api.hpp"
#include "wait.hpp"

namespace unhang::ops {
namespace {

using Batch = std::vector<Tensor>;

struct End {
  /// What a prefetcher reads. It is let go of last, by the handle's owner: the last reference to a
  /// tensor that Python made takes the GIL, which a worker must not need.
  Batch sources;
  std::variant<Producer<Batch>, Consumer<Batch>, Prefetch<Batch>> object;
};

/// The live ends by address, so that any other tensor is refused and never followed.
struct Handles {
  std::mutex lock;
  std::map<const void*, std::unique_ptr<End>> ends;
};

Handles& handles() {
  // Never destroyed: a handle can outlive static destructors.
  static Handles* const all = [] {
    const auto unlock = [] { handles().lock.unlock(); };
    pthread_atfork([] { handles().lock.lock(); }, unlock, unlock);
    return new Handles;
  }();
  return *all;
}

void release(void* byte) {
  std::unique_lock guard(handles().lock);
  const auto node = handles().ends.extract(byte);
  guard.unlock();
  delete static_cast<char*>(byte);
}

template <class Object>
Tensor handle_for(Object object, Batch sources = {}) {
  std::unique_ptr<End> end(new End{std::move(sources), std::move(object)});
  char* byte = new char();
  const Tensor handle = tensor_over(byte, release);
  const std::lock_guard guard(handles().lock);
  handles().ends.emplace(byte, std::move(end));
  return handle;
}

[[noreturn]] void refuse(const std::string& why) { throw Error(UNHANG_INVALID, why); }

End& end_of(const Tensor& handle) {
  const std::lock_guard guard(handles().lock);
  const auto found = handles().ends.find(handle.data_ptr());
  if (found == handles().ends.end()) {
    refuse("this tensor is not a handle; pass one that queue() or prefetch() gave, not a copy");
  }
  return *found->second;
}

Producer<Batch>& producer_of(const Tensor& handle) {
  auto* producer = std::get_if<Producer<Batch>>(&end_of(handle).object);
  if (producer == nullptr) refuse("this handle is a consumer; pass the first that queue() gave");
  return *producer;
}

std::size_t positive(std::int64_t count, const std::string& name) {
  if (count < 1) refuse(name + " is " + std::to_string(count) + "; give 1 or more");
  return static_cast<std::size_t>(count);
}

std::tuple<Tensor, Tensor> queue(std::int64_t capacity, std::string name) {
  auto ends = make_queue<Batch>(QueueOptions{positive(capacity, "capacity"), std::move(name)});
  return {handle_for(std::move(ends.producer)), handle_for(std::move(ends.consumer))};
}

bool put(const Tensor& handle, Batch batch, std::optional<double> timeout) {
  if (batch.empty())
    refuse("the batch is empty, which get() gives for the end; put a tensor in it");
  auto& producer = producer_of(handle);
  const auto attempt = [&](Duration slice) { return producer.try_put(std::move(batch), slice); };
  return wait(timeout, "the queue is still full", attempt) == Status::ok;
}

Batch get(const Tensor& handle, std::optional<double> timeout) {
  auto& object = end_of(handle).object;
  auto* consumer = std::get_if<Consumer<Batch>>(&object);
  auto* prefetcher = std::get_if<Prefetch<Batch>>(&object);
  if (!consumer && !prefetcher)
    refuse("this handle is a producer; pass the second that queue() gave");
  std::optional<Batch> batch;
  const auto attempt = [&](Duration slice) {
    return consumer ? consumer->try_next(batch, slice) : prefetcher->try_next(batch, slice);
  };
  if (wait(timeout, "no batch is ready", attempt) == Status::cancelled) {
    detail::raise(UNHANG_CANCELLED);
  }
  return batch ? std::move(*batch) : Batch{};
}

void close(const Tensor& handle) { producer_of(handle).close(); }

void fail(const Tensor& handle, std::string message) { producer_of(handle).fail(message); }

void cancel(const Tensor& handle) {
  std::visit([](auto& object) { object.cancel(); }, end_of(handle).object);
}

std::int64_t consumed(const Tensor& handle) {
  const auto stats = [](auto& object) { return object.stats(); };
  return static_cast<std::int64_t>(std::visit(stats, end_of(handle).object).consumed);
}

std::int64_t count_rows(const Batch& tensors) {
  if (tensors.empty()) refuse("tensors is empty; give at least one tensor to read rows from");
  for (const Tensor& tensor : tensors) {
    if (!tensor.is_cpu() || tensor.dim() == 0 || tensor.size(0) != tensors[0].size(0)) {
      refuse("tensors must all be on the CPU, and have the same number of rows");
    }
  }
  return tensors[0].size(0);
}

Tensor checked_copy(const Tensor& order, std::int64_t rows) {
  if (!order.is_cpu() || order.dim() != 1 || order.scalar_type() != ScalarType::Long) {
    refuse("order must be a 1-D int64 tensor on the CPU, such as torch.randperm(rows) gives");
  }
  Tensor copy = contiguous_copy(order);
  const auto* indices = static_cast<const std::int64_t*>(copy.data_ptr());
  for (std::int64_t at = 0, count = copy.numel(); at < count; ++at) {
    if (indices[at] < 0 || indices[at] >= rows) {
      refuse("order[" + std::to_string(at) + "] is " + std::to_string(indices[at]) +
             "; give row numbers from 0 to " + std::to_string(rows - 1));
    }
  }
  return copy;
}

Tensor prefetch(Batch tensors, const Tensor& order, std::int64_t batch_size, std::int64_t depth,
                std::string name) {
  positive(batch_size, "batch_size");
  auto next = [tensors, rows = checked_copy(order, count_rows(tensors)), batch_size,
               start = std::int64_t{0}]() mutable -> std::optional<Batch> {
    const std::int64_t count = std::min(batch_size, rows.numel() - start);
    if (count == 0) return std::nullopt;
    Batch batch;
    for (const Tensor& tensor : tensors) batch.push_back(gather(tensor, rows, start, count));
    start += count;
    return batch;
  };
  const PrefetchOptions options{positive(depth, "depth"), std::move(name)};
  return handle_for(unhang::prefetch(std::move(next), options), std::move(tensors));
}

}  // namespace

// `(a!)` tells a compiler that these calls change something, and so must be kept, in their order.
UNHANG_LIBRARY(m) {
  m.def("queue(int capacity=16, str name='tensors') -> (Tensor, Tensor)");
  m.def("put(Tensor(a!) producer, Tensor[] batch, float? timeout=None) -> bool");
  m.def("get(Tensor(a!) consumer, float? timeout=None) -> Tensor[]");
  m.def("close(Tensor(a!) producer) -> ()");
  m.def("fail(Tensor(a!) producer, str message) -> ()");
  m.def("cancel(Tensor(a!) handle) -> ()");
  m.def("consumed(Tensor(a!) handle) -> int");
  m.def(
      "prefetch(Tensor[] tensors, Tensor order, int batch_size, int depth=16, str name='tensors')"
      " -> Tensor");
}

UNHANG_KERNELS(m) {
  m.impl("queue", UNHANG_KERNEL(queue));
  m.impl("put", UNHANG_KERNEL(put));
  m.impl("get", UNHANG_KERNEL(get));
  m.impl("close", UNHANG_KERNEL(close));
  m.impl("fail", UNHANG_KERNEL(fail));
  m.impl("cancel", UNHANG_KERNEL(cancel));
  m.impl("consumed", UNHANG_KERNEL(consumed));
  m.impl("prefetch", UNHANG_KERNEL(prefetch));
}

}  // namespace unhang::ops
