find_package(GTest REQUIRED)

add_executable(ggml_backend_test backend_test.cpp)
target_link_libraries(ggml_backend_test PRIVATE GTest::gtest_main)
set(programs ggml_backend_test)

if(EXISTS ${DELTARULE_GGML_LIBRARIES}/libllama.so)
  deltarule_import_ggml(llama)
  add_executable(compare_llama compare_llama.cpp)
  target_include_directories(compare_llama SYSTEM PRIVATE ${DELTARULE_GGML_SOURCE}/../include)
  target_link_libraries(compare_llama PRIVATE ggml::llama)
  # llama_decode is the one entry point that every supported release has.
  target_compile_options(compare_llama PRIVATE -Wno-deprecated-declarations)
  list(APPEND programs compare_llama)
endif()

foreach(program IN LISTS programs)
  target_link_libraries(${program} PRIVATE deltarule_adapter_settings ggml::ggml ggml::ggml-base)
  target_compile_definitions(${program} PRIVATE BACKEND_PATH="$<TARGET_FILE:ggml-deltarule>")
  add_dependencies(${program} ggml-deltarule)
endforeach()
