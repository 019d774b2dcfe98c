// The kernels of a call across hosts, and of a survey.
#include "relay/bounce.h"
#include "relay/step.h"
#include "transports/launcher.cuh"

namespace moe_ep::transports {

#define MOE_EP_INSTANTIATE(Step)                         \
  template void launch_on_gpu(const Step&, int, Stream); \
  template void load_on_gpu<Step>();
MOE_EP_INSTANTIATE(relay::Step)
MOE_EP_INSTANTIATE(relay::Bounce)

}  // namespace moe_ep::transports
