# deltarule._native: the binding, with the library linked in.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS binding/*.cpp)
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE ${binding_sources})
target_compile_features(_native PRIVATE cxx_std_20)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE deltarule::static)
if(NOT APPLE)
  # Keeps this copy of the library and of the CUDA runtime apart from any other in the process.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION deltarule COMPONENT python)
else()
  # Makes the source tree importable: PYTHONPATH=python.
  add_custom_target(
    python_package ALL
    COMMAND "${CMAKE_COMMAND}" -E copy_if_different $<TARGET_FILE:_native>
            "${CMAKE_CURRENT_SOURCE_DIR}/deltarule"
    DEPENDS _native)
endif()
