# Adapters use the public ABI alone: they get the library's settings, but not its folder of sources.
add_library(deltarule_adapter_settings INTERFACE)
target_include_directories(deltarule_adapter_settings INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(deltarule_adapter_settings SYSTEM INTERFACE
                           ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
foreach(kind IN ITEMS DEFINITIONS FEATURES OPTIONS)
  set_property(TARGET deltarule_adapter_settings PROPERTY INTERFACE_COMPILE_${kind}
               $<TARGET_PROPERTY:deltarule_settings,INTERFACE_COMPILE_${kind}>)
endforeach()

add_library(deltarule_drop_ins OBJECT burn/fused_recurrent.cpp common/drop_in.cpp ik/delta_net.cpp
            ik/launchers.cpp makepad/gated_delta_net.cpp)
if(DELTARULE_WITH_CUDA)
  target_sources(deltarule_drop_ins PRIVATE common/stream_memory.cpp)
endif()
target_link_libraries(deltarule_drop_ins PRIVATE deltarule_adapter_settings)
