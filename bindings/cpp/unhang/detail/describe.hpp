// Any exception as text, with its type and its nested causes. Works when memory has run out.
#pragma once

#include <cxxabi.h>

#include <cstdlib>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <typeinfo>

namespace unhang::detail {

class Description {
 public:
  explicit Description(const std::exception_ptr& exception) noexcept {
    attempt([&] { append(exception); });
  }

  /// For an exception that has not been caught yet. `standard` is null unless it is a std one.
  Description(const std::type_info& type, const std::exception* standard) noexcept {
    attempt([&] { append(type, standard); });
  }

  /// Only the type's name, so that none of the program's code runs.
  static Description of_type(const std::type_info& type) noexcept {
    Description name;
    name.attempt([&] { name.text_ = name_of(type); });
    return name;
  }

  static Description of_type(const std::exception_ptr& exception) noexcept {
    try {
      std::rethrow_exception(exception);
    } catch (...) {
      return of_type(*abi::__cxa_current_exception_type());
    }
  }

  const char* c_str() const noexcept {
    return text_.empty() ? "an exception, with no memory left to describe it" : text_.c_str();
  }

 private:
  Description() = default;

  static std::string name_of(const std::type_info& type) {
    struct Free {
      void operator()(char* text) const { std::free(text); }
    };
    const std::unique_ptr<char, Free> plain(
        abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr));
    return plain ? plain.get() : type.name();
  }

  template <class Step>
  void attempt(Step step) noexcept {
    try {
      step();
    } catch (...) {
      // What has been written so far is better than nothing.
    }
  }

  void append(const std::exception_ptr& exception) {
    try {
      std::rethrow_exception(exception);
    } catch (const std::exception& standard) {
      append(*abi::__cxa_current_exception_type(), &standard);
    } catch (const char* text) {
      text_ += text == nullptr ? "a null string" : text;
    } catch (const std::string& text) {
      text_ += text;
    } catch (...) {
      append(*abi::__cxa_current_exception_type(), nullptr);
    }
  }

  void append(const std::type_info& type, const std::exception* standard) {
    const std::string name = name_of(type);
    if (standard == nullptr) {
      text_.append("an exception of type ").append(name);
      return;
    }
    const std::string_view what = standard->what();
    text_ += name;
    if (!what.empty() && what != name) text_.append(": ").append(what);
#ifdef __cpp_rtti
    const auto* nested = dynamic_cast<const std::nested_exception*>(standard);
    if (nested != nullptr && nested->nested_ptr()) {
      text_ += "; caused by ";
      append(nested->nested_ptr());
    }
#endif
  }

  std::string text_;
};

}  // namespace unhang::detail
