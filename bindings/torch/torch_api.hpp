// The little of PyTorch that the operators use, on its stable ABI where that is enough (2.11 on).
#pragma once

#ifdef TORCH_TARGET_VERSION
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>
#else
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/library.h>
#endif

#include <cstdint>

namespace unhang::ops {

#ifdef TORCH_TARGET_VERSION

using torch::stable::Tensor;
using ScalarType = torch::headeronly::ScalarType;

#define UNHANG_LIBRARY(m) STABLE_TORCH_LIBRARY(unhang, m)
#define UNHANG_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(unhang, CompositeImplicitAutograd, m)
#define UNHANG_KERNEL(function) TORCH_BOX(&function)

/// A tensor over one byte, which calls `release` when its last reference goes.
inline Tensor tensor_over(void* byte, void (*release)(void*)) {
  const torch::stable::Device cpu(torch::headeronly::DeviceType::CPU);
  return torch::stable::from_blob(byte, {1}, {1}, cpu, ScalarType::Byte, release);
}

/// The rows of `source` that `order[start : start + count]` names.
inline Tensor gather(const Tensor& source, Tensor order, std::int64_t start, std::int64_t count) {
  using torch::stable::detail::from;
  const Tensor rows = torch::stable::narrow(order, 0, start, count);
  StableIValue stack[] = {from(source), from(std::int64_t{0}), from(rows)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::index_select", "", stack, TORCH_ABI_VERSION));
  return torch::stable::detail::to<Tensor>(stack[0]);
}

inline Tensor contiguous_copy(const Tensor& tensor) {
  return torch::stable::contiguous(torch::stable::clone(tensor));
}

#else

using at::ScalarType;
using at::Tensor;

#define UNHANG_LIBRARY(m) TORCH_LIBRARY(unhang, m)
#define UNHANG_KERNELS(m) TORCH_LIBRARY_IMPL(unhang, CompositeImplicitAutograd, m)
#define UNHANG_KERNEL(function) &function

inline Tensor tensor_over(void* byte, void (*release)(void*)) {
  return at::from_blob(byte, {1}, release, at::TensorOptions(at::kByte));
}

inline Tensor gather(const Tensor& source, Tensor order, std::int64_t start, std::int64_t count) {
  return source.index_select(0, order.narrow(0, start, count));
}

inline Tensor contiguous_copy(const Tensor& tensor) { return tensor.clone().contiguous(); }

#endif

}  // namespace unhang::ops
