target_sources(moe_ep_core PRIVATE agent.cpp network.cpp proxy.cpp wire.cpp)
