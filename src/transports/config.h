// From a fleet's options to its sizes.
#pragma once

#include <cstddef>

#include "transports/round.h"
#include "world/rendezvous.h"

namespace moe_ep::transports {

/// Validates, as `validate_fleet` does.
[[nodiscard]] FleetShape shape_of(const FleetParams& params, const FleetOptions& options,
                                  int world_size);

/// Collective. Throws ConfigError on every rank, naming the field, if the ranks' fleets differ.
void require_agreement(world::Rendezvous& rendezvous, const FleetParams& params,
                       const FleetOptions& options, Device device);

/// The fields of a row with these sizes. No column has a place yet.
[[nodiscard]] Columns columns_of(const FleetShape& shape, int top_k, int value_bytes);

/// Byte offsets in the block that holds a rank's received rows. Each field is dense.
struct DeliveryLayout {
  Columns most;  ///< For the widest rows and the largest top-k.
  size_t results = 0;
  size_t bytes = 0;

  explicit DeliveryLayout(const FleetShape& shape);

  /// Gives `columns` their places.
  [[nodiscard]] Columns place(Columns columns) const;
};

}  // namespace moe_ep::transports
