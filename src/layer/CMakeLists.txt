target_sources(moe_ep_core PRIVATE config.cpp emulation.cpp mega_layer.cpp packed_experts.cpp
                                   plan.cpp timeline.cpp workspace.cpp)
