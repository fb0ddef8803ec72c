# Sends GATED_DELTA_NET of ggml's CUDA back end to deltarule, and changes no file of ggml's:
#
#   cmake -S llama.cpp -B build -DGGML_CUDA=ON -DCMAKE_PROJECT_ggml_INCLUDE=/path/to/this/file
cmake_policy(PUSH)
cmake_policy(VERSION 3.25)

function(deltarule_add_library)
  if(NOT GGML_CUDA)
    message(FATAL_ERROR "deltarule: CMAKE_PROJECT_ggml_INCLUDE needs -DGGML_CUDA=ON")
  endif()
  set(DELTARULE_CUDA ON)
  set(DELTARULE_OPENMP OFF)
  set(chosen_by_user "${CMAKE_CUDA_ARCHITECTURES}")
  if(NOT chosen_by_user AND DEFINED GGML_NATIVE AND NOT GGML_NATIVE)
    set(CMAKE_CUDA_ARCHITECTURES all)
  endif()
  add_subdirectory(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../.. deltarule EXCLUDE_FROM_ALL)
  # ggml would take our default for the user's choice.
  if(NOT chosen_by_user)
    unset(CMAKE_CUDA_ARCHITECTURES CACHE)
  endif()
endfunction()

function(deltarule_take_over_op)
  set(ours ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  get_target_property(theirs ggml-cuda SOURCE_DIR)
  set(entry ggml_cuda_op_gated_delta_net)
  set(header "")
  if(EXISTS ${theirs}/gated_delta_net.cuh)
    file(READ ${theirs}/gated_delta_net.cuh header)
  endif()
  if(NOT header MATCHES "${entry}\\(" OR NOT header MATCHES "${entry}_fused_cache\\(")
    message(FATAL_ERROR "deltarule: expected ${entry} and ${entry}_fused_cache in "
                        "${theirs}/gated_delta_net.cuh, as in ggml 1.0")
  endif()

  add_library(ggml-cuda-deltarule STATIC ${ours}/../operation.cpp)
  target_compile_features(ggml-cuda-deltarule PRIVATE cxx_std_20)
  target_link_libraries(ggml-cuda-deltarule PRIVATE deltarule::static ggml-base)
  set_target_properties(ggml-cuda-deltarule PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden)

  # Only these two sources get new flags, so an existing build compiles nothing else again.
  target_link_libraries(ggml-cuda PRIVATE ggml-cuda-deltarule)
  target_sources(ggml-cuda PRIVATE ${ours}/entry_points.cu)
  set_property(SOURCE ${ours}/entry_points.cu TARGET_DIRECTORY ggml-cuda
               PROPERTY INCLUDE_DIRECTORIES ${theirs} ${deltarule_SOURCE_DIR}/include)
  set_property(SOURCE ${theirs}/gated_delta_net.cu TARGET_DIRECTORY ggml-cuda APPEND
               PROPERTY COMPILE_DEFINITIONS ${entry}=own_gated_delta_net
                        ${entry}_fused_cache=own_gated_delta_net_fused_cache)
endfunction()

deltarule_add_library()
# CMake reads this file at the top of ggml's project, before it has any target.
cmake_language(DEFER CALL deltarule_take_over_op)
cmake_policy(POP)
