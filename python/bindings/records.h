// The package's records as the core's structs, and back. Only types are checked here.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <vector>

#include "core/text.h"
#include "dlpack.h"
#include "moe_ep/fleet.h"
#include "moe_ep/layer.h"

namespace moe_ep::python {

/// `value` as a `T`, or a ConfigError that names `field` and asks for `wanted`.
template <class T>
T convert(nb::handle value, const char* field, const char* wanted) {
  T result{};
  constexpr bool kIsFlag = std::is_same_v<T, bool> || std::is_same_v<T, std::optional<bool>>;
  if ((!kIsFlag && nb::isinstance<nb::bool_>(value)) || !nb::try_cast(value, result)) {
    refuse(field, " is ", nb::repr(value).c_str(), ". Pass ", wanted, ".");
  }
  return result;
}

template <class T>
T read_field(nb::handle record, const char* field, const char* wanted) {
  return convert<T>(nb::getattr(record, field), field, wanted);
}

/// Python holds a stream as an integer.
struct GivenStream {
  Stream stream = nullptr;

  operator Stream() const { return stream; }  // NOLINT(google-explicit-constructor)
};

/// None gives no slots, which the core takes for a rank's first ones.
struct GivenSlots : std::vector<int> {};

/// From None, or from a `MoEEpTensors`, which may have `weights`. Those point to `pack`.
struct GivenExtras : CallExtras {
  WeightPack pack;
};

/// A bound function may take each of these as a parameter. `lender` holds their tensors.
void read(nb::handle handle, Lender& lender, GivenStream& given);
void read(nb::handle slots, Lender& lender, GivenSlots& given);
void read(nb::handle batch, Lender& lender, GivenExtras& extras);
void read(nb::handle weights, Lender& lender, WeightPack& pack);
void read(nb::handle record, Lender& lender, FleetParams& params);
void read(nb::handle record, Lender& lender, FleetOptions& options);
void read(nb::handle kernel_config, Lender& lender, MegaConfig& config);

[[nodiscard]] SavedWeights to_saved(nb::handle layout, const nb::dict& experts, Lender& lender);
[[nodiscard]] WeightFormat to_weight_format(nb::handle name, const char* field);
[[nodiscard]] W13Order to_w13_order(nb::handle name);

/// What `describe()` returns.
[[nodiscard]] nb::dict to_python(const LayerInfo& info);

/// The layout, and a dict of DLPack capsules by expert.
[[nodiscard]] nb::tuple to_python(const SavedWeights& saved);

/// A `MoEWeightPack` as a dict: capsules by field under "tensors", and the formula as a tuple.
[[nodiscard]] nb::dict to_python(const OwnedWeightPack& values);

/// A `_core.Received`, whose properties are DLPack capsules that keep the fleet's memory alive.
[[nodiscard]] nb::object to_python(Received received);

}  // namespace moe_ep::python

namespace nanobind::detail {

/// Reads a parameter as the function is called, since `from_python` may not throw. That needs the
/// GIL, so such a function releases it itself, and not by a `call_guard`.
template <class Record>
  requires requires(moe_ep::python::Lender lender, Record& record) {
    moe_ep::python::read(handle(), lender, record);
  }
struct type_caster<Record> {
  // NOLINTNEXTLINE(readability-identifier-naming): nanobind's name.
  static constexpr auto Name = const_name("object");
  template <class Wanted>
  using Cast = Record&;

  bool from_python(handle given, uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    source = given;
    return true;
  }

  explicit operator Record&() {
    moe_ep::python::read(source, lender, record);
    return record;
  }

  handle source;
  moe_ep::python::Lender lender;
  Record record;
};

}  // namespace nanobind::detail
