// A checked view of a tensor passed as a DLPack capsule. The capsule is borrowed: Python keeps and frees it.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>

#include "dlpack/dlpack.h"

namespace mid_fast {

struct Tensor : DLTensor {
  static Tensor of(const pybind11::handle& capsule) {
    const void* managed = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (!managed) throw pybind11::error_already_set();
    return {static_cast<const DLManagedTensor*>(managed)->dl_tensor};
  }

  bool on_cpu() const { return device.device_type == kDLCPU || device.device_type == kDLCUDAHost; }

  int64_t stride(int dim) const {
    if (strides) return strides[dim];
    return dim + 1 == ndim ? 1 : shape[dim + 1] * stride(dim + 1);
  }

  template <class T>
  T* elements() const {
    constexpr DLDataTypeCode code = std::is_floating_point_v<T> ? kDLFloat : kDLInt;
    if (dtype.code != code || dtype.bits != 8 * sizeof(T) || dtype.lanes != 1)
      throw std::invalid_argument("a tensor has the wrong dtype");
    return reinterpret_cast<T*>(static_cast<char*>(data) + byte_offset);
  }

  // The elements of a tensor that must be contiguous, of this shape and on the device of `peer`.
  template <class T>
  T* dense(const Tensor& peer, std::initializer_list<int64_t> expected) const {
    if (on_cpu() != peer.on_cpu() || (!on_cpu() && device.device_id != peer.device.device_id))
      throw std::invalid_argument("tensors are on different devices");
    bool shaped = size_t(ndim) == expected.size(), contiguous = true;
    int64_t count = 1;
    for (int dim = ndim - 1; shaped && dim >= 0; count *= shape[dim--]) {
      shaped = shape[dim] == expected.begin()[dim];
      contiguous &= shape[dim] == 1 || stride(dim) == count;
    }
    if (!shaped || (count && !contiguous)) throw std::invalid_argument("a tensor has the wrong shape or strides");
    return elements<T>();
  }
};

}  // namespace mid_fast
