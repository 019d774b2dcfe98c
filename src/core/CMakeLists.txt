target_sources(moe_ep_core PRIVATE inputs.cpp names.cpp tensor.cpp views.cpp)
