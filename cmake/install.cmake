# Installs the static library and its headers, for find_package(moe_ep).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moe_ep)

set_target_properties(moe_ep_core PROPERTIES EXPORT_NAME moe_ep OUTPUT_NAME moe_ep)
install(TARGETS moe_ep_core EXPORT moe_ep_targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moe_ep TYPE INCLUDE)
install(EXPORT moe_ep_targets NAMESPACE moe_ep:: DESTINATION ${package_folder})

configure_file(cmake/moe_ep-config.cmake.in moe_ep-config.cmake @ONLY)
write_basic_package_version_file(moe_ep-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/moe_ep-config.cmake
              ${PROJECT_BINARY_DIR}/moe_ep-config-version.cmake DESTINATION ${package_folder})
