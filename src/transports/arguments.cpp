#include "transports/arguments.h"

#include <array>

#include "core/inputs.h"
#include "core/text.h"
#include "core/views.h"

namespace moe_ep::transports {
namespace {

constexpr std::array kIntegers{DType::kInt32, DType::kInt64};
constexpr std::array kFloat32{DType::kFloat32};
constexpr std::array kSummable{DType::kBFloat16, DType::kFloat16, DType::kFloat32};

void check_shape(const char* name, const TensorView& view, const Shape& shape, const char* why) {
  if (shape_of(view) == shape) return;
  refuse(name, " has shape ", shape_of(view), ". Pass ", shape, ", ", why, ".");
}

int row_bytes_of(const char* name, const TensorView& view, const FleetShape& shape) {
  const int64_t width = view.shape.at(view.ndim - 1);
  const auto size = static_cast<int64_t>(element_bytes(view.dtype));
  if (width < 1 || width * size % kChunkBytes != 0) {
    refuse(name, " has rows of ", width, " ", view.dtype, " values, which is not a multiple of ",
           kChunkBytes, " bytes. Pad them to ",
           round_up(larger<int64_t>(width, 1), kChunkBytes / size), " values.");
  }
  if (width * size > shape.row_room) {
    refuse(name, " has rows of ", width, " ", view.dtype, " values, but the fleet's rows hold ",
           shape.row_room, " bytes. Build it with a larger token_hidden_size or dtype_bytes.");
  }
  return static_cast<int>(width * size);
}

/// The first two dimensions of received rows.
Shape groups_of(const FleetShape& shape, int64_t width) {
  if (shape.by_expert()) return {shape.local_experts(), shape.bucket_rows(), width};
  return {shape.capacity, shape.max_tokens, width};
}

TensorView delivery_of(const Round& round, Device device, const DeliveryLayout& layout) {
  return dense_view(round.delivery, DType::kUInt8, device, {static_cast<int64_t>(layout.bytes)});
}

}  // namespace

void bind_routing(Round& round, Device device, const TensorView& topk_ids,
                  const HandleOptions& options) {
  if (topk_ids.ndim != 2 || topk_ids.shape[1] < 1 || topk_ids.shape[1] > protocol::kMaxTopK) {
    refuse("topk_ids has shape ", shape_of(topk_ids),
           ". Pass [tokens, top_k], with a top_k from 1 to ", protocol::kMaxTopK, ".");
  }
  check_token_count("topk_ids", topk_ids.shape[0], round.shape.max_tokens, "fleet");
  check_dense("topk_ids", topk_ids, kIntegers, device, "fleet");
  if (const auto& weights = options.topk_weights) {
    check_shape("topk_weights", *weights, shape_of(topk_ids), "like topk_ids");
    check_dense("topk_weights", *weights, kFloat32, device, "fleet");
    round.weights = static_cast<const float*>(weights->data);
  }
  if (const auto& total = options.received_total) {
    check_shape("The count of received tokens", *total, {1}, "one number");
    check_dense("The count of received tokens", *total, kIntegers, device, "fleet");
    round.total_copy = total->data;
    round.total_is_int64 = total->dtype == DType::kInt64;
  }
  round.tokens = static_cast<int>(topk_ids.shape[0]);
  round.top_k = static_cast<int>(topk_ids.shape[1]);
  round.ids = topk_ids.data;
  round.ids_are_int64 = topk_ids.dtype == DType::kInt64;
}

void bind_tokens(Round& round, Device device, const DeliveryLayout& layout,
                 const TensorView& tokens) {
  const FleetShape& shape = round.shape;
  const bool quantises = shape.format != DispatchFormat::kAsGiven;
  if (tokens.ndim != 2 || tokens.shape[0] != round.tokens ||
      (quantises && tokens.shape[1] != shape.hidden)) {
    check_shape("x", tokens, {round.tokens, shape.hidden}, "a row for each row of topk_ids");
  }
  const std::array dtypes{quantises ? DType::kBFloat16 : tokens.dtype};
  check_dense("x", tokens, dtypes, device, "fleet");
  const int row_bytes = row_bytes_of("x", tokens, shape);
  require_aligned("x", tokens, kChunkBytes);
  if (overlap(tokens, delivery_of(round, device, layout))) {
    refuse("x lies in the fleet's own buffers, which the dispatch overwrites. Pass a copy.");
  }
  round.x = static_cast<const std::byte*>(tokens.data);
  round.dtype = tokens.dtype;
  round.delivered = layout.place(columns_of(shape, round.top_k, row_bytes));
}

Results check_results(const Round& round, Device device, const DeliveryLayout& layout,
                      const TensorView& results, const TensorView& output) {
  const FleetShape& shape = round.shape;
  const int64_t width = results.ndim < 2 ? shape.hidden : results.shape.at(results.ndim - 1);
  if (results.ndim != 2 || results.shape[0] != shape.rows()) {
    check_shape("x", results, groups_of(shape, width), "the results as the received rows lie");
  }
  check_dense("x", results, kSummable, device, "fleet");
  const int row_bytes = row_bytes_of("x", results, shape);
  require_aligned("x", results, kChunkBytes);
  check_shape("out", output, {round.tokens, width}, "a row as wide as x's for each token");
  check_dense("out", output, std::array{results.dtype}, device, "fleet");
  require_aligned("out", output, kChunkBytes);

  const TensorView delivery = delivery_of(round, device, layout);
  const auto* rows = static_cast<const std::byte*>(results.data);
  const bool in_place =
      rows == round.delivery + layout.results ||
      (rows == round.delivery + layout.most.values.offset && row_bytes <= layout.most.values.bytes);
  if (!in_place && overlap(results, delivery)) {
    refuse("x is a part of the fleet's buffers. Pass the received rows whole, or a copy.");
  }
  if (overlap(output, results) || overlap(output, delivery)) {
    refuse("out overlaps x or the fleet's buffers. Give it memory of its own.");
  }
  return {rows, static_cast<std::byte*>(output.data), row_bytes, results.dtype};
}

Received views_of(const Round& round, Device device, const DeliveryLayout& layout) {
  const FleetShape& shape = round.shape;
  const Columns& columns = round.delivered;
  const auto view = [&](const Column& column, DType dtype, bool grouped) {
    const auto width = static_cast<int64_t>(column.bytes / element_bytes(dtype));
    return dense_view(column.at(round.delivery, 0), dtype, device,
                      grouped ? groups_of(shape, width) : Shape{shape.rows(), width});
  };
  const bool quantised = shape.format != DispatchFormat::kAsGiven;
  Received received{
      .layout = shape.layout,
      .format = shape.format,
      .rows = view(columns.values, quantised ? DType::kFloat8E4M3 : round.dtype, true),
      .counts = dense_view(round.tables.counts, DType::kInt32, device, {shape.counts()}),
      .total = dense_view(round.tables.total, DType::kInt32, device, {1}),
      .row_bound = shape.world_size == 1 ? round.tokens : shape.world_size * shape.max_tokens,
      .results = view({layout.results, 2 * shape.hidden}, DType::kBFloat16, true),
  };
  if (quantised) {
    const bool bytes = shape.format == DispatchFormat::kMxfp8;
    received.scales = view(columns.scales, bytes ? DType::kFloat8E8M0 : DType::kFloat32, true);
  }
  if (columns.ids.bytes > 0) {
    const bool narrow = shape.layout == DispatchLayout::kRankMajor;
    received.topk_ids = view(columns.ids, narrow ? DType::kInt32 : DType::kInt64, false);
  }
  if (columns.weights.bytes > 0)
    received.topk_weights = view(columns.weights, DType::kFloat32, false);
  return received;
}

}  // namespace moe_ep::transports
