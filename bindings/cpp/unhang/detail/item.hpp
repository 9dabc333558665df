// How a typed item becomes the C API's pointer. A small plain value or a unique_ptr travels in the
// pointer itself and costs no allocation; anything else is moved to the heap.
#pragma once

#include <cstring>
#include <memory>
#include <type_traits>
#include <utility>

namespace unhang::detail {

template <class T, class = void>
struct Item {
  template <class Value>
  static void* pack(Value&& value) {
    return new T(std::forward<Value>(value));
  }

  static T unpack(void* item) { return std::move(*std::unique_ptr<T>(static_cast<T*>(item))); }

  static void release(void* item, void*) noexcept { delete static_cast<T*>(item); }
};

template <class T>
struct Item<T, std::enable_if_t<std::is_trivially_copyable_v<T> &&
                                std::is_trivially_default_constructible_v<T> &&
                                sizeof(T) <= sizeof(void*)>> {
  static void* pack(const T& value) noexcept {
    void* item = nullptr;
    std::memcpy(&item, &value, sizeof value);
    return item;
  }

  static T unpack(void* item) noexcept {
    T value;
    std::memcpy(static_cast<void*>(&value), &item, sizeof value);
    return value;
  }

  static void release(void*, void*) noexcept {}
};

template <class T>
struct Item<std::unique_ptr<T>> {
  using Pointer = typename std::unique_ptr<T>::pointer;

  static void* pack(std::unique_ptr<T>&& value) noexcept {
    return const_cast<void*>(static_cast<const void*>(value.release()));
  }

  static std::unique_ptr<T> unpack(void* item) noexcept {
    return std::unique_ptr<T>(static_cast<Pointer>(item));
  }

  static void release(void* item, void*) noexcept { unpack(item); }
};

}  // namespace unhang::detail
