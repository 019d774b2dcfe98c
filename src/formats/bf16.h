// Unquantised weights: bf16 values, or fp32 values that are rounded to bf16 for use.
#pragma once

#include "formats/elements.h"
#include "formats/format.h"

namespace moe_ep::formats::bf16 {

[[nodiscard]] Format describe();

struct ConvertRow {
  Elements from;
  Elements to;

  MOE_EP_HD void operator()(int64_t item, Team team) const {
    const int64_t expert = item / from.rows();
    const int64_t row = item % from.rows();
    for (int64_t column = team.lane; column < from.columns(); column += team.size) {
      to.store(expert, row, column, from.load(expert, row, column));
    }
  }
};

}  // namespace moe_ep::formats::bf16
