// A kernel for each step of a call across hosts.
#include "relay/bounce.h"
#include "relay/exchange.h"
#include "relay/rows.h"
#include "transports/launcher.cuh"

namespace moe_ep::transports {

#define MOE_EP_INSTANTIATE(Step)                         \
  template void launch_on_gpu(const Step&, int, Stream); \
  template void load_on_gpu<Step>();
MOE_EP_INSTANTIATE(relay::Pack)
MOE_EP_INSTANTIATE(relay::Gather)
MOE_EP_INSTANTIATE(relay::Scatter)
MOE_EP_INSTANTIATE(relay::Exchange)
MOE_EP_INSTANTIATE(relay::Finish)
MOE_EP_INSTANTIATE(relay::Bounce)

}  // namespace moe_ep::transports
