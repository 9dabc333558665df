// Stands where a model would. It reads each batch back on the default stream, through the driver
// that the feed has loaded, so the example builds without the CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

class Model {
 public:
  explicit Model(int ordinal) {
    void* context = nullptr;
    call("cuDeviceGet", &device_, ordinal);
    call("cuDevicePrimaryCtxRetain", &context, device_);
    call("cuCtxPushCurrent_v2", context);
  }

  void* stream() const { return nullptr; }

  std::vector<std::uint32_t> read(const std::uint32_t* on_gpu, std::size_t count) const {
    std::vector<std::uint32_t> values(count);
    call("cuMemcpyDtoH_v2", values.data(), on_gpu, count * sizeof *on_gpu);
    return values;
  }

 private:
  template <class... Arguments>
  static void call(const std::string& name, Arguments... arguments) {
    static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name.c_str()));
    const int code = function ? function(arguments...) : -1;
    if (code != 0) throw std::runtime_error(name + " gave " + std::to_string(code));
  }

  int device_ = 0;
};
