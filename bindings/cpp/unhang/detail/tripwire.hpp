// Reports an exception before it unwinds the stack, so that a destructor which hangs on the way out
// (MPI_Finalize, MPI_Win_free, a join) runs under the deadline and cannot hide the error.
//
// A throw first searches the stack for a handler, with every frame intact, and libstdc++ does that
// by asking each catch clause's type_info whether it matches. Tripwire's type_info is our own
// object: it reports the exception, and answers no. With another standard library, or without RTTI,
// the report comes when the exception is caught.
#pragma once

#include <exception>
#include <string>
#include <typeinfo>
#include <utility>

#include <unhang/error.hpp>

namespace unhang::detail {

#if defined(__GLIBCXX__) && defined(__cpp_rtti)

// Each library has its own copy of this constant, so that none depends on another staying loaded.
#pragma GCC visibility push(hidden)

/// Its destructor is defined nowhere, so the compiler writes no type_info for it.
struct Tripwire {
  virtual ~Tripwire();
};

class TripwireType final : public std::type_info {
 public:
  TripwireType() : std::type_info("N6unhang6detail8TripwireE") {}

  bool __do_catch(const std::type_info* thrown, void** object, unsigned) const override {
    if (*thrown == typeid(abi::__forced_unwind) || *thrown == typeid(abi::__foreign_exception)) {
      return false;
    }
    fail_undescribed(nullptr, Description::of_type(*thrown));
    const Description text(*thrown, as<std::exception>(thrown, *object));
    const char* message = text.c_str();
    if (*thrown == typeid(const char*)) message = static_cast<const char*>(*object);
    if (const auto* string = as<std::string>(thrown, *object)) message = string->c_str();
    fail_guard(nullptr, message, 0, UNHANG_ERROR_UNWINDING);
    return false;
  }

 private:
  template <class T>
  static const T* as(const std::type_info* thrown, void* object) {
    return typeid(T).__do_catch(thrown, &object, 1) ? static_cast<const T*>(object) : nullptr;
  }
};

[[gnu::used]] inline TripwireType tripwire_type asm("_ZTIN6unhang6detail8TripwireE");

#pragma GCC visibility pop

#else

struct Tripwire {};

#endif

/// Calls `body`, and tells the active guard of any exception that is going to leave it.
template <class Body>
auto behind_tripwire(Body&& body) {
  try {
    return std::forward<Body>(body)();
  } catch (const Tripwire&) {
    throw;
  }
}

}  // namespace unhang::detail
