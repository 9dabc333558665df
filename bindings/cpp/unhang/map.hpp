// A function mapped over a source by a pool's workers, with a bound on the items in flight.
#pragma once

#include <optional>
#include <string>

#include <unhang/detail/source.hpp>
#include <unhang/detail/stream.hpp>

namespace unhang {

struct MapOptions {
  std::size_t in_flight = 0;  ///< Taken from the source and not yet consumed. 0 is the default.
  std::string name = {};
  bool unordered = false;      ///< Give results as they complete.
  bool source_thread = false;  ///< Read the source on one thread of its own, not by turns.
  std::optional<Duration> stop_timeout = {};  ///< How long the destructor waits: 1 s.
};

namespace detail {

template <class T>
using MapStream =
    Stream<T, unhang_map, unhang_map_next, unhang_map_cancel, unhang_map_stats, unhang_map_free>;

}  // namespace detail

/// Made by Pool::map. It keeps its pool alive, and destroying it cancels what is in flight.
template <class T>
class Map : public detail::MapStream<T> {
  using Base = detail::MapStream<T>;
  using Owner = typename Base::Owner;

 public:
  /// Takes over a handle whose items are packed for T.
  explicit Map(unhang_map* handle) noexcept : Base(Owner(handle)) {}

  /// Whether its calls all returned in time. Call it after `cancel`, or after the last item.
  bool wait(Duration timeout = forever) {
    return detail::ended_in_time(unhang_map_wait(this->native(), timeout.milliseconds()));
  }
};

namespace detail {

/// Calls a function of one item, which it may take by value or by any kind of reference.
template <class Function, class Input>
auto apply_to(Function& function, Input& input) {
  if constexpr (std::is_invocable_v<Function&, Input>) {
    return std::invoke(function, std::move(input));
  } else {
    return std::invoke(function, input);
  }
}

template <class Function, class Given>
auto make_map(unhang_pool* pool, Function function, Given source, const MapOptions& options) {
  using Input = SourceValue<Given>;
  using Output = decltype(apply_to(function, std::declval<Input&>()));
  static_assert(!std::is_void_v<Output>, "a map's function must return a value; see Pool::submit");

  auto reader = std::make_unique<Source<Given>>(std::move(source));
  auto kept = std::make_unique<Function>(std::move(function));
  const unhang_source raw_source = reader->describe();
  auto raw = sized<unhang_map_options>();
  raw.apply = [](void* item, void** output, void* context) noexcept {
    return capture([&] {
      Input input = Item<Input>::unpack(item);
      *output = Item<Output>::pack(apply_to(*static_cast<Function*>(context), input));
      return UNHANG_OK;
    });
  };
  raw.release = Item<Output>::release;
  raw.context = kept.get();
  raw.release_context = destroy<Function>;
  raw.in_flight = options.in_flight;
  raw.name = text_field(options.name);
  if (options.unordered) raw.flags |= UNHANG_MAP_UNORDERED;
  if (options.source_thread) raw.flags |= UNHANG_MAP_SOURCE_THREAD;
  raw.stop_timeout_ms = limit_field(options.stop_timeout);
  unhang_map* handle = nullptr;
  check(unhang_map_new(pool, &raw_source, &raw, &handle));
  static_cast<void>(reader.release());
  static_cast<void>(kept.release());
  return Map<Output>(handle);
}

}  // namespace detail
}  // namespace unhang
