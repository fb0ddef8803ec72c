find_package(GTest REQUIRED)

add_executable(ggml_backend_test backend_test.cpp ../operation.cpp)
target_link_libraries(ggml_backend_test PRIVATE GTest::gtest_main deltarule::static)
set(programs ggml_backend_test)

if(EXISTS ${DELTARULE_GGML_LIBRARIES}/libllama.so)
  deltarule_import_ggml(llama)
  target_include_directories(ggml::llama INTERFACE ${DELTARULE_GGML_SOURCE}/../include)
  # llama_decode is the one entry point that every supported release has.
  target_compile_options(ggml::llama INTERFACE -Wno-deprecated-declarations)
  add_executable(compare_llama compare_llama.cpp)
  target_link_libraries(compare_llama PRIVATE ggml::llama)
  list(APPEND programs compare_llama)
endif()

foreach(program IN LISTS programs)
  target_link_libraries(${program} PRIVATE deltarule_adapter_settings ggml::ggml ggml::ggml-base)
  target_compile_definitions(${program} PRIVATE BACKEND_PATH="$<TARGET_FILE:ggml-deltarule>")
  add_dependencies(${program} ggml-deltarule)
endforeach()

# For a llama.cpp that was built with cuda/enable.cmake.
if(EXISTS ${DELTARULE_GGML_LIBRARIES}/libggml-cuda.so AND TARGET ggml::llama)
  deltarule_import_ggml(ggml-cuda)
  foreach(program IN ITEMS cuda_test time_cuda_op compare_llama_cuda)
    add_executable(${program} EXCLUDE_FROM_ALL ${program}.cpp)
    target_link_libraries(${program} PRIVATE deltarule_adapter_settings ggml::llama ggml::ggml-cuda
                                             ggml::ggml ggml::ggml-base)
  endforeach()
  target_link_libraries(cuda_test PRIVATE GTest::gtest_main)
  add_executable(test-backend-ops EXCLUDE_FROM_ALL
                 ${DELTARULE_GGML_SOURCE}/../tests/test-backend-ops.cpp)
  target_link_libraries(test-backend-ops PRIVATE ggml::ggml ggml::ggml-base pthread)
  target_compile_features(test-backend-ops PRIVATE cxx_std_17)
endif()
