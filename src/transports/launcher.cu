// A kernel for each of a fleet's steps.
#include "transports/all_to_all/steps.h"
#include "transports/launcher.cuh"
#include "transports/nixl/steps.h"
#include "transports/peer/masked_steps.h"
#include "transports/steps/send.h"

namespace moe_ep::transports {

#define MOE_EP_FOR_EACH_STEP(APPLY)    \
  APPLY(Mark)                          \
  APPLY(Send<false>)                   \
  APPLY(Send<true>)                    \
  APPLY(Return)                        \
  APPLY(Sum<DType::kBFloat16>)         \
  APPLY(Sum<DType::kFloat16>)          \
  APPLY(Sum<DType::kFloat32>)          \
  APPLY(peer::Count)                   \
  APPLY(peer::Sync<false>)             \
  APPLY(peer::Stage<false>)            \
  APPLY(peer::Stage<true>)             \
  APPLY(peer::Offer)                   \
  APPLY(peer::StageAndOffer<false>)    \
  APPLY(peer::StageAndOffer<true>)     \
  APPLY(peer::Pull)                    \
  APPLY(peer::Sync<true>)              \
  APPLY(peer::Close<DType::kBFloat16>) \
  APPLY(peer::Close<DType::kFloat16>)  \
  APPLY(peer::Close<DType::kFloat32>)  \
  APPLY(all_to_all::Announce)          \
  APPLY(all_to_all::Admit)             \
  APPLY(all_to_all::Unpack)            \
  APPLY(all_to_all::Seal)              \
  APPLY(nixl::WireStep)

#define MOE_EP_INSTANTIATE(Step) template void launch_on_gpu(const Step&, int, Stream);
MOE_EP_FOR_EACH_STEP(MOE_EP_INSTANTIATE)

template <>
void load_on_gpu<FleetSteps>() {
#define MOE_EP_LOAD(Step) load_on_gpu<Step>();
  MOE_EP_FOR_EACH_STEP(MOE_EP_LOAD)
}

}  // namespace moe_ep::transports
