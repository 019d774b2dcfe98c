// Views of Python tensors, and the core's tensors for Python.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <optional>
#include <vector>

#include "bindings.h"
#include "moe_ep/tensor.h"

namespace moe_ep::python {

/// Holds Python tensors, so that the views that it gives stay valid. Destroy it with the GIL held.
class Lender {
 public:
  /// Copies nothing and touches no stream. Throws ConfigError, naming `field`, for what is no
  /// tensor.
  [[nodiscard]] TensorView view(nb::handle tensor, const char* field);

  /// Empty for None.
  [[nodiscard]] std::optional<TensorView> optional(nb::handle tensor, const char* field) {
    return tensor.is_none() ? std::nullopt : std::optional(view(tensor, field));
  }

  /// Likewise, of a record's attribute.
  [[nodiscard]] std::optional<TensorView> field(nb::handle record, const char* name) {
    return optional(record.attr(name), name);
  }

  /// The tensors of a layer's call.
  [[nodiscard]] std::array<TensorView, 4> batch(nb::handle x, nb::handle ids, nb::handle weights,
                                                nb::handle y) {
    tensors_.reserve(4);
    return {view(x, "hidden_states"), view(ids, "topk_ids"), view(weights, "topk_weights"),
            view(y, "output")};
  }

 private:
  std::vector<nb::object> tensors_;
  std::vector<nb::ndarray<nb::ro>> exports_;  ///< Of those that lend no description in place.
};

/// A DLPack capsule of the view, which keeps `owner` alive.
[[nodiscard]] nb::object export_tensor(const TensorView& view, nb::handle owner);

/// Keeps the tensor's memory alive.
[[nodiscard]] nb::capsule owner_of(const Tensor& tensor);

}  // namespace moe_ep::python
