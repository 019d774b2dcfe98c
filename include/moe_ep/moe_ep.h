// The whole public C++ API.
#pragma once

// IWYU pragma: begin_exports
#include "moe_ep/block.h"
#include "moe_ep/config.h"
#include "moe_ep/emulation.h"
#include "moe_ep/errors.h"
#include "moe_ep/faults.h"
#include "moe_ep/fleet.h"
#include "moe_ep/layer.h"
#include "moe_ep/libraries.h"
#include "moe_ep/placement.h"
#include "moe_ep/router.h"
#include "moe_ep/split_layer.h"
#include "moe_ep/tensor.h"
#include "moe_ep/timeline.h"
#include "moe_ep/tuning.h"
#include "moe_ep/weights.h"
#include "moe_ep/world.h"
// IWYU pragma: end_exports
