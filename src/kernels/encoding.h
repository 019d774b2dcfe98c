// The forms in which kernels hold weights. Several checkpoint formats may share one.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "moe_ep/config.h"
#include "moe_ep/tensor.h"

namespace moe_ep::kernels {

/// A place in the list of encodings/all.h, which begins with bf16.
enum class Encoding : uint8_t { kBf16 };

class FormatSet {
 public:
  constexpr FormatSet() = default;
  constexpr FormatSet(std::initializer_list<WeightFormat> formats) {
    for (const WeightFormat format : formats) bits_ |= 1U << static_cast<int>(format);
  }
  [[nodiscard]] constexpr bool has(WeightFormat format) const {
    return (bits_ >> static_cast<int>(format) & 1U) != 0;
  }

 private:
  uint32_t bits_ = 0;
};

/// What an encoding says of itself. The layer's choice, the layout and the kernels follow from it.
struct EncodingInfo {
  const char* name;
  ActivationFormat activations;

  FormatSet formats;             ///< Those that it holds,
  std::optional<DType> codes;    ///< if any FP8 codes are of this type,
  int least_group = 0;           ///< and at least this many columns share a scale.
  bool has_zero_points = false;  ///< Whether it holds codes that come with those.
  FormatSet rounded;             ///< Those whose values it may change.
  FormatSet factored;            ///< Those whose sums are multiplied by a factor of their matrix.
  FormatSet row_factored;        ///< Likewise, of their row: its largest scale, times `row_gain`.
  float row_gain = 1;

  int step_bytes;              ///< Of one slab.
  bool is_expanded = false;    ///< In registers: see four_bit.h. Otherwise wgmma reads it as it is.
  bool has_pools = false;      ///< Of what its steps have no room for. See bf16_in_12_bits.h.
  bool has_emulation = false;  ///< These four cost Hopper kernels of their own.
  bool has_spans = false;      ///< See `KernelSpec::has_spans`.
  bool runs_in_pairs = false;
  bool is_read_in_place = false;
};

/// By `Encoding`.
[[nodiscard]] std::span<const EncodingInfo> all_encodings();

[[nodiscard]] inline const EncodingInfo& info_of(Encoding encoding) {
  return all_encodings()[static_cast<size_t>(encoding)];
}

[[nodiscard]] inline std::string_view name_of(Encoding encoding) { return info_of(encoding).name; }

/// Where a layer's weights lie.
enum class Storage : uint8_t {
  kPacked,   ///< In the layer's own memory: see weight_layout.h.
  kRows,     ///< In place, with the values of each output channel side by side: see in_place.h.
  kColumns,  ///< In place, and transposed. For bf16 on a GPU.
};

}  // namespace moe_ep::kernels
