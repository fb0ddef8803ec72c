# Finds nvcc, sets DELTARULE_WITH_CUDA, and says how the GPU sources are compiled.

set(DELTARULE_WITH_CUDA OFF)
if(DELTARULE_CUDA)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
  if(NOT nvcc AND DEFINED ENV{CUDACXX})
    set(nvcc "$ENV{CUDACXX}")
  elseif(NOT nvcc)
    find_program(DELTARULE_NVCC nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
                 PATH_SUFFIXES bin)
    set(nvcc "${DELTARULE_NVCC}")
  endif()
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(obstacle "nvcc was not found (CUDACXX names it)")
  elseif(CMAKE_MATCH_1 VERSION_LESS 12.8)
    set(obstacle "${nvcc} is from CUDA ${CMAKE_MATCH_1}, and they need 12.8 or later")
  else()
    set(DELTARULE_WITH_CUDA ON)
  endif()
  if(NOT DELTARULE_WITH_CUDA AND DELTARULE_CUDA STREQUAL "AUTO")
    message(NOTICE "deltarule: building without the GPU kernels: ${obstacle}")
  elseif(NOT DELTARULE_WITH_CUDA)
    message(FATAL_ERROR "deltarule cannot build the GPU kernels: ${obstacle}")
  endif()
endif()
message(STATUS "deltarule: GPU kernels ${DELTARULE_WITH_CUDA}")
target_compile_definitions(deltarule_settings INTERFACE
                           DELTARULE_WITH_CUDA=$<BOOL:${DELTARULE_WITH_CUDA}>
                           DELTARULE_HOPPER_ONLY=$<BOOL:${DELTARULE_HOPPER_ONLY}>)
if(NOT DELTARULE_WITH_CUDA)
  return()
endif()

set(CMAKE_CUDA_COMPILER "${nvcc}")
enable_language(CUDA)
# The static runtime opens the driver on first use, so the library loads where there is none.
find_library(DELTARULE_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
list(APPEND DELTARULE_RUNTIME_LIBRARIES $<BUILD_INTERFACE:${DELTARULE_CUDART}>
     $<INSTALL_INTERFACE:deltarule::cudart> ${CMAKE_DL_LIBS} rt)
target_include_directories(deltarule_settings SYSTEM INTERFACE
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

# CMake 3.25 knows neither nvcc's C++20 nor sm_90a, so both are spelled out.
function(deltarule_compile_cuda target)
  set(options -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all ${ARGN})
  if(DELTARULE_WERROR)
    list(APPEND options --Werror=all-warnings)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${options}>")
  target_link_libraries(${target} PRIVATE deltarule_settings)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
endfunction()

# Appends the GPU object libraries to the list named `libraries`.
function(deltarule_add_cuda_objects libraries)
  include(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/CudaSources.cmake)

  set(sm90_code -gencode=arch=compute_90a,code=sm_90a)
  set(portable_code ${sm90_code})
  if(NOT DELTARULE_HOPPER_ONLY)
    list(APPEND portable_code -gencode=arch=compute_80,code=sm_80
                              -gencode=arch=compute_80,code=compute_80)
  endif()

  add_library(deltarule_cuda OBJECT ${portable_sources})
  deltarule_compile_cuda(deltarule_cuda ${portable_code})

  add_library(deltarule_sm90 OBJECT ${sm90_sources})
  deltarule_compile_cuda(deltarule_sm90 ${sm90_code})
  # This one needs a few more than a thread's 255 registers. It spills once a chunk, in no loop.
  list(REMOVE_ITEM sm90_sources src/cuda/backward/sm90/channel_gradients.cu)
  set_source_files_properties(${sm90_sources} PROPERTIES COMPILE_OPTIONS -Xptxas=--warn-on-spills)
  # Another version of nvcc may spill, which should slow a user's build down and not stop it.
  if(DELTARULE_WERROR)
    set(launcher sh ${PROJECT_SOURCE_DIR}/cmake/require_tuned.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
    set_target_properties(deltarule_sm90 PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
  endif()

  set(${libraries} ${${libraries}} deltarule_cuda deltarule_sm90 PARENT_SCOPE)
endfunction()
