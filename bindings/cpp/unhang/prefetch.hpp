// A source read ahead on a thread of its own. Destroying the prefetcher ends that thread and
// destroys the source, wherever the consumer had got to.
#pragma once

#include <optional>
#include <string>

#include <unhang/detail/hooks.hpp>
#include <unhang/detail/source.hpp>
#include <unhang/detail/stream.hpp>

namespace unhang {

struct PrefetchOptions {
  std::size_t depth = 0;  ///< 0 is the default, 16.
  std::string name = {};
  ThreadHook on_start = {};
  ThreadHook on_stop = {};
  std::optional<Duration> stop_timeout = {};  ///< How long the destructor waits: 1 s.
};

namespace detail {

template <class T>
using PrefetchStream = Stream<T, unhang_prefetch, unhang_prefetch_next, unhang_prefetch_cancel,
                              unhang_prefetch_stats, unhang_prefetch_free>;

}  // namespace detail

/// One range-for reads one epoch. If the source has `restart`, the next loop reads the next.
template <class T>
class Prefetch : public detail::PrefetchStream<T> {
  using Base = detail::PrefetchStream<T>;
  using Owner = typename Base::Owner;

 public:
  /// Takes over a handle whose items are packed for T.
  explicit Prefetch(unhang_prefetch* handle) noexcept : Base(Owner(handle)) {}

  /// Counts the items consumed, not those read ahead: this is what a checkpoint needs.
  unhang_position position() const {
    auto position = detail::sized<unhang_position>();
    detail::check(unhang_prefetch_position(this->native(), &position));
    return position;
  }

  /// Whether the thread ended in time. Call it after `cancel`, or after the last item.
  bool wait(Duration timeout = forever) {
    return detail::ended_in_time(unhang_prefetch_wait(this->native(), timeout.milliseconds()));
  }
};

/// `source` is a function that returns std::optional, an object with `next()`, or a range.
template <class Source>
Prefetch<detail::SourceValue<Source>> prefetch(Source source, const PrefetchOptions& options = {}) {
  auto reader = std::make_unique<detail::Source<Source>>(std::move(source));
  const unhang_source raw_source = reader->describe();
  detail::ThreadHooks hooks(options.on_start, options.on_stop);
  auto raw = detail::sized<unhang_prefetch_options>();
  raw.depth = options.depth;
  raw.name = detail::text_field(options.name);
  raw.hooks = hooks.native();
  raw.stop_timeout_ms = detail::limit_field(options.stop_timeout);
  unhang_prefetch* handle = nullptr;
  detail::check(unhang_prefetch_new(&raw_source, &raw, &handle));
  static_cast<void>(reader.release());
  hooks.hand_over();
  return Prefetch<detail::SourceValue<Source>>(handle);
}

template <class Source, class Count, class = std::enable_if_t<std::is_integral_v<Count>>>
auto prefetch(Source source, Count depth) {
  return prefetch(std::move(source), PrefetchOptions{detail::count_field(depth, "depth")});
}

}  // namespace unhang
