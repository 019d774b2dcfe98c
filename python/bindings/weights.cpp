// quantize and dequantize. Python allocates their results, so that those are ordinary tensors.
#include "moe_ep/weights.h"

#include <optional>
#include <string>
#include <string_view>

#include "formats/pack.h"
#include "records.h"

namespace moe_ep::python {
namespace {

/// The dtype, shape and device of each tensor, by the name of its field.
nb::dict describe_tensors(const WeightPack& pack) {
  nb::dict tensors;
  const auto add = [&](const char* field, const TensorView& view) {
    tensors[field] = nb::make_tuple(name_of(view.dtype), shape_of(view), name_of(view.device));
  };
  add("w13", pack.w13);
  add("w2", pack.w2);
  for (const auto& [field, member] : formats::kOptionalFields) {
    if (const auto& view = pack.*member) add(field, *view);
  }
  return tensors;
}

/// The format of a gated pack of these sizes, with any number of experts.
std::string_view format_of_pack(const WeightPack& source, nb::handle order_name,
                                nb::handle hidden_size, nb::handle intermediate_size) {
  const auto hidden = convert<int>(hidden_size, "hidden_size", "a positive integer");
  const auto width = convert<int>(intermediate_size, "intermediate_size", "a positive integer");
  const W13Order order = source.w13_order.value_or(to_w13_order(order_name));
  static_cast<void>(format_of(source, order));
  return name_of(
      formats::validate_pack(source, order,
                             {source.w2.shape[0], hidden, width, true,
                              concat("as hidden_size is ", hidden, " and intermediate_size ", width,
                                     ". Pass the sizes of these weights.")}));
}

/// From a torch dtype or its name.
std::optional<DType> to_code_dtype(nb::handle dtype) {
  if (dtype.is_none()) return std::nullopt;
  const std::string given = nb::str(dtype).c_str();
  for (const DType choice : {DType::kFloat8E4M3, DType::kFloat8E5M2}) {
    if (given == name_of(choice) || given == concat("torch.", choice)) return choice;
  }
  refuse("dtype is ", given, ". Pass torch.float8_e4m3fn or torch.float8_e5m2 for an FP8 format, ",
         "or leave it out.");
}

/// No choices ask for the values, as float32.
Quantization to_quantization(const nb::dict& choices) {
  if (choices.empty()) return formats::float32();
  Quantization target(to_weight_format(choices["format"], "format"));
  target.dtype = to_code_dtype(choices["dtype"]);
  target.group_size =
      convert<std::optional<int>>(choices["group_size"], "group_size", "32, 64, 128 or None");
  target.global_scale =
      convert<std::optional<bool>>(choices["global_scale"], "global_scale", "True, False or None");
  return target;
}

nb::tuple quantize_pack(const WeightPack& source, const nb::dict& choices, nb::handle order_name,
                        const nb::callable& allocate, GivenStream stream) {
  const Quantization target = to_quantization(choices);
  const W13Order order = to_w13_order(order_name);
  const nb::object result = allocate(describe_tensors(quantized_layout(source, target, order)));
  Lender lender;
  WeightPack out;
  read(result, lender, out);
  double error = 0;
  {
    const nb::gil_scoped_release unlocked;
    error = quantize_into(source, target, out, order, stream);
  }
  return nb::make_tuple(result, error);
}

}  // namespace

void bind_weights(nb::module_& module) {
  // It reads every field, so a pack that passes here reaches the core.
  module.def("gpu_of", [](const WeightPack& pack) { return gpu_of(pack.w13.device); });
  module.def("format_of", &format_of_pack, nb::arg("weights"), nb::arg("w13_order").none(),
             nb::arg("hidden_size").none(), nb::arg("intermediate_size").none());
  module.def("quantize", &quantize_pack, nb::arg("weights"), nb::arg("choices"),
             nb::arg("w13_order").none(), nb::arg("allocate"), nb::arg("stream"));
}

}  // namespace moe_ep::python
