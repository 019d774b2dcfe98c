// quantize and dequantize. Python allocates their results, so that those are ordinary tensors.
#include "moe_ep/weights.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>

#include "bindings.h"
#include "records.h"

namespace moe_ep::python {
namespace {

/// The dtype, shape and device of each tensor, in the order of MoEWeightPack's fields.
nb::list describe_tensors(const WeightPack& pack) {
  nb::list tensors;
  for (const auto& view : {std::optional(pack.w13), {pack.w2}, pack.w13_scale, pack.w2_scale}) {
    if (!view) continue;
    tensors.append(nb::make_tuple(name_of(view->dtype), shape_of(*view), name_of(view->device)));
  }
  return tensors;
}

std::optional<int> gpu_of(nb::handle weights) {
  const Device device = borrow_tensor(nb::getattr(weights, "w13"), "w13").view.device;
  return device.type == DeviceType::kCuda ? std::optional(device.index) : std::nullopt;
}

nb::object quantize_pack(nb::handle weights, nb::handle format_name, nb::handle order_name,
                         const nb::callable& allocate, uintptr_t stream) {
  const BorrowedPack source = borrow_pack(weights);
  const WeightFormat format = to_weight_format(format_name, "format");
  const W13Order order = to_w13_order(order_name);
  nb::object result = allocate(describe_tensors(quantized_layout(source.pack, format, order)));
  const BorrowedPack out = borrow_pack(result);
  {
    const nb::gil_scoped_release unlocked;
    quantize_into(source.pack, format, out.pack, order, to_stream(stream));
  }
  return result;
}

nb::object dequantize_pack(nb::handle weights, nb::handle order_name, const nb::callable& allocate,
                           uintptr_t stream) {
  const BorrowedPack source = borrow_pack(weights);
  const W13Order order = to_w13_order(order_name);
  nb::object result = allocate(describe_tensors(dequantized_layout(source.pack, order)));
  const BorrowedPack out = borrow_pack(result);
  {
    const nb::gil_scoped_release unlocked;
    dequantize_into(source.pack, out.pack, order, to_stream(stream));
  }
  return result;
}

}  // namespace

void bind_weights(nb::module_& module) {
  module.def("gpu_of", &gpu_of, nb::arg("weights"));
  module.def("quantize", &quantize_pack, nb::arg("weights"), nb::arg("format").none(),
             nb::arg("w13_order").none(), nb::arg("allocate"), nb::arg("stream"));
  module.def("dequantize", &dequantize_pack, nb::arg("weights"), nb::arg("w13_order").none(),
             nb::arg("allocate"), nb::arg("stream"));
}

}  // namespace moe_ep::python
