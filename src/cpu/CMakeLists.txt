# Files named *.isa.cpp are compiled once per instruction set (see isa.hpp), the others once.
file(GLOB_RECURSE common_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB_RECURSE isa_sources CONFIGURE_DEPENDS *.isa.cpp)
list(REMOVE_ITEM common_sources ${isa_sources})

add_library(deltarule_cpu OBJECT ${common_sources})
target_link_libraries(deltarule_cpu PRIVATE deltarule_settings)

set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

set(optimisation -O3)
if(DELTARULE_SANITIZE)
  set(optimisation -O1) # instrumenting the unrolled loops takes minutes
endif()

foreach(isa IN LISTS instruction_sets)
  add_library(deltarule_cpu_${isa} OBJECT ${isa_sources})
  target_link_libraries(deltarule_cpu_${isa} PRIVATE deltarule_settings)
  target_compile_definitions(deltarule_cpu_${isa} PRIVATE DELTARULE_CPU_ISA=${isa})
  # Optimised in every configuration: an out-of-line copy of a standard library function, built
  # for AVX-512, could be the one that the linker keeps for the whole program.
  target_compile_options(deltarule_cpu_${isa} PRIVATE ${optimisation} -ffp-contract=fast
                                                      -fno-math-errno ${${isa}_flags})
  target_sources(deltarule_cpu INTERFACE $<TARGET_OBJECTS:deltarule_cpu_${isa}>)
endforeach()
