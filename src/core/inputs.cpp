#include "core/inputs.h"

#include <algorithm>
#include <array>
#include <span>

#include "core/host_device.h"
#include "core/text.h"
#include "core/views.h"

namespace moe_ep {
namespace {

// Kernels move token rows in 16-byte pieces.
constexpr size_t kRowAlignment = 16;

constexpr std::array kRowDtypes{DType::kBFloat16};
constexpr std::array kIdDtypes{DType::kInt32, DType::kInt64};
constexpr std::array kWeightDtypes{DType::kFloat32};

struct Width {
  const char* field;
  int64_t value;
};

void check_kind(const char* name, const TensorView& view, std::span<const DType> dtypes,
                Device device, const char* owner) {
  if (std::ranges::find(dtypes, view.dtype) == dtypes.end()) {
    refuse(name, " has dtype ", view.dtype, ". Convert it to ", join(dtypes, " or "), ".");
  }
  if (view.device != device) {
    refuse(name, " is on ", view.device, ", but the ", owner, " is on ", device,
           ". Move it there.");
  }
}

void check_strides(const char* name, const TensorView& view) {
  if (is_dense(view)) return;
  refuse(name, " has strides ", Shape(view.strides.begin(), view.strides.begin() + view.ndim),
         " for shape ", shape_of(view), ". Make it contiguous.");
}

void check_matrix(const char* name, const TensorView& view, std::span<const DType> dtypes,
                  Width width, Device device) {
  if (view.ndim != 2 || view.shape[0] < 0 || view.shape[1] != width.value) {
    refuse(name, " has shape ", shape_of(view), ", but ", width.field, " is ", width.value,
           ". Pass a tensor of shape [tokens, ", width.value, "].");
  }
  check_kind(name, view, dtypes, device, "layer");
}

void check_rows(const char* name, const TensorView& view, int64_t num_tokens, size_t alignment) {
  if (view.shape[0] != num_tokens) {
    refuse(name, " has ", view.shape[0], " rows, but hidden_states has ", num_tokens,
           ". Pass one row for each token.");
  }
  check_strides(name, view);
  require_aligned(name, view, alignment);
}

// Some tokens' outputs are written while other tokens' inputs are still being read.
void check_apart(const char* name, const TensorView& input, const TensorView& y) {
  if (overlap(input, y)) {
    refuse("output overlaps ", name, ". Give the output memory of its own.");
  }
}

void check_scales(const InputLimits& limits, const std::optional<TensorView>& scales,
                  const TensorView& y) {
  if (scales && !limits.codes) {
    refuse(
        "scales is given, but quantize_input is true. Leave it out, or build the layer with "
        "quantize_input false.");
  }
  if (!limits.codes) return;
  if (!scales) refuse("scales is missing, but quantize_input is false. Pass the tokens' scales.");
  const TokenCodes& codes = *limits.codes;
  if (codes.scale_dtypes.empty()) return;
  const auto blocks = ceil_div<int64_t>(limits.fleet.token_hidden_size, codes.block_channels);
  const auto least =
      ceil_div(blocks * codes.scale_bytes, static_cast<int64_t>(element_bytes(scales->dtype)));
  // Rows may be padded.
  const Width width{"the least width for this token_hidden_size",
                    std::max(least, scales->shape[1])};
  check_matrix("scales", *scales, codes.scale_dtypes, width, limits.device);
  check_rows("scales", *scales, y.shape[0], element_bytes(scales->dtype));
  check_apart("scales", *scales, y);
}

}  // namespace

void check_token_count(const char* name, int64_t tokens, int64_t most, const char* owner) {
  if (tokens >= 0 && tokens <= most) return;
  refuse(name, " has ", tokens, " tokens, but max_tokens_per_rank is ", most,
         ". Split the batch, or rebuild the ", owner,
         " on every rank with max_tokens_per_rank >= ", tokens, ".");
}

void check_dense(const char* name, const TensorView& view, std::span<const DType> dtypes,
                 Device device, const char* owner) {
  check_kind(name, view, dtypes, device, owner);
  check_strides(name, view);
  require_aligned(name, view, element_bytes(view.dtype));
}

bool overlap(const TensorView& a, const TensorView& b) {
  const auto a_at = reinterpret_cast<uintptr_t>(a.data);
  const auto b_at = reinterpret_cast<uintptr_t>(b.data);
  const size_t a_bytes = extent_of(a).bytes;
  const size_t b_bytes = extent_of(b).bytes;
  return a_bytes > 0 && b_bytes > 0 && a_at < b_at + b_bytes && b_at < a_at + a_bytes;
}

int validate_inputs(const InputLimits& limits, const TensorView& x, const TensorView& topk_ids,
                    const TensorView& topk_weights, const TensorView& y,
                    const std::optional<TensorView>& scales) {
  const Width hidden{limits.hidden_padding > 0 ? "token_hidden_size with its padding of zeros"
                                               : "token_hidden_size",
                     limits.fleet.token_hidden_size + limits.hidden_padding};
  const Width top_k{"top_k", limits.top_k};
  if (const auto& codes = limits.codes) {
    const Width packed{"token_hidden_size / 2", hidden.value / 2};
    check_matrix("hidden_states", x, codes->dtypes, codes->per_element == 2 ? packed : hidden,
                 limits.device);
  } else {
    check_matrix("hidden_states", x, kRowDtypes, hidden, limits.device);
  }
  check_matrix("topk_ids", topk_ids, kIdDtypes, top_k, limits.device);
  check_matrix("topk_weights", topk_weights, kWeightDtypes, top_k, limits.device);
  check_matrix("output", y, kRowDtypes, hidden, limits.device);

  const int64_t num_tokens = x.shape[0];
  check_token_count("hidden_states", num_tokens, limits.fleet.max_tokens_per_rank, "layer");
  check_rows("hidden_states", x, num_tokens, kRowAlignment);
  check_rows("topk_ids", topk_ids, num_tokens, element_bytes(topk_ids.dtype));
  check_rows("topk_weights", topk_weights, num_tokens, sizeof(float));
  check_rows("output", y, num_tokens, kRowAlignment);
  check_apart("hidden_states", x, y);
  check_apart("topk_ids", topk_ids, y);
  check_apart("topk_weights", topk_weights, y);
  check_scales(limits, scales, y);
  return static_cast<int>(num_tokens);
}

}  // namespace moe_ep
