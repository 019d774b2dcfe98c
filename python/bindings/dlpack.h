// Views of Python tensors.
#pragma once

#include <nanobind/ndarray.h>

#include "bindings.h"
#include "moe_ep/tensor.h"

namespace moe_ep::python {

/// Valid while the Python tensor lives. Destroy it with the GIL held.
struct BorrowedTensor {
  TensorView view;
  nb::ndarray<nb::ro> exported;  ///< Empty for a tensor that lends its description in place.
};

/// Copies nothing and touches no stream. Throws ConfigError, naming `field`, for what is no tensor.
[[nodiscard]] BorrowedTensor borrow_tensor(nb::handle tensor, const char* field);

/// A DLPack capsule of the view, which keeps `owner` alive.
[[nodiscard]] nb::object export_tensor(const TensorView& view, nb::handle owner);

[[nodiscard]] nb::dlpack::dtype to_dlpack(DType dtype);

}  // namespace moe_ep::python
