find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(moe_ep_tests ${test_sources})
target_link_libraries(moe_ep_tests PRIVATE moe_ep_internal GTest::gtest_main)
if(NOT MOE_EP_SANITIZE)
  # The binary then needs glibc alone, so it can be built here and run on a machine with a GPU.
  target_link_options(moe_ep_tests PRIVATE -static-libstdc++ -static-libgcc)
endif()
add_test(NAME moe_ep_tests COMMAND moe_ep_tests)
