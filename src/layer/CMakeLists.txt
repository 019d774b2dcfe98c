target_sources(moe_ep_core PRIVATE
  config.cpp emulation.cpp experts.cpp fit.cpp forecast.cpp mega_layer.cpp packed_experts.cpp recipe.cpp row_map.cpp
  plan_placement.cpp slots.cpp split_layer.cpp timeline.cpp tuning.cpp workspace.cpp in_place.cpp
  migration.cpp placement.cpp placement_steps.cpp read_weights.cpp rebalance.cpp revise_placement.cpp
  across_hosts.cpp expert_mail.cpp router.cpp saved_weights.cpp
  block.cpp block_router.cpp shared_experts.cpp)
if(MOE_EP_WITH_CUDA)
  target_sources(moe_ep_core PRIVATE block_steps.cu convert.cu)
endif()
