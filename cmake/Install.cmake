# The libraries, the headers, and the files that find_package(deltarule) reads.
include(CMakePackageConfigHelpers)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/deltarule)
set(installed_targets deltarule deltarule_static)
if(DELTARULE_WITH_CUDA)
  list(APPEND installed_targets deltarule_makepad)
  cmake_path(GET DELTARULE_CUDART PARENT_PATH DELTARULE_CUDART_DIRECTORY)
endif()

install(TARGETS ${installed_targets} EXPORT deltarule)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/deltarule TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
install(EXPORT deltarule NAMESPACE deltarule:: FILE deltarule-targets.cmake
        DESTINATION ${package_directory})

configure_file(cmake/deltarule-config.cmake.in deltarule-config.cmake @ONLY)
write_basic_package_version_file(deltarule-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/deltarule-config.cmake
              ${PROJECT_BINARY_DIR}/deltarule-config-version.cmake DESTINATION ${package_directory})
