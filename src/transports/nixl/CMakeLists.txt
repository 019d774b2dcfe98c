target_sources(moe_ep_core PRIVATE agent.cpp wire.cpp)
