# Pins the shared library's symbols, and checks that it loads without CUDA's libraries.
set(released
    deltarule_backward
    deltarule_burn_fused_recurrent
    deltarule_check_flush_indices
    deltarule_check_indices
    deltarule_flush_log
    deltarule_forward
    deltarule_forward_saving
    deltarule_ik_delta_net_f32
    deltarule_ik_delta_net_f32_cpu
    deltarule_ik_gdn_f32
    deltarule_ik_gdn_f32_cpu
    deltarule_ik_kda_f32
    deltarule_ik_kda_f32_cpu
    deltarule_last_error
    deltarule_log_floats
    deltarule_makepad_gated_delta_net_f32
    deltarule_plan_backward
    deltarule_plan_forward
    deltarule_plan_forward_saving
    deltarule_set_last_error
    deltarule_supports
    deltarule_version
    deltarule_watch_faults)

execute_process(COMMAND ${NM} -D --defined-only ${LIBRARY} OUTPUT_VARIABLE table
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^ \n]+\n" exported "${table}")
list(TRANSFORM exported STRIP)
list(SORT exported)
list(SORT released)
if(NOT exported STREQUAL released)
  message(FATAL_ERROR "expected the symbols\n  ${released}\ngot\n  ${exported}")
endif()

execute_process(COMMAND ${OBJDUMP} -p ${LIBRARY} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
if(headers MATCHES "NEEDED +(libcuda[^\n]*)")
  message(FATAL_ERROR "the library needs ${CMAKE_MATCH_1} to load")
endif()
