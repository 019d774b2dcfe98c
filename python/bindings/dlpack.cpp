#include "dlpack.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "core/text.h"

namespace moe_ep::python {
namespace {

/// The start of DLPack's `DLPackExchangeAPI` table, in major version 1.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older_table;
  std::array<const void*, 3> owning_functions;
  int (*describe)(void* tensor, nb::dlpack::dltensor* out);
};

/// The table of the tensor's type, if it has one. torch's `__dlpack__` takes microseconds, and
/// refuses parameters and tensors on another GPU than the current one; the table does neither.
const ExchangeTable* exchange_table(nb::handle tensor) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  constexpr const char* kCapsuleName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(tensor.type(), attribute, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
  const auto* table =
      static_cast<ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  return table->major_version == 1 && table->describe != nullptr ? table : nullptr;
}

using Code = nb::dlpack::dtype_code;

struct Row {
  DType dtype;
  Code code;
  uint8_t bits;
  uint16_t lanes = 1;

  [[nodiscard]] nb::dlpack::dtype in_dlpack() const {
    return {static_cast<uint8_t>(code), bits, lanes};
  }
};

constexpr auto kRows = std::to_array<Row>({
    {DType::kBFloat16, Code::Bfloat, 16},
    {DType::kFloat32, Code::Float, 32},
    {DType::kInt32, Code::Int, 32},
    {DType::kInt64, Code::Int, 64},
    {DType::kFloat64, Code::Float, 64},
    {DType::kFloat16, Code::Float, 16},
    {DType::kFloat8E4M3, Code::Float8_E4M3FN, 8},
    {DType::kFloat8E5M2, Code::Float8_E5M2, 8},
    {DType::kFloat8E8M0, Code::Float8_E8M0FNU, 8},
    {DType::kFloat4E2M1x2, Code::Float4_E2M1FN, 4, 2},
    {DType::kInt8, Code::Int, 8},
    {DType::kUInt8, Code::UInt, 8},
    {DType::kInt16, Code::Int, 16},
    {DType::kBool, Code::Bool, 8},
});

DType to_dtype(nb::dlpack::dtype given, const char* field) {
  for (const Row& row : kRows) {
    if (given == row.in_dlpack()) return row.dtype;
  }
  refuse(field, " has a dtype that no layer reads (DLPack code ", int{given.code}, ", ",
         int{given.bits}, " bits). Tokens are bfloat16, ids int32 or int64, and routing weights ",
         "float32. FP8 is float8_e4m3fn or float8_e5m2; FP4 and INT4 are packed into uint8 and ",
         "int32.");
}

Device to_device(nb::dlpack::device given, const char* field) {
  switch (given.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return {};
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      return {.type = DeviceType::kCuda, .index = given.device_id};
    default:
      refuse(field, " is on DLPack device type ", given.device_type,
             ". Move it to the CPU or to a CUDA device.");
  }
}

TensorView to_view(const nb::dlpack::dltensor& tensor, const char* field) {
  if (tensor.ndim > TensorView::kMaxDims) {
    refuse(field, " has ", tensor.ndim, " dimensions. Tokens and routing have 2, and weights 3.");
  }
  TensorView view{.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
                  .dtype = to_dtype(tensor.dtype, field),
                  .device = to_device(tensor.device, field),
                  .ndim = tensor.ndim};
  std::copy_n(tensor.shape, tensor.ndim, view.shape.begin());
  std::copy_n(tensor.strides, tensor.ndim, view.strides.begin());
  if (view.data == nullptr && std::count(tensor.shape, tensor.shape + tensor.ndim, 0) == 0) {
    refuse(field, " holds no data. Pass a plain tensor, not a meta tensor or a wrapper.");
  }
  return view;
}

/// NumPy takes these from ml_dtypes, and only its latest releases export them.
std::optional<DType> narrow_float_of(nb::handle tensor) {
  if (!nb::hasattr(tensor, "view")) return std::nullopt;
  const std::string name = nb::str(nb::getattr(tensor, "dtype", nb::none())).c_str();
  for (const DType dtype :
       {DType::kBFloat16, DType::kFloat8E4M3, DType::kFloat8E5M2, DType::kFloat8E8M0}) {
    if (name == name_of(dtype)) return dtype;
  }
  return std::nullopt;
}

/// torch can note a negation in a flag of the tensor, which DLPack drops.
bool is_negated_view(nb::handle tensor) {
  static const nb::handle name = PyUnicode_InternFromString("is_neg");
  const nb::object is_neg = nb::getattr(tensor.type(), name, nb::none());
  return !is_neg.is_none() && is_neg(tensor).is(nb::bool_(true));
}

template <class... Framework>
nb::object to_array(const TensorView& view, nb::handle owner) {
  std::array<size_t, TensorView::kMaxDims> shape{};
  std::ranges::copy(view.shape, shape.begin());
  const bool on_gpu = view.device.type == DeviceType::kCuda;
  return nb::cast(nb::ndarray<Framework...>(
      view.data, view.ndim, shape.data(), owner, view.strides.data(),
      std::ranges::find(kRows, view.dtype, &Row::dtype)->in_dlpack(),
      on_gpu ? nb::device::cuda::value : nb::device::cpu::value, view.device.index));
}

/// An array that offers nothing but DLPack.
nb::object empty_matrix(std::string_view dtype_name, int64_t rows, int64_t columns,
                        std::optional<int> gpu) {
  for (const DType dtype : {DType::kBFloat16, DType::kInt32, DType::kFloat32}) {
    if (name_of(dtype) != dtype_name) continue;
    const Tensor tensor(dtype, device_at(gpu), {rows, columns});
    return to_array<nb::array_api>(tensor.view(), owner_of(tensor));
  }
  refuse("dtype is ", dtype_name, ". Pass bfloat16, int32 or float32.");
}

nb::tuple shape_and_gpu(nb::handle tensor, const char* field) {
  const TensorView view = Lender().view(tensor, field);
  return nb::make_tuple(shape_of(view), gpu_of(view.device));
}

}  // namespace

// NOLINTNEXTLINE(misc-no-recursion): once, on a view as integers.
TensorView Lender::view(nb::handle tensor, const char* field) {
  nb::dlpack::dltensor description;
  if (const ExchangeTable* table = exchange_table(tensor)) {
    if (table->describe(tensor.ptr(), &description) != 0) {
      const nb::python_error error;
      const std::string reason = nb::str(error.value()).c_str();
      refuse(field, " cannot be read (", reason.substr(0, reason.find('\n')),
             "). Pass a strided tensor on the CPU or a CUDA device.");
    }
  } else if (auto& array = exports_.emplace_back();
             nb::try_cast(tensor, array, false) && array.is_valid()) {
    description = {.data = const_cast<void*>(array.data()),
                   .device = {array.device_type(), array.device_id()},
                   .ndim = static_cast<int32_t>(array.ndim()),
                   .dtype = array.dtype(),
                   .shape = const_cast<int64_t*>(array.shape_ptr()),
                   .strides = const_cast<int64_t*>(array.stride_ptr())};
  } else if (const std::optional<DType> dtype = narrow_float_of(tensor)) {
    TensorView integers =
        view(tensor.attr("view")(element_bytes(*dtype) == 1 ? "int8" : "int16"), field);
    integers.dtype = *dtype;
    return integers;
  } else {
    refuse(field, " is a ", nb::inst_name(tensor).c_str(),
           ". Pass a torch tensor, or another tensor that DLPack can export.");
  }
  const TensorView described = to_view(description, field);
  if (is_negated_view(tensor)) {
    refuse(field, " is a negated view, whose memory has the other sign. Pass its resolve_neg().");
  }
  tensors_.push_back(nb::borrow(tensor));
  return described;
}

nb::object export_tensor(const TensorView& view, nb::handle owner) { return to_array(view, owner); }

nb::capsule owner_of(const Tensor& tensor) {
  return {new Tensor(tensor), [](void* held) noexcept { delete static_cast<Tensor*>(held); }};
}

void bind_arrays(nb::module_& module) {
  module.def("shape_and_gpu", &shape_and_gpu, nb::arg("tensor").none(), nb::arg("field"));
  module.def("empty_matrix", &empty_matrix, nb::arg("dtype"), nb::arg("rows"), nb::arg("columns"),
             nb::arg("gpu").none());
}

}  // namespace moe_ep::python
