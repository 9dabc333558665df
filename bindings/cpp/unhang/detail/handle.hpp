// Ownership of the C API's handles and contexts.
#pragma once

#include <memory>
#include <string>

namespace unhang::detail {

template <auto Free>
struct Freer {
  template <class T>
  void operator()(T* handle) const noexcept {
    Free(handle);
  }
};

/// Move-only, and one pointer wide.
template <class T, void (*Free)(T*)>
using Handle = std::unique_ptr<T, Freer<Free>>;

/// The release function of a context that was made with `new T`.
template <class T>
void destroy(void* context) noexcept {
  delete static_cast<T*>(context);
}

/// A C struct that is all defaults.
template <class Struct>
Struct sized() noexcept {
  Struct value{};
  value.size = sizeof value;
  return value;
}

inline const char* text_field(const std::string& text) noexcept {
  return text.empty() ? nullptr : text.c_str();
}

}  // namespace unhang::detail
