find_package(GTest REQUIRED)
include(GoogleTest)

# One static program, so that it can be copied to a machine that has a GPU and no GoogleTest.
file(GLOB test_sources CONFIGURE_DEPENDS *.cpp random/*.cpp)
if(DELTARULE_WITH_CUDA)
  file(GLOB cuda_test_sources CONFIGURE_DEPENDS cuda/*.cpp)
endif()
add_executable(deltarule_tests ${test_sources} ${cuda_test_sources})
target_compile_options(deltarule_tests PRIVATE -O1)
target_link_libraries(deltarule_tests PRIVATE deltarule_settings deltarule::static GTest::gtest_main
                                              $<TARGET_NAME_IF_EXISTS:deltarule_makepad>)
gtest_discover_tests(deltarule_tests DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES)

add_test(NAME Abi.ExportsOnlyItsOwnSymbols
         COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DOBJDUMP=${CMAKE_OBJDUMP}
                 -DLIBRARY=$<TARGET_FILE:deltarule> -P ${CMAKE_CURRENT_SOURCE_DIR}/exports.cmake)

add_test(NAME Tree.IncludesPointDown
         COMMAND ${CMAKE_COMMAND} -DSOURCES=${PROJECT_SOURCE_DIR}/src
                 -P ${CMAKE_CURRENT_SOURCE_DIR}/layers.cmake)

include(snippets.cmake)
deltarule_test_snippets(c-api)
deltarule_test_snippets(c-drop-ins)

# A sanitizer's instrumentation changes what is inlined.
foreach(isa IN ITEMS avx2 avx512)
  if(TARGET deltarule_cpu_${isa} AND NOT DELTARULE_SANITIZE)
    add_test(NAME Cpu.SharesNoCodeBuiltFor_${isa}
             COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
                     "-DOBJECTS=$<TARGET_OBJECTS:deltarule_cpu_${isa}>"
                     -P ${PROJECT_SOURCE_DIR}/tests/cpu/isa_symbols.cmake)
  endif()
endforeach()
