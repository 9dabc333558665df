// Turns what a user calls a source into an unhang_source. A source is one of:
//   an object with `std::optional<T> next()`, and if it likes `bool restart()` and `interrupt()`;
//   a function that returns `std::optional<T>`;
//   a range, such as a vector.
// It is moved or copied in, and destroyed after its last item. Pass std::ref to lend one.
#pragma once

#include <cstdio>
#include <functional>
#include <iterator>
#include <optional>
#include <type_traits>

#include <unhang/detail/item.hpp>
#include <unhang/error.hpp>

namespace unhang::detail {

template <template <class> class Probe, class T, class = void>
inline constexpr bool supports = false;
template <template <class> class Probe, class T>
inline constexpr bool supports<Probe, T, std::void_t<Probe<T>>> = true;

template <class T>
using NextCall = decltype(std::declval<T&>().next());
template <class T>
using RestartCall = decltype(std::declval<T&>().restart());
template <class T>
using InterruptCall = decltype(std::declval<T&>().interrupt());
template <class T>
using CancelCall = decltype(std::declval<T&>().cancel());
template <class T>
using BeginCall = decltype(std::begin(std::declval<T&>()));

template <class T>
T& unwrap(T& object) noexcept {
  return object;
}
template <class T>
T& unwrap(std::reference_wrapper<T>& reference) noexcept {
  return reference.get();
}

/// Reads a range. It advances only when asked for an item, so an error comes after those before it.
template <class Range, bool IsOwned>
class Cursor {
 public:
  using Iterator = BeginCall<Range>;
  using Value = typename std::iterator_traits<Iterator>::value_type;

  std::optional<Value> operator()(Range& range) {
    if (at_) {
      ++*at_;
    } else {
      at_.emplace(std::begin(range));
    }
    if (*at_ == std::end(range)) return std::nullopt;
    // Copy where that is possible: the range may be a view of somebody else's items.
    if constexpr (IsOwned && !std::is_copy_constructible_v<Value>) {
      return std::optional<Value>(std::in_place, std::move(**at_));
    } else {
      return std::optional<Value>(std::in_place, **at_);
    }
  }

 private:
  std::optional<Iterator> at_;
};

template <class Object, bool IsOwned>
auto reader_for() {
  if constexpr (supports<NextCall, Object>) {
    return [](Object& object) { return object.next(); };
  } else if constexpr (std::is_invocable_v<Object&>) {
    return [](Object& function) { return function(); };
  } else {
    static_assert(supports<BeginCall, Object>,
                  "a source is an object with next(), a function that returns std::optional, or a "
                  "range");
    return Cursor<Object, IsOwned>();
  }
}

template <class Given>
class Source {
  using Object = std::remove_reference_t<decltype(unwrap(std::declval<Given&>()))>;
  static constexpr bool is_owned = std::is_same_v<Given, Object>;
  using Reader = decltype(reader_for<Object, is_owned>());

 public:
  using Value = typename std::invoke_result_t<Reader&, Object&>::value_type;

  explicit Source(Given given) : open_(std::in_place, std::move(given)) {}

  unhang_source describe() noexcept {
    auto raw = sized<unhang_source>();
    raw.next = next;
    if constexpr (supports<RestartCall, Object>) raw.restart = restart;
    raw.interrupt = interrupt;
    raw.close = close;
    raw.release = Item<Value>::release;
    raw.context = this;
    raw.release_context = destroy<Source>;
    return raw;
  }

 private:
  struct Open {
    explicit Open(Given&& source) : given(std::move(source)) {}
    Given given;
    Reader read = reader_for<Object, is_owned>();
  };

  static Open& open(void* context) noexcept { return *static_cast<Source*>(context)->open_; }

  static unhang_status next(void** item, void* context) noexcept {
    return capture([&] {
      auto value = open(context).read(unwrap(open(context).given));
      if (!value) return UNHANG_CLOSED;
      *item = Item<Value>::pack(std::move(*value));
      return UNHANG_OK;
    });
  }

  static unhang_status restart(void* context) noexcept {
    return capture(
        [&] { return unwrap(open(context).given).restart() ? UNHANG_OK : UNHANG_CLOSED; });
  }

  static void interrupt([[maybe_unused]] void* context) noexcept {
    try {
      if constexpr (supports<InterruptCall, Object>) {
        unwrap(open(context).given).interrupt();
      } else if constexpr (is_owned && supports<CancelCall, Object>) {
        open(context).given.cancel();  // An earlier stage of a pipeline.
      }
    } catch (...) {
      // Nobody waits for this result. A read that stays blocked is reported as stuck.
      unhang_uncollected* failure = nullptr;
      char report[1024];
      std::snprintf(report, sizeof report, "a source's interrupt failed: %.900s",
                    Description(std::current_exception()).c_str());
      if (unhang_uncollected_new(&failure) == UNHANG_OK) unhang_uncollected_note(failure, report);
      unhang_uncollected_free(failure);
    }
  }

  static void close(void* context) noexcept { static_cast<Source*>(context)->open_.reset(); }

  std::optional<Open> open_;
};

template <class Given>
using SourceValue = typename Source<Given>::Value;

}  // namespace unhang::detail
