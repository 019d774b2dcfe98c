add_executable(four_ranks four_ranks.cpp)
target_link_libraries(four_ranks PRIVATE moe_ep::moe_ep)
