# The libraries, the headers, and the files that find_package(deltarule) and pkg-config read.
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

string(GENEX_STRIP "${DELTARULE_RUNTIME_LIBRARIES}" private_libraries)
if(DELTARULE_OPENMP AND OpenMP_CXX_FOUND)
  list(PREPEND private_libraries ${OpenMP_CXX_LIB_NAMES})
endif()
list(REMOVE_DUPLICATES private_libraries)
list(TRANSFORM private_libraries PREPEND -l)
if(DELTARULE_WITH_CUDA)
  list(PREPEND private_libraries -L${DELTARULE_CUDART_DIRECTORY} -lcudart_static)
endif()
list(JOIN private_libraries " " private_libraries)
# Relative to the file itself, so that the prefix can move.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR}
           OUTPUT_VARIABLE headers_from_libraries)
configure_file(cmake/deltarule.pc.in deltarule.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/deltarule.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
